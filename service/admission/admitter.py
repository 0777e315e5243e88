"""What every policy's admission begins with: the request as a job on each replica that could run it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from service.admission import refusals
from service.admission.bookings import Booking
from service.admission.chains import Stage
from service.admission.costs import ReplicaCost
from service.admission.interface import JobSpec, Refusal
from service.admission.jobs import Job
from service.admission.outline import Outline, fitting_outline
from service.admission.outlook import Outlook
from service.admission.staged import StagedRequest
from service.admission.state import SchedulerState


class Admitter(ABC):
    def __init__(self, state: SchedulerState, outlook: Outlook) -> None:
        self._state, self._outlook = state, outlook

    def consider(self, request: JobSpec, now: float) -> Booking | Refusal:
        """The job is not yet queued."""
        state = self._state
        costs = state.working(request.model, None)
        if not costs:
            return self._unavailable(request, request.model, None)
        if request.stages:
            return self._consider_whole(request, costs, now)
        arrived, deadline, image = request.arrived, request.deadline, (request.megapixels, request.image_format)
        stream = state.stream_of(request, request.model, request.model, self._priority(request, now))
        jobs = [Job(request.id, cost, state.lane_of(cost), stream, arrived, deadline, image) for cost in costs]
        return self._choose(request, jobs, now)

    def release(
        self, request: StagedRequest, stage: Stage, inputs: int, ids: Iterator[int], device: str | None, now: float
    ) -> list[Job] | Refusal:
        """The jobs are queued."""
        if stage.crops is not None:
            stage.crops.add(inputs)
        costs = self._state.working_for(stage, device)
        if not inputs or not costs:
            request.free_rooms(stage)
            return self._unavailable(request.spec, stage.model, device) if inputs else []
        return self._release(request, stage, inputs, costs, ids, now)

    def forget(self, model: str) -> None:
        """Before it leaves the state. Only a policy that keeps something about models has anything to do."""
        return

    def _consider_whole(self, spec: JobSpec, costs: list[ReplicaCost], now: float) -> Booking | Refusal:
        state = self._state
        for stage in spec.stages:
            if stage.model not in state.costs:
                return self._unavailable(spec, stage.model, None)
        request = StagedRequest(spec, state.chain_of(spec), self._priority(spec, now))
        outlines = [fitting_outline(state, request, cost) for cost in costs]
        if complete := [outline for outline in outlines if outline.missing is None]:
            return self._choose_whole(complete, now)
        missing = outlines[0].missing
        assert missing is not None
        return self._unavailable(spec, missing.model, None)

    def _unavailable(self, request: JobSpec, model: str, device: str | None) -> Refusal:
        devices = [cost.replica.device for cost in self._state.costs.get(model, [])]
        return refusals.unavailable(request.chain or request.model, [device] if devices and device else devices)

    @abstractmethod
    def _priority(self, request: JobSpec, now: float) -> int:
        """The one at which it is scheduled."""

    @abstractmethod
    def _choose(self, request: JobSpec, jobs: list[Job], now: float) -> Booking | Refusal:
        """Takes the request on each of its replicas."""

    @abstractmethod
    def _choose_whole(self, outlines: list[Outline], now: float) -> Booking | Refusal:
        """Takes a request with stages, beginning on each replica of the first."""

    @abstractmethod
    def _release(
        self,
        request: StagedRequest,
        stage: Stage,
        inputs: int,
        costs: list[ReplicaCost],
        ids: Iterator[int],
        now: float,
    ) -> list[Job]:
        """Takes the replicas that could run the stage, and at least one input."""
