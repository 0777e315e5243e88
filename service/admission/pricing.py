"""The price of admitting a job: how many coming requests of other streams it is expected to cost their place."""

import math
from typing import Final

from service.admission.demand import Demand
from service.admission.gaps import Gaps
from service.admission.jobs import Job
from service.admission.rivals import Rival, Rivals
from service.admission.setbacks import Setback, Setbacks

_CROWDING_WEIGHT: Final = 0.45
_NEGLIGIBLE: Final = 0.01
_KEEPING_ITS_PLACE: Final = 0.03  # against higher priority: it refuses a job that would only lengthen a full queue
_LEAST_SHARE: Final = 0.03  # of a device's time: a stream pays its equals nothing for so much


class Price:
    """In requests of the job's own stream."""

    run: float = 0.0  # of its run, which any request of its stream would cost
    crowding: float = 0.0  # of its queue and its haste, which one that came at a better moment would not cost
    misses_a_gap: bool = False  # it may meet a request of higher priority all the same
    dearest: Demand | None = None
    _most: float = 0.0

    def __init__(self, to_higher: float = 0.0) -> None:
        self.to_higher = to_higher  # of its run to higher priority, if nothing held it
        self.gap_at = -math.inf  # it pays nothing to foreseen requests if it starts then

    def charge(self, rival: Rival, run: float, crowding: float = 0.0) -> None:
        self.run += run
        self.crowding += crowding
        if run + crowding > self._most:
            self._most, self.dearest = run + crowding, rival.demand


def is_worth(price: Price, job: Job, own: Demand | None, now: float) -> bool:
    """Deep in a full queue a request adds next to nothing, since a later one would have taken its place."""
    if price.run >= 1:
        return False
    displaces = (
        own.lost_to_delay(own.interval_s, max(0.0, job.wait_s(now) - (job.prepare_s if job.is_room else own.lead_s)))
        / own.left
        if own
        else 0.0
    )
    if own and _has_lane_to_itself(job):
        displaces *= own.fulfilled  # or each request would leave the idle lane to the next
    return _CROWDING_WEIGHT * price.crowding <= (1 - price.run) * max(0.0, 1 - displaces) + _NEGLIGIBLE


def _has_lane_to_itself(job: Job) -> bool:
    """While a request is fitted, its earlier stages stand in their queues under its id."""
    return not job.lane.depth or (job.is_room and all(other.id == job.id for other in job.lane.jobs()))


def least_price(job: Job, rivals: Rivals, now: float) -> Price:
    """Its cost at the best of moments. That needs no forecast, so a stream that is shut out is cheap to refuse."""
    price = Price(to_higher=sum([rival.idle_price for rival in rivals.all if rival.outranks]))
    tolerated, within_share = _exemptions(job, price.to_higher, now)
    for rival in rivals.all:
        if rival.idle_price and not (tolerated or rival.foreseen(now) if rival.outranks else within_share):
            price.charge(rival, rival.idle_price)
    return price


def price_of(job: Job, rivals: Rivals, setbacks: Setbacks, gaps: Gaps, now: float) -> Price:
    """The job has just been fitted into the timetable."""
    found = [(rival, setbacks.of(rival), _price_of_haste(job, rival, now)) for rival in rivals.all]
    price = Price(
        to_higher=sum([max(rival.price(each.busy_s), haste) for rival, each, haste in found if rival.outranks])
    )
    tolerated, within_share = _exemptions(job, price.to_higher, now)
    for rival, setback, haste in found:
        if within_share and not rival.outranks and not rival.is_own:
            continue
        kept = _kept_waiting(job, rival)
        busy_s, queued_s = kept * setback.busy_s, kept * setback.queued_s
        holds = _price_of_holds(rival, setback, queued_s)
        rhythm = None if tolerated else rival.foreseen(now)
        if rhythm and (start := gaps.behind_queue(rival, rhythm)) < math.inf:
            price.gap_at = max(price.gap_at, start)
            price.charge(rival, 0.0, holds)
            continue
        run, crowding = rival.price(busy_s), 0.0
        if rival.outranks and tolerated:
            run, crowding = 0.0, rival.price(queued_s) - run if rival.shares_lane else 0.0
        else:
            crowding = max(haste, rival.price(queued_s) if setback.queued_s > setback.busy_s else 0.0) - run
        crowding = max(0.0, crowding) + holds
        if rival.outranks and (rival.harm or rival.suffered):
            price.misses_a_gap = True
            crowding += 0.0 if job.gives_way else _KEEPING_ITS_PLACE
        if rhythm and gaps.first(rival, rhythm) < math.inf:  # so it only came at a bad moment
            run, crowding = 0.0, crowding + run / _CROWDING_WEIGHT
        price.charge(rival, run, crowding)
    return price


def _exemptions(job: Job, to_higher: float, now: float) -> tuple[bool, bool]:
    """Whether higher priority can bear its stream as a whole, and whether that has had less than its least share."""
    stream = job.stream
    tolerated = stream.price_on(job.cost).including(to_higher) < 1
    return tolerated, stream.allowance.fill(_LEAST_SHARE, now) >= min(job.run.typical_s, stream.allowance.size)


def _price_of_haste(job: Job, rival: Rival, now: float) -> float:
    """If it cannot pause for one request of higher priority, that suffers the slowdown of its whole queue."""
    if not rival.outranks or rival.shares_lane or job.due - job.end >= rival.demand.run_s:
        return 0.0
    lost_to_run, wait_s = rival.demand.lost_to_run, job.wait_s(now)
    return rival.weight * (lost_to_run(rival.harm, wait_s + rival.span_s, 0.0) - lost_to_run(rival.harm, wait_s, 0.0))


def _kept_waiting(job: Job, rival: Rival) -> float:
    """The share of the queue that the rival's requests cannot pass."""
    if not job.gives_way or rival.is_own:
        return 1.0
    if rival.outranks:
        return 0.0
    return min(1.0, rival.demand.stream.allowed_s / (job.deadline - job.arrived)) if rival.shares_lane else 1.0


def _price_of_holds(rival: Rival, setback: Setback, queued_s: float) -> float:
    """A job that cannot bear the rival's slowdown has the rival wait."""
    lost_to_delay, backlog_s = rival.demand.lost_to_delay, max(0.0, queued_s - rival.demand.lead_s)
    own_s = min(setback.blocked_s, rival.run_s)  # the jobs before it have paid for the rest
    lost = 0.0
    if own_s or setback.held_s:
        lost += lost_to_delay(own_s + setback.held_s, backlog_s + rival.harm * rival.span_s + setback.blocked_s - own_s)
    if setback.squeezed_s:
        lost += lost_to_delay(setback.squeezed_s, backlog_s + setback.squeezed_before_s)
    return rival.weight * lost
