"""How a newcomer's place in the timetable sets a rival's next request back."""

from typing import NamedTuple

from service.admission.costs import ReplicaCost
from service.admission.jobs import Job
from service.admission.outlook import Outlook
from service.admission.queues import LaneQueue
from service.admission.rivals import Rival
from service.admission.state import SchedulerState
from service.admission.timetable import Timetable


class Setback(NamedTuple):
    """Seconds, as the mean of the rival's replicas."""

    busy_s: float  # the rival's backlog, apart from the newcomer's stream
    queued_s: float  # and with the jobs that go before the newcomer
    held_s: float = 0.0  # the holds that the newcomer puts on the rival's admitted jobs
    blocked_s: float = 0.0  # the hold that the rival's next job would need for the newcomer to stay on time
    squeezed_s: float = 0.0  # what it adds to that hold for the sake of other jobs, by using their slack
    squeezed_before_s: float = 0.0


class Setbacks:
    """Of one newcomer, which has just been fitted into the timetable."""

    def __init__(self, state: SchedulerState, outlook: Outlook, job: Job, timetable: Timetable, now: float) -> None:
        self._contention, self._job, self._timetable, self._now = state.contention, job, timetable, now
        self._sheltered_until = _sheltered_until(job, job.end, outlook.rivals(job, now).worst_harm)
        self._squeezed = []  # other jobs, with that moment before the newcomer came and now
        for other in timetable.delayed():
            harm = outlook.rivals(other, now).worst_harm
            if other is not job and (until := _sheltered_until(other, other.end, harm)) > now:
                self._squeezed.append((other, _sheltered_until(other, other.former_end, harm), until))

    def of(self, rival: Rival) -> Setback:
        job, demand, now = self._job, rival.demand, self._now
        if self._contention.takes_turns:
            busy_s = sum([other.left_s for lane in demand.lanes for other in demand.ahead_on(lane, now)])
            return Setback(busy_s, max(busy_s, job.wait_s(now)))
        each = [
            self._on_its_lane(rival) if lane is job.lane else self._on_another_lane(rival, cost, lane, harm)
            for cost, lane, (harm, _) in zip(demand.costs, demand.lanes, rival.harms, strict=True)
        ]
        return each[0] if len(each) == 1 else Setback(*[sum(column) / len(each) for column in zip(*each, strict=True)])

    def _on_its_lane(self, rival: Rival) -> Setback:
        job, foreign_s, all_s = self._job, 0.0, 0.0
        for other in rival.demand.ahead_on(job.lane, self._now):
            all_s += (left_s := other.left_s)
            if other.stream is not job.stream:
                foreign_s += left_s
        return Setback(foreign_s, max(job.wait_s(self._now), all_s))

    def _on_another_lane(self, rival: Rival, cost: ReplicaCost, lane: LaneQueue, harm: float) -> Setback:
        now, ahead = self._now, rival.demand.ahead_on(lane, self._now)
        if ahead and lane in self._timetable.queues:
            last = ahead[-1]
            end, former_end = last.end - last.early_s, last.former_end - last.early_s
        else:
            end = former_end = now + sum([other.left_s for other in ahead])
        free_at = max(end, now + rival.demand.lead_s)
        squeezed_s = before_s = 0.0
        for other, former_until, until in self._squeezed:
            if until - max(free_at, former_until) > squeezed_s and other.lane is not lane:
                is_kept = not other.gives_way_to(rival.demand.priority)
                if is_kept and self._contention.harm(other.cost, cost):
                    squeezed_s, before_s = until - max(free_at, former_until), max(0.0, former_until - free_at)
        return Setback(
            former_end - now,
            former_end
            - now
            + harm * max(0.0, self._job.start - (self._job.arrived - now if self._job.is_room else 0.0) - free_at),
            max(0.0, end - former_end - harm * rival.span_s),
            max(0.0, self._sheltered_until - free_at) * (1 - harm) if rival.suffered else 0.0,
            squeezed_s * (1 - harm),
            before_s,
        )


def _sheltered_until(job: Job, end: float, harm: float) -> float:
    """Until when a job that is to end then must be spared that harm, to be on time."""
    return end - max(0.0, job.due - end) * (1 - harm) / harm if harm else 0.0
