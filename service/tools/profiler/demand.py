"""How much bandwidth each model draws and how much there is: by the counter where there is one, else by estimate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from service.models.profiles import Peak
from service.telemetry.board import Board
from service.tools.profiler.executors import Executor, LoadedReplica, RunSpan
from service.tools.profiler.intervals import rounded
from service.tools.profiler.trials import Trial, TrialRunner

# Memory counts as full once everything together moves this much less than the parts did alone.
SATURATED_BELOW = 0.85


@dataclass(frozen=True)
class Metered:
    """Empty where the counter gave nothing."""

    demands: Mapping[LoadedReplica, float] = field(default_factory=dict)  # GB/s while on the device
    generator_scale: float = 1.0  # counted GB/s for each that the generator reports: a write may cost a read too
    highest_gbps: float | None = None
    saturated: bool = False


def metered_trials(executors: Sequence[Executor]) -> int:
    return 3 + sum(len(executor.replicas) for executor in executors)


def meter_demand(
    runner: TrialRunner,
    executors: Sequence[Executor],
    read: Callable[[], float | None],
    seconds: float,
    announce: Callable[[Trial], None],
) -> Metered:
    def meter(trial: Trial) -> tuple[float | None, Mapping[LoadedReplica, Sequence[RunSpan]], float]:
        announce(trial)
        gbps, result = runner.meter(trial, max(seconds, trial.shortest_s), read)
        return gbps, result.runs, result.generated_gbps

    loaded, _, generated = meter(Trial(level=1.0))
    if loaded is None:
        return Metered()
    idle = meter(Trial(level=0.0))[0] or 0.0  # a counter that works reads under its resolution here
    if loaded - idle < generated / 4:  # it does not follow a load that is known to be there
        return Metered()
    demands = {}
    for replica in (replica for executor in executors for replica in executor.replicas):
        gbps, runs, _ = meter(Trial((replica,)))
        if gbps is not None and gbps > idle and runs[replica]:
            demands[replica] = (gbps - idle) / _busy_share(runs[replica])
    heaviest = tuple(max(executor.replicas, key=lambda replica: demands.get(replica, 0)) for executor in executors)
    highest = max(loaded, meter(Trial(heaviest, level=1.0))[0] or 0.0)
    asked = loaded + sum(demands.get(replica, 0) for replica in heaviest)
    return Metered(demands, (loaded - idle) / generated, highest, highest < SATURATED_BELOW * asked)


def sustainable_peak(board: Board, metered: Metered, generated_gbps: float) -> Peak:
    """A Jetson's CPU cannot fill its memory, so a figure under the assumed one counts only if memory was full."""
    peak = Peak(gbps=rounded(generated_gbps * metered.generator_scale), source="generator")
    if metered.highest_gbps is not None:
        peak = Peak(gbps=rounded(max(peak.gbps, metered.highest_gbps)), source="counter")
    if board.is_jetson and not metered.saturated and peak.gbps < board.assumed_peak_gbps():
        return Peak(gbps=rounded(board.assumed_peak_gbps()), source="assumed")
    return peak


def _busy_share(runs: Sequence[RunSpan]) -> float:
    return sum(run.ended - run.started for run in runs) / (runs[-1].ended - runs[0].started)
