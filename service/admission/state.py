"""The state that admission and dispatch share."""

import math

from service.admission.contention import ContentionModel
from service.admission.costs import ReplicaCost
from service.admission.forecast import play, play_alone
from service.admission.interface import CostEstimates, Overlap, ScheduledModel, SchedulerSettings
from service.admission.queues import Job, LaneQueue
from service.admission.streams import RequestStream
from service.admission.tracker import EXPIRY_S

EXPECTED = -1  # the id of a job that has not arrived


class SchedulerState:
    """The lanes with their jobs, and the streams of requests that feed them."""

    def __init__(self, estimates: CostEstimates, settings: SchedulerSettings, overlap: Overlap, now: float) -> None:
        self.settings = settings
        self.contention = ContentionModel(estimates, settings, overlap, now)
        self.lanes: dict[str, LaneQueue] = {}
        self.costs: dict[str, list[ReplicaCost]] = {}  # by model
        self.streams: dict[tuple[str, int], RequestStream] = {}
        self.configured: list[RequestStream] = []
        self.mask = 0  # of the running replicas
        self._advanced_to = -math.inf

    def add_model(self, model: ScheduledModel, estimates: CostEstimates) -> None:
        for device in model.devices:
            self.lanes.setdefault(device, LaneQueue(device, self.settings.prepare_workers))
        costs = self.costs[model.name] = self.contention.add(model, estimates)
        self.configured.append(RequestStream(model.name, model.priority, costs, model.deadline_s))

    def remove_model(self, name: str) -> None:
        self.contention.remove(self.costs.pop(name))
        self.configured = [stream for stream in self.configured if stream.model != name]
        self.streams = {key: stream for key, stream in self.streams.items() if stream.model != name}

    def lane_of(self, cost: ReplicaCost) -> LaneQueue:
        return self.lanes[cost.replica.device]

    def stream(self, model: str, priority: int, allowed_s: float) -> RequestStream:
        key = model, priority
        return self.streams.get(key) or self.streams.setdefault(key, RequestStream(*key, self.costs[model], allowed_s))

    def expected_job(self, stream: RequestStream, at: float) -> Job | None:
        """The stream's next request, on the replica where it would wait least."""
        costs = [cost for cost in stream.costs if self.lane_of(cost).up]
        if not costs:
            return None
        cost = costs[0] if len(costs) == 1 else min(costs, key=lambda c: (self.lane_of(c).depth + 1) * c.typical_s)
        return self.typical_job(stream, cost, at)

    def typical_job(self, stream: RequestStream, cost: ReplicaCost, at: float) -> Job:
        return Job(EXPECTED, cost, self.lane_of(cost), stream, at, at + stream.allowed_s, stream.image)

    def lanes_beside(self, job: Job) -> list[LaneQueue]:
        """The other lanes whose work matters to the job, or the job to it."""
        if not self.contention.couples_lanes:
            return []
        lanes: list[LaneQueue] = []
        for cost in self.contention.costs:
            lane = self.lane_of(cost)
            if lane is job.lane or not lane.depth or lane in lanes:
                continue
            if self.contention.interact(job.cost, cost) and not lane.stuck:
                lanes.append(lane)
        return lanes

    def play(self, now: float, queues: list[list[Job]], first: Job | None = None) -> None:
        """Sets the jobs' `start` and `end`, and leaves the lists as they are."""
        if len(queues) == 1:
            play_alone(now, queues[0][:])
            return
        excluded = self.contention.excluded if self.contention.may_exclude else None
        play(now, [queue[:] for queue in queues], excluded, first)

    def advance(self, to: float) -> None:
        """Credits the running jobs with their progress."""
        if to > self._advanced_to:
            if self.mask:
                running = [lane.running for lane in self.lanes.values() if lane.running is not None]
                for job in running:
                    _credit(job, self.mask, to - self._advanced_to)
                self._blame_lower_priority(running, to - self._advanced_to)
            self._advanced_to = to

    def start(self, job: Job, at: float) -> None:
        self.advance(at)
        job.lane.discard(job, at)
        delays, priority = job.lane.delays, job.stream.priority
        delays[priority] = max(0.0, min(delays.get(priority, 0.0), at - job.ready))
        self._switch(self.mask | job.cost.bit, at)
        job.lane.running, job.granted = job, True
        _credit(job, self.mask, self._advanced_to - at)

    def discard(self, job: Job, at: float) -> None:
        was_running = job is job.lane.running
        if was_running:
            self.advance(at)
            _credit(job, self.mask, -min(self._advanced_to - at, job.exposure.get(self.mask, 0.0)))
        job.lane.discard(job, at)
        if was_running:
            self._switch(self.mask & ~job.cost.bit, at)

    def expire(self, now: float) -> None:
        self.contention.expire(now)
        self.streams = {key: stream for key, stream in self.streams.items() if stream.recent(now)}
        for lane in self.lanes.values():
            lane.transit.expire(now)
            if lane.depth == 0:
                lane.delays.clear()
            lane.queue_delay = {key: lost for key, lost in lane.queue_delay.items() if now - lost.at < EXPIRY_S}

    def _blame_lower_priority(self, running: list[Job], seconds: float) -> None:
        """Adds up how far it sets higher priority back: by having its device, by slowing it, or by having it held."""
        lowest = max([job.stream.priority for job in running])
        for lane in self.lanes.values():
            job, delays = lane.running, lane.delays
            if job is not None:
                priority, slowdown = job.stream.priority, job.cost.slowdown
                for higher in delays:
                    if higher < priority:
                        delays[higher] += seconds
                if priority < lowest:
                    lower = sum([other.cost.bit for other in running if other.stream.priority > priority])
                    delays[priority] += seconds * (1 - slowdown[self.mask & ~lower] / slowdown[self.mask])
            elif lane.held is not None and (priority := lane.held.stream.priority) < lowest:
                delays[priority] = delays.get(priority, 0.0) + seconds

    def _switch(self, mask: int, at: float) -> None:
        """News from a lane is a little old, so what the others were credited with since `at` is put right."""
        if at < self._advanced_to:
            for lane in self.lanes.values():
                if lane.running is not None:
                    seconds = min(self._advanced_to - at, lane.running.exposure.get(self.mask, 0.0))
                    _credit(lane.running, self.mask, -seconds)
                    _credit(lane.running, mask, seconds)
        self.mask = mask


def _credit(job: Job, mask: int, seconds: float) -> None:
    job.exposure[mask] = job.exposure.get(mask, 0.0) + seconds
    job.done += seconds / job.cost.slowdown[mask]
