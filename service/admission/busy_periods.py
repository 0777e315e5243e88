"""When a stream that has a rhythm will be busy, and how much delay it can bear then."""

import heapq
import itertools
import math
from dataclasses import dataclass
from typing import Final

from service.admission.demand import Demand
from service.admission.rhythms import Rhythm

_MOST_FORESEEN: Final = 64


@dataclass(slots=True)
class _BusyPeriod:
    start: float
    end: float
    slack_s: float  # the delay that costs it, and those after it, no request


class BusyPeriods:
    """A `harm` is the share of its speed that the stream loses during a run: 1 if that keeps it from its device."""

    def __init__(self, demand: Demand, rhythm: Rhythm, now: float, until: float) -> None:
        self._periods = _foresee(demand, rhythm, now, until)

    def harmless_start(self, at: float, run_s: float, harm: float) -> float:
        """The first moment from `at` on at which a run costs the stream nothing."""
        for period in self._periods:
            if not harm or at + run_s <= period.start + (period.slack_s if harm == 1 else 0.0):
                break
            if harm == 1:
                at = max(at, period.end)
                continue
            end = min(period.end + period.slack_s, period.start + (period.end - period.start) / (1 - harm))
            if min(at + run_s, end) - max(at, period.start) > period.slack_s / harm:
                at = end - period.slack_s / harm
        return at

    def bear(self, at: float, run_s: float, harm: float) -> None:
        """A run uses up slack, and the period that it delays may delay the next."""
        end, pushed_to = at + run_s, -math.inf
        for period in self._periods:
            if not harm or period.start >= max(end, pushed_to):
                break
            if period.end <= at:
                continue
            delay_s = max(period.start, pushed_to, end if harm == 1 else -math.inf) - period.start
            period.start += delay_s
            if harm < 1:
                since = max(at, period.start)
                delay_s += harm * max(0.0, min(end - since, (period.end + delay_s - since) / (1 - harm)))
            period.end = pushed_to = period.end + delay_s
            period.slack_s = max(0.0, period.slack_s - delay_s)

    def forget_before(self, at: float) -> None:
        while self._periods and self._periods[0].end <= at:
            del self._periods[0]


def _foresee(demand: Demand, rhythm: Rhythm, now: float, until: float) -> list[_BusyPeriod]:
    coming, jitter_s, run_s = rhythm.sources[:], rhythm.jitter_s, demand.interval_s * demand.servers
    free_at = demand.free_at(now)
    periods = [_BusyPeriod(now, max(free_at), math.inf)] if max(free_at) > now else []
    heapq.heapify(free_at)
    for _ in range(_MOST_FORESEEN):
        at, period_s = coming[0]
        heapq.heapreplace(coming, (at + period_s, period_s))
        ready = max(now, at) + demand.lead_s
        if ready > until and (not periods or ready > periods[-1].end):
            break
        start = max(ready, free_at[0])
        if start - ready > demand.slack_s:
            continue
        heapq.heapreplace(free_at, start + run_s)
        slack_s = max(0.0, demand.slack_s - demand.margin_s - (start - ready))
        if periods and start - jitter_s < periods[-1].end:
            last = periods[-1]
            last.end, last.slack_s = max(last.end, start + run_s + jitter_s), min(last.slack_s, slack_s)
        else:
            periods.append(_BusyPeriod(start - jitter_s, start + run_s + jitter_s, slack_s))
    for later, earlier in itertools.pairwise(reversed(periods)):
        earlier.slack_s = min(earlier.slack_s, later.slack_s + later.start - earlier.end)
    return periods
