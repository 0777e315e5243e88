"""A request's stages laid out on idle lanes: where each would run, for how long, and what must follow it."""

import math
from typing import Final

from service.admission.chains import Stage
from service.admission.costs import ReplicaCost
from service.admission.jobs import KEPT_DEVIATIONS
from service.admission.queues import LaneQueue
from service.admission.staged import StagedJob, StagedRequest
from service.admission.state import SchedulerState
from service.admission.streams import RequestStream

_CROWD_SHARE: Final = 0.6  # of its deadline: the most that a request may need with room for more crops than the mean


class Step:
    """One stage on one replica. Its times count from the arrival of the outline's first step."""

    opens_s: float = 0.0  # when its inputs exist
    start_s: float = 0.0
    end_s: float = 0.0  # when the front has its result
    tail_s: float = 0.0  # from then to the end of the stages that wait for it
    tail_margin_s: float = 0.0
    segments_s: float = 0.0  # the part of the tail that cannot be left out
    is_awaited_elsewhere: bool = False  # the next stage, or one of them, is on another lane
    levels: int = 1  # it and the longest line of stages after it

    def __init__(
        self,
        stage: Stage,
        cost: ReplicaCost,
        lane: LaneQueue,
        inputs: int,
        parent: "Step | None",
        request: StagedRequest,
    ) -> None:
        self.stage, self.cost, self.lane, self.parent = stage, cost, lane, parent
        self.run = run = cost.run_of(inputs)
        self.expected_inputs: float = 1.0 if parent is None else parent.expected_inputs
        if stage.crops is not None:
            self.expected_inputs = min(stage.crops.mean, inputs)
            self.preparation = cost.cropping, float(min(inputs, cost.max_batch))
        else:
            spec = request.spec
            self.preparation = cost.preparation((None, None) if stage.index else (spec.megapixels, spec.image_format))
        tracker, scale = self.preparation
        self.prepare_s: float = tracker.mean * scale
        if run.count > 1:  # the first job starts while the others are prepared, unless the decoders are the slower
            all_s = self.prepare_s * math.ceil(run.count / (lane.workers or run.count))
            self.prepare_s = max(self.prepare_s, all_s - run.typical_s * (1 - 1 / run.count))
        host_s, transit_s, finish_s = tracker.deviation * scale, lane.transit.deviation, cost.finish.deviation
        host_variance = host_s * host_s + transit_s * transit_s + finish_s * finish_s
        self.margin_s = KEPT_DEVIATIONS * math.sqrt(run.variance + run.doubt_s * run.doubt_s + host_variance)

    @property
    def slack_share(self) -> float:
        """Of the time that it and its tail can spare. Waiting is alike for all stages, and slowdowns grow with them."""
        own_s = self.end_s - self.opens_s
        return (1 / self.levels + own_s / (own_s + self.tail_s)) / 2

    @property
    def expected_s(self) -> float:
        """Its time on the device, on average."""
        inputs = max(1, math.ceil(self.expected_inputs))
        return self.cost.run_of(inputs).typical_s * self.expected_inputs / inputs

    def follows(self, other: "Step") -> bool:
        return self.parent is not None and (self.parent is other or self.parent.follows(other))


class Outline:
    """From one stage on. A later stage of crops has as many as `crowding` says."""

    def __init__(
        self,
        state: SchedulerState,
        request: StagedRequest,
        stage: Stage,
        cost: ReplicaCost,
        inputs: int,
        crowding: float,
    ) -> None:
        self._state, self.request = state, request
        self.steps = [Step(stage, cost, state.lane_of(cost), inputs, None, request)]
        self.missing: Stage | None = None  # the first that has no working lane
        self.has_one_crop = True  # at most, in each later stage
        if stage.has_followers:
            self._add_followers(crowding)
        self.total_s = self._time_steps()

    @property
    def total_margin_s(self) -> float:
        return self.steps[0].margin_s + self.steps[0].tail_margin_s

    def stream_of(self, step: Step) -> RequestStream:
        request, stage = self.request, step.stage
        return self._state.stream_of(request.spec, stage.label, stage.home.model, request.priority)

    def job(self, step: Step, id: int, arrived: float, deadline: float) -> StagedJob:
        """With all of the step's inputs."""
        request = self.request
        job = StagedJob(id, step.cost, step.lane, self.stream_of(step), arrived, deadline, request.spec, step.stage)
        job.run = job.own_run = step.run
        job.preparation, job.prepare_s = step.preparation, step.prepare_s
        job.ready = arrived + step.lane.transit.mean + step.prepare_s
        job.tail_s = step.tail_s
        if step.parent is not None:
            job.is_room, job.expected_share = True, step.expected_s / step.run.typical_s
        job.last_start = (deadline if job.is_room else request.deadline - step.segments_s) - step.cost.single.least_s
        return job

    def evenly(self, at: float) -> list[StagedJob]:
        """A job for each step, with the same time for each stage. That will do where time is ample."""
        jobs: list[StagedJob] = []
        for step in self.steps:
            arrived = at if step.parent is None else jobs[self.steps.index(step.parent)].deadline
            deadline = self.request.deadline
            if step.levels > 1:
                deadline = arrived + (deadline - arrived) / step.levels
            jobs.append(job := self.job(step, self.request.spec.id, arrived, deadline))
            job.early_s = max(0.0, arrived - at - step.opens_s)
        return jobs

    def latest(self, step: Step, at: float) -> float:
        """The step's deadline if it took all the time that the later stages can do without."""
        deadline = self.request.deadline
        spare_s = (deadline - at - self.total_s) * step.tail_s / self.total_s
        return deadline - step.tail_s - min(step.tail_margin_s, spare_s)

    def describe_streams(self) -> list[RequestStream]:
        """Tells each of the request's streams what such a request asks of its lanes. Returns them."""
        spec, streams = self.request.spec, []
        all_s = sum([step.end_s - step.opens_s for step in self.steps])
        slack_s = max(0.0, spec.deadline - spec.arrived - self.total_s)
        for step in self.steps:
            share = (step.end_s - step.opens_s) / all_s
            if (stream := self.stream_of(step)) not in streams:
                streams.append(stream)
                stream.family = streams[0].family
                stream.work_s, stream.lead_s, stream.slack_s = 1e-6, step.start_s, 0.0
            stream.work_s += step.expected_s
            stream.slack_s += slack_s * (share + 1 / len(self.steps)) / 2
        return streams

    def _add_followers(self, crowding: float) -> None:
        state, request, first = self._state, self.request, self.steps[0]
        found = {first.stage.index: first}  # by stage; an absent one has the step that it would have followed
        for stage in request.chain.stages[first.stage.index + 1 :]:
            if (parent := found.get(stage.after)) is None:
                continue
            if stage.segment_of is not None and not stage.exists_after(self._device(stage.segment_of, found)):
                found[stage.index] = parent
                continue
            costs = state.working_for(stage, None if stage.lane_of is None else self._device(stage.lane_of, found))
            if not costs:
                self.missing = self.missing or stage
                continue
            inputs = parent.run.inputs
            if stage.crops is not None:
                inputs = stage.crops.planned(crowding)
                self.has_one_crop = self.has_one_crop and inputs == 1
            cost = costs[0] if len(costs) == 1 else state.soonest_first(costs, inputs)[0]
            found[stage.index] = step = Step(stage, cost, state.lane_of(cost), inputs, parent, request)
            self.steps.append(step)

    def _device(self, stage: int, found: dict[int, Step]) -> str:
        return found[stage].lane.device if stage in found else self.request.devices.get(stage, "")

    def _time_steps(self) -> float:
        total_s, steps = 0.0, self.steps
        for index, step in enumerate(steps):
            step.opens_s = 0.0 if step.parent is None else step.parent.end_s
            step.start_s = step.opens_s + step.lane.transit.mean + step.prepare_s
            for earlier in steps[:index]:
                if earlier.lane is step.lane:
                    step.start_s = max(step.start_s, earlier.start_s + earlier.run.typical_s)
            step.end_s = step.start_s + step.run.typical_s + step.cost.finish.mean
            total_s = max(total_s, step.end_s)
        for step in steps[:0:-1]:
            parent = step.parent
            assert parent is not None
            parent.tail_s = max(parent.tail_s, step.end_s - parent.end_s + step.tail_s)
            parent.tail_margin_s = max(parent.tail_margin_s, step.margin_s + step.tail_margin_s)
            parent.is_awaited_elsewhere = parent.is_awaited_elsewhere or step.lane is not parent.lane
            parent.levels = max(parent.levels, step.levels + 1)
            if step.stage.crops is None:
                parent.segments_s = max(parent.segments_s, step.cost.single.least_s + step.segments_s)
        return total_s


def fitting_outline(state: SchedulerState, request: StagedRequest, cost: ReplicaCost, crowding: float = 1.0) -> Outline:
    """Of the whole request, with no more crops than idle lanes could finish in time, but at least one.

    Room for more than the mean must leave it time to wait, or the rare crowd would have every other request refused.
    """
    allowed_s = request.deadline - request.spec.arrived
    while True:
        outline = Outline(state, request, request.chain.stages[0], cost, 1, crowding)
        needs_s = outline.total_s + outline.total_margin_s
        if outline.has_one_crop or needs_s <= allowed_s * (_CROWD_SHARE if crowding > 0 else 1.0):
            return outline
        crowding -= 0.5 if crowding > 0 else 0.25
