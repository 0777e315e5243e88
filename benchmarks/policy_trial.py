"""The policies and a fixed schedule of time slices, on two real devices that share a memory."""

import itertools
import random
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.polled_lanes import Now, PolledServer, RepeatableWork, Stream
from service.admission.interface import POLICIES, CostEstimates, Replica, ScheduledModel, SchedulerSettings

SLICES = "slices"
CONTESTANTS = (*POLICIES, SLICES)
FLOOD_DEADLINE_S = 1.0
SLICE_MARGIN = 1.03  # of a run, for its jitter


class Scenario(NamedTuple):
    """A job is the same run several times over, queued at once, so that it is as long as a job on an Orin."""

    name: str
    frame_runs: int  # of about 1.1 ms
    flood_runs: int  # of about 0.54 ms
    period: float  # in a frame's solo times, like the deadline
    deadline: float
    poisson: bool = False


SCENARIOS = (
    Scenario("tight", 4, 8, 2.5, 1.25),
    Scenario("some slack", 8, 8, 2.5, 1.6),
    Scenario("long jobs", 8, 55, 3.6, 1.6),
    Scenario("long frames", 26, 20, 2.2, 1.6),
    Scenario("loose", 8, 20, 2.5, 3.0),
    Scenario("random", 4, 8, 2.5, 4.0, poisson=True),
)


class Device(NamedTuple):
    replica: Replica
    work: RepeatableWork


@dataclass
class Outcome:
    frames: int
    on_time_share: float  # of all repeats' frames
    flood_per_s: list[float]  # on time, in each repeat


@dataclass
class Comparison:
    scenario: str
    frame_ms: float
    flood_ms: float
    deadline_ms: float
    frames_per_s: float
    outcomes: dict[str, Outcome]  # by contestant

    @property
    def divisible_per_s(self) -> float:
        """The flood's rate if its jobs could be cut up to fill every moment that no frame needs."""
        return (1000 - self.frames_per_s * self.frame_ms) / self.flood_ms

    @property
    def rival(self) -> str | None:
        """The baseline that gives the flood most, of those that keep the frames within a point of `contention`."""
        least = self.outcomes["contention"].on_time_share - 0.01
        rivals = [name for name, each in self.outcomes.items() if name != "contention" and each.on_time_share >= least]
        return max(rivals, key=self.flood_per_s, default=None)

    def flood_per_s(self, contestant: str) -> float:
        return statistics.median(self.outcomes[contestant].flood_per_s)


def compare(
    scenario: Scenario, devices: tuple[Device, Device], profiled: CostEstimates, now: Now, seconds: float, repeats: int
) -> Comparison:
    """Each contestant runs for `seconds` in each of the interleaved repeats, and starts from the profile alone."""
    frame, flood = devices
    frame.work.runs, flood.work.runs = scenario.frame_runs, scenario.flood_runs
    frame_s, flood_s = (statistics.median(_run(device.work, now) for _ in range(9)) for device in devices)
    times = {frame.replica: frame_s, flood.replica: flood_s}
    estimates = replace(profiled, solo={key: replace(cost, run_s=times[key]) for key, cost in profiled.solo.items()})
    frame_model = ScheduledModel(frame.replica.model, (frame.replica.device,), scenario.deadline * frame_s, priority=1)
    flood_model = ScheduledModel(flood.replica.model, (flood.replica.device,), FLOOD_DEADLINE_S, priority=2)
    period_s = scenario.period * frame_s
    played: dict[str, list[tuple[Stream, Stream]]] = {contestant: [] for contestant in CONTESTANTS}
    for repeat, contestant in itertools.product(range(repeats), CONTESTANTS):
        gaps = _poisson(period_s, repeat) if scenario.poisson else itertools.repeat(period_s)
        streams = Stream(frame_model, frame.work, gaps), Stream(flood_model, flood.work, None)
        policy = next((policy for policy in POLICIES if policy == contestant), None)
        if policy is None:
            _serve_in_slices(*streams, frame_s, flood_s, now, seconds)
        else:
            PolledServer(streams, estimates, SchedulerSettings(policy, grant_ahead=True), now).serve(seconds)
        played[contestant].append(streams)
    outcomes = {contestant: _outcome(streams, seconds) for contestant, streams in played.items()}
    return Comparison(scenario.name, 1e3 * frame_s, 1e3 * flood_s, 1e3 * frame_model.deadline_s, 1 / period_s, outcomes)


def _poisson(mean_s: float, seed: int) -> Iterator[float]:
    chance = random.Random(seed)
    return (chance.expovariate(1 / mean_s) for _ in itertools.count())


def _run(work: RepeatableWork, now: Now) -> float:
    began = now()
    work.submit()
    while not work.collect():
        pass
    return now() - began


def _serve_in_slices(frames: Stream, flood: Stream, frame_s: float, flood_s: float, now: Now, seconds: float) -> None:
    """One device at a time, with no scheduler. It knows when each frame will come, and delays it as far as it may."""
    assert frames.gaps is not None
    arrivals = [now()]
    until = flood.until = arrivals[0] + seconds
    while (at := arrivals[-1] + next(frames.gaps)) < until:
        arrivals.append(at)
    last_starts, latest = [], float("inf")
    for at in reversed(arrivals):
        latest = min(latest, at + frames.model.deadline_s) - SLICE_MARGIN * frame_s
        last_starts.append(latest)
    frames.offered = len(arrivals)
    for at, last_start in zip(arrivals, reversed(last_starts), strict=True):
        while now() < at:
            if now() + SLICE_MARGIN * flood_s <= last_start:
                flood.answer(_run(flood.work, now), now())
        if now() + frame_s <= at + frames.model.deadline_s:
            _run(frames.work, now)
            frames.answer(now() - at, now())
    while now() < until:
        flood.answer(_run(flood.work, now), now())


def _outcome(played: list[tuple[Stream, Stream]], seconds: float) -> Outcome:
    offered = sum(frames.offered for frames, _ in played)
    on_time = sum(frames.on_time for frames, _ in played)
    return Outcome(offered, on_time / offered, [flood.on_time / seconds for _, flood in played])


def print_comparison(comparison: Comparison) -> None:
    print(
        f"\n{comparison.scenario}: frames of {comparison.frame_ms:.1f} ms, {comparison.frames_per_s:.0f} a second, "
        f"due in {comparison.deadline_ms:.1f} ms; jobs of {comparison.flood_ms:.1f} ms"
    )
    print("            frames  on time  jobs a second: median, least, most")
    for name, outcome in comparison.outcomes.items():
        rates = comparison.flood_per_s(name), min(outcome.flood_per_s), max(outcome.flood_per_s)
        print(f"{name:11} {outcome.frames:6} {outcome.on_time_share:8.2%}" + "".join(f"{rate:8.1f}" for rate in rates))
    print(f"turns with jobs that can be cut up would give {comparison.divisible_per_s:.1f} (calculated)")
    if (rival := comparison.rival) is not None and comparison.flood_per_s(rival):
        print(f"contention gives {comparison.flood_per_s('contention') / comparison.flood_per_s(rival):.2f}x {rival}")
