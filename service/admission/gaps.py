"""Where a job fits between the foreseen requests of a stream of higher priority."""

import math
from collections.abc import Sequence
from typing import Final

from service.admission.busy_periods import BusyPeriods
from service.admission.jobs import Job
from service.admission.rhythms import Rhythm
from service.admission.rivals import Rival
from service.admission.state import SchedulerState

_MOST_PERIODS: Final = 4  # that are foreseen beyond a newcomer's forecast end


class Gaps:
    """For one job. A start is infinite where there is no gap within a period of the rival's rhythm."""

    def __init__(self, state: SchedulerState, job: Job, now: float, ahead: Sequence[Job] = ()) -> None:
        self._state, self._job, self._now, self._ahead = state, job, now, ahead

    def first(self, rival: Rival, rhythm: Rhythm) -> float:
        """The job's first harmless start, if it had no queue and no deadline."""
        now, period_s, run_s = self._now, rhythm.period_s, rival.run_s * self._stretch(rival)
        periods = self._busy_periods(rival, rhythm, now + period_s + run_s)
        start = periods.harmless_start(now, run_s, max(rival.harms)[0])
        return start if start < now + period_s else math.inf

    def behind_queue(self, rival: Rival, rhythm: Rhythm) -> float:
        """That of a newcomer which has been forecast, if it is in time. The jobs ahead need their gaps first."""
        job, period_s, stretch, harm = self._job, rhythm.period_s, self._stretch(rival), max(rival.harms)[0]
        if (
            not job.gives_way
            and job.lane.waiting
            and job.start >= (job.arrived if job.is_room else self._now) + 1 / rival.demand.rate
        ):
            return math.inf  # in a queue and with no time in reserve, it can rely on the next request's time only
        periods = self._busy_periods(rival, rhythm, min(job.due, job.end + _MOST_PERIODS * period_s))
        start = free_at = self._now
        for other in (*self._ahead, job):
            start, run_s = max(free_at, other.start), other.end - other.start
            if not other.granted and other.run.count and other.priority > rival.demand.priority:
                periods.forget_before(start)
                run_s = max(run_s, other.run.typical_s * stretch) / other.run.count
                for index in range(other.run.count):  # a room's runs may each take another gap
                    asked = start + run_s if index else start
                    if (start := periods.harmless_start(asked, run_s, harm)) > asked + period_s:
                        return math.inf
                    periods.bear(start, run_s, harm)
                start, run_s = start - (other.run.count - 1) * run_s, other.run.count * run_s
            free_at = start + run_s
        # A job with no time in reserve is not slowed any further: other lanes wait for it.
        end = free_at if job.gives_way else start + job.end - job.start
        return start if start <= job.start or end <= job.due else math.inf

    def _stretch(self, rival: Rival) -> float:
        """The job's slowdown, beside the rival or beside what runs now."""
        return max(self._slowdown(self._job), 1 / (1 - rival.suffered))

    def _slowdown(self, job: Job) -> float:
        running = job.lane.running
        return job.cost.slowdown[self._state.mask & ~(running.cost.bit if running else 0) | job.cost.bit]

    def _busy_periods(self, rival: Rival, rhythm: Rhythm, until: float) -> BusyPeriods:
        """As the jobs that other lanes are committed to leave them."""
        state, demand, now = self._state, rival.demand, self._now
        periods = BusyPeriods(demand, rhythm, now, until)
        for lane in state.lanes.values():
            at = now
            for job in lane.committed() if lane not in demand.lanes and not lane.stuck else ():
                at, run_s = max(at, job.ready), job.left_s * self._slowdown(job)
                periods.bear(at, run_s, demand.harm(state.contention, job.cost))
                at += run_s
        return periods
