"""Plays queues forward. Each job advances at one over its slowdown beside whatever runs with it."""

import math
from collections.abc import Mapping

from service.admission.queues import Job


def play_alone(now: float, queue: list[Job]) -> None:
    """Sets `start` and `end` of the jobs of one lane, with the other lanes idle. May reorder the list."""
    for index, job in enumerate(queue):
        if job.ready > now:
            job = _backfill(queue, index, now)
            if job.ready > now:
                now = job.ready
        job.start = now
        job.end = now = now + (_left(job) if job.exposure else job.cost.padded_s)


def play(now: float, queues: list[list[Job]], excluded: Mapping[int, bool] | None, first: Job | None = None) -> None:
    """Sets `start` and `end` of the jobs of several lanes. Consumes the lists.

    Replicas whose mask is `excluded` take turns. Until `first` has ended, the other lanes start only what is granted,
    more urgent or of its own stream.
    """
    idle = [queue for queue in queues if queue]
    busy: list[tuple[Job, list[Job]]] = []  # meanwhile a job's `end` holds the solo seconds that it has left
    claimed = 0  # the replicas of the busy lanes, of which some may still be in their handover
    while len(idle) > 1 or busy:
        step = math.inf
        if idle:
            if excluded is not None and len(idle) > 1:
                idle.sort(key=_turn)
            blocked = []
            for queue in idle:
                job = queue[0]
                if job.ready > now:
                    job = _backfill(queue, 0, now)
                    if job.ready > now:
                        if job.ready - now < step:
                            step = job.ready - now
                        blocked.append(queue)
                        continue
                if not job.granted and (
                    (excluded is not None and excluded[claimed | job.cost.bit])
                    or (first is not None and _yields_to(job, first))
                ):
                    blocked.append(queue)
                    continue
                del queue[0]
                if job.exposure:
                    job.start, job.end = now, _left(job)
                else:
                    job.start, job.end = now + job.cost.handover_s, job.cost.device_s
                claimed |= job.cost.bit
                busy.append((job, queue))
            idle = blocked
        mask = claimed
        for job, _ in busy:
            if job.start > now:
                mask ^= job.cost.bit
        for job, _ in busy:
            needs = job.start - now if job.start > now else job.end * job.cost.slowdown[mask]
            if needs < step:
                step = needs
        now += step
        unfinished = []
        for entry in busy:
            job, queue = entry
            if mask & job.cost.bit:
                job.end -= step / job.cost.slowdown[mask]
                if job.end < 1e-9:
                    job.end = now
                    claimed ^= job.cost.bit
                    if job is first:
                        first = None
                    if queue:
                        idle.append(queue)
                    continue
            unfinished.append(entry)
        busy = unfinished
        now += 1e-9  # so that rounding cannot leave the awaited event just ahead
    if idle:
        play_alone(now, idle[0])


def _yields_to(job: Job, first: Job) -> bool:
    return job.lane is not first.lane and job.rank > first.rank and job.stream is not first.stream


def _left(job: Job) -> float:
    """A job that has overrun is expected to go on for half as long again as it has overrun."""
    left = job.cost.device_s - job.done
    return left if left > 0 else -left / 2


def _turn(queue: list[Job]) -> tuple[bool, tuple[int, float, int]]:
    return not queue[0].granted, queue[0].rank


def _backfill(queue: list[Job], index: int, now: float) -> Job:
    """Lets the next job pass an unprepared one if it will be done before that is ready. Returns the one in front."""
    job = queue[index]
    if index + 1 < len(queue):
        behind = queue[index + 1]
        if behind.ready < job.ready and max(now, behind.ready) + behind.cost.padded_s <= job.ready:
            queue[index], queue[index + 1] = behind, job
            return behind
    return job
