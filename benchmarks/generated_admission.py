"""The default policy against the simpler ones, over random workloads. Everything here is simulated.

python -m benchmarks.generated_admission [--pipelines] [--first-seed 80000] [--workloads 1000]
"""

import argparse
import multiprocessing
import statistics
from collections import Counter
from functools import partial

from tests.workloads import BASELINES, Score, score, shortfalls, staged_workload, workload

POLICIES = ("contention", *BASELINES)


def play(seed: int, *, pipelines: bool) -> tuple[int, dict[str, Score]]:
    world = staged_workload(seed) if pipelines else workload(seed)
    return seed, {policy: score(world, policy) for policy in POLICIES}


def print_summary(title: str, results: list[dict[str, Score]]) -> None:
    print(f"\n{title}: {len(results)} workloads")
    print(
        f"{'':12}top priority on time  the rest on time  admitted on time  crops left out  top: a point ahead, behind"
    )
    for policy in POLICIES:
        top = statistics.mean(each[policy].top for each in results)
        columns = zip(*(each[policy][1:] for each in results), strict=True)
        rest, admitted, late, crops, left_out = map(sum, columns)
        leads = [each["contention"].top - each[policy].top for each in results]
        ahead, behind = sum(lead > 0.01 for lead in leads), sum(lead < -0.01 for lead in leads)
        shares = f"{1 - late / admitted:17.3%} {left_out / max(1, crops):15.1%}"
        print(f"{policy:11} {top:20.1%} {rest:17.0f} {shares} {ahead:19} {behind:7}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=80_000, help="lower seeds have been looked at while tuning")
    parser.add_argument("--workloads", type=int, default=1000)
    parser.add_argument("--pipelines", action="store_true", help="with pipelines, segments, batches and told cameras")
    parser.add_argument("--processes", type=int, help="by default one for each core")
    arguments = parser.parse_args()
    results, beaten = {}, Counter[str]()
    with multiprocessing.Pool(arguments.processes) as pool:
        seeds = range(arguments.first_seed, arguments.first_seed + arguments.workloads)
        for seed, scores in pool.imap(partial(play, pipelines=arguments.pipelines), seeds):
            results[seed] = scores
            if found := shortfalls(scores["contention"], {policy: scores[policy] for policy in BASELINES}):
                print(f"seed {seed}: {'; '.join(found)}", flush=True)
                beaten["top priority" if any("top" in each for each in found) else "rest"] += 1
    print(f"\nSimulated. No baseline does better in {len(results) - beaten.total()} of {len(results)} workloads.")
    print(f"One does better for the top priority in {beaten['top priority']}, and for the rest in {beaten['rest']}.")
    print_summary("All", list(results.values()))
    slowdowns = {seed: max(workload(seed).truth.slowdowns.values()) for seed in results}
    for title, least, most in (("No slowdown", 0, 1), ("Up to 1.2x", 1, 1.2), ("Up to 2x", 1.2, 2)):
        if chosen := [scores for seed, scores in results.items() if least < slowdowns[seed] <= most]:
            print_summary(title, chosen)


if __name__ == "__main__":
    main()
