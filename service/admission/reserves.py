"""The room that a newcomer leaves for requests that have yet to arrive."""

from typing import Final

from service.admission.queues import Job
from service.admission.rivals import Rivals
from service.admission.state import SchedulerState

_SHALLOW: Final = 2  # with this many jobs ahead a lane stays busy
_OVERLOAD_SHARE: Final = 0.15  # of a stream's requests, refused
_CAUTION: Final = 0.25  # of its wait, for each recent miss
_MOST_CAUTION: Final = 2.0
_PASSING: Final = 1.0
_SLOTS: Final = 4  # of a queue, for each other stream that uses it


def needless_wait_s(job: Job, ahead: int, now: float) -> float:
    """In lasting overload a queue that never drains adds no throughput, and leaves no room for a surprise."""
    if job.is_room and job.cost not in job.stream.costs:
        return 0.0  # an earlier stage on the same lanes has stood in the queue for it
    standing_s = job.stream.standing_wait_s(max(0.0, job.wait_s(now) - job.prepare_s), now)
    if ahead <= _SHALLOW or job.stream.refused_share < _OVERLOAD_SHARE:
        return 0.0
    return standing_s * (1 - _SHALLOW / ahead)


def caution_s(job: Job, rivals: Rivals, now: float) -> float:
    """Stages and batches make forecasts rougher. A stream that has lately missed deadlines beside them keeps more."""
    misses = job.stream.family.misses.total(now)
    if not misses:
        return 0.0
    passing_s = max([rival.demand.run_s for rival in rivals.all if rival.outranks and rival.harm], default=0.0)
    return min(_MOST_CAUTION, _CAUTION * misses) * (max(0.0, job.wait_s(now) - job.prepare_s) + _PASSING * passing_s)


def slots_for_others(state: SchedulerState, job: Job) -> int:
    others = sum(
        stream is not job.stream
        and stream.priority <= job.priority
        and job.lane.device in stream.costs[0].model.devices
        for stream in state.streams.values()
    )
    return min(_SLOTS * others, state.settings.max_queue // 4)
