"""Measures each model alone, beside the others and beside outside load."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone

from service.common.progress import ShareProgress
from service.models.profiles import Interval, Peak, Profile, ReplicaProfile, RunTimes, Slowed, Together, UnderLoad
from service.telemetry.board import Board
from service.telemetry.heat import Heat
from service.tools.profiler import intervals
from service.tools.profiler.demand import Metered, describe_batches, meter_demand, metered_trials, sustainable_peak
from service.tools.profiler.energy import PowerReadings, meter_power
from service.tools.profiler.executors import Executor, Generator, LoadedReplica
from service.tools.profiler.intervals import rounded
from service.tools.profiler.trials import TimedTrial, Timer, Trial, TrialRunner, mixes

DEFAULT_RATE = 30.0  # a camera's
GENERATOR_SHARE = 0.25  # of a trial's time, for the generator alone at each level
BATCH_SHARE = 0.25  # likewise for each size of batch, which needs no slowdown
METER_SHARE, METER_HOLD_S = 0.25, 2.5  # the counter's part of the whole time, and what it needs for each reading
FEW_RUNS = 100


@dataclass(frozen=True)
class Method:
    seconds: float = 90.0
    repeats: int = 6  # at least 2
    levels: tuple[float, ...] = (0.25, 0.5, 0.75, 1.0)
    rates: Mapping[str, float] = field(default_factory=dict)  # requests a second, by model


def measure_profile(
    executors: Sequence[Executor],
    generator: Generator,
    board: Board,
    method: Method,
    *,
    counter: Callable[[], float | None] | None = None,
    read_heat: Callable[[], Heat] = Heat,
    progress: ShareProgress = lambda done, doing: None,
    timer: Timer = time,
) -> Profile:
    """`counter` gives the GB/s of all memory traffic, or None."""
    began = timer.monotonic()
    runner = TrialRunner(executors, generator, timer, read_heat)
    replicas = [replica for executor in executors for replica in executor.replicas]

    def announce(trial: Trial, least_done: float = 0.0) -> None:
        progress(least_done, str(trial))

    power = PowerReadings()
    if read_heat().module_w is not None:  # first, while the idle module is still cool and its clocks are low
        hold_s = min(METER_HOLD_S, METER_SHARE * method.seconds / (1 + len(replicas)))
        power = meter_power(runner, replicas, lambda: read_heat().module_w, hold_s, announce)
    metered = Metered()
    if counter is not None:
        hold_s = min(METER_HOLD_S, METER_SHARE * method.seconds / metered_trials(executors))
        metered = meter_demand(runner, executors, counter, hold_s, announce)

    paced = {replica: Trial((replica,), period_s=_period_s(replica, method)) for replica in replicas}
    trials = [Trial((replica,), level) for replica in replicas for level in (None, 0.0, *method.levels)]
    trials += [*paced.values(), *mixes(executors)]
    batches = [Trial((replica,), inputs=size) for replica in replicas for size, _ in replica.batch_s]
    shares = len(trials) + BATCH_SHARE * len(batches) + GENERATOR_SHARE * (len(method.levels) + 1)
    trial_s = max(method.seconds - (timer.monotonic() - began), method.seconds / 2) / (method.repeats * shares)

    timed: dict[Trial, list[TimedTrial]] = defaultdict(list)
    generated: dict[float, list[float]] = defaultdict(list)
    peaks = []
    order = random.Random(0)  # shuffled in each repeat, so that no trial always follows the same one
    for repeat in range(method.repeats):
        for done, trial in enumerate(order.sample(trials, len(trials))):
            announce(trial, (repeat + done / shares) / method.repeats)
            timed[trial].append(runner.time_runs(trial, trial_s))
        for done, trial in enumerate(order.sample(batches, len(batches))):
            announce(trial, (repeat + (len(trials) + BATCH_SHARE * done) / shares) / method.repeats)
            timed[trial].append(runner.time_runs(trial, BATCH_SHARE * trial_s))
        for level in method.levels:
            generated[level].append(runner.generated_gbps(level, GENERATOR_SHARE * trial_s))
        peaks.append(generator.peak_gbps(GENERATOR_SHARE * trial_s))

    def slowed(trial: Trial, replica: LoadedReplica) -> Slowed:
        return _slowed(replica, timed[trial], timed[Trial((replica,))])

    outside_gbps = {
        level: rounded(statistics.median(generated[level]) * metered.generator_scale) for level in generated
    }
    # Chance can put a load above the peak's own trial, and what was sustained is sustainable.
    peak = sustainable_peak(board, metered, max(map(statistics.median, (peaks, *generated.values()))))
    temperatures = [
        degrees for repeats in timed.values() for each in repeats for degrees in each.heat.temperatures_c.values()
    ]
    profile = Profile(
        created=datetime.now(timezone.utc),
        seconds=round(timer.monotonic() - began, 1),
        repeats=method.repeats,
        board=board,
        generator=generator.description,
        peak=peak,
        replicas=tuple(_replica(replica, paced[replica], timed, metered, power, peak) for replica in replicas),
        together=tuple(
            Together(
                **dict(slowed(trial, replica)),
                beside=tuple(other.label for other in trial.replicas if other != replica),
            )
            for trial in mixes(executors)
            for replica in trial.replicas
        ),
        loads=tuple(
            UnderLoad(
                **dict(slowed(Trial((replica,), level), replica)),
                outside_gbps=outside_gbps[level],
            )
            for replica in replicas
            for level in method.levels
        ),
        controls=tuple(slowed(Trial((replica,), 0.0), replica) for replica in replicas),
        idle_w=power.idle_w,
        hottest_c=max(temperatures, default=None),
    )
    progress(1.0, "done")
    return profile.model_copy(update={"notes": tuple(_caveats(profile))})


def _period_s(replica: LoadedReplica, method: Method) -> float:
    """A rate that the model cannot hold would only repeat the trial of back to back."""
    if rate := method.rates.get(replica.segment_of or replica.model):
        return max(1 / rate, replica.run_s)
    return max(1 / DEFAULT_RATE, 2 * replica.run_s)


def _timing(replica: LoadedReplica, repeats: Sequence[TimedTrial]) -> RunTimes:
    return intervals.timing([each.lengths[replica] for each in repeats], [each.throttled for each in repeats])


def _slowed(replica: LoadedReplica, beside: Sequence[TimedTrial], alone: Sequence[TimedTrial]) -> Slowed:
    def slowdown(pairs: Sequence[tuple[TimedTrial, TimedTrial]]) -> Interval:
        return intervals.slowdown(*([pair[side].lengths[replica] for pair in pairs] for side in (0, 1)))

    pairs = list(zip(beside, alone, strict=True))
    cool = [pair for pair in pairs if not any(each.throttled for each in pair)]
    return Slowed(
        victim=replica.label,
        timing=_timing(replica, beside),
        slowdown=slowdown(pairs),
        unthrottled=slowdown(cool) if 2 <= len(cool) < len(pairs) else None,
    )


def _replica(
    replica: LoadedReplica,
    paced: Trial,
    timed: Mapping[Trial, list[TimedTrial]],
    metered: Metered,
    power: PowerReadings,
    peak: Peak,
) -> ReplicaProfile:
    alone = _timing(replica, timed[Trial((replica,))])
    estimate_gbps = min(replica.traffic_bytes / alone.mean_ms.value / 1e6, peak.gbps)
    batches = {size: _timing(replica, timed[Trial((replica,), inputs=size)]) for size, _ in replica.batch_s}
    return ReplicaProfile(
        model=replica.model,
        device=replica.device,
        hardware=replica.hardware,
        stand_in=replica.stand_in,
        engine_key=replica.engine_key,
        precision=replica.precision,
        deadline_ms=rounded(replica.deadline_ms),
        priority=replica.priority,
        alone=alone,
        paced=_timing(replica, timed[paced]),
        rate_per_s=rounded(1 / paced.period_s),
        prepare_ms=rounded(1000 * replica.prepare_s),
        finish_ms=rounded(1000 * replica.finish_s),
        megapixels=replica.megapixels,
        host_bytes=replica.host_bytes,
        demand_gbps=rounded(metered.demands.get(replica, estimate_gbps)),
        demand_source="counter" if replica in metered.demands else "estimate",
        power_w=power.power_w.get(replica),
        energy_mj=power.energy_mj.get(replica),
        crop_ms=None if replica.crop_s is None else rounded(1000 * replica.crop_s),
        frame_ms=tuple((megapixels, rounded(1000 * seconds)) for megapixels, seconds in replica.frame_s),
        batches=tuple(describe_batches(replica, {1: alone, **batches}, metered, peak)),
        segment_of=replica.segment_of,
    )


def _caveats(profile: Profile) -> list[str]:
    replicas, board = profile.replicas, profile.board
    notes = [
        f"{entry.label} ran on {entry.hardware}: its timings say nothing about the real device."
        for entry in replicas
        if entry.stand_in
    ]
    if any(entry.demand_source == "estimate" for entry in replicas):
        remedy = " Profile as root, or beside `abreast counters`, to measure it." if board.is_jetson else ""
        notes.append(f"Demand with no counter reading is an estimate: the graph's traffic over its run time.{remedy}")
    if profile.peak.source == "assumed":
        notes.append("The load here did not fill the memory, so the peak is an assumed share of the theoretical one.")
    if governed := [name for name, clock in (("memory", board.emc), ("GPU", board.gpu)) if clock.locked is False]:
        notes.append(
            f"The {' and '.join(governed)} frequency followed the load, so a co-runner can even speed a model up. "
            "`sudo jetson_clocks` locks it."
        )
    if profile.was_throttled:
        notes.append("Heat or current lowered a clock in some trials, which slows a model as contention does.")
    if any(entry.slowdown.is_wide for entry in (*profile.together, *profile.loads, *profile.controls)):
        notes.append("Some intervals are wider than 20%. Stop other programs, or raise --seconds.")
    if few := [entry.label for entry in replicas if entry.alone.runs < FEW_RUNS]:
        notes.append(f"With under {FEW_RUNS} runs a trial, the p99 of {', '.join(few)} is little more than a maximum.")
    return notes
