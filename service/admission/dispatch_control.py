"""Dispatch: which admitted jobs may start, which are held back and which are given up."""

import math
from abc import ABC, abstractmethod

from service.admission.holds import hold_until, last_call, may_go_ahead
from service.admission.queues import Job, LaneQueue, by_rank
from service.admission.state import SchedulerState

_AHEAD = 2  # grants beyond the running job
_AHEAD_S = 0.008  # or as many as take this long: a very fast device would else wait for the front and the decoders
_CANDIDATES = 3  # replicas tried on a free lane when the best is held


class Granter(ABC):
    """Grants each free lane its best job."""

    def __init__(self, state: SchedulerState) -> None:
        self._state = state

    def overdue(self, now: float) -> tuple[list[Job], float]:
        """The waiting jobs that can no longer make their deadline, and when the next will be so."""
        jobs, soonest = [], math.inf
        for lane in self._state.lanes.values():
            for job in lane.waiting:
                last_start = self._last_start(job)
                if last_start <= now:
                    jobs.append(job)
                elif last_start < soonest:
                    soonest = last_start
        return jobs, soonest

    def grant(self, now: float) -> tuple[list[Job], float]:
        """Grants what may start. Also returns when a held job should be looked at again."""
        state, grants, wake_at = self._state, [], math.inf
        candidates = []
        for lane in state.lanes.values():
            found = _candidates(lane) if lane.waiting and _is_free(lane) else []
            if not found and lane.held is not None:
                lane.hold(None, now)
            candidates += found
        if len(candidates) > 1:
            self._order(candidates, now)
        held: dict[LaneQueue, Job | None] = {}
        for job in candidates:
            if job.lane in held and held[job.lane] is None:
                continue
            until = self._hold_until(job, now)
            if until is None:
                held[job.lane] = None
                grants.append(_grant(job))
            else:
                held.setdefault(job.lane, job)
                wake_at = min(wake_at, until)
        for lane, held_job in held.items():
            lane.hold(held_job, now)
        if any(held.values()):  # a hung device sends no news that would end the hold
            running = (lane.until_stuck_s for lane in state.lanes.values() if not lane.stuck)
            wake_at = min(wake_at, now + min(running, default=math.inf) + 1e-3)
        if state.settings.grant_ahead:
            for lane in state.lanes.values():
                while lane.waiting and _has_room_ahead(lane) and self._may_go_ahead(lane.waiting[0], now):
                    grants.append(_grant(lane.waiting[0]))
        return grants, wake_at

    @abstractmethod
    def _last_start(self, job: Job) -> float:
        """When a waiting job is dropped."""

    def _order(self, candidates: list[Job], now: float) -> None:
        candidates.sort(key=by_rank)

    def _hold_until(self, job: Job, now: float) -> float | None:
        """None if the job may be granted; else when to ask again, should nothing happen before."""
        return None

    def _may_go_ahead(self, job: Job, now: float) -> bool:
        return True


class DispatchControl(Granter):
    """Holds a job back while it would harm others."""

    def _last_start(self, job: Job) -> float:
        return job.deadline - (0 if job.probe else job.cost.least_s)

    def _order(self, candidates: list[Job], now: float) -> None:
        top = min(job.priority for job in candidates)
        candidates.sort(key=lambda job: (job.priority == top or now < last_call(job), job.rank))

    def _hold_until(self, job: Job, now: float) -> float | None:
        return hold_until(self._state, job, now)

    def _may_go_ahead(self, job: Job, now: float) -> bool:
        return may_go_ahead(self._state, job, now)


def _has_room_ahead(lane: LaneQueue) -> bool:
    count = len(lane.granted) + (lane.running is not None)
    return lane.held is None and (count <= _AHEAD or lane.committed_s(lane.waiting[0]) < _AHEAD_S)


def _is_free(lane: LaneQueue) -> bool:
    return lane.running is None and not any(job.prepared for job in lane.granted)


def _candidates(lane: LaneQueue) -> list[Job]:
    """The best prepared job of each replica: a short one may be harmless where a long one is not."""
    found: list[Job] = []
    seen = 0
    for job in lane.waiting:
        if job.prepared and not seen & job.cost.bit:
            seen |= job.cost.bit
            found.append(job)
            if len(found) == _CANDIDATES:
                break
    return found


def _grant(job: Job) -> Job:
    job.lane.waiting.remove(job)
    job.lane.granted.append(job)
    job.granted = True
    return job
