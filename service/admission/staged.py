"""A request of several stages while it is open, and its jobs."""

import math

from service.admission.chains import Chain, Stage
from service.admission.costs import ReplicaCost
from service.admission.interface import JobSpec
from service.admission.jobs import Job
from service.admission.queues import LaneQueue
from service.admission.streams import RequestStream


class StagedRequest:
    def __init__(self, spec: JobSpec, chain: Chain, priority: int) -> None:
        self.spec, self.chain, self.priority = spec, chain, priority
        self.deadline: float = spec.deadline
        self.is_probe = False  # it is expected to be late, and runs only to correct the estimates
        self.devices: dict[int, str] = {}  # of the stages that have been queued
        self.rooms: dict[int, StagedJob] = {}  # by stage. One that has been freed still tells what was planned

    def replace(self, former: Job, job: Job) -> None:
        """For the rooms that wait for it."""
        for room in self.rooms.values():
            if room.after is former:
                room.after = job if job.lane is room.lane else None

    def free_rooms(self, stage: Stage) -> None:
        """Its own, and those of the stages that wait for it."""
        freed = {stage.index}
        for each in self.chain.stages[stage.index :]:
            if each is stage or each.after in freed:
                freed.add(each.index)
                if (room := self.rooms.get(each.index)) is not None:
                    room.lane.free(room)


class StagedJob(Job):
    """Its `arrived` and `deadline` are those of its stage. Its rank is that of the whole request."""

    slack_share: float = 1.0  # of the time that it could spare, what it keeps from the later stages
    needed_at: float = -math.inf  # the later stages' queues would make no use of an earlier result
    expected_share: float = 1.0  # of a room's time, since it is kept for a crowd
    tail_s: float = 0.0  # what the later stages need

    def __init__(
        self,
        id: int,
        cost: ReplicaCost,
        lane: LaneQueue,
        stream: RequestStream,
        arrived: float,
        deadline: float,
        request: JobSpec,
        stage: Stage,
    ) -> None:
        image = (None, None) if stage.index else (request.megapixels, request.image_format)
        super().__init__(id, cost, lane, stream, arrived, deadline, image)
        self.request, self.stage, self.is_later_stage = request, stage, stage.index > 0
        self.rank = stream.priority, request.deadline, id

    @property
    def priced_runs(self) -> float:
        return self.own_run.count * self.expected_share

    def part(self, id: int, inputs: int) -> "StagedJob":
        """A job for some of its inputs, on the same terms."""
        job = StagedJob(id, self.cost, self.lane, self.stream, self.arrived, self.deadline, self.request, self.stage)
        job.run = job.own_run = self.cost.run_of(inputs)
        tracker = self.preparation[0]
        if self.stage.crops is not None:
            job.preparation, job.prepare_s = (tracker, float(inputs)), tracker.mean * inputs
            job.ready = self.arrived + self.lane.transit.mean + job.prepare_s
        job.start, job.end, job.due, job.decodings = self.start, self.end, self.due, self.decodings
        job.gives_way, job.is_easy, job.is_sample = self.gives_way, self.is_easy, self.is_sample
        job.tail_s, job.last_start = self.tail_s, self.last_start + self.cost.single.least_s - job.run.least_s
        return job

    def leave_time_for_later_stages(self) -> None:
        spare_s = min(self.due - self.end, self.deadline - self.needed_at)
        if spare_s > 0:
            self.due -= (1 - self.slack_share) * spare_s
            self.deadline -= (1 - self.slack_share) * spare_s
