"""Jobs, and the lanes in which they wait."""

import heapq
import math
from bisect import bisect, insort
from itertools import chain
from operator import attrgetter

from service.admission.costs import ImageKind, ReplicaCost
from service.admission.streams import RequestStream
from service.admission.tracker import Tracker

_STUCK_RUNS, _STUCK_S = 4, 0.02  # a run is stuck after this many times its length, and this much more
_DECODED_AT_ONCE = 3  # deeper in a queue, a lane may leave an image encoded for a while

by_rank = attrgetter("rank")


class Job:
    """An admitted request, a candidate for admission, or an arrival that is only expected."""

    __slots__ = (
        "arrived",
        "cost",
        "deadline",
        "done",
        "due",
        "end",
        "exposure",
        "finished_at",
        "granted",
        "held_s",
        "id",
        "image",
        "lane",
        "preparation",
        "prepare_from",
        "prepare_pad_s",
        "prepare_s",
        "prepared",
        "priority",
        "probe",
        "rank",
        "ready",
        "start",
        "stream",
        "unqueued",
        "was_held",
    )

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
        self.id = id
        self.cost = cost
        self.lane = lane
        self.stream = stream
        self.image = image
        self.priority = priority = stream.priority  # in the queue, where it may be raised
        self.arrived = arrived
        self.deadline = deadline
        self.due = deadline - cost.margin_s  # when it should leave the device
        self.rank = (priority, deadline, id)
        self.preparation = tracker, scale = cost.preparation(image)
        self.prepare_s = tracker.mean * scale
        self.prepare_pad_s = 2 * (tracker.deviation * scale + lane.transit.deviation)
        self.prepare_from: float | None = None  # when a worker took it
        self.ready = arrived + lane.transit.mean + self.prepare_s + self.prepare_pad_s  # a forecast until prepared
        self.prepared = self.granted = self.was_held = False
        self.unqueued = False  # it went straight to an idle worker
        self.probe = False  # admitted against the estimates, to test them
        self.done = 0.0  # seconds of solo work
        self.exposure: dict[int, float] = {}  # seconds on the device, by the mask of what ran; empty until it starts
        self.held_s = 0.0
        self.finished_at = math.inf
        self.start = self.end = 0.0  # in the last forecast

    def raise_to(self, priority: int) -> None:
        self.priority, self.rank = priority, (priority, self.deadline, self.id)

    @property
    def slack_s(self) -> float:
        """What it has to spare on an idle server."""
        return self.due - self.ready - self.cost.padded_s

    def bears(self, harm: float) -> bool:
        """Whether it is on time on an idle server while it loses this share of its speed throughout."""
        return harm == 0 or self.cost.device_s * harm <= self.slack_s * (1 - harm)

    def most_delay_s(self, harm: float, span_s: float) -> float:
        """Under that harm for so long. If only slowed, it loses no more than that share of the time that it has."""
        return span_s if harm == 1 else harm * min(span_s, self.due - self.ready)

    @property
    def typical_rest_s(self) -> float:
        """From its start to its reply, alone and with no margin."""
        return self.cost.typical_s + self.cost.finish.mean

    @property
    def typical_end(self) -> float:
        """When an idle server would reply."""
        return self.arrived + self.lane.transit.mean + self.prepare_s + self.typical_rest_s


class QueueDelay:
    """The time that the jobs of one priority on one lane lose to other work, each beyond its own solo time."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.peak = 0.0
        self.at = -math.inf  # when the last of them left the lane

    def add(self, lost_s: float, at: float) -> None:
        self.count += 1
        self.mean += (lost_s - self.mean) / min(self.count, 64)
        self.peak = max(lost_s, self.peak * math.exp(min(0.0, self.at - at) / 10))
        self.at = at


class LaneQueue:
    def __init__(self, device: str, workers: int | None) -> None:
        self.device = device
        self.up = True
        self.running: Job | None = None
        self.granted: list[Job] = []  # not yet started, in the order of the grants
        self.waiting: list[Job] = []  # by rank
        self.free_at = self.idle_at = -math.inf  # when it last ended a run, and last had no job at all
        self.transit = Tracker(0.0)  # from a request's arrival to an idle worker
        self.queue_delay: dict[int, QueueDelay] = {}
        self.delays: dict[int, float] = {}  # by priority: how far its work is behind because of lower priority
        self.held: Job | None = None
        self.holds = 0
        self._held_since = 0.0
        self._workers = workers
        self._decoding: list[Job] = []  # taken to be in a worker's hands

    @property
    def depth(self) -> int:
        return (self.running is not None) + len(self.granted) + len(self.waiting)

    @property
    def stuck(self) -> bool:
        """Its job has overrun so far that nothing can be planned around it."""
        return self.until_stuck_s <= 0

    @property
    def until_stuck_s(self) -> float:
        job = self.running
        return math.inf if job is None else _STUCK_RUNS * job.cost.device_s + _STUCK_S - job.done

    def delay_s(self, priority: int, now: float) -> float:
        """How much further this priority's work would be by now, had there been no lower priority."""
        delay_s, running = self.delays.get(priority, 0.0), self.running
        if not delay_s or (running is not None and running.stream.priority <= priority):
            return delay_s
        queued = chain(self.granted, self.waiting_down_to(priority))
        ready = min((job.ready for job in queued if job.stream.priority <= priority), default=now)
        return max(0.0, min(delay_s, now - ready))

    def committed(self) -> list[Job]:
        """What will run whatever is decided from here on."""
        return [self.running, *self.granted] if self.running else self.granted[:]

    def committed_s(self, job: Job) -> float:
        """The device time that it would be committed to if the job were granted too."""
        return sum(other.cost.padded_s for other in self.committed()) + job.cost.padded_s

    def waiting_down_to(self, priority: int) -> list[Job]:
        return self.waiting[: bisect(self.waiting, (priority, math.inf, 0), key=by_rank)]

    def add(self, job: Job) -> None:
        if self.depth == 0:
            self.idle_at = job.arrived
        if self._has_worker_for(job):
            job.unqueued = self.depth < _DECODED_AT_ONCE
            self._take(job, job.arrived + self.transit.mean)
        insort(self.waiting, job, key=by_rank)

    def discard(self, job: Job, at: float) -> None:
        self.end_preparation(job, at)
        if job is self.held:
            self.hold(None, at)
        if job is self.running:
            self.running, self.free_at = None, at
        else:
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
        if job in self._decoding:
            self._decoding.remove(job)
            for following in chain(self.granted, self.waiting):
                if following.prepare_from is None and not following.prepared and self._has_worker_for(following):
                    self._take(following, max(at, following.arrived))
                    break

    def forecast_preparation(self, queue: list[Job], now: float) -> None:
        """Updates when the unprepared jobs of `queue` will be ready. Workers take them in its order."""
        if self._workers is None or not self._decoding:
            return
        for job in self._decoding:
            end = (job.prepare_from or 0.0) + job.prepare_s
            if end < now and not job.granted:  # a granted job may be prepared without our knowing
                end = now
            job.ready = end + job.prepare_pad_s
        untaken = [job for job in queue if job.prepare_from is None and not job.prepared]
        if not untaken:
            return
        rivals = self._decoding_down_to(min(job.stream.priority for job in untaken))
        ends = sorted([-math.inf] * self._workers + [job.ready - job.prepare_pad_s for job in rivals])
        free_at, transit = ends[-self._workers :], self.transit.mean
        for job in untaken:
            start = job.arrived + transit
            end = (start if start > free_at[0] else free_at[0]) + job.prepare_s
            heapq.heapreplace(free_at, end)
            job.ready = end + job.prepare_pad_s

    def hold(self, job: Job | None, now: float) -> None:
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

    def learn_queue_delay(self, job: Job, at: float) -> None:
        queue_delay = self.queue_delay.get(job.priority) or self.queue_delay.setdefault(job.priority, QueueDelay())
        queue_delay.add(max(0.0, at - max(job.ready, queue_delay.at) - job.cost.typical_s), at)

    def _has_worker_for(self, job: Job) -> bool:
        """Lower priority keeps no worker from higher."""
        return self._workers is None or len(self._decoding_down_to(job.stream.priority)) < self._workers

    def _decoding_down_to(self, priority: int) -> list[Job]:
        return [job for job in self._decoding if job.stream.priority <= priority]

    def _take(self, job: Job, at: float) -> None:
        job.prepare_from = at
        if self._workers is not None:
            self._decoding.append(job)
