"""Now and then an idle lane takes a request that it expects to miss: only a run can show the estimate wrong."""

from dataclasses import dataclass
from typing import Final

from service.admission.costs import ReplicaCost
from service.admission.queues import Job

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
        cost, allowed_s = job.cost, job.deadline - job.arrived
        tracker, scale = job.preparation
        if scale > 2 and not tracker.measured and _GUESSED_PREPARE * job.prepare_s + job.typical_rest_s <= allowed_s:
            return True
        believed = tracker.prior * scale + cost.solo.run_s + cost.finish.prior
        plausible = allowed_s >= _PLAUSIBLE * min(believed, job.typical_end - job.arrived)
        if not plausible and allowed_s < 0.99 * cost.model.deadline_s:
            return False
        lockout = self._lockouts.setdefault(cost, _Lockout(now))
        if now - lockout.since < max(lockout.interval_s, 0.0 if plausible else _ANYWAY_S):
            return False
        lockout.since, lockout.interval_s = now, min(4 * lockout.interval_s, _LONGEST_S)
        cost.doubt(tracker)
        job.lane.transit.doubt()
        return True
