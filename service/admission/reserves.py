"""The room that work must leave for requests that have yet to arrive."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from service.admission.costs import ReplicaCost
from service.admission.queues import Job, QueueDelay
from service.admission.rates import RequestStream
from service.admission.state import SchedulerState

_SHALLOW = 2  # with this many jobs ahead a lane stays busy, so a deeper queue adds risk and no throughput
_DEEP_PAD = 0.1  # of the wait in a deeper queue, for estimates that are all off the same way
_SHEDDING_SHARE = 0.15  # of a stream's recent requests refused, past which it is taken to be in overload
_KNOWN_QUEUE_DELAY = 24  # jobs
_RIVALRY_S = 1.0  # for this long after a refusal, equals that have had more leave it room
_PATIENT_RUNS = 25  # slack of this many runs is ample, however long the job has waited
_CALL_PAD = 1.1  # a queue that has stopped yielding is still slowed
_BACKLOG_RESERVE = 0.3  # of an irregular stream's deadline, kept free for its next burst
_AHEAD_RESERVE = 0.7  # the same against early grants, which gain little
_EASY_LOAD = 0.5  # of its device: under this a stream's queue stays short
_EASY_DEADLINE = 4  # times what a lone request needs: room for that short queue


class Headroom(NamedTuple):
    seconds: float  # by which the newcomer must beat its deadline
    slots: int  # of the lane's queue that it must leave free
    cause: Literal["queue", "bandwidth"]


def headroom(state: SchedulerState, job: Job, stream: RequestStream, ahead: int, now: float) -> Headroom:
    """What a newcomer, just played forward on its lane alone with `ahead` jobs before it, must leave to spare."""
    own = job.cost.padded_s
    wait = max(0.0, job.start - now - job.prepare_s)
    spare = 0.0
    if ahead > _SHALLOW:
        spare = wait * (1 - _SHALLOW / ahead) * (1.0 if stream.refused_share > _SHEDDING_SHARE else _DEEP_PAD)
    outranked, displaced, slowed, slots = 0.0, 0.0, 0.0, 0
    cause: Literal["queue", "bandwidth"] = "queue"
    for other in state.streams.values():
        if other is stream or other.priority > job.priority:
            continue
        for cost in other.costs:
            shares_lane = cost.replica.device == job.lane.device
            if not (shares_lane or state.contention.couples_lanes):
                continue
            load = min(1.0, other.rate(now) * cost.typical_s / len(other.costs))
            harm = state.contention.harm(job.cost, cost)
            if other.priority < job.priority and not _is_at_ease(state, other, cost, job, load):
                # At worst the newcomer is held for as long as the other runs.
                outranked += load if harm or state.contention.harm(cost, job.cost) else 0.0
                slots += shares_lane
                cause = cause if shares_lane else "bandwidth"
            elif harm < 1:
                slowed += load * harm / (1 - harm)
            elif now - other.refused_at < _RIVALRY_S and other.used.rate(now) < stream.used.rate(now):
                displaced += 2 * cost.padded_s + (wait + own) * min(1.0, 2 * load)
                slots += shares_lane
            elif other.allowed_s < stream.allowed_s / 2:  # its requests will go ahead of this one
                displaced += (wait + own) * min(1.0, 2 * load)
    if ahead:
        spare += wait * slowed + displaced
    if outranked:
        spare = max(spare, _lost_to_higher(job, ahead, wait + own, min(outranked, 0.95)))
    return Headroom(spare, min(slots * 4, state.settings.max_queue // 4), cause)


def _is_at_ease(state: SchedulerState, stream: RequestStream, cost: ReplicaCost, job: Job, load: float) -> bool:
    """Whether a stream has so much room, even beside the job's replica throughout, that it will never need it held."""
    speed = 1 - state.contention.harm(cost, job.cost)
    if speed == 0 or state.contention.harm(job.cost, cost) == 1:
        return False
    tracker, scale = cost.preparation(stream.megapixels)
    alone_s = tracker.mean * scale + cost.padded_s / speed + cost.margin_s
    return load / speed < _EASY_LOAD and stream.allowed_s > _EASY_DEADLINE * alone_s


def _lost_to_higher(job: Job, ahead: int, work_s: float, load: float) -> float:
    if ahead == 0:
        return 0.0
    taking_turns = work_s * load / (1 - load)
    lost = job.lane.queue_delay.get(job.priority) or QueueDelay()
    learned = (ahead + 1) * lost.mean + lost.peak * (math.sqrt(ahead + 1) if ahead > 1 else 0.7)
    if lost.count < _KNOWN_QUEUE_DELAY:
        return max(learned, 2 * taking_turns)
    return max(learned, taking_turns + lost.peak) if ahead > _SHALLOW else learned


def starved_by(state: SchedulerState, job: Job, now: float) -> Job | None:
    """A request of higher priority from a stream that leaves no gap in which this job would be harmless."""
    for stream in state.streams.values():
        if stream.priority >= job.priority or not stream.established or (expected := stream.expected(now)) is None:
            continue
        gap = expected[0] - stream.last_at
        victim = state.expected_job(stream, 0.0)
        if victim is None or (victim.lane is not job.lane and not state.contention.couples_lanes):
            continue
        harm = state.contention.harm(victim.cost, job.cost)
        slack = victim.slack_s
        if slack < 0 or victim.bears(harm):
            continue
        # It can use the time until the next one is ready, and overlap each of the two as far as slack allows.
        pace = 1.0 if harm == 1 else 1 / job.cost.slowdown[job.cost.bit | victim.cost.bit]
        free = max(victim.ready, gap - victim.cost.padded_s - (slack if harm < 1 else 0.0))
        if job.cost.device_s > free + slack / harm * pace * (2 if harm < 1 and expected[1] else 1):
            return victim
    return None


def last_call(job: Job) -> float:
    """From then on the job and its equals behind it no longer wait for requests that may never come."""
    latest = math.inf
    for other in reversed(job.lane.waiting_down_to(job.priority)):
        latest = min(latest, other.due) - other.cost.padded_s * _CALL_PAD
    return latest - job.cost.padded_s


def expected_arrivals(state: SchedulerState, job: Job, now: float, *, ahead: bool) -> Iterator[Job]:
    """The next request of each stream for which a job must leave room if it is granted now."""
    # Room that is only desirable is left until the job's own slack runs short.
    last_start = job.due - job.cost.padded_s
    patient = last_start - now > min((last_start - job.arrived) / 2, _PATIENT_RUNS * job.cost.padded_s)
    # An early grant is only a convenience, so it also yields to streams that have not begun.
    dormant = [s for s in state.configured if (s.model, s.priority) not in state.streams] if ahead else []
    for stream in (*state.streams.values(), *dormant):
        higher = stream.priority < job.priority
        if not higher and (stream.priority > job.priority or now + stream.allowed_s >= job.deadline):
            continue
        expected = stream.expected(now)
        if expected is None and not ahead:
            continue
        earliest, regular = expected or (now, False)
        if not (ahead or (regular and (higher or patient)) or (higher and now < last_call(job))):
            continue
        arrival = state.expected_job(stream, max(now, earliest))
        if arrival is None or not (arrival.lane is job.lane or state.contention.couples_lanes):
            continue
        if arrival.typical_end > arrival.deadline:
            continue
        if ahead and job.ready > arrival.ready:  # the worst moment is when the job starts
            arrival.due += job.ready - arrival.ready
            arrival.ready = job.ready
        slack = max(0.0, arrival.slack_s)
        if regular and arrival.lane.depth > 1:  # its admission will depend on runs that have yet to vary
            arrival.due -= min(2 * arrival.cost.margin_s + _DEEP_PAD * slack, slack)
        elif not regular and (patient or ahead):
            if ahead and job.lane.committed():
                arrival.due -= _AHEAD_RESERVE * slack
            elif higher and arrival.lane.has_work_down_to(stream.priority):
                arrival.due -= min(_BACKLOG_RESERVE * stream.allowed_s, slack)
        yield arrival
