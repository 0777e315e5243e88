"""No admission control: requests run in the order in which they came."""

import math

from service.admission import refusals
from service.admission.admitter import Admitter
from service.admission.dispatch_control import Granter
from service.admission.interface import Refusal
from service.admission.queues import Job


class FifoAdmission(Admitter):
    def _choose(self, jobs: list[Job], now: float) -> Job | Refusal:
        for job in jobs:
            job.priority, job.rank = 0, (0, job.arrived, job.id)
            job.end = max(now + job.lane.depth * job.cost.typical_s, job.ready) + job.cost.typical_s
        if with_room := [job for job in jobs if job.lane.depth < self._state.settings.max_queue]:
            return min(with_room, key=lambda job: job.end)
        return min((refusals.queue_full(job, job.lane.depth) for job in jobs), key=lambda each: each.retry_after_s)


class FifoDispatch(Granter):
    def _last_start(self, job: Job) -> float:
        # With no admission a queue stands at its deadline, and a likely miss only takes the next job's turn.
        return math.inf if job is job.lane.waiting[-1] else job.due - job.cost.padded_s

    def _may_go_ahead(self, job: Job, now: float) -> bool:
        """A granted job can no longer be dropped, so only one that has room even at half speed."""
        return now + 2 * job.lane.committed_s(job) <= job.due
