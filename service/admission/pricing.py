"""The price of a job: how many of another stream's coming requests it is expected to cost their place."""

from typing import NamedTuple

from service.admission.queues import Job
from service.admission.state import SchedulerState

_FULLEST = 0.95  # the load that a lane is taken to have at most


class Charge(NamedTuple):
    requests: float
    victim: Job  # a typical request of the stream that loses them


def charges(state: SchedulerState, job: Job, now: float) -> list[Charge]:
    """What a newcomer, just played forward, would cost each stream of its own priority or higher."""
    found = []
    for stream in state.streams.values():
        if stream is job.stream or stream.priority > job.stream.priority:
            continue
        if not (stream.margins and stream.established and stream.expected(now)):
            continue
        loser, requests = None, 0.0
        for cost in stream.costs:
            if state.lane_of(cost).up and state.contention.interact(cost, job.cost):
                victim = state.typical_job(stream, cost, 0.0)
                if lost := _loss(state, job, victim, now):
                    loser, requests = victim, requests + lost
        if loser is not None:
            found.append(Charge(requests, loser))
    return found


def too_dear_for(job: Job, owed: list[Charge], now: float) -> Job | None:
    """A request of a stream that cannot bear its charge. Among equals, a job may cost no more than it is worth."""
    equals = []
    for charge in owed:
        stream = charge.victim.stream
        if stream.priority < job.stream.priority:
            if charge.requests > stream.credit:
                return charge.victim
        elif not job.stream.has_claim_on(stream, now):
            equals.append(charge)
    if sum(charge.requests for charge in equals) > 1:
        return max(equals, key=lambda charge: charge.requests).victim
    return None


def _loss(state: SchedulerState, job: Job, victim: Job, now: float) -> float:
    harm, suffered = state.contention.harm(victim.cost, job.cost), state.contention.harm(job.cost, victim.cost)
    own_s = span_s = job.cost.typical_s / (1 - suffered if suffered < 1 else 1)
    behind_s = 0.0
    if victim.priority < job.priority:
        # It can be held: for the next request of a regular stream, and for any that is being decoded.
        if _fits_between(job, victim, harm, now):
            return 0.0
        return _requests_lost(victim, harm, own_s, own_s - (victim.ready - victim.arrived), behind_s, now)
    if victim.priority < job.stream.priority:  # raised, and so no more to be held than the others that were
        behind_s = victim.lane.delay_s(victim.priority, now)
        queue = job.lane.committed() + job.lane.waiting_down_to(job.priority)
        span_s += sum(other.cost.typical_s for other in queue if other.stream.priority > victim.priority)
    lost = _requests_lost(victim, harm, own_s, span_s, behind_s, now)
    if 0 < suffered < 1:  # with little slack of its own, it makes the other lanes wait
        return max(lost, _requests_lost(victim, 1.0, own_s, span_s - (job.due - job.end) / suffered, behind_s, now))
    return lost


def _requests_lost(victim: Job, harm: float, own_s: float, span_s: float, behind_s: float, now: float) -> float:
    """To the last `own_s` of a `span_s` in which the victim loses that share of its speed, `behind_s` late already."""
    stream, run_s = victim.stream, victim.cost.typical_s
    most_delay_s = behind_s + victim.most_delay_s(harm, span_s)
    if harm == 0 or span_s <= 0 or most_delay_s <= stream.spare_s:
        return 0.0
    # A request is lost if it comes so early in the span that the rest of it takes more than its margin.
    needs = [max(0.0, margin - behind_s) / harm for margin in stream.margins if margin < most_delay_s]
    exposed_s = sum([min(own_s, span_s - need) for need in needs]) / len(stream.margins)
    rate = stream.margin_rate(now) / len(stream.costs)
    # A busy lane passes a delay on to later requests, but each one that it loses makes room.
    passed_on = rate * exposed_s / (1 - min(rate * run_s, _FULLEST))
    return min(passed_on, min(own_s, span_s) / run_s * (harm if victim.bears(harm) else 1.0))


def _fits_between(job: Job, victim: Job, harm: float, now: float) -> bool:
    """Whether the victim's stream is regular, and leaves a gap in which the job is harmless."""
    stream = victim.stream
    expected = stream.expected(now)
    if expected is None or not expected[1]:
        return False
    # It can use the time until the next one is ready, and overlap each of the two as far as they have time to spare.
    slack = max(0.0, min(victim.slack_s, stream.spare_s))
    free = expected[0] - stream.last_at - victim.cost.padded_s
    if harm in (0, 1):
        return job.cost.device_s <= free + slack
    return job.cost.device_s <= free - slack + 2 * slack / harm / job.cost.slowdown[job.cost.bit | victim.cost.bit]
