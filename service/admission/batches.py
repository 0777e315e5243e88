"""Jobs of one replica that are to run as one. The first has the whole run in forecasts, and the others take no time."""

import math

from service.admission.jobs import KEPT_DEVIATIONS, Job, plan_batch
from service.admission.outlook import Outlook
from service.admission.places import forecast_alone
from service.admission.state import SchedulerState
from service.admission.timetable import Timetable


def members(job: Job) -> list[Job]:
    return job.batch or [job]


def batch_for(state: SchedulerState, outlook: Outlook, job: Job, now: float) -> tuple[list[Job], int] | None:
    """The waiting jobs that a newcomer can count on running with, and its place behind them. It gets their forecast.

    It must be prepared before they can start, so that nothing waits for it.
    """
    lane = job.lane
    last = next((other for other in reversed(lane.waiting) if other.stream is job.stream), None)
    if last is None or last.cost is not job.cost:
        return None
    batch = members(last)
    if batch[0].granted or batch[0].run.inputs >= job.cost.max_batch:
        return None
    timetable, place = Timetable(state, job, now), lane.waiting.index(last) + 1
    ahead = timetable.own[: timetable.own.index(batch[0])]
    forecast_alone(job, ahead, now)
    start = max(batch[0].ready, now + sum([other.left_s for other in ahead]))
    surely_ready = job.ready + KEPT_DEVIATIONS * math.sqrt(job.ready_variance)
    if surely_ready > start or not _is_borne(outlook, [*batch, job], now):
        return None
    timetable.remember()
    timetable.own.insert(timetable.own.index(last) + 1, job)
    if not _are_on_time(timetable, [batch, [job]]):
        return None
    job.gives_way = batch[0].gives_way
    return batch, place


def companions(job: Job) -> list[list[Job]]:
    """Its own batch, and then the prepared jobs and batches that would fit into the same run, in the queue's order."""
    found, free = [members(job)], job.cost.max_batch - job.run.inputs
    for other in job.lane.waiting:
        if other.cost is not job.cost or other is job or not other.run.inputs:
            continue
        if other.run.inputs > free:
            break
        if all(each.prepared for each in members(other)):
            found.append(members(other))
            free -= other.run.inputs
    return found


def may_run_together(state: SchedulerState, outlook: Outlook, groups: list[list[Job]], now: float) -> bool:
    """The first of them may start now."""
    jobs = [job for group in groups for job in group]
    if not _is_borne(outlook, jobs, now) or any(job.not_before > now for job in jobs):
        return False
    timetable = Timetable(state, jobs[0], now)
    timetable.remember()
    committed = jobs[0].lane.committed()
    timetable.own[:] = committed + jobs + [job for job in jobs[0].lane.waiting if job not in jobs]
    return _are_on_time(timetable, groups)


def _is_borne(outlook: Outlook, jobs: list[Job], now: float) -> bool:
    """A run cannot be interrupted, so it must not be too long for the coming requests of other streams."""
    run_s = jobs[0].cost.run_of(sum([job.own_run.inputs for job in jobs])).typical_s
    return all(run_s <= outlook.longest_commitments(job, now)[0] for job in jobs)


def _are_on_time(timetable: Timetable, groups: list[list[Job]]) -> bool:
    """As one batch. They are left as they were."""
    plan_batch([job for group in groups for job in group])
    timetable.play()
    late = timetable.most_late()
    for group in groups:
        plan_batch(group)
    return late is None
