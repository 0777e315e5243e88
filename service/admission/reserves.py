"""The room that a newcomer leaves for requests that have yet to arrive."""

from typing import Final

from service.admission.jobs import Job
from service.admission.state import SchedulerState

_SHALLOW: Final = 2  # with this many jobs ahead a lane stays busy
_OVERLOAD_SHARE: Final = 0.15  # of a stream's requests, refused
_SLOTS: Final = 4  # of a queue, for each other stream that uses it


def needless_wait_s(job: Job, ahead: int, now: float) -> float:
    """In lasting overload a queue that never drains adds no throughput, and leaves no room for a surprise."""
    if job.is_room and job.cost not in job.stream.costs:
        return 0.0  # an earlier stage on the same lanes has stood in the queue for it
    standing_s = job.stream.standing_wait_s(max(0.0, job.wait_s(now) - job.prepare_s), now)
    if ahead <= _SHALLOW or job.stream.refused_share < _OVERLOAD_SHARE:
        return 0.0
    return standing_s * (1 - _SHALLOW / ahead)


def slots_for_others(state: SchedulerState, job: Job) -> int:
    others = sum(
        stream is not job.stream
        and stream.priority <= job.priority
        and job.lane.device in stream.costs[0].model.devices
        for stream in state.streams.values()
    )
    return min(_SLOTS * others, state.settings.max_queue // 4)
