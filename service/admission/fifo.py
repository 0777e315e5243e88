"""No admission control: requests run in the order in which they came, with all of their crops."""

import math
from bisect import bisect
from collections.abc import Iterator
from typing import Final

from service.admission import refusals
from service.admission.admitter import Admitter
from service.admission.bookings import Booking
from service.admission.chains import Stage
from service.admission.costs import ReplicaCost
from service.admission.dispatch_control import Granter
from service.admission.interface import JobSpec, Refusal
from service.admission.jobs import Job, by_rank
from service.admission.outline import Outline
from service.admission.staged import StagedRequest

_MARGIN_DEVIATIONS: Final = 4.4


class FifoAdmission(Admitter):
    def _priority(self, request: JobSpec, now: float) -> int:
        return 0

    def _choose(self, request: JobSpec, jobs: list[Job], now: float) -> Booking | Refusal:
        for job in jobs:
            _forecast(job, request, now)
        if with_room := [job for job in jobs if job.lane.depth < self._state.settings.max_queue]:
            job = min(with_room, key=lambda job: job.end)
            return Booking(job, bisect(job.lane.waiting, job.rank, key=by_rank), {})
        return min((refusals.queue_full(job, job.lane.depth) for job in jobs), key=lambda each: each.retry_after_s)

    def _choose_whole(self, outlines: list[Outline], now: float) -> Booking | Refusal:
        request, full = outlines[0].request, None
        spec = request.spec
        jobs: list[Job] = []
        for outline in outlines:
            first, *later = outline.evenly(spec.arrived)
            first.deadline = spec.deadline - first.tail_s
            if blocked := [room for room in later if room.lane.depth >= self._state.settings.max_queue]:
                full = blocked[0]
            else:
                jobs.append(first)
        if full is not None and not jobs:
            return refusals.queue_full(full, full.lane.depth)
        answer = self._choose(spec, jobs, now)
        if isinstance(answer, Booking):
            answer.request, request.devices[0] = request, answer.job.lane.device
        return answer

    def _release(
        self,
        request: StagedRequest,
        stage: Stage,
        inputs: int,
        costs: list[ReplicaCost],
        ids: Iterator[int],
        now: float,
    ) -> list[Job]:
        jobs: list[Job] = []
        while inputs:
            cost = self._state.soonest_first(costs, 1)[0]
            outline = Outline(self._state, request, stage, cost, min(inputs, stage.most_in_a_job(cost)), 1.0)
            step = outline.steps[0]
            job = outline.job(step, next(ids), now, request.deadline - step.tail_s)
            _forecast(job, request.spec, now)
            job.lane.add(job, bisect(job.lane.waiting, job.rank, key=by_rank))
            request.devices[stage.index] = job.lane.device
            jobs.append(job)
            inputs -= job.run.inputs
        return jobs


def _forecast(job: Job, request: JobSpec, now: float) -> None:
    cost, run = job.cost, job.run
    job.rank = 0, request.arrived, job.id
    job.end = max(now + job.lane.depth * run.typical_s, job.ready) + run.typical_s
    margin_s = _MARGIN_DEVIATIONS * math.sqrt(run.variance + cost.finish.deviation**2)
    job.due = job.deadline - cost.finish.mean - margin_s
    job.last_start = job.due - run.typical_s


class FifoDispatch(Granter):
    def _may_drop(self, job: Job) -> bool:
        # With no admission a queue stands at its deadline, and a likely miss only takes the next job's turn.
        return job is not job.lane.waiting[-1]

    def _may_go_ahead(self, job: Job, now: float) -> bool:
        """A granted job can no longer be dropped, so only one that has room even at half speed."""
        return now + 2 * job.lane.committed_s(job) <= job.due
