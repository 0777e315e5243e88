"""Measures each model alone, beside the others and beside outside load."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone

from engines.core.tensors import Array
from service.common.progress import ShareProgress
from service.models.profiles import Peak, Profile, ReplicaProfile, Slowed, Together, UnderLoad
from service.telemetry.board import Board
from service.tools.profiler import intervals
from service.tools.profiler.demand import Metered, meter_demand, metered_trials, sustainable_peak
from service.tools.profiler.executors import Executor, Generator, LoadedReplica
from service.tools.profiler.intervals import rounded
from service.tools.profiler.trials import Timer, Trial, TrialRunner, mixes

DEFAULT_RATE = 30.0  # a camera's
GENERATOR_SHARE = 0.25  # of a trial's time, for the generator alone at each level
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
    progress: ShareProgress = lambda done, doing: None,
    timer: Timer = time,
) -> Profile:
    """`counter` gives the GB/s of all memory traffic, or None."""
    began = timer.monotonic()
    runner = TrialRunner(executors, generator, timer)
    replicas = [replica for executor in executors for replica in executor.replicas]

    def announce(trial: Trial, least_done: float = 0.0) -> None:
        progress(least_done, str(trial))

    metered = Metered()
    if counter is not None:
        hold_s = min(METER_HOLD_S, METER_SHARE * method.seconds / metered_trials(executors))
        metered = meter_demand(runner, executors, counter, hold_s, announce)

    paced = {replica: Trial((replica,), period_s=_period_s(replica, method)) for replica in replicas}
    trials = [Trial((replica,), level) for replica in replicas for level in (None, 0.0, *method.levels)]
    trials += [*paced.values(), *mixes(executors)]
    shares = len(trials) + GENERATOR_SHARE * (len(method.levels) + 1)
    trial_s = max(method.seconds - (timer.monotonic() - began), method.seconds / 2) / (method.repeats * shares)

    times: dict[tuple[Trial, LoadedReplica], list[Array]] = defaultdict(list)
    generated: dict[float, list[float]] = defaultdict(list)
    peaks = []
    order = random.Random(0)  # shuffled in each repeat, so that no trial always follows the same one
    for repeat in range(method.repeats):
        for done, trial in enumerate(order.sample(trials, len(trials))):
            announce(trial, (repeat + done / shares) / method.repeats)
            for replica, lengths in runner.time_runs(trial, trial_s).items():
                times[trial, replica].append(lengths)
        for level in method.levels:
            generated[level].append(runner.generated_gbps(level, GENERATOR_SHARE * trial_s))
        peaks.append(generator.peak_gbps(GENERATOR_SHARE * trial_s))

    def slowed(trial: Trial, replica: LoadedReplica) -> Slowed:
        repeats, alone = times[trial, replica], times[Trial((replica,)), replica]
        return Slowed(
            victim=replica.label, timing=intervals.timing(repeats), slowdown=intervals.slowdown(repeats, alone)
        )

    peak = sustainable_peak(board, metered, statistics.median(peaks))
    profile = Profile(
        created=datetime.now(timezone.utc),
        seconds=round(timer.monotonic() - began, 1),
        repeats=method.repeats,
        board=board,
        generator=generator.description,
        peak=peak,
        replicas=tuple(_replica(replica, paced[replica], times, metered, peak) for replica in replicas),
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
                outside_gbps=rounded(statistics.median(generated[level]) * metered.generator_scale),
            )
            for replica in replicas
            for level in method.levels
        ),
        controls=tuple(slowed(Trial((replica,), 0.0), replica) for replica in replicas),
    )
    progress(1.0, "done")
    return profile.model_copy(update={"notes": tuple(_caveats(profile))})


def _period_s(replica: LoadedReplica, method: Method) -> float:
    """A rate that the model cannot hold would only repeat the trial of back to back."""
    if replica.model in method.rates:
        return max(1 / method.rates[replica.model], replica.run_s)
    return max(1 / DEFAULT_RATE, 2 * replica.run_s)


def _replica(
    replica: LoadedReplica,
    paced: Trial,
    times: Mapping[tuple[Trial, LoadedReplica], list[Array]],
    metered: Metered,
    peak: Peak,
) -> ReplicaProfile:
    alone = intervals.timing(times[Trial((replica,)), replica])
    estimate_gbps = min(replica.traffic_bytes / alone.mean_ms.value / 1e6, peak.gbps)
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
        paced=intervals.timing(times[paced, replica]),
        rate_per_s=rounded(1 / paced.period_s),
        prepare_ms=rounded(1000 * replica.prepare_s),
        finish_ms=rounded(1000 * replica.finish_s),
        megapixels=replica.megapixels,
        host_bytes=replica.host_bytes,
        demand_gbps=rounded(metered.demands.get(replica, estimate_gbps)),
        demand_source="counter" if replica in metered.demands else "estimate",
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
    if any(entry.slowdown.is_wide for entry in (*profile.together, *profile.loads, *profile.controls)):
        notes.append("Some intervals are wider than 20%. Stop other programs, or raise --seconds.")
    if few := [entry.label for entry in replicas if entry.alone.runs < FEW_RUNS]:
        notes.append(f"With under {FEW_RUNS} runs a trial, the p99 of {', '.join(few)} is little more than a maximum.")
    return notes
