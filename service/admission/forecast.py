"""Plays queues forward. Each job advances at one over its slowdown beside whatever runs with it."""

import math
from collections.abc import Mapping

from service.admission.jobs import KEPT_DEVIATIONS, Job


def play_alone(now: float, queue: list[Job]) -> None:
    """Sets `start` and `end` of the jobs of one lane, with the other lanes idle."""
    for job in queue:
        if job.after is not None:
            job.follow(job.after)
        if job.ready > now:
            now = job.ready
        if job.not_before > now:
            now = job.not_before
        job.start = now
        job.end = now = now + (job.left_s if job.exposure else job.run.typical_s)


def play(now: float, queues: list[list[Job]], excluded: Mapping[int, bool] | None) -> None:
    """Sets `start` and `end` of the jobs of several lanes. Replicas whose mask is `excluded` take turns."""
    idle = [queue[::-1] for queue in queues if queue]
    busy: list[tuple[Job, list[Job]]] = []  # meanwhile a job's `end` holds the solo seconds that it has left
    mask = sum([queue[0].cost.bit for queue in queues if queue and queue[0].exposure])
    while len(idle) > 1 or busy:
        step = math.inf
        if idle:
            if excluded is not None and len(idle) > 1:
                idle.sort(key=_turn)
            blocked = []
            for queue in idle:
                job = queue[-1]
                if job.after is not None:
                    job.follow(job.after)
                wait = (job.ready if job.ready > job.not_before else job.not_before) - now
                if wait > 0:
                    if wait < step:
                        step = wait
                    blocked.append(queue)
                elif excluded is not None and not job.granted and excluded[mask | job.cost.bit]:
                    blocked.append(queue)
                else:
                    queue.pop()
                    cost, run = job.cost, job.run
                    mask |= cost.bit
                    job.start = now
                    # The handover is on the host, and so is not slowed.
                    job.end = job.left_s if job.exposure else run.device_s + run.handover_s / cost.slowdown[mask]
                    busy.append((job, queue))
            idle = blocked
        for job, _ in busy:
            needs = job.end * job.cost.slowdown[mask]
            if needs < step:
                step = needs
        now += step
        unfinished, ran = [], mask
        for entry in busy:
            job, queue = entry
            job.end -= step / job.cost.slowdown[ran]
            if job.end > 1e-9:
                unfinished.append(entry)
                continue
            job.end = now + _stretched_jitter_s(job, job.cost.slowdown[ran])
            mask ^= job.cost.bit
            if queue:
                idle.append(queue)
        busy = unfinished
        now += 1e-9  # so that rounding cannot leave the awaited event just ahead
    if idle:
        play_alone(now, idle[0][::-1])


def _stretched_jitter_s(job: Job, slowdown: float) -> float:
    """Its `due` allows for a run that is longer than expected, but not for that excess being slowed too."""
    if slowdown == 1 or job.due == math.inf:
        return 0.0
    margin_s = max(0.0, job.deadline - job.cost.finish.mean - job.due)
    added = KEPT_DEVIATIONS * KEPT_DEVIATIONS * job.run.run_variance * (slowdown * slowdown - 1)
    return math.sqrt(margin_s * margin_s + added) - margin_s


def _turn(queue: list[Job]) -> tuple[bool, tuple[int, float, int]]:
    return not queue[-1].granted, queue[-1].rank
