"""Dispatch: which admitted jobs may start, which are held back and which are given up."""

import math
from bisect import bisect, insort

from service.admission.queues import Job, LaneQueue, by_rank
from service.admission.reserves import expected_arrivals, last_call
from service.admission.state import EXPECTED, SchedulerState

_AHEAD = 2  # grants beyond the running job
_CANDIDATES = 3  # replicas tried on a free lane when the best is held


class DispatchControl:
    def __init__(self, state: SchedulerState) -> None:
        self._state = state
        self._fifo = state.settings.policy == "fifo"

    def overdue(self, now: float) -> tuple[list[Job], float]:
        """The waiting jobs that can no longer make their deadline, and when the next will be so."""
        jobs, soonest = [], math.inf
        for lane in self._state.lanes.values():
            # With no admission a queue stands at its deadline, and a likely miss only takes the next job's turn.
            for job in lane.waiting[:-1] if self._fifo else lane.waiting:
                if self._fifo:
                    last_start = job.due - job.cost.padded_s
                else:
                    last_start = job.deadline - (0 if job.probe else job.cost.least_s)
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
            candidates.sort(key=by_rank)
        held: dict[LaneQueue, Job | None] = {}
        for job in candidates:
            if job.lane in held and held[job.lane] is None:
                continue
            until = self._hold_until(job, now, ahead=False)
            if until is None:
                held[job.lane] = None
                grants.append(_grant(job))
            else:
                held.setdefault(job.lane, job)
                wake_at = min(wake_at, until)
        for lane, held_job in held.items():
            lane.hold(held_job, now)
        if state.settings.grant_ahead:
            for lane in state.lanes.values():
                while lane.waiting and self._may_go_ahead(lane.waiting[0], now):
                    grants.append(_grant(lane.waiting[0]))
        return grants, wake_at

    def _may_go_ahead(self, job: Job, now: float) -> bool:
        state, lane = self._state, job.lane
        if lane.held is not None or len(lane.granted) + (lane.running is not None) > _AHEAD:
            return False
        if self._fifo:
            return True
        if any(
            not other.prepared and other.ready + other.cost.padded_s + job.cost.padded_s > other.due
            for other in lane.granted
        ):
            return False  # it might be prepared first, and overtake one that cannot wait
        rivals = (other.waiting[0] for other in state.lanes.values() if other is not lane and other.waiting)
        if state.contention.may_exclude and any(state.contention.harm(job.cost, rival.cost) == 1 for rival in rivals):
            return False  # a chain of early grants would never let the other lane have its turn
        return self._hold_until(job, now, ahead=True) is None

    def _hold_until(self, job: Job, now: float, *, ahead: bool) -> float | None:
        """None if the job may be granted; else when to ask again, should nothing happen before."""
        if self._fifo:
            return None
        state = self._state
        queues: dict[LaneQueue, list[Job]] = {}
        mask = job.cost.bit
        for lane in state.lanes.values():
            if lane is job.lane or (state.contention.couples_lanes and lane.depth):
                queue = queues[lane] = lane.committed()
                if lane is not job.lane and state.contention.may_exclude and queue:
                    if any(state.contention.excluded[mask | other.cost.bit] for other in queue):
                        return math.inf
                    mask |= queue[0].cost.bit
                queue += lane.waiting[: bisect(lane.waiting, job.rank, key=by_rank) - (lane is job.lane)]
                lane.forecast_preparation([*queue, job] if ahead and lane is job.lane else queue, now)
        for arrival in expected_arrivals(state, job, now, ahead=ahead):
            committed = arrival.lane.committed()
            if ahead and arrival.lane is not job.lane and job.lane.committed() and not self._bears(arrival, job):
                return math.inf  # behind other jobs it may meet any later arrival, and not only the next
            insort(queues.setdefault(arrival.lane, []), arrival, lo=len(committed), key=by_rank)
        own = queues[job.lane]
        place = len(job.lane.committed()) if ahead else 0
        others = (other for queue in queues.values() for other in (own[place:] if queue is own else queue))
        if not any(other.priority <= job.priority for other in others):
            return None
        lanes = [queue for queue in queues.values() if queue or queue is own]
        own.insert(place, job)
        job.granted = True
        state.play(now, lanes)
        late = _endangered(lanes, job)
        if late and (len(lanes) > 2 or (len(lanes) == 2 and len(own) > place + 1)):
            # The harm may be that of other waiting jobs, which will be held in their turn.
            state.play(now, lanes, first=min((victim for victim, _ in late), key=by_rank))
            late = _endangered(lanes, job) and late
        job.granted = False
        if not late:
            return None
        can_wait = job.due - job.end
        del own[place]
        state.play(now, lanes)
        until = None
        for victim, end in late:
            if end <= victim.end + 1e-6:
                continue
            if victim.rank > job.rank and victim.end - now > can_wait:
                continue  # among equals, nobody is made late for the sake of a later deadline
            harmless_at = self._harmless_at(job, victim, now)
            until = harmless_at if until is None else max(until, harmless_at)
        return until

    def _bears(self, victim: Job, job: Job) -> bool:
        """Whether the victim is on time with the job's replica beside it throughout."""
        return victim.bears(self._state.contention.harm(victim.cost, job.cost))

    def _harmless_at(self, job: Job, victim: Job, now: float) -> float:
        """When the part of the victim's run that is left can bear the job. The last forecast was without the job."""
        harm = self._state.contention.harm(victim.cost, job.cost)
        slack = victim.due - victim.end
        if harm in (0, 1) or slack <= 0:
            at = victim.end if victim.id == EXPECTED else math.inf
        else:
            at = max(victim.due - 0.98 * slack / harm - job.cost.handover_s, now + 0.1 * job.cost.padded_s)
        return min(at, call) if victim.id == EXPECTED and now < (call := last_call(job)) else at


def _endangered(queues: list[list[Job]], job: Job) -> list[tuple[Job, float]]:
    """The jobs that `job` must respect and that the last forecast has late, with their ends."""
    return [
        (other, other.end)
        for queue in queues
        for other in queue
        if other.end > other.due and other.priority <= job.priority and other is not job
    ]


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
