"""Runs the server's own scheduler against modelled devices, event by event. Every figure from here is simulated."""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

from service.admission.interface import JobSpec, Refusal, Replica, StageJob
from service.admission.scheduler import Scheduler
from service.tools.simulator.modelled_devices import ModelledDevices, ModelledJob, ModelledLane
from service.tools.simulator.modelled_requests import ModelledRequest, OnEnd
from service.tools.simulator.results import SimulationResult, Tally
from service.tools.simulator.world import Change, Route, World

_METER_INTERVAL_S = 0.5


def simulate(world: World) -> SimulationResult:
    """Requests arrive for `world.seconds` and are followed to the end."""
    return Simulation(world).run()


class Simulation:
    def __init__(self, world: World) -> None:
        self._world = world
        self._now = 0.0
        self._scheduler = Scheduler(world.models, world.estimates, world.settings, lambda: self._now)
        self._devices = ModelledDevices(world.truth, world.settings.prepare_workers)
        # Each model has generators of its own, so that every policy meets the same load and the same noise.
        self._noises = {name: random.Random(f"{world.seed} {name} noise") for name in world.routes}
        self._order = itertools.count()
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._work: dict[int, ModelledJob] = {}
        self._tallies = {name: Tally() for name in world.routes}

    def run(self) -> SimulationResult:
        world, events, devices = self._world, self._events, self._devices
        for name, route in world.routes.items():
            arrivals = world.arrivals[name]
            for stream in range(arrivals.streams) if arrivals.cameras and arrivals.per_second else ():
                self.expect(_camera(route, stream), route, 1 / arrivals.per_second)
            self._await_arrival(route, arrivals.times(random.Random(f"{world.seed} {name}")))
        for change in world.changes:
            if change.at_s < world.seconds:
                self.at(change.at_s, self._change, change)
        if world.meter:
            self.at(_METER_INTERVAL_S, self._read_meter, None)
        wake_at = math.inf
        while (now := min(events[0][0] if events else math.inf, devices.next_end, wake_at)) < math.inf:
            self._now = now
            if devices.next_end <= now:
                self._finish_runs()
            while events and events[0][0] <= now:
                _, _, handle, argument = heapq.heappop(events)
                handle(argument)
            wake_at = self._decide()
        return SimulationResult(
            {name: tally.outcome(world.seconds) for name, tally in self._tallies.items()},
            {device: lane.busy_s / max(self._now, world.seconds) for device, lane in devices.lanes.items()},
            self._scheduler.snapshot(),
        )

    @property
    def now(self) -> float:
        return self._now

    def expect(self, source: str, route: Route, period_s: float) -> None:
        self._scheduler.expect(source, route.model, route.priority, period_s)

    def offer(self, route: Route, arrived: float, source: str = "", on_end: OnEnd | None = None) -> None:
        """For a sender that decides as it goes. The world must have a route of this name, if only with no arrivals."""
        terms = arrived, arrived + route.deadline_s, route.priority
        spec = JobSpec(next(self._order), route.model, *terms, stages=route.stages, chain=route.name, source=source)
        request = ModelledRequest(spec, route, self._noises[route.name], on_end)
        jitter = self._jitters(request)
        tally = self._tally(spec)
        tally.offered += 1
        answer = self._scheduler.offer(spec)
        if isinstance(answer, Refusal):
            tally.refusals[answer.reason] += 1
            self._end(request)
        else:
            self._submit(request, 0, StageJob(spec.id, answer.device, 1, answer.is_easy, answer.due), jitter)

    def _end(self, request: ModelledRequest) -> None:
        """As an event of its own, since the sender may offer the next at once."""
        if request.on_end is not None:
            self.at(self._now, request.on_end, request)

    def at(self, at: float, handle: Callable[[Any], None], argument: object) -> None:
        heapq.heappush(self._events, (at, next(self._order), handle, argument))

    def _jitters(self, request: ModelledRequest) -> list[float]:
        """For a job's three times. Log-normal, so that a large noise has the long tail of real timings, with mean 1."""
        noises = self._world.host_noise, self._world.noise, self._world.host_noise
        return [math.exp(request.chance.gauss(-noise * noise / 2, noise)) if noise else 1.0 for noise in noises]

    def _tally(self, request: JobSpec) -> Tally:
        return self._tallies[request.chain]

    def _await_arrival(self, route: Route, times: Iterator[tuple[float, int]]) -> None:
        at, stream = next(times, (math.inf, 0))
        if at < self._world.seconds:
            self.at(at, self._arrive, (route, times, stream))

    def _arrive(self, source: tuple[Route, Iterator[tuple[float, int]], int]) -> None:
        (route, times, stream), now = source, self._now
        self._await_arrival(route, times)
        camera = _camera(route, stream) if self._world.arrivals[route.name].cameras else ""
        self.offer(route, now, camera)

    def _submit(self, request: ModelledRequest, stage: int, job: StageJob, jitter: list[float]) -> None:
        spec = request.spec
        replica = Replica(spec.stages[stage - 1].model if stage else spec.model, job.device)
        solo = self._world.truth.solo[replica]
        prepare_s = job.inputs * solo.each_crop_s if stage in request.crops else solo.prepare_s
        times = prepare_s * jitter[0], solo.run_s * jitter[1], solo.finish_s * jitter[2]
        work = self._work[job.id] = ModelledJob(job.id, request, stage, job.inputs, job.due, replica, solo, *times)
        request.devices[stage] = job.device
        request.open_jobs += 1
        lane = self._devices.lanes[job.device]
        urgency = (0, spec.arrived) if self._world.settings.policy == "fifo" else (spec.priority, spec.deadline)
        heapq.heappush(lane.unprepared[stage > 0], (*urgency, job.id, work))
        self._feed_workers(lane)

    def _feed_workers(self, lane: ModelledLane) -> None:
        while work := lane.take_to_prepare():
            self.at(self._now + work.prepare_s, self._prepared, work)

    def _prepared(self, work: ModelledJob) -> None:
        lane = self._devices.lanes[work.replica.device]
        work.prepared = True
        del lane.decoding[work]
        self._devices.count_host_traffic(work)
        self._scheduler.prepared(work.id, self._now, work.prepare_s)
        self._feed_workers(lane)
        self._start_next(lane)

    def _decide(self) -> float:
        while True:
            grants, drops, wake_at = self._scheduler.decide()
            for id in drops:
                self._drop(self._work[id])
            if not grants:
                return math.inf if wake_at is None else wake_at
            lanes = [self._devices.lanes[self._work[id].replica.device] for id in grants]
            for lane, id in zip(lanes, grants, strict=True):
                lane.granted.append(self._work[id])
            for lane in lanes:  # only now, since a lane gets the grants of a batch together
                self._start_next(lane)

    def _drop(self, work: ModelledJob) -> None:
        """Whatever its stage, its request has failed."""
        del self._work[work.id]
        work.withdrawn = True
        if not work.request.is_dropped:
            work.request.is_dropped = True
            self._tally(work.request.spec).dropped += 1
            self._scheduler.end_request(work.request.spec.id)
            self._end(work.request)

    def _start_next(self, lane: ModelledLane) -> None:
        while not lane.running and (work := next((work for work in lane.granted if work.prepared), None)):
            if work.request.spec.deadline <= self._now:
                lane.granted.remove(work)
                self._scheduler.remove(work.id)
                self._drop(work)
                continue
            lane.start(work, self._now)
            self._devices.retime(self._now)
            self._scheduler.started(work.id, self._now)
            for other in lane.running[1:]:
                self._scheduler.joined(other.id, self._now)

    def _finish_runs(self) -> None:
        now = self._now
        ended = [lane for lane in self._devices.lanes.values() if lane.ends_at <= now]
        for lane in ended:
            batch, lane.running = lane.running, []
            for work in batch:
                self._scheduler.finished(work.id, now, now - batch[0].started_at)
                work.request.run_s += now - batch[0].started_at
                work.request.host_s += work.prepare_s + work.finish_s
                self.at(now + work.finish_s, self._take_result, work)
        self._devices.retime(now)
        for lane in ended:
            self._start_next(lane)

    def _take_result(self, work: ModelledJob) -> None:
        request, spec = self._work.pop(work.id).request, work.request.spec
        self._scheduler.completed(work.id, self._now)
        request.open_jobs -= 1
        if request.is_dropped:
            return
        for stage in request.stages_after(work.stage, work.replica.device):
            self._release(request, stage, work)
        if not request.open_jobs:
            self._scheduler.end_request(spec.id)
            tally = self._tally(spec)
            tally.latencies.append(self._now - spec.arrived)
            if self._now <= spec.deadline:
                tally.count_on_time(sum(request.crops.values()), request.left_out)
            request.is_answered = True
            self._end(request)

    def _release(self, request: ModelledRequest, stage: int, before: ModelledJob) -> None:
        lane_of, inputs = request.spec.stages[stage - 1].lane_of, request.crops.get(stage, before.inputs)
        device = None if lane_of is None else request.devices[lane_of]
        jobs = self._scheduler.release(request.spec.id, stage, inputs, self._order, device)
        assert not isinstance(jobs, Refusal), "no modelled lane goes down"
        request.left_out += inputs - sum(job.inputs for job in jobs)
        for job in jobs:
            self._submit(request, stage, job, self._jitters(request))

    def _change(self, change: Change) -> None:
        self._devices.retime(self._now)
        for device, speed in change.speed.items():
            self._devices.lanes[device].speed = speed
        if change.outside_gbps is not None:
            self._devices.outside_gbps = change.outside_gbps
        self._devices.retime(self._now)

    def _read_meter(self, _: None) -> None:
        self._scheduler.observe_bandwidth(self._devices.take_traffic_gb(self._now) / _METER_INTERVAL_S)
        if self._now + _METER_INTERVAL_S < self._world.seconds:
            self.at(self._now + _METER_INTERVAL_S, self._read_meter, None)


def _camera(route: Route, stream: int) -> str:
    return f"{route.name} {stream}"
