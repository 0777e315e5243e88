"""A job: at most one run of a device, with its forecast and its terms."""

import math
from typing import TYPE_CHECKING, Final

from service.admission.costs import ImageKind, ReplicaCost
from service.admission.runs import NO_RUN, RunTime
from service.admission.streams import RequestStream

if TYPE_CHECKING:
    from service.admission.queues import LaneQueue

KEPT_DEVIATIONS: Final = 3.0  # of a job's forecast end: the margin that other jobs must leave it

_LANE_MARGIN: Final = 0.5  # of that margin: what a lane may use up to run a batch


class Job:
    """An admitted job, or a candidate for admission. mypyc would interpret a dataclass's constructor."""

    due: float = math.inf  # when it should leave the device
    hold_checked: int = -1  # the number of jobs that had left when its hold was last found necessary
    gives_way: bool = False  # it has time in reserve for higher priority, which may also displace it
    is_easy: bool = False  # time was ample, so it was put at the end of the queue with no timetable
    is_sample: bool = True  # its times correct the estimates
    decodings: int = 1  # those that it waits for, one after another, with its own
    taken: bool = False  # by a decoder
    unqueued: bool = False  # it went straight to an idle decoder
    prepared: bool = False
    granted: bool = False
    done: float = 0.0  # seconds of solo work
    was_held: bool = False
    held_s: float = 0.0
    is_room: bool = False  # it stands for a stage whose inputs do not exist yet, and is never prepared
    is_later_stage: bool = False  # a room, or a job that took the place of one
    early_s: float = 0.0  # a room is planned for the latest that its inputs may come, and expected so much sooner
    after: "Job | None" = None  # the job before it on the same lane, whose result a room needs
    decoded_at: float = -math.inf  # the decoders' queue keeps a room from being ready sooner
    batch: "list[Job] | None" = None  # the jobs that it is planned to run with, itself among them
    is_joined: bool = False  # it runs in another job's batch, and so has left its queue
    finished_at: float = math.inf
    start: float = 0.0  # in the last forecast
    end: float = 0.0

    def __init__(
        self,
        id: int,
        cost: ReplicaCost,
        lane: "LaneQueue",
        stream: RequestStream,
        arrived: float,
        deadline: float,
        image: ImageKind,
    ) -> None:
        self.id, self.cost, self.lane, self.stream = id, cost, lane, stream
        self.arrived, self.deadline, self.image = arrived, deadline, image
        self.own_run = cost.single
        self.run = cost.single  # in forecasts: the first of a batch has the whole run, and the others none
        self.priority = stream.priority
        self.rank = stream.priority, deadline, id
        self.preparation = tracker, scale = cost.preparation(image)
        self.prepare_s: float = tracker.mean * scale
        self.last_start = deadline - cost.single.least_s  # after which it is dropped
        self.ready: float = arrived + lane.transit.mean + self.prepare_s  # a forecast until it is prepared
        self.exposure: dict[int, float] = {}  # seconds on the device, by the mask of what ran
        self.not_before = -math.inf  # it is held until then
        self.former_end = -math.inf  # in the forecast without the change that is being tried

    def hold(self, until: float) -> None:
        self.not_before, self.lane.held_until = until, max(self.lane.held_until, until)

    def leave_time_for_later_stages(self) -> None:
        """Called once it has been fitted into a timetable."""

    def follow(self, after: "Job") -> None:
        """Sets `ready` from that job's forecast."""
        self.ready = max(self.decoded_at, after.end + after.cost.finish.mean + self.lane.transit.mean + self.prepare_s)

    @property
    def due_in_lane(self) -> float:
        """With part of its margin, so that a lane's own estimates do not break up a batch that was planned."""
        return self.due + _LANE_MARGIN * max(0.0, self.deadline - self.cost.finish.mean - self.due)

    @property
    def priced_runs(self) -> float:
        """The runs that it is expected to take."""
        return 1.0

    def wait_s(self, now: float) -> float:
        """Until its forecast start, from now or from when its inputs will exist."""
        return self.start - (self.arrived if self.is_room else now)

    def gives_way_to(self, priority: float) -> bool:
        return self.gives_way and self.priority > priority

    @property
    def priced_run(self) -> RunTime:
        """That of the batch which it leads, or else its own."""
        return self.own_run if self.run is NO_RUN else self.run

    @property
    def is_tolerated(self) -> bool:
        """Whether higher priority can bear all such jobs on this replica."""
        return self.stream.price_on(self.cost).mean < 1

    @property
    def typical_rest_s(self) -> float:
        """From its start to its reply, alone and with no margin."""
        return self.run.typical_s + self.cost.finish.mean

    @property
    def typical_end(self) -> float:
        """When an idle server would reply."""
        return self.arrived + self.lane.transit.mean + self.prepare_s + self.typical_rest_s

    @property
    def ready_variance(self) -> float:
        tracker, scale = self.preparation
        decoding_s, transit_s = tracker.deviation * scale, self.lane.transit.deviation
        return self.decodings * decoding_s * decoding_s + transit_s * transit_s

    @property
    def left_s(self) -> float:
        """Of its run, alone. One that has overrun is expected to go on for half as long again as it has overrun."""
        if not self.exposure:
            return self.run.typical_s
        left = self.run.device_s - self.done
        return left if left > 0 else -left / 2


def plan_batch(jobs: list[Job]) -> None:
    """They are of one replica. A single job is freed of any batch."""
    inputs = 0
    for job in jobs:
        job.run, job.batch = NO_RUN, jobs if len(jobs) > 1 else None
        inputs += job.own_run.inputs
    jobs[0].run = jobs[0].cost.run_of(inputs)


def by_rank(job: Job) -> tuple[int, float, int]:
    return job.rank
