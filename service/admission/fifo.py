"""No admission control: requests run in the order in which they came."""

import math
from bisect import bisect
from typing import Final

from service.admission import refusals
from service.admission.admitter import Admitter, Booking
from service.admission.dispatch_control import Granter
from service.admission.interface import JobSpec, Refusal
from service.admission.queues import Job, by_rank

_MARGIN_DEVIATIONS: Final = 4.4


class FifoAdmission(Admitter):
    def _priority(self, request: JobSpec, now: float) -> int:
        return 0

    def _choose(self, jobs: list[Job], now: float) -> Booking | Refusal:
        for job in jobs:
            cost, run = job.cost, job.run
            job.rank = 0, job.arrived, job.id
            job.end = max(now + job.lane.depth * run.typical_s, job.ready) + run.typical_s
            margin_s = _MARGIN_DEVIATIONS * math.sqrt(run.variance + cost.finish.deviation**2)
            job.due = job.deadline - cost.finish.mean - margin_s
            job.last_start = job.due - run.typical_s
        if with_room := [job for job in jobs if job.lane.depth < self._state.settings.max_queue]:
            job = min(with_room, key=lambda job: job.end)
            return Booking(job, bisect(job.lane.waiting, job.rank, key=by_rank), {})
        return min((refusals.queue_full(job, job.lane.depth) for job in jobs), key=lambda each: each.retry_after_s)


class FifoDispatch(Granter):
    def _may_drop(self, job: Job) -> bool:
        # With no admission a queue stands at its deadline, and a likely miss only takes the next job's turn.
        return job is not job.lane.waiting[-1]

    def _may_go_ahead(self, job: Job, now: float) -> bool:
        """A granted job can no longer be dropped, so only one that has room even at half speed."""
        return now + 2 * job.lane.committed_s(job) <= job.due
