"""Whether a newcomer and the work already admitted can all be on time, with the lanes slowing each other."""

from service.admission import refusals
from service.admission.interface import Refusal
from service.admission.queues import Job, by_rank
from service.admission.state import SchedulerState


def with_other_lanes(state: SchedulerState, job: Job, queue: list[Job], now: float) -> list[list[Job]]:
    """The newcomer's queue, and then the other lanes' work of its priority or higher."""
    queues = [queue]
    for lane in state.lanes_beside(job):
        if others := lane.committed() + lane.waiting_down_to(job.stream.priority):
            lane.forecast_preparation(others, now)
            queues.append(others)
    return queues


def check_promises(state: SchedulerState, job: Job, queues: list[list[Job]], now: float) -> Refusal | None:
    """The first queue holds the newcomer, and has just been played forward alone."""
    alone_end, queue = job.end, queues[0]
    if len(queues) > 1:
        state.play(now, queues)
    late, end = _late(queues, job), job.end
    if not late:
        return None
    ends = [other.end for other in late]
    urgent = min(late, key=by_rank)
    # Dispatch can hold the other lanes back for it. A raised newcomer may not count on that.
    if len(queues) > 1 and not (urgent is job and job.priority < job.stream.priority):
        last = max((other for other in late if other.lane is urgent.lane), key=lambda other: other.end)
        state.play(now, queues, first=last)
        if not _late(queues, job):
            return None
    job.end = end
    # On an idle lane margins protect nobody, and refusing for their sake could go on for ever.
    if job in late and (len(queue) > 1 or end + job.cost.finish.mean > job.deadline):
        return refusals.slowed(job, alone_end)
    # Work that is late with or without the newcomer is no reason to refuse it.
    queue.remove(job)
    state.play(now, queues)
    for other, with_newcomer in zip(late, ends, strict=True):
        answers_for_it = other.lane is job.lane or other.stream.priority <= job.stream.priority
        if answers_for_it and with_newcomer > other.end + 1e-6:
            return refusals.harms(job, other, with_newcomer - other.due)
    return None


def _late(queues: list[list[Job]], newcomer: Job) -> list[Job]:
    """The jobs that the last forecast has late, and that the newcomer must respect."""
    priority, start = newcomer.stream.priority, newcomer.start
    return [
        job for queue in queues for job in queue if job.end > job.due and job.end > start and job.priority <= priority
    ]
