"""The lanes in which jobs wait."""

import math
from typing import Final

from service.admission.jobs import Job, by_rank, plan_batch
from service.admission.tracker import Tracker

_STUCK_RUNS: Final = 4.0  # a run is stuck after this many times its length,
_STUCK_S: Final = 0.02  # and this much more
_DECODED_AT_ONCE: Final = 3  # deeper in a queue, a lane may leave an image encoded for a while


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
        while (following := self._next_to_decode()) is not None:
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
        left = sorted([max(0.0, other.ready - now) for other in self._decoding if _keeps_from(other, job)])
        queued = [other for other in self._undecoded if other.rank < job.rank and _keeps_from(other, job)]
        rounds, turn = divmod(len(queued), len(left))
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
        """The decoders must get through the later stages that come before it."""
        works = [max(0.0, job.ready - now) for job in self._decoding if _keeps_from(job, room)]
        for job in self.waiting:
            if job.is_later_stage and not (job.taken or job.prepared) and job.rank <= room.rank:
                works.append(job.preparation[0].mean * job.run.inputs if job.is_room else job.prepare_s)
        if len(works) >= workers:
            room.decoded_at = now + sum(works) / workers + room.prepare_s
            room.ready = max(room.ready, room.decoded_at)

    def _has_worker_for(self, job: Job) -> bool:
        workers, decoding = self.workers, self._decoding
        if workers is None or len(decoding) < workers:
            return True
        return sum([_keeps_from(other, job) for other in decoding]) < workers

    def _next_to_decode(self) -> Job | None:
        if not self._undecoded:
            return None
        if self._has_worker_for(first := min(self._undecoded, key=by_rank)):
            return first
        later = [job for job in self._undecoded if job.is_later_stage]
        return first if later and self._has_worker_for(first := min(later, key=by_rank)) else None

    def _take(self, job: Job, at: float) -> None:
        job.taken, job.ready = True, at + job.prepare_s
        self._decoding.append(job)


def _keeps_from(other: Job, job: Job) -> bool:
    """A decoder. Lower priority keeps none from higher, and a new image none from a request that has begun."""
    return other.priority <= job.priority and (other.is_later_stage or not job.is_later_stage)


def _typical_s(jobs: list[Job]) -> float:
    total_s = 0.0
    for job in jobs:
        total_s += job.run.typical_s
    return total_s
