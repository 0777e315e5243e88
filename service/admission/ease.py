"""Whether time is so ample that a job needs no timetable and no price. Such a request costs the front far less."""

import math
from collections.abc import Sequence
from typing import Final

from service.admission.jobs import Job
from service.admission.state import SchedulerState

_LIFE_S: Final = 0.25  # of the bounds, which can only tighten meanwhile
_AMPLE_SLOWDOWN: Final = 4.0  # time is ample if deadlines hold at this slowdown,
_AMPLE_JOBS: Final = 4  # with so many more jobs queued


class Ease:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._longest_s, self._least_allowed_s = 0.0, math.inf  # of any request that is admitted or expected

    def has_ample_time(self, job: Job, now: float, later: Sequence[Job] = ()) -> bool:
        """Whether nothing that the job and its later stages do could make any request late."""
        state = self._state
        if state.contention.may_exclude:
            return False
        if now >= state.ease_until:
            self._renew(now)
        self._note(job)
        depth = 0
        for lane in state.lanes.values():
            depth = max(depth, lane.depth + lane.runs_aside)
        depth += job.own_run.count - 1
        if later:
            for room in later:
                self._note(room)
                depth += room.run.count - 1
                if room.lane.stuck:
                    return False
        return (
            _AMPLE_SLOWDOWN * (depth + _AMPLE_JOBS) * self._longest_s <= self._least_allowed_s
            and not job.lane.stuck
            and not any(stream.was_refused for stream in state.streams.values())
        )

    def _note(self, job: Job) -> None:
        if (
            needs_s := job.prepare_s + job.own_run.typical_s / job.own_run.count + job.cost.finish.mean
        ) > self._longest_s:
            self._longest_s = needs_s
        if (allowed_s := job.deadline - job.arrived) < self._least_allowed_s:
            self._least_allowed_s = allowed_s

    def _renew(self, now: float) -> None:
        state = self._state
        state.ease_until, self._longest_s, self._least_allowed_s = now + _LIFE_S, 0.0, math.inf
        for stream in (*state.configured, *state.streams.values()):
            self._note(state.typical_job(stream, max(stream.costs, key=lambda cost: cost.single.typical_s), 0.0))
        for lane in state.lanes.values():
            for job in (*lane.jobs(), *lane.rooms):
                self._note(job)
