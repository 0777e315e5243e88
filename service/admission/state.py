"""The state that admission and dispatch share."""

import math

from service.admission.chains import Chain, Stage
from service.admission.contention import ContentionModel
from service.admission.corrections import BATCHED
from service.admission.costs import ImageKind, ReplicaCost
from service.admission.interface import CostEstimates, JobSpec, Overlap, ScheduledModel, SchedulerSettings
from service.admission.jobs import Job
from service.admission.queues import LaneQueue
from service.admission.rhythms import Beat
from service.admission.streams import RequestStream
from service.admission.tracker import SAMPLE_INTERVAL_S


class SchedulerState:
    """The lanes with their jobs, and the streams of requests that feed them."""

    def __init__(self, estimates: CostEstimates, settings: SchedulerSettings, overlap: Overlap, now: float) -> None:
        self.settings = settings
        self.contention = ContentionModel(estimates, settings, overlap, now)
        self.lanes: dict[str, LaneQueue] = {}
        self.costs: dict[str, list[ReplicaCost]] = {}  # by model
        self.streams: dict[tuple[str, int], RequestStream] = {}
        self.beats: dict[str, Beat] = {}  # of the cameras, by source
        self._chains: dict[str, Chain] = {}
        self.configured: list[RequestStream] = []
        self.mask = 0  # of the running replicas
        self.jobs_ended = 0
        self.outlook_until = -math.inf  # when what is expected of the streams must be worked out again
        self.ease_until = -math.inf  # the same, of whether time is ample
        self._advanced_to = -math.inf

    def add_model(self, model: ScheduledModel, estimates: CostEstimates) -> None:
        for device in model.devices:
            self.lanes.setdefault(device, LaneQueue(device, self.settings.prepare_workers))
        costs = self.costs[model.name] = self.contention.add(model, estimates)
        self.outlook_until = self.ease_until = -math.inf
        self.configured.append(RequestStream(model.name, model.priority, costs, model.deadline_s))

    def remove_model(self, name: str) -> None:
        self.contention.remove(self.costs.pop(name))
        self.configured = [stream for stream in self.configured if stream.model != name]
        self.streams = {key: stream for key, stream in self.streams.items() if stream.model != name}
        self._chains = {key: chain for key, chain in self._chains.items() if not chain.has_model(name)}
        self.outlook_until = -math.inf

    def lane_of(self, cost: ReplicaCost) -> LaneQueue:
        return self.lanes[cost.replica.device]

    def working(self, model: str, device: str | None) -> list[ReplicaCost]:
        """The model's replicas whose lanes are up, and not stuck unless all are. With a device, only the one there."""
        costs = [
            cost
            for cost in self.costs.get(model) or []
            if self.lane_of(cost).up and (device is None or cost.replica.device == device)
        ]
        return costs if len(costs) < 2 else [cost for cost in costs if not self.lane_of(cost).stuck] or costs

    def working_for(self, stage: Stage, device: str | None) -> list[ReplicaCost]:
        """There are none once a reload has taken the model that its stream belongs to."""
        return self.working(stage.model, device) if stage.home.model in self.costs else []

    def soonest_first(self, costs: list[ReplicaCost], inputs: int) -> list[ReplicaCost]:
        """By when they would have run so many inputs after all their work."""
        if len(costs) == 1:
            return costs
        return sorted(costs, key=lambda cost: self.lane_of(cost).work_s + cost.run_of(inputs).typical_s)

    def chain_of(self, request: JobSpec) -> Chain:
        name = request.chain or request.model
        chain = self._chains.get(name)
        if chain is None or not chain.serves(request):
            chain = self._chains[name] = Chain(request, self.costs)
        return chain

    def stream_of(self, request: JobSpec, label: str, model: str, priority: int) -> RequestStream:
        """Cameras are streams apart, so that other requests do not spoil their rhythm."""
        key = f"{label}\n" if self.beats and request.source in self.beats else label, priority
        if (stream := self.streams.get(key)) is None:
            stream = RequestStream(model, priority, self.costs[model], request.deadline - request.arrived)
            stream.name, self.streams[key] = request.chain or model, stream
        return stream

    def note_arrival(
        self, stream: RequestStream, request: JobSpec, at: float, allowed_s: float, image: ImageKind, now: float
    ) -> None:
        if self.beats and (beat := self.beats.get(request.source)) is not None:
            if beat.last != at:  # a request with stages arrives in several streams
                beat.arrive(at)
            if beat not in stream.beats:
                stream.add_camera(beat)
                self.outlook_until = now
        stream.arrive(at, allowed_s, image)
        if stream.has_changed:
            self.outlook_until = now

    def expect(self, source: str, model: str, priority: int, period_s: float | None) -> None:
        """A camera keeps its phase, unless its frames go to another stream from now on."""
        beat, self.outlook_until = self.beats.get(source), -math.inf
        if beat is not None and period_s is not None and (beat.model, beat.priority) == (model, priority):
            beat.period_s = period_s
            return
        self.beats.pop(source, None)
        for stream in self.streams.values():
            stream.beats = [each for each in stream.beats if each is not beat]
        if period_s is not None:
            self.beats[source] = Beat(model, priority, period_s)

    def put_rooms_aside(self) -> None:
        """While time is ample, no queue waits for a later stage."""
        for lane in self.lanes.values():
            lane.put_rooms_aside()

    def queue_rooms(self) -> None:
        """Before a timetable is made for a newcomer."""
        for lane in self.lanes.values():
            lane.queue_rooms()

    def typical_job(self, stream: RequestStream, cost: ReplicaCost, at: float) -> Job:
        job = Job(-1, cost, self.lane_of(cost), stream, at, at + stream.allowed_s, stream.image)
        if stream.work_s:
            job.ready, job.deadline = at + stream.lead_s, job.typical_end + stream.slack_s
        return job

    def lanes_beside(self, job: Job) -> list[LaneQueue]:
        """The other lanes whose work matters to the job, or the job to it."""
        if not self.contention.couples_lanes or len(self.lanes) == 1:
            return []
        devices = {cost.replica.device for cost in self.contention.costs if self.contention.interact(job.cost, cost)}
        return [
            lane
            for lane in self.lanes.values()
            if lane is not job.lane and lane.device in devices and lane.depth and not lane.stuck
        ]

    def advance(self, to: float) -> None:
        """Credits the running jobs with their progress."""
        if to > self._advanced_to:
            if self.mask:
                for lane in self.lanes.values():
                    if lane.running is not None:
                        _credit(lane.running, self.mask, to - self._advanced_to)
            self._advanced_to = to

    def start(self, job: Job, at: float) -> None:
        self.advance(at)
        job.lane.discard(job, at)
        self._switch(self.mask | job.cost.bit, at)
        job.lane.running, job.granted, job.not_before = job, True, -math.inf
        _credit(job, self.mask, self._advanced_to - at)

    def join(self, job: Job, running: Job, at: float) -> None:
        """The running job stands for the whole batch from here on."""
        job.lane.discard(job, at)
        job.is_joined = job.granted = True
        running.run = running.cost.run_of(min(running.run.inputs + job.run.inputs, running.cost.max_batch))
        running.due = min(running.due, job.due)
        running.is_sample = running.is_sample or at - running.cost.corrections.sampled_at(BATCHED) > SAMPLE_INTERVAL_S
        running.gives_way = running.gives_way and job.gives_way and job.priority >= running.priority

    def discard(self, job: Job, at: float) -> None:
        self.jobs_ended += 1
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
