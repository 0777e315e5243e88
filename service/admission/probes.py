"""Now and then an idle lane takes a request that it expects to miss: only a run can show the estimate wrong."""

from dataclasses import dataclass
from typing import Final

from service.admission.costs import ReplicaCost
from service.admission.jobs import Job

_FIRST_S: Final = 0.25  # between probes
_LONGEST_S: Final = 64.0
_ANYWAY_S: Final = 4.0  # by then the model's own deadline is tried however far off the estimate puts it
_GUESSED_PREPARE: Final = 0.3  # how much of the decoding time is trusted, scaled up from a far smaller image
_PLAUSIBLE: Final = 0.6  # of the estimate: a shorter deadline is the client's mistake and not ours


@dataclass
class _Lockout:
    since: float
    interval_s: float = _FIRST_S


class Probes:
    def __init__(self) -> None:
        self._lockouts: dict[ReplicaCost, _Lockout] = {}

    def reset(self, cost: ReplicaCost) -> None:
        self._lockouts.pop(cost, None)

    def is_due(self, job: Job, now: float) -> bool:
        if _is_only_guessed_late(job):
            return True
        cost, allowed_s = job.cost, job.deadline - job.arrived
        tracker, scale = job.preparation
        believed = tracker.prior * scale + cost.solo.run_s + cost.finish.prior
        plausible = allowed_s >= _PLAUSIBLE * min(believed, job.typical_end - job.arrived)
        if not plausible and allowed_s < 0.99 * cost.model.deadline_s:
            return False
        lockout = self._lockouts.setdefault(cost, _Lockout(now))
        return now - lockout.since >= max(lockout.interval_s, 0.0 if plausible else _ANYWAY_S)

    def spend(self, job: Job, now: float) -> None:
        """On a job that was due, once no other replica has taken its request."""
        if _is_only_guessed_late(job):
            return
        lockout = self._lockouts[job.cost]
        lockout.since, lockout.interval_s = now, min(4 * lockout.interval_s, _LONGEST_S)
        job.cost.doubt(job.preparation[0])
        job.lane.transit.doubt()


def _is_only_guessed_late(job: Job) -> bool:
    tracker, scale = job.preparation
    least_s = _GUESSED_PREPARE * job.prepare_s + job.typical_rest_s
    return scale > 2 and not tracker.measured and least_s <= job.deadline - job.arrived
