"""What a refused client is told: the cause, the figures and the remedy."""

from typing import Literal

from service.admission.demand import Demand
from service.admission.interface import Refusal
from service.admission.jobs import Job
from service.admission.outline import Outline
from service.admission.staged import StagedJob
from service.admission.streams import GUARANTEED, RequestStream


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"


def _needs(job: Job, end: float) -> str:
    end += job.deadline - job.due
    if isinstance(job, StagedJob):
        return f"about {_ms(end + job.tail_s - job.request.arrived)} in all, with {_part(job)} on {job.lane.device}"
    return f"about {_ms(end - job.arrived)} on {job.lane.device}"


def _part(job: StagedJob) -> str:
    if job.stage.crops is None:
        return f"stage {job.stage.index + 1} of {job.stream.name}"
    return f"{job.run.inputs} crop{'s' * (job.run.inputs != 1)} of {job.stream.name}"


def _allowed(job: Job) -> str:
    if isinstance(job, StagedJob):
        return f"its deadline is {_ms(job.request.deadline - job.request.arrived)}"
    return f"its deadline is {_ms(job.deadline - job.arrived)}"


def unavailable(name: str, devices: list[str]) -> Refusal:
    """Without devices, a reload has taken one of its models."""
    cause = f"{', '.join(devices)} is down" if devices else "one of its models is being replaced"
    return Refusal("unavailable", f"{name} cannot run while {cause}. Retry shortly.", 1.0)


def too_long(outline: Outline) -> Refusal:
    spec, steps = outline.request.spec, outline.steps
    parts = ", then ".join([f"{_ms(step.end_s - step.opens_s)} on {step.lane.device}" for step in steps])
    crops = " and one crop" if any(step.stage.crops is not None for step in steps) else ""
    message = (
        f"{outline.request.chain.name} needs about {_ms(outline.total_s)} for this request even with no queue{crops} "
        f"({parts}), and its deadline is {_ms(spec.deadline - spec.arrived)}. "
        "Raise deadline_ms, or send a smaller image."
    )
    return Refusal("deadline", message, 1.0)


def queue_full(job: Job, depth: int) -> Refusal:
    message = f"The queue of {job.lane.device} is full, with {depth} requests. Retry shortly, or send fewer at once."
    return Refusal("queue", message, max(depth / 2, 1) * job.run.typical_s)


def too_late(job: Job, ahead: int) -> Refusal:
    if job.typical_end > job.deadline and not isinstance(job, StagedJob):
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
        f"This request would make an admitted one for {victim.stream.name} on {victim.lane.device} "
        f"{_ms(late_s)} late by {how}. Retry shortly, or raise deadline_ms."
    )
    return Refusal("deadline" if same_lane else "bandwidth", message, max(late_s, job.run.typical_s))


def too_costly(job: Job, victim: Demand, *, crowded: bool, now: float) -> Refusal:
    """A `crowded` request is refused for its queue or its haste, and not for its run."""
    name, other = job.stream.name, _name_of(victim.stream, job)
    same_lane = victim.stream is not job.stream and any(cost.replica.device == job.lane.device for cost in victim.costs)
    reason: Literal["deadline", "bandwidth"] = "deadline" if same_lane else "bandwidth"
    retry_after_s = max((job.start - now) / 2, job.run.typical_s) if crowded else 1.0
    how = "keep the device from" if same_lane else "take memory bandwidth from"
    harm = f"A run of {name} ({_ms(job.run.typical_s)} on {job.lane.device}) would {how} {other}"
    if victim.is_short_of_queue:
        message = f"{harm}, whose requests would then fill their queue. Send fewer at once, or raise max_queue."
        return Refusal(reason, message, retry_after_s)
    if crowded:
        needs = "the device" if same_lane else "the memory bandwidth"
        message = (
            f"This request would take {_needs(job, job.end)}, and {_allowed(job)}. That leaves too little time to "
            f"share {needs} with the coming requests for {other}. Retry shortly, or raise deadline_ms."
        )
        return Refusal(reason, message, retry_after_s)
    why = "has higher priority" if victim.priority < job.priority else "would lose more than one request to it"
    remedy = "Give" if victim.stream.name == name else f"Set min_rate on {job.stream.family.model}, or give"
    message = (
        f"{harm}, which has too little time to spare and {why}. {remedy} {other} a longer deadline or fewer requests."
    )
    return Refusal(reason, message, retry_after_s)


def _name_of(victim: RequestStream, job: Job) -> str:
    """One model may be called at several priorities."""
    if victim.name != job.stream.name or victim.priority == job.priority:
        return victim.name
    if victim.priority == GUARANTEED:
        return f"{victim.name} within its min_rate"
    return f"{victim.name} at priority {victim.priority}"
