"""The product's profiler and scheduler on devices that one thread polls.

At a millisecond a job, threads that sleep and pass the GIL would add more noise than the effect to be measured.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from service.admission.interface import CostEstimates, JobSpec, Refusal, ScheduledModel, SchedulerSettings
from service.admission.scheduler import Scheduler
from service.tools.profiler.executors import LoadedReplica, RunSpan

Now = Callable[[], float]

FLOOD_DEPTH = 4  # so that a job is always waiting, even behind those granted ahead
FLOOD_RETRY_S = 0.0005


class Work(Protocol):
    """One kind of job on a device that runs its jobs in order."""

    depth: int  # how many may be submitted and not collected

    def submit(self) -> None: ...
    def collect(self) -> bool:
        """Whether the oldest job has ended. Does not wait."""


class RepeatableWork(Work, Protocol):
    runs: int  # that make up one job


class LoadWork(Work, Protocol):
    level: float

    def take_bytes(self) -> int:
        """Read and written since the last call."""


class Poller:
    """The profiler's clock: its sleep keeps the devices busy."""

    def __init__(self, now: Now) -> None:
        self.monotonic = now
        self.running: list[PolledExecutor] = []

    def sleep(self, seconds: float, /) -> None:
        until = self.monotonic() + seconds
        while self.monotonic() < until:
            self.poll()

    def poll(self) -> None:
        for executor in self.running:
            executor.poll()


class PolledExecutor:
    def __init__(self, poller: Poller, work: Work, replicas: Sequence[LoadedReplica] = ()) -> None:
        self.replicas = replicas
        self._poller, self._work = poller, work
        self._runs: list[RunSpan] = []
        self._submitted = 0
        self._period_s = self._next_at = self._started = 0.0

    def start(self, model: str, period_s: float, inputs: int = 1) -> None:
        self._runs, self._period_s, self._next_at = [], period_s, 0.0
        self._poller.running.append(self)
        self.poll()

    def stop(self) -> Sequence[RunSpan]:
        self._next_at = math.inf
        while self._submitted:
            self._poller.poll()
        self._poller.running.remove(self)
        return self._runs

    def poll(self) -> None:
        if self._submitted and self._work.collect():
            self._runs.append(RunSpan(self._started, self._poller.monotonic()))
            self._submitted, self._started = self._submitted - 1, self._runs[-1].ended
        if self._submitted < self._work.depth and (now := self._poller.monotonic()) >= self._next_at:
            if not self._submitted:
                self._started = now
            self._work.submit()
            self._submitted, self._next_at = self._submitted + 1, now + self._period_s


class PolledGenerator:
    def __init__(self, poller: Poller, work: LoadWork, description: str) -> None:
        self.description = description
        self._poller, self._work = poller, work
        self._executor = PolledExecutor(poller, work)

    def start(self, level: float) -> None:
        self._work.level = level
        self._executor.start("", 0.0)

    def stop(self) -> float:
        runs = self._executor.stop()
        return self._work.take_bytes() / (runs[-1].ended - runs[0].started) / 1e9

    def peak_gbps(self, seconds: float) -> float:
        self.start(1.0)
        self._poller.sleep(seconds)
        return self.stop()


@dataclass
class Stream:
    """A model's requests, and what became of them."""

    model: ScheduledModel
    work: RepeatableWork
    gaps: Iterator[float] | None  # None is a flood: it sends whenever fewer than FLOOD_DEPTH are unanswered
    offered: int = 0
    on_time: int = 0
    until: float = math.inf  # a flood's jobs count only if they end by then
    next_at: float = 0.0
    unanswered: int = 0
    granted: deque[int] = field(default_factory=deque)
    submitted: deque[int] = field(default_factory=deque)
    started_at: float = 0.0  # of the first of `submitted`

    def answer(self, latency_s: float, at: float) -> None:
        self.on_time += latency_s <= self.model.deadline_s and (self.gaps is not None or at <= self.until)


class PolledServer:
    """Offers requests and runs what the scheduler grants. Streams come in the order of their priority.

    The devices are looked after between any two calls of the scheduler, and it hears of them afterwards. That is as
    near as one thread comes to the server, where lanes are processes that do not wait for the front. The first
    stream's requests are offered at once, and the others' when there is nothing to grant.
    """

    def __init__(
        self, streams: Sequence[Stream], estimates: CostEstimates, settings: SchedulerSettings, now: Now
    ) -> None:
        self._streams, self._now = streams, now
        self._scheduler = Scheduler([stream.model for stream in streams], estimates, settings, now)
        self._admitted: dict[int, tuple[Stream, float]] = {}
        self._news: deque[Callable[[], None]] = deque()
        self._ids = itertools.count()

    def serve(self, seconds: float) -> None:
        """Sends for this long, and returns when every request has ended."""
        began = self._now()
        until = began + seconds
        for stream in self._streams:
            stream.next_at, stream.until = began, until
        while self._admitted or any(stream.next_at < until for stream in self._streams):
            self._tend()
            if self._news:
                self._news.popleft()()
            elif not self._offer_next(until, self._streams[:1]) and not self._decide():
                self._offer_next(until, self._streams)

    def _offer_next(self, until: float, streams: Sequence[Stream]) -> bool:
        now = self._now()
        for stream in streams:
            if stream.next_at <= now and stream.next_at < until and (stream.gaps or stream.unanswered < FLOOD_DEPTH):
                self._offer(stream, now)
                return True
        return False

    def _offer(self, stream: Stream, now: float) -> None:
        model = stream.model
        id, arrived = next(self._ids), now if stream.gaps is None else stream.next_at
        stream.offered, stream.next_at = stream.offered + 1, arrived + (next(stream.gaps) if stream.gaps else 0.0)
        answer = self._scheduler.offer(JobSpec(id, model.name, arrived, arrived + model.deadline_s, model.priority))
        if isinstance(answer, Refusal):
            stream.next_at += FLOOD_RETRY_S if stream.gaps is None else 0.0
            return
        stream.unanswered += 1
        self._admitted[id] = stream, arrived
        self._scheduler.prepared(id, arrived, 0.0)

    def _decide(self) -> bool:
        """Whether anything was granted."""
        decisions = self._scheduler.decide()
        for id in decisions.drops:
            self._admitted.pop(id)[0].unanswered -= 1
        for id in decisions.grants:
            self._admitted[id][0].granted.append(id)
        return bool(decisions.grants)

    def _tend(self) -> None:
        for stream in self._streams:
            if stream.submitted and stream.work.collect():
                id, at = stream.submitted.popleft(), self._now()
                stream.answer(at - self._admitted.pop(id)[1], at)
                stream.unanswered -= 1
                self._news.append(partial(self._scheduler.finished, id, at, at - stream.started_at))
                self._news.append(partial(self._scheduler.completed, id, at))
                if stream.submitted:
                    self._start(stream, at)
            while stream.granted and len(stream.submitted) < stream.work.depth:
                stream.submitted.append(stream.granted.popleft())
                if len(stream.submitted) == 1:
                    self._start(stream, self._now())
                stream.work.submit()

    def _start(self, stream: Stream, at: float) -> None:
        stream.started_at = at
        self._news.append(partial(self._scheduler.started, stream.submitted[0], at))
