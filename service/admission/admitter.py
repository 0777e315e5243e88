"""What every policy's admission begins with: the request as a job on each replica that could run it."""

from abc import ABC, abstractmethod

from service.admission.interface import JobSpec, Refusal
from service.admission.queues import Job
from service.admission.state import SchedulerState


class Admitter(ABC):
    def __init__(self, state: SchedulerState) -> None:
        self._state = state

    def consider(self, request: JobSpec, now: float) -> Job | Refusal:
        """The job on the chosen replica, with the forecast in its `end`. It is not yet queued."""
        state = self._state
        costs = [cost for cost in state.costs[request.model] if state.lane_of(cost).up]
        if not costs:
            devices = ", ".join(cost.replica.device for cost in state.costs[request.model])
            return Refusal("unavailable", f"{request.model} cannot run while {devices} is down. Retry shortly.", 1.0)
        costs = [cost for cost in costs if not state.lane_of(cost).stuck] or costs
        arrived, deadline, image = request.arrived, request.deadline, (request.megapixels, request.image_format)
        stream = state.stream(request.model, request.priority, deadline - arrived)
        jobs = [Job(request.id, cost, state.lane_of(cost), stream, arrived, deadline, image) for cost in costs]
        return self._choose(jobs, now)

    @abstractmethod
    def _choose(self, jobs: list[Job], now: float) -> Job | Refusal:
        """Takes the same request on each of its replicas."""
