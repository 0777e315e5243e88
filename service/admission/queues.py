"""Jobs, and the lanes in which they wait."""

import math
from typing import Final

from service.admission.costs import ImageKind, ReplicaCost
from service.admission.runs import NO_RUN, RunTime
from service.admission.streams import RequestStream
from service.admission.tracker import Tracker

KEPT_DEVIATIONS: Final = 3.0  # of a job's forecast end: the margin that other jobs must leave it

_LANE_MARGIN: Final = 0.5
_STUCK_RUNS: Final = 4.0  # a run is stuck after this many times its length,
_STUCK_S: Final = 0.02  # and this much more
_DECODED_AT_ONCE: Final = 3  # deeper in a queue, a lane may leave an image encoded for a while


class Job:
    """An admitted request, or a candidate for admission. mypyc would interpret a dataclass's constructor."""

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
    def request_deadline(self) -> float:
        return self.deadline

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


class LaneQueue:
    def __init__(self, device: str, workers: int | None) -> None:
        self.device = device
        self.up = True
        self.running: Job | None = None
        self.granted: list[Job] = []  # not yet started, in the order of the grants
        self.waiting: list[Job] = []  # in the order in which they are to run
        # The rooms are among the waiting jobs, except that while time is ample they are put aside.
        self.rooms: dict[Job, int] = {}  # the runs that each stands for
        self.runs_aside = 0
        self.next_drop = math.inf  # no waiting job's last start is earlier
        self.held_until = -math.inf  # no waiting job's hold ends later
        self.free_at = -math.inf  # when it last ended a run
        self.transit = Tracker(0.0)  # from a request's arrival to an idle worker
        self.held: Job | None = None
        self.holds = 0
        self._held_since = 0.0
        self.workers = workers
        self._decoding: list[Job] = []  # taken to be in a worker's hands
        self._undecoded: list[Job] = []

    @property
    def depth(self) -> int:
        return (self.running is not None) + len(self.granted) + len(self.waiting)

    @property
    def queued_rooms(self) -> int:
        return 0 if self.runs_aside else len(self.rooms)

    @property
    def work_s(self) -> float:
        running_s = self.running.run.typical_s - self.running.done if self.running else 0.0
        return _typical_s(self.granted) + _typical_s(self.waiting) + running_s

    @property
    def stuck(self) -> bool:
        """Its job has overrun so far that nothing can be planned around it."""
        return self.running is not None and self.until_stuck_s <= 0

    @property
    def until_stuck_s(self) -> float:
        job = self.running
        return math.inf if job is None else _STUCK_RUNS * job.run.device_s + _STUCK_S - job.done

    def committed(self) -> list[Job]:
        """What will run whatever is decided from here on."""
        return [self.running, *self.granted] if self.running else self.granted[:]

    def committed_s(self, job: Job) -> float:
        """The device time that it would be committed to if the job were granted too."""
        running_s = self.running.left_s if self.running else 0.0
        return running_s + _typical_s(self.granted) + job.run.typical_s

    def jobs(self) -> list[Job]:
        return self.committed() + self.waiting

    def add(self, job: Job, place: int) -> None:
        if not self.waiting:
            self.next_drop = math.inf
        job.unqueued = self.depth < _DECODED_AT_ONCE and self._has_worker_for(job)
        self.waiting.insert(place, job)
        self.next_drop = min(self.next_drop, job.last_start)
        if self._has_worker_for(job):
            self._take(job, job.arrived + self.transit.mean)
        else:
            self._undecoded.append(job)

    def keep(self, room: Job, place: int) -> None:
        """With a place of -1 it is put aside, as all the others must be."""
        self.rooms[room] = room.run.count
        if place < 0:
            self.runs_aside += room.run.count
            return
        self.waiting.insert(place, room)
        self.next_drop = min(self.next_drop, room.last_start)

    def lead(self, job: Job) -> None:
        """Makes a waiting job the first of its batch."""
        if job.batch is not None and (first := job.batch[0]) is not job and not first.granted:
            self.waiting.remove(job)
            self.waiting.insert(self.waiting.index(first), job)
            job.not_before = first.not_before
            plan_batch([job, *[other for other in job.batch if other is not job]])

    def free(self, room: Job) -> int:
        """Any number of times. Returns the place that it had among the waiting jobs, or -1."""
        runs = self.rooms.pop(room, 0)
        if self.runs_aside or not runs:
            self.runs_aside -= runs
            return -1
        place = self.waiting.index(room)
        del self.waiting[place]
        return place

    def put_rooms_aside(self) -> None:
        if self.rooms and not self.runs_aside:
            self.waiting = [job for job in self.waiting if not job.is_room]
            self.runs_aside = sum(self.rooms.values())

    def queue_rooms(self) -> None:
        if self.runs_aside:
            self.waiting += sorted(self.rooms, key=lambda room: room.ready)
            self.runs_aside, self.next_drop = 0, -math.inf

    def discard(self, job: Job, at: float) -> None:
        # A decoder does not stop for a job that is dropped.
        self.end_preparation(job, max(at, job.ready) if job.taken and not job.granted else at)
        if job is self.held:
            self.note_held(None, at)
        if job.batch is not None:
            plan_batch([other for other in job.batch if other is not job])
            plan_batch([job])
        if job is self.running:
            self.running, self.free_at = None, at
        elif not job.is_joined:
            (self.granted if job.granted else self.waiting).remove(job)

    def learn_preparation(self, job: Job, at: float, prepare_s: float) -> None:
        tracker, scale = job.preparation
        tracker.add(prepare_s / scale, at)
        if job.unqueued:
            self.transit.add(max(0.0, at - prepare_s - job.arrived), at)

    def end_preparation(self, job: Job, at: float) -> None:
        if job.prepared:
            return
        job.prepared, job.ready = True, at
        if not job.taken:
            self._undecoded.remove(job)
            return
        self._decoding.remove(job)
        if self._undecoded and self._has_worker_for(following := min(self._undecoded, key=by_rank)):
            self._undecoded.remove(following)
            self._take(following, max(at, following.arrived))

    def forecast_preparation(self, job: Job, now: float) -> None:
        """Sets when a newcomer will be ready, behind the more urgent images that wait for the decoders."""
        if self.workers is None:
            return
        if job.is_room:
            self._forecast_room(job, self.workers, now)
            return
        if self._has_worker_for(job):
            return
        left = sorted([max(0.0, other.ready - now) for other in self._decoding if other.priority <= job.priority])
        rounds, turn = divmod(len(queued := [other for other in self._undecoded if other.rank < job.rank]), len(left))
        each_s = sum([other.prepare_s for other in queued]) / len(queued) if queued else 0.0
        job.ready = max(job.ready, now + left[turn] + rounds * each_s + job.prepare_s)
        job.decodings = 2 + rounds

    def note_held(self, job: Job | None, now: float) -> None:
        """Notes which job, if any, is being kept from the free device."""
        if self.held is not None:
            self.held.held_s += max(0.0, now - self._held_since)
            self.free_at = now
        if job is not None and not job.was_held:
            job.was_held = True
            self.holds += 1
        self.held, self._held_since = job, now

    def held_s(self, job: Job, now: float) -> float:
        return job.held_s + (now - self._held_since if job is self.held else 0.0)

    def _forecast_room(self, room: Job, workers: int, now: float) -> None:
        """The decoders must get through all the work of its priority that comes before it."""
        works = [max(0.0, job.ready - now) for job in self._decoding if job.priority <= room.priority]
        for job in self.waiting:
            if not (job.taken or job.prepared) and job.rank <= room.rank:
                works.append(job.preparation[0].mean * job.run.inputs if job.is_room else job.prepare_s)
        if len(works) >= workers:
            room.decoded_at = now + sum(works) / workers + room.prepare_s
            room.ready = max(room.ready, room.decoded_at)

    def _has_worker_for(self, job: Job) -> bool:
        """Lower priority keeps no worker from higher."""
        workers, decoding = self.workers, self._decoding
        if workers is None or len(decoding) < workers:
            return True
        return sum([other.priority <= job.priority for other in decoding]) < workers

    def _take(self, job: Job, at: float) -> None:
        job.taken, job.ready = True, at + job.prepare_s
        self._decoding.append(job)


def _typical_s(jobs: list[Job]) -> float:
    total_s = 0.0
    for job in jobs:
        total_s += job.run.typical_s
    return total_s
