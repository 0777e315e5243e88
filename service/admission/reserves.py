"""The time that a newcomer must have to spare, for requests that have yet to arrive."""

import math
from typing import Literal, NamedTuple

from service.admission.costs import ReplicaCost
from service.admission.queues import Job, QueueDelay
from service.admission.state import SchedulerState
from service.admission.streams import RequestStream

_SHALLOW = 2  # with this many jobs ahead a lane stays busy, so a deeper queue adds risk and no throughput
_DEEP_PAD = 0.1  # of the wait in a deeper queue, for estimates that are all off the same way
# A stream is in overload with this share of its requests refused, and its lane never idle for this many deadlines.
_OVERLOAD_SHARE, _OVERLOAD_DEADLINES = 0.15, 3
_EASY_LOAD = 0.8  # of its device: under this a stream's queue stays short
_KNOWN_QUEUE_DELAY = 24  # jobs
_LEAST_FREE = 0.05  # the share of the time that higher priority is taken to leave


class Headroom(NamedTuple):
    seconds: float  # by which the newcomer must beat its deadline
    kept_s: float  # the part of that which later equals must leave it too
    slots: int  # of the lane's queue that it must leave free
    cause: Literal["queue", "bandwidth"]


def headroom(state: SchedulerState, job: Job, ahead: int, now: float) -> Headroom:
    """What a newcomer, just played forward on its lane alone with `ahead` jobs before it, must leave to spare."""
    stream, own = job.stream, job.cost.padded_s
    wait = max(0.0, job.start - now - job.prepare_s)
    spare = 0.0
    if ahead > _SHALLOW:
        busy = now - job.lane.idle_at > _OVERLOAD_DEADLINES * stream.allowed_s
        spare = wait * (1 - _SHALLOW / ahead) * (1.0 if busy and stream.refused_share > _OVERLOAD_SHARE else _DEEP_PAD)
    outranked: dict[str, float] = {}  # the load of higher priority, by device
    displaced = slowed = unshielded = longest = 0.0
    slots = 0
    for other in state.streams.values():
        if other.priority > job.priority:
            continue
        for cost in other.costs:
            if (other is stream and cost is job.cost) or not state.contention.interact(job.cost, cost):
                continue
            device = cost.replica.device
            load = min(1.0, other.rate(now) * cost.typical_s / len(other.costs))
            harm = state.contention.harm(job.cost, cost)
            if other.priority < job.priority and not _is_at_ease(state, other, cost, job, load):
                # At worst the newcomer is held for as long as the other runs.
                outranked[device] = outranked.get(device, 0.0) + load
                longest = max(longest, cost.padded_s)
                slots += device == job.lane.device
            elif other.priority < job.priority:  # and nothing will be held for the newcomer's sake
                unshielded = (1 + unshielded) / (1 - harm) - 1
            elif harm < 1:
                slowed += load * harm / (1 - harm)
            elif other is not stream and other.has_claim_on(stream, now):
                later_s = max(0.0, now + other.allowed_s - job.deadline)
                displaced += max(0.0, 2 * cost.padded_s + (wait + own) * min(1.0, 2 * load) - later_s)
                slots += device == job.lane.device
            elif other.allowed_s < stream.allowed_s / 2:  # its requests will go ahead of this one
                displaced += (wait + own) * min(1.0, 2 * load)
    spare += (wait + own) * unshielded
    if ahead:
        spare += (wait + own) * slowed + displaced
    if outranked:
        free = math.prod(max(0.0, 1 - load) for load in outranked.values())
        spare = max(spare, _lost_to_higher(job, ahead, wait + own, longest, max(free, _LEAST_FREE)))
    cause: Literal["queue", "bandwidth"] = "bandwidth" if outranked and job.lane.device not in outranked else "queue"
    return Headroom(spare, own * unshielded, min(slots * 4, state.settings.max_queue // 4), cause)


def _is_at_ease(state: SchedulerState, stream: RequestStream, cost: ReplicaCost, job: Job, load: float) -> bool:
    """Whether a stream has so much to spare, even beside the job's replica throughout, that it never has it held."""
    harm = state.contention.harm(cost, job.cost)
    if state.contention.harm(job.cost, cost) == 1:
        return False
    return load < _EASY_LOAD * (1 - harm) and harm * stream.allowed_s < stream.spare_s


def _lost_to_higher(job: Job, ahead: int, work_s: float, longest_s: float, free: float) -> float:
    taking_turns = work_s * (1 - free) / free
    lost = job.lane.queue_delay.get(job.priority) or QueueDelay()
    learned = (ahead + 1) * lost.mean + lost.peak * math.sqrt(ahead + 1)
    if lost.count < _KNOWN_QUEUE_DELAY:
        return max(learned, 2 * taking_turns + longest_s / free)
    return max(learned, taking_turns + lost.peak) if ahead > _SHALLOW else learned
