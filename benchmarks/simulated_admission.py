"""The four policies in the five shipped scenarios, and recovery from wrong estimates. Everything here is simulated.

python -m benchmarks.simulated_admission [--seconds 15] [--seeds 1]
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

from benchmarks.common import verdict
from service.admission.interface import JobSpec, Policy
from service.tools.simulator.results import Tally
from service.tools.simulator.scenario import BelievedTable, Scenario, load_scenario
from service.tools.simulator.scenario_world import world_from
from service.tools.simulator.simulation import Simulation
from service.tools.simulator.world import World

SCENARIOS = Path(__file__).resolve().parents[1] / "scenarios"
GAIN_OVER_TURNS = {"tight": 1.3, "heavy": 1.25, "full": 1.3, "random": 1.3, "loose": 1.3}
WRONG_ESTIMATES = [
    BelievedTable(run=0.7),
    BelievedTable(run=1.3),
    BelievedTable(slowdown=0.7),
    BelievedTable(slowdown=1.3),
]
RECOVERY_S, AFTER_RECOVERY_S = 5, 2


class PolicyFigures(NamedTuple):
    frames_on_time: float  # of the offered
    kept: float  # of the admitted, for the model that fares worse
    gpu_runs_per_s: float  # on time
    gpu_any_runs_per_s: float  # with the late ones


class LateCount(Simulation):
    """Leaves the requests that arrive before `count_from_s` out of the counts."""

    def __init__(self, world: World, count_from_s: float) -> None:
        super().__init__(world)
        self._count_from_s = count_from_s

    def _tally(self, request: JobSpec) -> Tally:
        return super()._tally(request) if request.arrived >= self._count_from_s else Tally()


def measure(world: World, policy: Policy, seeds: int, count_from_s: float = 0.0) -> PolicyFigures:
    world = replace(world, settings=replace(world.settings, policy=policy))
    runs = [LateCount(replace(world, seed=seed), count_from_s).run().models for seed in range(1, seeds + 1)]

    def total(model: str, key: str) -> int:
        return sum(getattr(run[model], key) for run in runs)

    seconds = seeds * (world.seconds - count_from_s)
    return PolicyFigures(
        total("camera", "on_time") / total("camera", "offered"),
        min(total(name, "on_time") / max(1, total(name, "on_time") + total(name, "late")) for name in runs[0]),
        total("flood", "on_time") / seconds,
        (total("flood", "on_time") + total("flood", "late") - total("flood", "dropped")) / seconds,
    )


def compare_policies(name: str, world: World, seeds: int) -> Iterator[tuple[str, bool]]:
    figures = {policy: measure(world, policy, seeds) for policy in get_args(Policy)}
    for policy, each in figures.items():
        print(f"{name:8}{policy:12}{each.frames_on_time:15.2%}{each.kept:17.2%}{each.gpu_runs_per_s:12.0f}", flush=True)
    ours = figures.pop("contention")
    lost = 100 * (max(each.frames_on_time for each in figures.values()) - ours.frames_on_time)
    gain = ours.gpu_runs_per_s / figures["turns"].gpu_any_runs_per_s
    yield f"{name}: {ours.kept:.3%} of admitted requests on time (99.9%)", ours.kept >= 0.999
    yield f"{name}: {lost:.2f} points of frames lost against the best baseline (1)", lost <= 1
    yield f"{name}: {gain:.2f} times the GPU work of turns ({GAIN_OVER_TURNS[name]})", gain >= GAIN_OVER_TURNS[name]
    if name == "loose":
        share = ours.gpu_runs_per_s / figures["fifo"].gpu_any_runs_per_s
        yield f"{name}: {share:.1%} of the GPU work of fifo (98%)", share >= 0.98


def recover(name: str, scenario: Scenario) -> tuple[str, bool]:
    """Refusing everything would keep every promise, so the frames served are also held against true estimates'."""

    def after_recovery(believed: BelievedTable) -> PolicyFigures:
        models = {key: table.model_copy(update={"believed": believed}) for key, table in scenario.models.items()}
        world = world_from(scenario.model_copy(update={"models": models, "seconds": RECOVERY_S + AFTER_RECOVERY_S}))
        return measure(world, "contention", 1, RECOVERY_S)

    right, wrong = after_recovery(BelievedTable()), [after_recovery(believed) for believed in WRONG_ESTIMATES]
    kept = min(each.kept for each in wrong)
    served = min(each.frames_on_time for each in wrong) / right.frames_on_time
    claim = f"{name}: 5 s after estimates 30% wrong, {kept:.1%} on time and {served:.1%} of the frames served (99%)"
    return claim, min(kept, served) >= 0.99


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="simulated, for each run")
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    print(f"Simulated: {arguments.seeds} x {arguments.seconds:g} s for each row. No device ran.")
    print(f"{'':20}{'frames on time':>15}{'admitted on time':>17}{'GPU jobs/s':>12}")
    checks = []
    for name in GAIN_OVER_TURNS:
        scenario = load_scenario(SCENARIOS / f"{name}.toml")
        checks += compare_policies(name, replace(world_from(scenario), seconds=arguments.seconds), arguments.seeds)
        checks.append(recover(name, scenario))
    for claim, met in checks:
        print(f"{verdict(met):7}{claim}")
    return 0 if all(met for _, met in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
