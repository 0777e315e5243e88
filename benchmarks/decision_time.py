"""The time that the scheduler takes for a decision, timed inside simulations so that its state is a real one.

python -m benchmarks.decision_time
"""

import argparse
import platform
import statistics
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.common import verdict
from service.admission.interface import Admission, Decisions, JobSpec, Refusal, StageJob
from service.admission.scheduler import Scheduler
from service.common.percentiles import nearest_rank
from service.tools.simulator.scenario import load_scenario
from service.tools.simulator.scenario_world import world_from
from service.tools.simulator.simulation import simulate
from service.tools.simulator.world import Arrivals, World

SCENARIOS = Path(__file__).resolve().parents[1] / "scenarios"
TARGET_US = 100


def time_decisions(world: World) -> tuple[dict[str, list[float]], float]:
    """Microseconds of this thread's CPU time for each call, by kind, and the mean number of jobs in the lanes."""
    times: dict[str, list[float]] = defaultdict(list)
    depths: list[int] = []

    class Timed:
        def __init__(self, *arguments: Any) -> None:
            self._scheduler = Scheduler(*arguments)  # compiled, it can have no subclass
            self.previous: Decisions | None = None

        def __getattr__(self, name: str) -> Any:
            return getattr(self._scheduler, name)

        def offer(self, request: JobSpec) -> Admission | Refusal:
            began = time.thread_time_ns()
            answer = self._scheduler.offer(request)
            times["refuse" if isinstance(answer, Refusal) else "admit"].append((time.thread_time_ns() - began) / 1e3)
            if request.id % 64 == 0:
                depths.append(sum(lane.queue_depth for lane in self.snapshot().lanes))
            return answer

        def release(self, *arguments: Any) -> list[StageJob] | Refusal:
            began = time.thread_time_ns()
            jobs = self._scheduler.release(*arguments)
            times["release"].append((time.thread_time_ns() - began) / 1e3)
            return jobs

        def decide(self) -> Decisions:
            began = time.thread_time_ns()
            decisions = self._scheduler.decide()
            spent = (time.thread_time_ns() - began) / 1e3
            if decisions != self.previous:  # a call that changes nothing is cheap, and would flatter the figures
                times["dispatch"].append(spent)
            self.previous = Decisions([], [], decisions.wake_at)
            return decisions

    with patch("service.tools.simulator.simulation.Scheduler", Timed):
        outcome = simulate(world)
    assert all(model.on_time for model in outcome.models.values()), "a scheduler that serves nothing is no measure"
    return times, statistics.fmean(depths)


def both_flooded(world: World, depth: int) -> World:
    """Equal priorities on two full lanes: every queued job takes part in each forecast."""
    return replace(
        world,
        models=[replace(model, priority=1, deadline_s=10.0) for model in world.models],
        arrivals=dict.fromkeys(world.arrivals, Arrivals("poisson", 800)),
        settings=replace(world.settings, max_queue=depth),
    )


def pipeline_alone(world: World, per_second: float, deadline_s: float) -> World:
    """On devices ten times as fast."""
    solo = {
        replica: replace(cost, run_s=cost.run_s / 10, prepare_s=cost.prepare_s / 10, crop_s=cost.each_crop_s / 10)
        for replica, cost in world.truth.solo.items()
    }
    return replace(
        world,
        truth=replace(world.truth, solo=solo),
        estimates=replace(world.truth, solo=solo),
        models=[replace(model, deadline_s=1.0) for model in world.models],
        staged=[replace(route, deadline_s=deadline_s) for route in world.staged],
        arrivals={"vehicles": Arrivals("poisson", per_second)},
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="simulated, for each case")
    seconds = parser.parse_args().seconds
    usual = {
        name: replace(world_from(load_scenario(SCENARIOS / f"{name}.toml")), seconds=seconds)
        for name in ("tight", "heavy", "full", "random", "loose")
    }
    usual["two lanes of 4"] = both_flooded(usual["loose"], 4)
    deep = {f"two lanes of {depth}": both_flooded(usual["loose"], depth) for depth in (40, 256)}
    pipeline = replace(world_from(load_scenario(SCENARIOS / "pipeline.toml")), seconds=seconds)
    staged = {
        "pipeline": pipeline,
        "1,500/s, ample": pipeline_alone(pipeline, 1500, 1.0),
        "4,000/s, overload": pipeline_alone(pipeline, 4000, 0.01),
    }

    print(
        f"CPU time on {platform.machine()}, Python {platform.python_version()}; microseconds, median / 99th percentile"
    )
    print(f"{'case':18}{'jobs':>6}{'admit':>14}{'refuse':>14}{'dispatch':>14}{'release':>14}")
    worst = {}
    for name, world in {**usual, **deep, **staged}.items():
        times, depth = time_decisions(world)
        cells = [
            f"{statistics.median(times[kind]):.0f} / {nearest_rank(sorted(times[kind]), 99):.0f}"
            if kind in times
            else "-"
            for kind in ("admit", "refuse", "dispatch", "release")
        ]
        print(f"{name:18}{depth:6.0f}" + "".join(f"{cell:>14}" for cell in cells))
        worst[name] = max(statistics.median(each) for each in times.values())
    slowest = max(worst[name] for name in usual)
    growth = worst["two lanes of 40"] / worst["two lanes of 4"]
    checks = {
        f"the slowest median at usual lengths is {slowest:.0f} us (under {TARGET_US})": slowest < TARGET_US,
        f"ten times the queue costs {growth:.1f} times as much (at most 10)": growth <= 10,
    }
    for claim, met in checks.items():
        print(f"{verdict(met):7}{claim}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
