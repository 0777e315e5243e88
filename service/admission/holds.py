"""Whether a job may start now, or must wait for the sake of others."""

import math
from bisect import bisect, insort
from collections.abc import Iterator

from service.admission.queues import Job, by_rank
from service.admission.state import EXPECTED, SchedulerState

_CALL_PAD = 1.1  # a queue that has stopped yielding is still slowed
_LEAST_DELAY = 1.0  # runs of the job that causes it
_BURST_RESERVE = 0.4  # of an irregular stream's deadline, kept free for its next burst


def may_go_ahead(state: SchedulerState, job: Job, now: float) -> bool:
    """Whether a job may be granted before it is prepared and its device is free, after which nothing can hold it."""
    lane, contention = job.lane, state.contention
    if any(
        not other.prepared and other.ready + other.cost.padded_s + job.cost.padded_s > other.due
        for other in lane.granted
    ):
        return False  # it might be prepared first, and overtake one that cannot wait
    rivals = (other.waiting[0] for other in state.lanes.values() if other is not lane and other.waiting)
    if contention.may_exclude and any(contention.harm(job.cost, rival.cost) == 1 for rival in rivals):
        return False  # a chain of early grants would never let the other lane have its turn
    span_s = lane.committed_s(job)
    hurried = job.stream.spare_s < span_s  # else it can spare the round trip, even for lower priority
    dormant = [stream for stream in state.configured if (stream.model, stream.priority) not in state.streams]
    for stream in (*state.streams.values(), *dormant):
        if stream is job.stream or (stream.priority > job.priority and (hurried or stream in dormant)):
            continue
        for cost in stream.costs:
            harm = contention.harm(cost, job.cost)
            if harm == 0 or (harm < 1 and stream.priority > job.priority):
                continue
            victim = state.typical_job(stream, cost, now)
            if stream.priority < job.stream.priority:
                spare_s = min(stream.spare_s, victim.slack_s) - victim.lane.delay_s(stream.priority, now)
            elif victim.lane is lane and victim.deadline >= job.deadline:
                continue
            else:
                spare_s = victim.slack_s
            if victim.typical_end <= victim.deadline and victim.most_delay_s(harm, span_s) > spare_s:
                return False
    return hold_until(state, job, now, ahead=True) is None


def hold_until(state: SchedulerState, job: Job, now: float, *, ahead: bool = False) -> float | None:
    """None if the job may be granted; else when to ask again, should nothing happen before."""
    own = job.lane.committed()
    place, mask = len(own) if ahead else 0, job.cost.bit  # on a free lane it passes those that are unprepared
    queues = {job.lane: own}
    for lane in state.lanes_beside(job):
        queue = queues[lane] = lane.committed()
        if state.contention.may_exclude and queue:
            if any(state.contention.excluded[mask | other.cost.bit] for other in queue):
                return math.inf
            mask |= queue[0].cost.bit
    for lane, queue in queues.items():
        queue += lane.waiting[: bisect(lane.waiting, job.rank, key=by_rank) - (lane is job.lane)]
        lane.forecast_preparation([*queue, job] if ahead and lane is job.lane else queue, now)
    for arrival in _expected_arrivals(state, job, now):
        committed = arrival.lane.committed()
        insort(queues.setdefault(arrival.lane, committed), arrival, lo=len(committed), key=by_rank)
    exposed = (other for queue in queues.values() for other in (queue[place:] if queue is own else queue))
    others = [other for other in exposed if other.priority <= job.priority]
    if not others:
        return None
    lanes = [queue for queue in queues.values() if queue or queue is own]
    ends = _ends_with(state, job, place, others, lanes, now)
    outranked = any(other.stream.priority < job.priority for other in others)
    if not outranked and all(end <= other.due for other, end in zip(others, ends, strict=True)):
        return None
    can_wait = job.due - job.end
    state.play(now, lanes)
    until, call = [], 0.0
    for victim, end in zip(others, ends, strict=True):
        if end <= victim.end + 1e-6 or victim.deadline < now:  # unharmed, or late in any case
            continue
        if end <= victim.due:
            limit = victim.end + _delay_allowed(victim, job, now)
            if end <= limit or now >= (call := call or last_call(job)):
                continue
            until.append(min(call, _harmless_at(state, job, victim, limit, now)))
        elif (victim.rank > job.rank or victim.stream.priority > job.stream.priority) and victim.end - now > can_wait:
            continue  # nobody is made late for the sake of a later deadline or a lower priority
        else:
            until.append(_harmless_at(state, job, victim, victim.due, now))
    return max(until, default=None)


def _ends_with(
    state: SchedulerState, job: Job, place: int, others: list[Job], lanes: list[list[Job]], now: float
) -> list[float]:
    """When the others would end if the job were granted, at that place in the first of the lanes."""
    own = lanes[0]
    own.insert(place, job)
    job.granted = True
    state.play(now, lanes)
    ends = [other.end for other in others]
    late = [other for other in others if other.end > other.due]
    if late and (len(lanes) > 2 or (len(lanes) == 2 and len(own) > place + 1)):
        # The harm may be that of other waiting jobs, which will be held in their turn.
        state.play(now, lanes, first=min(late, key=by_rank))
        if all(other.end <= other.due for other in others):
            ends = [other.end for other in others]
    job.granted = False
    del own[place]
    return ends


def _delay_allowed(victim: Job, job: Job, now: float) -> float:
    """The further delay that a job of higher priority can pass on to the requests that come after it."""
    stream = victim.stream
    if stream.priority >= job.priority:
        return math.inf
    behind_s = victim.lane.delay_s(stream.priority, now)
    # With nothing to spare, a stream still lets a job overlap the end of a short queue. Else they would take turns.
    anyway_s = _LEAST_DELAY * job.cost.typical_s - behind_s
    if stream.established and (expected := stream.expected(now)) and not expected[1]:
        anyway_s = min(anyway_s, victim.due - victim.end - _BURST_RESERVE * stream.allowed_s)
    return max(0.0, stream.spare_s * stream.certainty - behind_s, anyway_s)


def _harmless_at(state: SchedulerState, job: Job, victim: Job, limit: float, now: float) -> float:
    """When the part of the victim's run that is left can bear the job. The last forecast was without the job."""
    harm = state.contention.harm(victim.cost, job.cost)
    slack = limit - victim.end
    if harm in (0, 1) or slack <= 0:
        return victim.end if victim.id == EXPECTED else math.inf
    return max(limit - 0.98 * slack / harm - job.cost.handover_s, now + 0.1 * job.cost.padded_s)


def last_call(job: Job) -> float:
    """From then on the job and its equals behind it would be late if they waited for one more run."""
    latest = math.inf
    for other in reversed(job.lane.waiting_down_to(job.priority)):
        if other.priority == job.priority:
            latest = min(latest, other.due) - other.cost.padded_s * _CALL_PAD
    return latest - max(job.cost.padded_s, job.lane.waiting[0].cost.padded_s)


def _expected_arrivals(state: SchedulerState, job: Job, now: float) -> Iterator[Job]:
    """The next request of each regular stream of higher priority that the job would harm."""
    for stream in state.streams.values():
        if stream.priority >= job.priority:
            continue
        earliest, regular = stream.expected(now) or (now, False)
        arrival = state.expected_job(stream, max(now, earliest)) if regular else None
        if arrival is None or arrival.typical_end > arrival.deadline or arrival.lane.stuck:
            continue
        if state.contention.harm(arrival.cost, job.cost):
            yield arrival
