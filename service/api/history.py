"""The recent past, for the dashboard: the last runs on the devices, and a summary of each of the last seconds."""

import asyncio
import time
from collections import Counter, defaultdict, deque
from itertools import islice
from typing import Generic, TypedDict, TypeVar

from service.common.percentiles import nearest_rank
from service.runtime.counts import RequestCounts
from service.runtime.records import Outcome, RequestRecord
from service.runtime.runtime import Runtime

KEPT_RUNS = 2048
KEPT_SECONDS = 120
_MOST_LATENCIES = 4096  # of one model in one second; more than one front process answers

Item = TypeVar("Item")

# Model, device, then in microseconds its start, its time on the device and its hold, then whether it was late,
# and its inputs. Each job of a batch is one of these, with the batch's start.
Run = tuple[str, str, int, int, int, bool, int]


class ModelSecond(TypedDict):
    outcomes: dict[Outcome, int]
    refusals: dict[str, int]
    p50_ms: float | None
    p99_ms: float | None
    deadlines_ms: list[float] | None  # the shortest and the longest that its requests had


class Second(TypedDict):
    ended_s: float
    length_s: float
    measured_gbps: float | None
    own_gbps: float
    hottest_c: float | None
    module_w: float | None
    busy: dict[str, float]  # the share of the second, by device
    runs: dict[str, tuple[int, int]]  # by model or segment: how many, and their inputs
    models: dict[str, ModelSecond]


class Ring(Generic[Item]):
    """The newest items, and a count of all there have been, from which a reader goes on."""

    def __init__(self, size: int) -> None:
        self.count = 0
        self._items: deque[Item] = deque(maxlen=size)

    def add(self, item: Item) -> None:
        self.count += 1
        self._items.append(item)

    def since(self, count: int) -> list[Item]:
        return list(islice(reversed(self._items), max(0, self.count - count)))[::-1]


class History:
    """Times count from its creation. A request that never ran leaves no item here, so refusals push nothing out."""

    def __init__(self, runtime: Runtime, request_counts: RequestCounts) -> None:
        self.runs: Ring[Run] = Ring(KEPT_RUNS)
        self.seconds: Ring[Second] = Ring(KEPT_SECONDS)
        self._runtime = runtime
        self._request_counts = request_counts
        self._origin = self._second_began = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._latencies: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_MOST_LATENCIES))
        self._deadlines_s: defaultdict[str, list[float]] = defaultdict(list)
        self._busy_s: dict[str, float] = {}
        self._runs: dict[str, tuple[int, int]] = {}
        self._outcomes_before: defaultdict[str, Counter[Outcome]] = defaultdict(Counter)
        self._refusals_before: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def now_s(self) -> float:
        return time.monotonic() - self._origin

    def follow(self) -> None:
        """Sums up each second from now on. The first request or the first look at the dashboard starts it."""
        if self._timer is None:
            self._begin_second()

    def record(self, record: RequestRecord) -> None:
        if self._timer is None:
            self.follow()
        if record.deadline != record.ended:  # which it is where the request never came as far as admission
            self._deadlines_s[record.model].append(record.deadline - record.arrived)
        late = record.ended > record.deadline
        for job in record.jobs or (record,):
            model, device, started, run_s = job.model, job.device, job.started, job.run_s
            if started is None or run_s is None:
                continue
            start_us = int(1e6 * (started - self._origin))
            self.runs.add((model, device, start_us, int(1e6 * run_s), int(1e6 * job.held_s), late, job.inputs))
            runs, inputs = self._runs.get(model, (0, 0))
            self._runs[model] = runs + (not job.joined), inputs + job.inputs
            if not job.joined:
                self._busy_s[device] = self._busy_s.get(device, 0.0) + run_s
        if record.error is None and record.run_s is not None:
            self._latencies[record.model].append(record.ended - record.arrived)

    def end_second(self) -> None:
        self._runtime.ledger.flush()
        length_s = max(1e-3, time.monotonic() - self._second_began)
        second = Second(
            ended_s=round(self.now_s(), 3),
            length_s=round(length_s, 3),
            measured_gbps=self._runtime.bandwidth.gbps,
            own_gbps=round(self._runtime.scheduler.snapshot().own_gbps, 3),
            hottest_c=max(self._runtime.heat.temperatures_c.values(), default=None),
            module_w=self._runtime.heat.module_w,
            busy={device: round(busy_s / length_s, 3) for device, busy_s in self._busy_s.items()},
            runs=self._runs,
            models={name: self._sum_up(name) for name in self._request_counts.outcomes},
        )
        self.seconds.add(second)
        self._busy_s, self._runs = {}, {}
        self._begin_second()

    def _begin_second(self) -> None:
        self._second_began = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(1, self.end_second)

    def _sum_up(self, name: str) -> ModelSecond:
        latencies = sorted(self._latencies[name])
        self._latencies[name].clear()
        deadlines_s = self._deadlines_s.pop(name, None)
        outcomes = self._request_counts.outcomes[name] - self._outcomes_before[name]
        refusals = self._request_counts.refusals[name] - self._refusals_before[name]
        self._outcomes_before[name].update(outcomes)
        self._refusals_before[name].update(refusals)
        return ModelSecond(
            outcomes=dict(outcomes),
            refusals=dict(refusals),
            p50_ms=_percentile_ms(latencies, 50),
            p99_ms=_percentile_ms(latencies, 99),
            deadlines_ms=[round(1000 * pick(deadlines_s), 3) for pick in (min, max)] if deadlines_s else None,
        )


def _percentile_ms(ordered: list[float], percent: int) -> float | None:
    return round(1000 * nearest_rank(ordered, percent), 2) if ordered else None
