"""Whether one job fits on one replica, at which place in its queue, and at what price to others."""

import math
from typing import Final

from service.admission import refusals
from service.admission.batches import batch_for
from service.admission.bookings import Booking
from service.admission.gaps import Gaps
from service.admission.interface import Refusal
from service.admission.jobs import Job
from service.admission.limits import Limits
from service.admission.outlook import Outlook
from service.admission.places import forecast_alone, places
from service.admission.pricing import Price, is_worth, least_price, price_of
from service.admission.probes import Probes
from service.admission.reserves import needless_wait_s, slots_for_others
from service.admission.rivals import Rivals
from service.admission.setbacks import Setbacks
from service.admission.staged import StagedJob
from service.admission.state import SchedulerState
from service.admission.streams import GUARANTEED, RequestStream
from service.admission.timetable import NOBODY, Displacer, Timetable
from service.admission.tracker import SAMPLE_INTERVAL_S

_HASTE: Final = 0.1  # the price that a request pays to finish one run sooner, on another replica
_SELDOM_REFUSED: Final = 0.03


class Verdict:
    """On one replica."""

    obstacle: RequestStream | None = None  # the family of lower priority for whose sake it is refused

    def __init__(
        self, answer: Booking | Refusal, price: Price | None = None, displaces: bool = False, is_probe: bool = False
    ) -> None:
        self.answer = answer
        self.price = price
        self.displaces = displaces  # jobs of lower priority may be late for it
        self.is_probe = is_probe  # it is expected to be late itself


class Judge:
    """It changes no queue."""

    def __init__(self, state: SchedulerState, outlook: Outlook) -> None:
        self._state, self._outlook = state, outlook
        self.limits = Limits(state)
        self.probes = Probes()

    def append(self, job: Job, now: float) -> Verdict | None:
        """Where time is ample. None if its place is not at the end of the queue."""
        lane = job.lane
        self._state.put_rooms_aside()
        if (lane.waiting and job.rank < lane.waiting[-1].rank) or self.refuse_at_once(job, now):
            return None
        take_easily(job, now)
        return Verdict(Booking(job, len(lane.waiting), {}), Price())

    def weigh(self, job: Job, now: float) -> Verdict:
        """Of a job that is not refused at once."""
        rivals = self._outlook.rivals(job, now)
        price = least_price(job, rivals, now) if rivals.all else None
        if price is None or price.run < 1:
            verdict = self._fit(job, rivals, now)
            price = verdict.price
            if price is None or price.dearest is None or is_worth(price, job, rivals.own, now):
                return verdict
        assert price.dearest is not None
        return Verdict(refusals.too_costly(job, price.dearest, crowded=price.run < 1, now=now), price)

    def refuse_at_once(self, job: Job, now: float) -> Refusal | None:
        lane, limit = job.lane, self._state.settings.max_queue
        depth = lane.depth
        is_full = depth >= limit - limit // 4 and depth >= limit - slots_for_others(self._state, job)
        if is_full and not any(other.priority > job.priority for other in lane.waiting):
            return refusals.queue_full(job, depth)
        return self.limits.check_budget(job, now)

    def _fit(self, job: Job, rivals: Rivals, now: float) -> Verdict:
        """At the first place where it and all admitted jobs are on time."""
        job.lane.forecast_preparation(job, now)
        if job.cost.max_batch > 1 and (booking := self._join_a_batch(job, now)):
            return Verdict(booking)
        timetable = Timetable(self._state, job, now)
        first = None
        for place, displacer in places(job, timetable, now, displaces_any=self.displaces_any(job)):
            verdict = self._fit_at(job, rivals, timetable, place, displacer, now)
            if not isinstance(verdict.answer, Refusal):
                return verdict
            first = first or verdict
            first.obstacle = verdict.obstacle or first.obstacle
        assert first is not None
        return first

    def _join_a_batch(self, job: Job, now: float) -> Booking | None:
        if isinstance(job, StagedJob) or (found := batch_for(self._state, self._outlook, job, now)) is None:
            return None
        booking = Booking(job, found[1], {})
        booking.batch = found[0]
        return booking

    def displaces_any(self, job: Job) -> bool:
        """A `min_rate` does. So does the highest priority, except in overload, where it would gain nothing."""
        return job.priority == GUARANTEED or (job.stream.refused_share < _SELDOM_REFUSED and self._is_highest(job))

    def _is_highest(self, job: Job) -> bool:
        return not any(GUARANTEED < stream.priority < job.priority for stream in self._state.streams.values())

    def _refuse_for(self, late: Job, job: Job, timetable: Timetable) -> Verdict:
        """Behind others of its own family it is no loss: a later one would take its place."""
        verdict = Verdict(refusals.harms(job, late))
        if late.priority > job.priority and not late.gives_way and self._is_highest(job):
            family = job.stream.family
            if not any(other.stream.family is family and other.id != job.id for other in timetable.jobs()):
                verdict.obstacle = late.stream.family
        return verdict

    def _fit_at(
        self, job: Job, rivals: Rivals, timetable: Timetable, place: int, displacer: Displacer, now: float
    ) -> Verdict:
        among_waiting = place - (len(timetable.own) - len(job.lane.waiting))
        latest_end = forecast_alone(job, timetable.own[:place], now)
        spare_s = needless_wait_s(job, place, now)
        if job.end > latest_end:
            if (
                place
                or job.typical_end <= job.deadline
                or isinstance(job, StagedJob)
                or not self.probes.is_due(job, now)
            ):
                return Verdict(refusals.too_late(job, place))
            job.due, job.last_start = job.end, job.deadline
            return Verdict(Booking(job, among_waiting, {}), is_probe=True)
        if spare_s and job.end + spare_s > job.due:
            return Verdict(refusals.no_headroom(job, place, spare_s))
        if not place:
            self.probes.reset(job.cost)
        alone_end = job.end
        if late := timetable.insert(job, place, latest_end, displacer):
            timetable.withdraw(place)
            if late is not job:
                return self._refuse_for(late, job, timetable)
            if timetable.has_one_lane:  # so only its own queue's holds can have delayed it
                return Verdict(refusals.too_late(job, place))
            return Verdict(refusals.slowed(job, alone_end))
        job.leave_time_for_later_stages()
        job.gives_way = rivals.can_be_given_way(job, now)
        price = Price()
        if rivals.all:
            setbacks = Setbacks(self._state, self._outlook, job, timetable, now)
            price = price_of(job, rivals, setbacks, Gaps(self._state, job, now, timetable.own[:place]), now)
        holds = timetable.withdraw(place)
        if price.gap_at > -math.inf and not job.gives_way:
            job.gives_way = not price.misses_a_gap
            if price.gap_at > job.start:
                holds[job] = price.gap_at
        if victim := rivals.obstructed_by(job):
            return Verdict(refusals.too_costly(job, victim, crowded=True, now=now), price)
        return Verdict(Booking(job, among_waiting, holds), price, displacer is not NOBODY)


def take_easily(job: Job, now: float) -> None:
    """Forecasts a job for which time is ample."""
    forecast_alone(job, job.lane.jobs(), now)
    job.gives_way = job.priority != GUARANTEED
    job.is_easy = True
    job.is_sample = not job.lane.depth or now - job.preparation[0].sampled_at > SAMPLE_INTERVAL_S


def preference(verdict: Verdict) -> tuple[bool, bool, bool, float]:
    """The replica that costs others least and finishes first, or else the one that will have room soonest."""
    if isinstance(verdict.answer, Refusal):
        return True, True, True, verdict.answer.retry_after_s
    job, price = verdict.answer.job, verdict.price or Price()
    haste = _HASTE * (verdict.answer.end - job.cost.finish.mean - job.arrived) / job.run.typical_s
    return False, verdict.is_probe, verdict.displaces, price.run + price.crowding + haste
