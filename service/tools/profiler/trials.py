"""One set of things running at once: which sets a profile needs, and how one is timed."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from engines.core.errors import AbreastError
from engines.core.tensors import Array
from service.telemetry.heat import Heat
from service.tools.profiler.executors import Executor, Generator, LoadedReplica, RunSpan

SETTLING_SHARE = 0.15  # of a trial, in which clocks and caches adapt and nothing is counted
MOST_FULL_MIXES = 8
_ATTEMPTS = 5


class Timer(Protocol):
    def monotonic(self) -> float: ...
    def sleep(self, seconds: float, /) -> None: ...


class Trial(NamedTuple):
    replicas: tuple[LoadedReplica, ...] = ()  # on different devices
    level: float | None = None  # of the generator
    period_s: float = 0.0
    inputs: int = 1  # of each run

    def __str__(self) -> str:
        names = " + ".join(replica.label for replica in self.replicas)
        if self.level is not None:
            load = f"{self.level:.0%} memory load" if self.level else "the compute-only control"
            return f"{names} beside {load}" if names else load
        if self.inputs > 1:
            return f"{names} in batches of {self.inputs}"
        if self.period_s:
            return f"{names} at {1 / self.period_s:.3g} a second"
        return names if len(self.replicas) > 1 else f"{names} alone"

    @property
    def shortest_s(self) -> float:
        """Long enough to hold a whole run of each model."""
        runs_s = (dict(replica.batch_s).get(self.inputs, replica.run_s) for replica in self.replicas)
        return 3 * max((max(run_s, self.period_s) for run_s in runs_s), default=0.0)


@dataclass
class TrialResult:
    runs: dict[LoadedReplica, Sequence[RunSpan]] = field(default_factory=dict)
    generated_gbps: float = 0.0


class TimedTrial(NamedTuple):
    lengths: dict[LoadedReplica, Array]  # of each run that began and ended while all else in the trial was running
    throttled: bool | None
    heat: Heat  # at its end


def mixes(executors: Sequence[Executor]) -> list[Trial]:
    """Each pair of models on two devices, and a model on every device at once."""
    lanes = [executor.replicas for executor in executors]
    pairs = [pair for two in itertools.combinations(lanes, 2) for pair in itertools.product(*two)]
    full = itertools.islice(itertools.product(*lanes), MOST_FULL_MIXES if len(lanes) > 2 else 0)
    return [Trial(replicas) for replicas in (*pairs, *full)]


class TrialRunner:
    def __init__(
        self,
        executors: Sequence[Executor],
        generator: Generator,
        timer: Timer = time,
        read_heat: Callable[[], Heat] = Heat,
    ) -> None:
        self._read_heat = read_heat
        self._executors = {replica: executor for executor in executors for replica in executor.replicas}
        self._generator = generator
        self._timer = timer

    def time_runs(self, trial: Trial, seconds: float) -> TimedTrial:
        seconds = max(seconds, trial.shortest_s)
        for _ in range(_ATTEMPTS):
            with self._running(trial) as result:
                self._timer.sleep(SETTLING_SHARE * seconds)
                before = self._read_heat()
                opened = self._timer.monotonic()
                self._timer.sleep((1 - SETTLING_SHARE) * seconds)
                closed = self._timer.monotonic()
                heat = self._read_heat()
            lengths = {
                replica: np.array(
                    [run.ended - run.started for run in runs if opened <= run.started < run.ended <= closed]
                )
                for replica, runs in result.runs.items()
            }
            if all(map(len, lengths.values())):
                return TimedTrial(lengths, heat.throttled_since(before), heat)
            seconds *= 3
        raise AbreastError(
            f"No run of {trial} finished in {seconds / 3:.3g} s. Stop other users of the device, and try again."
        )

    def generated_gbps(self, level: float, seconds: float) -> float:
        with self._running(Trial(level=level)) as result:
            self._timer.sleep(seconds)
        return result.generated_gbps

    def meter(self, trial: Trial, seconds: float, read: Callable[[], float | None]) -> tuple[float | None, TrialResult]:
        """The counter over the last third of the time, because it is an average that takes a while to rise."""
        readings = []
        with self._running(trial) as result:
            self._timer.sleep(2 * seconds / 3)
            for _ in range(5):
                self._timer.sleep(seconds / 15)
                readings.append(read())
        known = [reading for reading in readings if reading is not None]
        return (float(np.median(known)) if len(known) > len(readings) / 2 else None), result

    @contextmanager
    def _running(self, trial: Trial) -> Iterator[TrialResult]:
        """After an error the executors are left to their owner, since a faulty one may never answer."""
        result = TrialResult()
        if trial.level is not None:
            self._generator.start(trial.level)
        try:
            for replica in trial.replicas:
                self._executors[replica].start(replica.model, trial.period_s, trial.inputs)
            yield result
            result.runs = {replica: self._executors[replica].stop() for replica in trial.replicas}
        finally:
            if trial.level is not None:
                result.generated_gbps = self._generator.stop()
