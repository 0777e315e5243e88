"""The places in a queue that a newcomer may take, and the margins that it needs there."""

import math
from collections.abc import Callable, Iterator
from typing import Final

from service.admission.jobs import KEPT_DEVIATIONS, Job
from service.admission.timetable import NOBODY, Displacer, Timetable

_FILLS: Final = 0.5  # of a run: with so much of it in a gap, a job may delay a later stage of its own priority
_LEAST_DEVIATIONS: Final = 1.7  # the margin with which a job may itself be admitted


def places(job: Job, timetable: Timetable, now: float, *, displaces_any: bool) -> Iterator[tuple[int, Displacer]]:
    """By priority; else by deadline; else by priority again, at the cost of lower priority."""
    queue, waiting = timetable.own, job.lane.waiting
    by_priority = by_deadline = len(queue)
    if waiting and (job.lane.rooms or _may_pass(job, queue[-1])):
        timetable.remember()
        by_priority = _place(job, queue, lambda other: job.rank < other.rank, now)
        by_deadline = _place(job, queue, lambda other: job.deadline < other.deadline, now)
    if job.lane.rooms or job.is_room:
        by_priority, by_deadline = (
            max(by_priority, _first_place(job, queue)),
            max(by_deadline, _first_place(job, queue)),
        )
        if (before_a_room := _before_a_room(job, queue, by_priority, now)) < by_priority:
            yield before_a_room, NOBODY
    yield by_priority, NOBODY
    if by_deadline != by_priority:
        yield by_deadline, NOBODY
    if any(other.gives_way_to(job.priority) for other in timetable.jobs()):
        yield by_priority, Displacer(job.priority)
    if displaces_any and any(not other.gives_way and other.priority > job.priority for other in timetable.jobs()):
        yield by_priority, Displacer(job.priority, of_any=True)


def _may_pass(job: Job, last: Job) -> bool:
    return job.is_room or job.rank < last.rank or job.deadline < last.deadline or job.ready < last.ready


def _place(job: Job, queue: list[Job], outranks: Callable[[Job], bool], now: float) -> int:
    """Of two jobs, neither keeps the device idle through its decoding if the other could have run meanwhile."""
    place = len(queue)
    while place and not (other := queue[place - 1]).granted:
        free_at = max(job.ready, queue[place - 2].end if place > 1 else now)
        if not (other.end > job.ready if outranks(other) else free_at + job.run.typical_s <= other.ready):
            break
        place -= 1
    return place


def _first_place(job: Job, queue: list[Job]) -> int:
    return queue.index(job.after) + 1 if job.after in queue else 0


def _before_a_room(job: Job, queue: list[Job], limit: int, now: float) -> int:
    """The first place at which the device would stand idle, waiting for a later stage. Else the limit."""
    for place in range(_first_place(job, queue), limit):
        if (room := queue[place]).is_room:
            start = max(job.ready, queue[place - 1].end if place else now)
            if start + job.run.typical_s * (1.0 if room.priority < job.priority else _FILLS) < room.ready:
                return place
    return limit


def forecast_alone(job: Job, ahead: list[Job], now: float) -> float:
    """Sets `start`, `end` and `due`, with no slowdown and no hold. Returns the latest end that may be admitted."""
    cost, start = job.cost, now
    if job.after is not None:
        job.follow(job.after)
    variance, doubt_s = job.run.variance + cost.finish.deviation * cost.finish.deviation, job.run.doubt_s
    for other in ahead:
        if other.ready > start:
            start = other.ready
        run = other.run
        start += other.left_s if other.exposure else run.typical_s
        variance += run.variance
        doubt_s += run.doubt_s
    ready_variance = job.ready_variance
    if start < job.ready + KEPT_DEVIATIONS * math.sqrt(ready_variance):
        variance += ready_variance
    job.start = max(start, job.ready)
    job.end = job.start + job.run.typical_s
    deviation, last_end = math.sqrt(variance + doubt_s * doubt_s), job.deadline - cost.finish.mean
    job.due = last_end - KEPT_DEVIATIONS * deviation
    latest_end = last_end - _LEAST_DEVIATIONS * deviation
    # With no queue a margin protects nobody, and refusing for its sake could go on for ever.
    is_unqueued = job.decodings == 1 and start <= max(now, job.ready)
    return last_end if is_unqueued and job.end > latest_end else latest_end
