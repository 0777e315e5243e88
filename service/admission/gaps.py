"""The gaps between the coming requests of a stream that has a rhythm."""

import heapq
import itertools
import math
from dataclasses import dataclass

from service.admission.demand import Demand
from service.admission.streams import Rhythm

_MOST_FORESEEN = 64


@dataclass(slots=True)
class _BusyPeriod:
    start: float
    end: float
    slack_s: float  # the delay that costs it, and those after it, no request


def harmless_start(
    demand: Demand, rhythm: Rhythm, harm: float, run_s: float, at: float, now: float, follows_s: float
) -> float:
    """The first moment from `at` on at which a run costs the stream nothing. It looks one period ahead."""
    if harm == 0:
        return at
    earlier_from, earlier_to = at - follows_s, at
    for period in _busy_periods(demand, rhythm, now, at + rhythm.period_s + run_s):
        if harm == 1:
            if at + run_s <= period.start + period.slack_s:
                break
            at = max(at, period.end)
            continue
        end = min(period.end + period.slack_s, period.start + (period.end - period.start) / (1 - harm))
        overlap_s = period.slack_s / harm - max(0.0, min(earlier_to, end) - max(earlier_from, period.start))
        if min(at + run_s, end) - max(at, period.start) > max(0.0, overlap_s):
            at = end - max(0.0, overlap_s)
    return at


def _busy_periods(demand: Demand, rhythm: Rhythm, now: float, until: float) -> list[_BusyPeriod]:
    times, jitter_s, run_s = demand.stream.times, rhythm.jitter_s, demand.interval_s * demand.servers
    free_at = demand.free_at(now)
    periods = [_BusyPeriod(now, max(free_at), math.inf)] if max(free_at) > now else []
    heapq.heapify(free_at)
    for index in range(_MOST_FORESEEN):
        cycles, source = divmod(index, rhythm.sources)
        ready = max(now, times[source - rhythm.sources] + (cycles + 1) * rhythm.period_s) + demand.lead_s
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
