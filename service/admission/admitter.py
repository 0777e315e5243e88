"""What every policy's admission begins with: the request as a job on each replica that could run it."""

from abc import ABC, abstractmethod

from service.admission.interface import JobSpec, Refusal
from service.admission.outlook import Outlook
from service.admission.queues import Job
from service.admission.state import SchedulerState


class Booking:
    def __init__(self, job: Job, place: int, holds: dict[Job, float]) -> None:
        self.job = job  # on the chosen replica, with the forecast in its `end`
        self.place = place  # among its lane's waiting jobs
        self.holds = holds  # until when jobs must wait, for all to be on time


class Admitter(ABC):
    def __init__(self, state: SchedulerState, outlook: Outlook) -> None:
        self._state, self._outlook = state, outlook

    def consider(self, request: JobSpec, now: float) -> Booking | Refusal:
        """The job is not yet queued."""
        state = self._state
        costs = [cost for cost in state.costs[request.model] if state.lane_of(cost).up]
        if not costs:
            devices = ", ".join(cost.replica.device for cost in state.costs[request.model])
            return Refusal("unavailable", f"{request.model} cannot run while {devices} is down. Retry shortly.", 1.0)
        costs = [cost for cost in costs if not state.lane_of(cost).stuck] or costs
        arrived, deadline, image = request.arrived, request.deadline, (request.megapixels, request.image_format)
        stream = state.stream(request.model, self._priority(request, now), deadline - arrived)
        jobs = [Job(request.id, cost, state.lane_of(cost), stream, arrived, deadline, image) for cost in costs]
        return self._choose(jobs, now)

    def forget(self, model: str) -> None:
        """Before it leaves the state. Only a policy that keeps something about models has anything to do."""
        return

    @abstractmethod
    def _priority(self, request: JobSpec, now: float) -> int:
        """The one at which it is scheduled."""

    @abstractmethod
    def _choose(self, jobs: list[Job], now: float) -> Booking | Refusal:
        """Takes the same request on each of its replicas."""
