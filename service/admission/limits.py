"""The rates that a user can set: each model's `min_rate`, and `budget_gbps`."""

from typing import Final

from service.admission.interface import Refusal, ScheduledModel
from service.admission.jobs import Job
from service.admission.rates import Bucket
from service.admission.state import SchedulerState
from service.admission.streams import GUARANTEED

_BUDGET_BURST_S: Final = 0.25
_GUARANTEE_BURST_S: Final = 1.0  # so that it holds however a second's requests are spread


class Limits:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._guarantees: dict[ScheduledModel, Bucket] = {}
        self._budget = Bucket((state.contention.budget_gbps or 0.0) * _BUDGET_BURST_S)

    def is_guaranteed(self, model: ScheduledModel, now: float) -> bool:
        """Whether its `min_rate` covers one more request."""
        if model.min_rate is None:
            return False
        bucket = self._guarantees.setdefault(model, Bucket(max(2.0, model.min_rate * _GUARANTEE_BURST_S)))
        return bucket.fill(model.min_rate, now) >= 1

    def forget(self, model: ScheduledModel) -> None:
        self._guarantees.pop(model, None)

    def check_budget(self, job: Job, now: float) -> Refusal | None:
        if not self._budget.size or job.priority == GUARANTEED:
            return None
        contention = self._state.contention
        budget, outside = contention.budget_gbps or 0.0, contention.outside_gbps or 0.0
        rate = max(budget - outside, 0.05 * budget)  # outside load may throttle the server, but not stop it
        outranked = any(stream.priority < job.stream.priority for stream in self._state.streams.values())
        short = (self._budget.size / 2 if outranked else 0.0) - self._budget.fill(rate, now)
        if short < 0:
            return None
        message = (
            f"The bandwidth budget of {budget:g} GB/s is spent: the server's requests draw "
            f"{contention.own_gbps(now):.3g} GB/s and other programs {outside:.3g}. Send fewer, or raise budget_gbps."
        )
        return Refusal("bandwidth", message, max(short / rate, job.run.typical_s))

    def spend_budget(self, job: Job) -> None:
        if self._budget.size:
            self._budget.tokens -= job.cost.gigabytes(job.run.inputs)

    def spend(self, job: Job) -> None:
        """For a request's first job."""
        self.spend_budget(job)
        if job.priority == GUARANTEED:
            self._guarantees[job.cost.model].tokens -= 1
