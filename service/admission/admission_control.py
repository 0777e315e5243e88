"""Admission: whether a request is taken, by which replica, and at which place in its queue."""

import math
from typing import Final

from service.admission import refusals
from service.admission.admitter import Admitter, Booking
from service.admission.gaps import Gaps
from service.admission.interface import JobSpec, Refusal
from service.admission.limits import Limits
from service.admission.outlook import Outlook
from service.admission.places import forecast_alone, places
from service.admission.pricing import Price, is_worth, least_price, price_of
from service.admission.probes import Probes
from service.admission.queues import Job
from service.admission.reserves import needless_wait_s, slots_for_others
from service.admission.rivals import Rivals
from service.admission.setbacks import Setbacks
from service.admission.state import SchedulerState
from service.admission.streams import GUARANTEED
from service.admission.timetable import NOBODY, Displacer, Timetable

_HASTE: Final = 0.1  # the price that a request pays to finish one run sooner, on another replica
_SELDOM_REFUSED: Final = 0.03
_SAMPLE_INTERVAL_S: Final = 0.02  # a busy lane with ample time learns from one image of each kind in so long


class _Verdict:
    """On one replica."""

    def __init__(
        self, answer: Booking | Refusal, price: Price | None = None, displaces: bool = False, is_probe: bool = False
    ) -> None:
        self.answer = answer
        self.price = price
        self.displaces = displaces  # jobs of lower priority may be late for it
        self.is_probe = is_probe  # it is expected to be late itself


class AdmissionControl(Admitter):
    def __init__(self, state: SchedulerState, outlook: Outlook) -> None:
        super().__init__(state, outlook)
        self._limits = Limits(state)
        self._probes = Probes()

    def forget(self, model: str) -> None:
        for cost in self._state.costs[model]:
            self._limits.forget(cost.model)
            self._probes.reset(cost)

    def _priority(self, request: JobSpec, now: float) -> int:
        model = self._state.costs[request.model][0].model
        return GUARANTEED if self._limits.is_guaranteed(model, now) else request.priority

    def _choose(self, jobs: list[Job], now: float) -> Booking | Refusal:
        first, stream = jobs[0], jobs[0].stream
        # A request that could never be served says nothing about the room that others should leave.
        feasible = any(job.typical_end <= job.deadline for job in jobs)
        if feasible:
            stream.arrive(first.arrived, first.deadline - first.arrived, first.image)
            if stream.has_changed:
                self._state.outlook_until = now
        soonest = first
        for job in jobs[1:]:
            if job.lane.work_s + job.run.typical_s < soonest.lane.work_s + soonest.run.typical_s:
                soonest = job
        if self._outlook.ease.has_ample_time(soonest, now) and (verdict := self._append(soonest, now)):
            jobs, verdicts = [soonest], [verdict]
        else:
            verdicts = [self._judge(job, now) for job in jobs]
        best = verdicts[0] if len(verdicts) == 1 else min(verdicts, key=_preference)
        for job, each in zip(jobs, verdicts, strict=True):
            if each.price is not None:
                stream.prices[job.cost].add(each.price.to_higher)
        if feasible:
            stream.count(refused=isinstance(best.answer, Refusal))
        if not isinstance(best.answer, Refusal):
            if best.is_probe:
                self._probes.spend(best.answer.job, now)
            stream.spend(best.answer.job.run.typical_s)
            self._limits.spend(best.answer.job)
        return best.answer

    def _append(self, job: Job, now: float) -> _Verdict | None:
        """Where time is ample. None if its place is not at the end of the queue."""
        lane = job.lane
        if (lane.waiting and job.rank < lane.waiting[-1].rank) or self._refuse_at_once(job, now):
            return None
        forecast_alone(job, lane.jobs(), now)
        job.gives_way = job.priority != GUARANTEED
        job.is_easy = True
        job.is_sample = not lane.depth or now - job.preparation[0].sampled_at > _SAMPLE_INTERVAL_S
        return _Verdict(Booking(job, len(lane.waiting), {}), Price())

    def _judge(self, job: Job, now: float) -> _Verdict:
        if refusal := self._refuse_at_once(job, now):
            return _Verdict(refusal)
        rivals = self._outlook.rivals(job, now)
        price = least_price(job, rivals, now) if rivals.all else None
        if price is None or price.run < 1:
            verdict = self._fit(job, rivals, now)
            price = verdict.price
            if price is None or price.dearest is None or is_worth(price, job, rivals.own, now):
                return verdict
        assert price.dearest is not None
        return _Verdict(refusals.too_costly(job, price.dearest, crowded=price.run < 1, now=now), price)

    def _refuse_at_once(self, job: Job, now: float) -> Refusal | None:
        lane, limit = job.lane, self._state.settings.max_queue
        depth = lane.depth
        is_full = depth >= limit - limit // 4 and depth >= limit - slots_for_others(self._state, job)
        if is_full and not any(other.priority > job.priority for other in lane.waiting):
            return refusals.queue_full(job, depth)
        return self._limits.check_budget(job, now)

    def _fit(self, job: Job, rivals: Rivals, now: float) -> _Verdict:
        """At the first place where it and all admitted jobs are on time."""
        job.lane.forecast_preparation(job, now)
        timetable = Timetable(self._state, job, now)
        first = None
        for place, displacer in places(job, timetable, now, displaces_any=self._displaces_any(job)):
            verdict = self._fit_at(job, rivals, timetable, place, displacer, now)
            if not isinstance(verdict.answer, Refusal):
                return verdict
            first = first or verdict
        assert first is not None
        return first

    def _displaces_any(self, job: Job) -> bool:
        """The highest priority does, while it is seldom refused. In overload it would break promises for nothing."""
        outranked = any(GUARANTEED < stream.priority < job.priority for stream in self._state.streams.values())
        return not outranked and job.stream.refused_share < _SELDOM_REFUSED

    def _fit_at(
        self, job: Job, rivals: Rivals, timetable: Timetable, place: int, displacer: Displacer, now: float
    ) -> _Verdict:
        among_waiting = place - (len(timetable.own) - len(job.lane.waiting))
        latest_end = forecast_alone(job, timetable.own[:place], now)
        spare_s = needless_wait_s(job, place, now)
        if job.end > latest_end:
            if place or job.typical_end <= job.deadline or not self._probes.is_due(job, now):
                return _Verdict(refusals.too_late(job, place))
            job.due, job.last_start = job.end, job.deadline
            return _Verdict(Booking(job, among_waiting, {}), is_probe=True)
        if spare_s and job.end + spare_s > job.due:
            return _Verdict(refusals.no_headroom(job, place, spare_s))
        if not place:
            self._probes.reset(job.cost)
        alone_end = job.end
        if late := timetable.insert(job, place, latest_end, displacer):
            timetable.withdraw(place)
            if late is not job:
                return _Verdict(refusals.harms(job, late))
            if timetable.has_one_lane:  # so only its own queue's holds can have delayed it
                return _Verdict(refusals.too_late(job, place))
            return _Verdict(refusals.slowed(job, alone_end))
        job.gives_way = job.priority != GUARANTEED and job.due - job.end >= rivals.reserve_s(job.end - now)
        price = Price()
        if rivals.all:
            setbacks = Setbacks(self._state, self._outlook, job, timetable, now)
            price = price_of(job, rivals, setbacks, Gaps(self._state, job, now, timetable.own[:place]), now)
        holds = timetable.withdraw(place)
        if price.gap_at > -math.inf and not job.gives_way:
            job.gives_way = not price.misses_a_gap
            if price.gap_at > job.start:
                holds[job] = price.gap_at
        return _Verdict(Booking(job, among_waiting, holds), price, displacer is not NOBODY)


def _preference(verdict: _Verdict) -> tuple[bool, bool, bool, float]:
    """The replica that costs others least and finishes first, or else the one that will have room soonest."""
    if isinstance(verdict.answer, Refusal):
        return True, True, True, verdict.answer.retry_after_s
    job, price = verdict.answer.job, verdict.price or Price()
    haste = _HASTE * (job.end - job.arrived) / job.run.typical_s
    return False, verdict.is_probe, verdict.displaces, price.run + price.crowding + haste
