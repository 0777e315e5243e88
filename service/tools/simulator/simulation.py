"""Runs the server's own scheduler against modelled devices, event by event. Every figure from here is simulated."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from service.admission.interface import JobSpec, Refusal, Replica, ScheduledModel, Snapshot
from service.admission.scheduler import Scheduler
from service.common.percentiles import nearest_rank
from service.tools.simulator.modelled_devices import ModelledDevices, ModelledJob, ModelledLane
from service.tools.simulator.world import Change, World

_METER_INTERVAL_S = 0.5


@dataclass(frozen=True)
class ModelResult:
    offered: int
    refused: int
    on_time: int
    late: int  # with the dropped
    dropped: int
    goodput_per_s: float
    p99_ms: float | None  # of the answered requests; None if there were none
    refusals: dict[str, int]  # by reason

    @property
    def on_time_share(self) -> float:
        """Of the offered requests."""
        return self.on_time / self.offered if self.offered else 1.0

    @property
    def kept_share(self) -> float:
        """Of the admitted requests, those on time."""
        return self.on_time / (self.on_time + self.late) if self.on_time + self.late else 1.0


@dataclass(frozen=True)
class SimulationResult:
    models: dict[str, ModelResult]
    busy: dict[str, float]  # each device's share of the time
    snapshot: Snapshot  # the scheduler's view at the end


@dataclass
class Tally:
    offered: int = 0
    on_time: int = 0
    dropped: int = 0
    refusals: Counter[str] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)

    def outcome(self, seconds: float) -> ModelResult:
        ordered = sorted(self.latencies)
        return ModelResult(
            offered=self.offered,
            refused=self.refusals.total(),
            on_time=self.on_time,
            late=len(ordered) - self.on_time + self.dropped,
            dropped=self.dropped,
            goodput_per_s=self.on_time / seconds,
            p99_ms=1e3 * nearest_rank(ordered, 99) if ordered else None,
            refusals=dict(self.refusals),
        )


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
        self._noises = {model.name: random.Random(f"{world.seed} {model.name} noise") for model in world.models}
        self._order = itertools.count()
        self._events: list[tuple[float, int, Callable[[Any], None], Any]] = []
        self._work: dict[int, ModelledJob] = {}
        self._tallies = {model.name: Tally() for model in world.models}

    def run(self) -> SimulationResult:
        world, events, devices = self._world, self._events, self._devices
        for model in world.models:
            if model.name in world.arrivals:
                self._await_arrival(
                    model, world.arrivals[model.name].times(random.Random(f"{world.seed} {model.name}"))
                )
        for change in world.changes:
            if change.at_s < world.seconds:
                self._at(change.at_s, self._change, change)
        if world.meter:
            self._at(_METER_INTERVAL_S, self._read_meter, None)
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

    def _at(self, at: float, handle: Callable[[Any], None], argument: object) -> None:
        heapq.heappush(self._events, (at, next(self._order), handle, argument))

    def _jitter(self, model: str, noise: float) -> float:
        """Log-normal, so that a large noise has the long tail of real timings. The mean is 1."""
        return math.exp(self._noises[model].gauss(-noise * noise / 2, noise)) if noise else 1.0

    def _tally(self, request: JobSpec) -> Tally:
        return self._tallies[request.model]

    def _await_arrival(self, model: ScheduledModel, times: Iterator[float]) -> None:
        at = next(times, math.inf)
        if at < self._world.seconds:
            self._at(at, self._arrive, (model, times))

    def _arrive(self, source: tuple[ScheduledModel, Iterator[float]]) -> None:
        model, now = source[0], self._now
        self._await_arrival(*source)
        request = JobSpec(next(self._order), model.name, now, now + model.deadline_s, model.priority)
        tally = self._tally(request)
        tally.offered += 1
        world = self._world
        jitter = [self._jitter(model.name, noise) for noise in (world.host_noise, world.noise, world.host_noise)]
        answer = self._scheduler.offer(request)
        if isinstance(answer, Refusal):
            tally.refusals[answer.reason] += 1
            return
        replica = Replica(model.name, answer.device)
        solo = world.truth.solo[replica]
        times = solo.prepare_s * jitter[0], solo.run_s * jitter[1], solo.finish_s * jitter[2]
        work = self._work[request.id] = ModelledJob(request, replica, solo, *times)
        lane = self._devices.lanes[answer.device]
        urgency = (0, now) if self._world.settings.policy == "fifo" else (request.priority, request.deadline)
        heapq.heappush(lane.unprepared, (*urgency, request.id, work))
        self._feed_workers(lane)

    def _feed_workers(self, lane: ModelledLane) -> None:
        while lane.unprepared and lane.has_worker_for(lane.unprepared[0][0]):
            priority, _, id, work = heapq.heappop(lane.unprepared)
            if not work.withdrawn:
                lane.decoding[id] = priority
                self._at(self._now + work.prepare_s, self._prepared, work)

    def _prepared(self, work: ModelledJob) -> None:
        lane = self._devices.lanes[work.replica.device]
        work.prepared = True
        del lane.decoding[work.request.id]
        self._devices.count_host_traffic(work)
        self._scheduler.prepared(work.request.id, self._now, work.prepare_s)
        self._feed_workers(lane)
        self._start_next(lane)

    def _decide(self) -> float:
        while True:
            grants, drops, wake_at = self._scheduler.decide()
            for id in drops:
                self._drop(self._work[id])
            if not grants:
                return math.inf if wake_at is None else wake_at
            for id in grants:
                lane = self._devices.lanes[self._work[id].replica.device]
                lane.granted.append(self._work[id])
                self._start_next(lane)

    def _drop(self, work: ModelledJob) -> None:
        del self._work[work.request.id]
        work.withdrawn = True
        self._tally(work.request).dropped += 1

    def _start_next(self, lane: ModelledLane) -> None:
        while lane.running is None and (work := next((work for work in lane.granted if work.prepared), None)):
            lane.granted.remove(work)
            if work.request.deadline <= self._now:
                self._scheduler.remove(work.request.id)
                self._drop(work)
                continue
            work.started_at = self._now
            lane.running = work
            self._devices.retime(self._now)
            self._scheduler.started(work.request.id, self._now)

    def _finish_runs(self) -> None:
        now = self._now
        ended = [lane for lane in self._devices.lanes.values() if lane.ends_at <= now]
        for lane in ended:
            work, lane.running = lane.running, None
            assert work is not None
            self._scheduler.finished(work.request.id, now, now - work.started_at)
            self._at(now + work.finish_s, self._reply, work)
        self._devices.retime(now)
        for lane in ended:
            self._start_next(lane)

    def _reply(self, work: ModelledJob) -> None:
        request = self._work.pop(work.request.id).request
        self._scheduler.completed(request.id, self._now)
        tally = self._tally(request)
        tally.latencies.append(self._now - request.arrived)
        tally.on_time += self._now <= request.deadline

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
            self._at(self._now + _METER_INTERVAL_S, self._read_meter, None)
