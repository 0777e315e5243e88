"""What a refused client is told: the cause, the figures and the remedy."""

from typing import Literal

from service.admission.demand import Demand
from service.admission.interface import Refusal
from service.admission.queues import Job
from service.admission.streams import GUARANTEED, RequestStream


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"


def _needs(job: Job, end: float) -> str:
    return f"about {_ms(end + job.deadline - job.due - job.arrived)} on {job.lane.device}"


def _allowed(job: Job) -> str:
    return f"its deadline is {_ms(job.deadline - job.arrived)}"


def queue_full(job: Job, depth: int) -> Refusal:
    message = f"The queue of {job.lane.device} is full, with {depth} requests. Retry shortly, or send fewer at once."
    return Refusal("queue", message, max(depth / 2, 1) * job.run.typical_s)


def too_late(job: Job, ahead: int) -> Refusal:
    if job.typical_end > job.deadline:
        message = (
            f"{job.cost.model.name} needs about {_ms(job.typical_end - job.arrived)} on {job.lane.device} for this "
            f"request even with no queue, and {_allowed(job)}. Raise deadline_ms, or send a smaller image."
        )
        return Refusal("deadline", message, 1.0)
    message = (
        f"This request would take {_needs(job, job.end)} behind {ahead} others, and {_allowed(job)}. "
        "Retry shortly, or raise deadline_ms."
    )
    return Refusal("deadline", message, job.end - job.due)


def no_headroom(job: Job, ahead: int, spare_s: float) -> Refusal:
    message = (
        f"This request could take {_needs(job, job.end + spare_s)} behind {ahead} others, with room for the expected "
        f"load, and {_allowed(job)}. Retry shortly, or raise deadline_ms."
    )
    return Refusal("deadline", message, job.end + spare_s - job.due)


def slowed(job: Job, alone_end: float) -> Refusal:
    message = (
        f"Sharing memory bandwidth with the other devices, this request would take {_needs(job, job.end)} "
        f"({_ms(job.end - alone_end)} more than alone), and {_allowed(job)}. Retry shortly, or raise deadline_ms."
    )
    return Refusal("bandwidth", message, job.end - job.due)


def harms(job: Job, victim: Job) -> Refusal:
    same_lane, late_s = victim.lane is job.lane, victim.end - victim.due
    how = "going ahead of it" if same_lane else "taking memory bandwidth"
    message = (
        f"This request would make an admitted one for {victim.cost.model.name} on {victim.lane.device} "
        f"{_ms(late_s)} late by {how}. Retry shortly, or raise deadline_ms."
    )
    return Refusal("deadline" if same_lane else "bandwidth", message, max(late_s, job.run.typical_s))


def too_costly(job: Job, victim: Demand, *, crowded: bool, now: float) -> Refusal:
    """A `crowded` request is refused for its queue or its haste, and not for its run."""
    name, other = job.cost.model.name, _name_of(victim.stream, job)
    same_lane = victim.stream is not job.stream and any(cost.replica.device == job.lane.device for cost in victim.costs)
    reason: Literal["deadline", "bandwidth"] = "deadline" if same_lane else "bandwidth"
    if crowded:
        needs = "the device" if same_lane else "the memory bandwidth"
        message = (
            f"This request would take {_needs(job, job.end)}, and {_allowed(job)}. That leaves too little time to "
            f"share {needs} with the coming requests for {other}. Retry shortly, or raise deadline_ms."
        )
        return Refusal(reason, message, max((job.start - now) / 2, job.run.typical_s))
    how = "keep the device from" if same_lane else "take memory bandwidth from"
    why = "has higher priority" if victim.priority < job.priority else "would lose more than one request to it"
    remedy = "Give" if victim.stream.model == name else f"Set min_rate on {name}, or give"
    message = (
        f"A run of {name} ({_ms(job.run.typical_s)} on {job.lane.device}) would {how} {other}, which has too little "
        f"time to spare and {why}. {remedy} {other} a longer deadline or fewer requests."
    )
    return Refusal(reason, message, 1.0)


def _name_of(victim: RequestStream, job: Job) -> str:
    """One model may be called at several priorities."""
    if victim.model != job.stream.model or victim is job.stream:
        return victim.model
    if victim.priority == GUARANTEED:
        return f"{victim.model} within its min_rate"
    return f"{victim.model} at priority {victim.priority}"
