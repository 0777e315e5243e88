"""Lanes that take the time that the figures say, and slow each other as they say."""

import heapq
import math
from dataclasses import dataclass, field

from service.admission.interface import CostEstimates, Replica, SoloCost
from service.admission.priors import SlowdownPriors
from service.tools.simulator.modelled_requests import ModelledRequest
from service.tools.simulator.routes import run_s


@dataclass(eq=False, slots=True)
class ModelledJob:
    id: int
    request: ModelledRequest
    stage: int
    inputs: int
    due: float
    replica: Replica
    solo: SoloCost
    prepare_s: float
    left_s: float  # of its run at full speed: for one input until it starts, and then for its whole batch
    finish_s: float
    prepared: bool = False
    withdrawn: bool = False
    started_at: float = 0.0
    demand_gbps: float = 0.0


_ByUrgency = list[tuple[int, float, int, ModelledJob]]  # a heap


@dataclass(eq=False, slots=True)
class ModelledLane:
    workers: float
    decoding: dict[ModelledJob, int] = field(default_factory=dict)  # the priorities
    unprepared: tuple[_ByUrgency, _ByUrgency] = field(default_factory=lambda: ([], []))  # first stages, and later ones
    granted: list[ModelledJob] = field(default_factory=list)
    running: list[ModelledJob] = field(default_factory=list)  # one batch, for which the first stands
    speed: float = 1.0
    pace: float = 1.0  # of the running job, with its slowdown
    ends_at: float = math.inf
    busy_s: float = 0.0

    def take_to_prepare(self) -> ModelledJob | None:
        """The most urgent job for which there is a decoder."""
        while heaps := [heap for heap in self.unprepared if heap and self._has_worker_for(heap[0][0], heap[0][3])]:
            priority, _, _, work = heapq.heappop(min(heaps, key=lambda heap: heap[0]))
            if not work.withdrawn:
                self.decoding[work] = priority
                return work
        return None

    def _has_worker_for(self, priority: int, work: ModelledJob) -> bool:
        """As in the server, lower priority keeps no decoder from higher, nor a first stage from a later one."""
        busy = [other for other, its in self.decoding.items() if its <= priority and (other.stage or not work.stage)]
        return len(busy) < self.workers

    def start(self, first: ModelledJob, now: float) -> None:
        """As in the server, granted jobs of its model join it while the longer run makes no granted job late."""
        self.granted.remove(first)
        self.running, solo, inputs = [first], first.solo, first.inputs
        latest_end, passed_s = first.due, 0.0
        for other in [job for job in self.granted if job.prepared] if solo.max_batch > 1 else ():
            fits = other.replica == first.replica and inputs + other.inputs <= solo.max_batch
            if fits and now + run_s(solo, inputs + other.inputs) <= min(latest_end, other.due):
                self.granted.remove(other)
                self.running.append(other)
                inputs, latest_end = inputs + other.inputs, min(latest_end, other.due)
            else:
                passed_s += run_s(other.solo, other.inputs)
                latest_end = min(latest_end, other.due - passed_s)
        first.started_at, first.demand_gbps = now, solo.batch_demand_gbps(inputs)
        first.left_s *= solo.batch_ratio(inputs)


class ModelledDevices:
    def __init__(self, truth: CostEstimates, prepare_workers: int | None) -> None:
        self.lanes = {replica.device: ModelledLane(prepare_workers or math.inf) for replica in truth.solo}
        self.outside_gbps = 0.0
        self.next_end = math.inf
        self._truth = SlowdownPriors(truth)
        self._slowdowns: dict[tuple[float, tuple[Replica, ...]], list[float]] = {}
        self._running: list[tuple[ModelledLane, ModelledJob]] = []
        self._moved_gb = 0.0
        self._at = 0.0

    def retime(self, now: float) -> None:
        """Call after anything has changed: credits progress at the old paces, and sets the new ones."""
        elapsed, self._at = now - self._at, now
        for lane, work in self._running:
            work.left_s -= elapsed * lane.pace
            lane.busy_s += elapsed
            lane.ends_at = math.inf
            self._moved_gb += elapsed * lane.pace * work.demand_gbps
        self._moved_gb += elapsed * self.outside_gbps
        self._running = [(lane, lane.running[0]) for lane in self.lanes.values() if lane.running]
        self.next_end = math.inf
        replicas = tuple(work.replica for _, work in self._running)
        for (lane, work), slowdown in zip(self._running, self._slowdowns_of(replicas), strict=True):
            lane.pace = lane.speed / slowdown
            lane.ends_at = now + max(0.0, work.left_s) / lane.pace
            self.next_end = min(self.next_end, lane.ends_at)

    def count_host_traffic(self, work: ModelledJob) -> None:
        self._moved_gb += work.inputs * work.solo.host_bytes / 1e9

    def take_traffic_gb(self, now: float) -> float:
        """What the memory controller has moved since the last call."""
        self.retime(now)
        moved, self._moved_gb = self._moved_gb, 0.0
        return moved

    def _slowdowns_of(self, replicas: tuple[Replica, ...]) -> list[float]:
        key = self.outside_gbps, replicas
        if key not in self._slowdowns:
            self._slowdowns[key] = [
                self._truth.under_load(victim, self.outside_gbps)
                * self._truth.beside(victim, [other for other in replicas if other != victim], self.outside_gbps)[0]
                for victim in replicas
            ]
        return self._slowdowns[key]
