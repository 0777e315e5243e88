"""Admission: whether a request is taken, at which priority, and by which replica."""

from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from service.admission import refusals
from service.admission.admitter import Admitter
from service.admission.interface import Refusal
from service.admission.limits import Limits
from service.admission.pricing import Charge, charges, too_dear_for
from service.admission.probes import Probes
from service.admission.promises import check_promises, with_other_lanes
from service.admission.queues import Job, by_rank
from service.admission.reserves import headroom
from service.admission.state import SchedulerState


class _Verdict(NamedTuple):
    """On one replica."""

    job: Job
    refusal: Refusal | None
    margin_s: float | None = None  # what it has to spare but for lower priority, if that tells of its stream's needs
    charges: Sequence[Charge] = ()


class AdmissionControl(Admitter):
    def __init__(self, state: SchedulerState) -> None:
        super().__init__(state)
        self._limits = Limits(state)
        self._probes = Probes()

    def _choose(self, jobs: list[Job], now: float) -> Job | Refusal:
        first, stream = jobs[0], jobs[0].stream
        guaranteed = self._limits.is_guaranteed(first.cost.model, now)
        # A request that could never be served says nothing about the room that others should leave.
        feasible = any(job.typical_end <= job.deadline for job in jobs)
        if feasible:
            stream.arrive(first.arrived, first.deadline - first.arrived, first.image)
        job, refusal, margin_s, owed = self._at_best_priority(jobs, now, guaranteed)
        if feasible:
            stream.count(margin_s, refused=refusal is not None, guaranteed=guaranteed)
        if refusal is not None:
            return refusal
        stream.used.add(job.cost.typical_s, now)
        self._limits.spend(job, guaranteed=guaranteed)
        for requests, victim in owed:
            if victim.priority < stream.priority:
                victim.stream.credit -= requests
        return job

    def _at_best_priority(self, jobs: list[Job], now: float, guaranteed: bool) -> _Verdict:
        """A request that cannot wait for higher priority may queue as its equal, if that has the time to spare."""
        own, top = jobs[0].priority, min(stream.priority for stream in self._state.streams.values())
        if guaranteed:
            return self._on_best_replica(jobs, min(top, *(each.priority for each in self._state.configured)), now, True)
        verdict = self._on_best_replica(jobs, own, now, False)
        if verdict.refusal is not None and top < own:
            raised = self._on_best_replica(jobs, top, now, False)
            return verdict if raised.refusal else raised
        return verdict

    def _on_best_replica(self, jobs: list[Job], priority: int, now: float, guaranteed: bool) -> _Verdict:
        for job in jobs:
            job.raise_to(priority)
        return min((self._judge(job, now, guaranteed) for job in jobs), key=_preference)

    def _judge(self, job: Job, now: float, guaranteed: bool) -> _Verdict:
        state, lane, priority, limit = self._state, job.lane, job.stream.priority, self._state.settings.max_queue
        may_displace = lane.waiting and lane.waiting[-1].priority > (job.priority if guaranteed else priority)
        if lane.depth >= limit and not may_displace:
            return _Verdict(job, refusals.queue_full(job, lane.depth))
        if not guaranteed and (refusal := self._limits.check_budget(job, now)):
            return _Verdict(job, refusal)
        queue = lane.committed()
        ahead = len(queue) + bisect(lane.waiting, job.rank, key=by_rank)
        queue += lane.waiting_down_to(priority)
        if job.priority < priority and not guaranteed and any(other.deadline < job.deadline for other in queue[ahead:]):
            return _Verdict(job, refusals.too_late(job, ahead))  # it may not pass those that it would have followed
        queue.insert(ahead, job)
        lane.forecast_preparation(queue, now)
        state.play(now, [queue])
        lower = (other for other in queue if other.stream.priority > priority and other.start < job.start)
        lost_s = lane.delay_s(priority, now) + sum(other.end - other.start for other in lower)
        margin_s = max(0.0, min(job.slack_s, job.due - job.end + lost_s))
        # A refusal tells what the stream lacks only if its own requests were not in the way.
        if_refused_s = None if any(other.stream is job.stream and other is not job for other in queue) else margin_s
        if job.end > job.due and len(queue) > 1:
            return _Verdict(job, refusals.too_late(job, ahead), if_refused_s)
        # On an idle lane margins protect nobody, and refusing for their sake could go on for ever.
        if job.end > job.due and max(now, job.ready - job.prepare_pad_s) + job.typical_rest_s > job.deadline:
            job.probe = self._probes.is_due(job, now)
            return _Verdict(job, None if job.probe else refusals.too_late(job, ahead), if_refused_s)
        if job.end <= job.due and len(queue) == 1:
            self._probes.reset(job.cost)
        owed = [] if guaranteed else charges(state, job, now)
        if (victim := too_dear_for(job, owed, now)) is not None:
            return _Verdict(job, refusals.too_costly(job, victim))
        spare = headroom(state, job, ahead, now)
        if spare.slots and limit - spare.slots <= lane.depth < limit:
            return _Verdict(job, refusals.queue_full(job, lane.depth), if_refused_s)
        if spare.seconds and job.end + spare.seconds > job.due:
            refusal = refusals.no_headroom(job, ahead, spare.seconds, bandwidth=spare.cause == "bandwidth")
            return _Verdict(job, refusal, if_refused_s)
        due, alone_end, queues = job.due, job.end, with_other_lanes(state, job, queue, now)
        job.due = max(due - spare.kept_s, alone_end)
        if refusal := check_promises(state, job, queues, now):
            job.due = due
            return _Verdict(job, refusal, if_refused_s)
        if any(other.stream.priority <= priority for others in queues[1:] for other in others):
            margin_s -= job.end - alone_end
        return _Verdict(job, None, max(0.0, min(margin_s, due - alone_end + lost_s - spare.seconds)), owed)


def _preference(verdict: _Verdict) -> tuple[bool, float, float]:
    """The replica that costs others least and then finishes first, or else the one that will have room soonest."""
    if verdict.refusal is not None:
        return True, verdict.refusal.retry_after_s, 0.0
    return False, round(sum(charge.requests for charge in verdict.charges), 2), verdict.job.end
