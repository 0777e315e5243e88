"""How much bandwidth each model draws and how much there is: by the counter where there is one, else by estimate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from service.models.profiles import Batch, Peak, RunTimes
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
    full_batches: Mapping[LoadedReplica, float] = field(default_factory=dict)  # as `demands`, of the largest batch


def metered_trials(executors: Sequence[Executor]) -> int:
    return 3 + sum(1 + bool(replica.batch_s) for executor in executors for replica in executor.replicas)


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
    demands: dict[LoadedReplica, float] = {}
    full_batches: dict[LoadedReplica, float] = {}
    for replica in (replica for executor in executors for replica in executor.replicas):
        for inputs in (1, *(size for size, _ in replica.batch_s[-1:])):
            gbps, runs, _ = meter(Trial((replica,), inputs=inputs))
            if gbps is not None and gbps > idle and runs[replica]:
                (demands if inputs == 1 else full_batches)[replica] = (gbps - idle) / _busy_share(runs[replica])
    heaviest = tuple(max(executor.replicas, key=lambda replica: demands.get(replica, 0)) for executor in executors)
    highest = max(loaded, meter(Trial(heaviest, level=1.0))[0] or 0.0)
    asked = loaded + sum(demands.get(replica, 0) for replica in heaviest)
    return Metered(demands, (loaded - idle) / generated, highest, highest < SATURATED_BELOW * asked, full_batches)


def describe_batches(
    replica: LoadedReplica, timings: Mapping[int, RunTimes], metered: Metered, peak: Peak
) -> Iterator[Batch]:
    """`timings` is by size, with the single run's. A run moves the weights, and more for each input."""
    mean_ms, most = {size: timing.mean_ms.value for size, timing in timings.items()}, max(timings)
    is_counted = replica in metered.demands and replica in metered.full_batches
    single = metered.demands[replica] * mean_ms[1] * 1e6 if replica in metered.demands else replica.traffic_bytes
    if is_counted:
        each_further = (metered.full_batches[replica] * mean_ms[most] * 1e6 - single) / (most - 1)
    else:
        each_further = single * max(0.0, 1 - replica.weight_bytes / max(replica.traffic_bytes, 1))
    for size in sorted(timings)[1:]:
        gbps = (single + (size - 1) * each_further) / mean_ms[size] / 1e6
        yield Batch(
            inputs=size,
            timing=timings[size],
            demand_gbps=rounded(gbps if is_counted else min(gbps, peak.gbps)),
            demand_source="estimate" if not is_counted else "counter" if size == most else "interpolated",
        )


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
