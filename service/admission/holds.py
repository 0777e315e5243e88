"""Whether a job may start now, or must wait for the sake of others."""

import math
from typing import Final, NamedTuple

from service.admission.forecast import play_alone
from service.admission.gaps import Gaps
from service.admission.jobs import Job
from service.admission.outlook import Outlook
from service.admission.state import SchedulerState
from service.admission.timetable import Displacer, Timetable

_WORTH_A_WAIT: Final = 7.0  # the price from which a job waits for higher priority's backlog to shrink
_WORTH_A_DROP: Final = 2.0  # the worth of a foreseen request, above which a job that gives way waits past its deadline
_EASE: Final = 2  # a job's slack must be this many times a delay for no forecast to be needed


def hold_until(state: SchedulerState, outlook: Outlook, job: Job, now: float) -> float | None:
    """None if the job may be granted its free lane; else when to ask again, should nothing happen before."""
    if _must_take_turns(state, job):
        return math.inf
    if job.not_before > now and job.hold_checked == state.jobs_ended:
        return job.not_before
    job.hold_checked = state.jobs_ended
    wait = _for_higher_priority(state, outlook, job, now)
    if job.lane.granted or job is not job.lane.waiting[0]:
        if wait.until > now:
            return wait.until
        return None if _may_pass(state, job, now) else math.inf
    if wait.until > now and _can_wait(state, job, wait, now):
        job.hold(wait.until)
        return wait.until
    if job.not_before > now or not _others_bear(state, job, job.run.typical_s, now):
        _replan(state, job, now)
    return job.not_before if job.not_before > now else None


def may_go_ahead(state: SchedulerState, outlook: Outlook, job: Job, now: float) -> bool:
    """Whether a job may be granted before it is prepared and its device is free, after which nothing can hold it."""
    lane, contention = job.lane, state.contention
    if job.not_before <= now and outlook.ease.has_ample_time(job, now):
        return True
    if job.not_before > now or not job.is_tolerated or _must_take_turns(state, job):
        return False
    run_s = job.run.typical_s
    for other in lane.granted:
        if not other.prepared and other.ready + other.run.typical_s + run_s > other.due:
            return False  # it might be prepared first, and overtake one that cannot wait
    rivals = (other.waiting[0] for other in state.lanes.values() if other is not lane and other.waiting)
    if contention.may_exclude and any(contention.harm(job.cost, rival.cost) == 1 for rival in rivals):
        return False  # a chain of early grants would never let the other lane have its turn
    span_s = max(lane.committed_s(job), job.ready + run_s - now)
    for_higher_s, for_lower_s = outlook.longest_commitments(job, now)
    hurried = job.due - job.end < span_s  # else it can spare the round trip, even for lower priority
    if _EASE * span_s > for_higher_s or (_EASE * span_s > for_lower_s and not hurried):
        return False
    return _others_bear(state, job, span_s, now)


def _must_take_turns(state: SchedulerState, job: Job) -> bool:
    if not state.contention.may_exclude:
        return False
    mask, excluded = job.cost.bit, state.contention.excluded
    for lane in state.lanes_beside(job):
        if committed := lane.committed():
            if any(excluded[mask | other.cost.bit] for other in committed):
                return True
            mask |= committed[0].cost.bit
    return False


def _others_bear(state: SchedulerState, job: Job, span_s: float, now: float) -> bool:
    """Whether the other lanes' jobs plainly have the slack for it. Lower priority that gives way is not asked."""
    for lane in state.lanes_beside(job):
        play_alone(now, queue := lane.jobs())
        harm = max([state.contention.harm(cost, job.cost) for cost in {other.cost for other in queue}])
        slacks = [other.due - other.end for other in queue if not other.gives_way_to(job.priority)]
        if slacks and min(slacks) < _EASE * harm * span_s:
            return False
    return True


class _Wait(NamedTuple):
    until: float
    spare_s: float = 0.0  # the slack that it must keep after that
    for_priority: float = math.inf  # for whose sake jobs that give way may even be late


def _for_higher_priority(state: SchedulerState, outlook: Outlook, job: Job, now: float) -> _Wait:
    """How long the job should wait for coming requests of higher priority."""
    until, for_priority = now, math.inf
    if job.is_tolerated:
        return _Wait(until)
    price = drain_s = spare_s = 0.0
    for rival in outlook.rivals(job, now).all:
        if rhythm := rival.foreseen(now):
            if now < (gap := Gaps(state, job, now).first(rival, rhythm)) < math.inf:
                until = max(until, gap)
                if rival.weight > _WORTH_A_DROP:
                    for_priority = min(for_priority, rival.demand.priority)
        elif rival.outranks:
            busy_s = sum(rival.demand.free_at(now)) / rival.demand.servers - now
            if (dear := rival.price(busy_s)) > rival.idle_price:
                price += dear
                drain_s = max(drain_s, job.run.typical_s / 4, (busy_s - rival.demand.lead_s) / 2)
                spare_s += _EASE * rival.demand.run_s
    if price > _WORTH_A_WAIT and until < now + drain_s:
        return _Wait(now + drain_s, spare_s)
    return _Wait(until, for_priority=for_priority)


def _can_wait(state: SchedulerState, job: Job, wait: _Wait, now: float) -> bool:
    timetable = Timetable(state, job, now)
    timetable.remember()
    timetable.hold(job, wait.until + wait.spare_s)
    timetable.play()
    timetable.undo()
    return timetable.most_late(Displacer(wait.for_priority)) is None


def _may_pass(state: SchedulerState, job: Job, now: float) -> bool:
    """The jobs before it are held, or not yet decoded."""
    timetable = Timetable(state, job, now)
    timetable.remember()
    timetable.own.remove(job)
    timetable.own.insert(0, job)
    timetable.hold(job, -math.inf)
    if timetable.settle() is None and job.not_before <= now:
        return True
    timetable.undo()
    return False


def _replan(state: SchedulerState, job: Job, now: float) -> None:
    """Runs end earlier or later than planned, so the hold is worked out anew. If that fails, the old one stays."""
    timetable = Timetable(state, job, now)
    timetable.hold(job, -math.inf)
    timetable.remember()
    late = [other for other in timetable.jobs() if other.end > other.due and other.lane is not job.lane]
    if not late:
        return
    # The other lanes can ask for no more than they would have if this one stood still.
    own, timetable.own[:] = timetable.own[:], job.lane.committed()
    timetable.remember()
    timetable.own[:] = own
    if timetable.settle(Displacer(min(other.priority for other in late))) is not None:
        timetable.undo()
