"""What a refused client is told: the cause, the figures and the remedy."""

from service.admission.interface import Refusal
from service.admission.queues import Job


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms"


def _needs(job: Job, end: float) -> str:
    return f"about {_ms(end + job.cost.margin_s - job.arrived)} on {job.lane.device}"


def _allowed(job: Job) -> str:
    return f"its deadline is {_ms(job.deadline - job.arrived)}"


def queue_full(job: Job, depth: int) -> Refusal:
    message = f"The queue of {job.lane.device} is full, with {depth} requests. Retry shortly, or send fewer at once."
    return Refusal("queue", message, max(depth / 2, 1) * job.cost.typical_s)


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


def no_headroom(job: Job, ahead: int, spare_s: float, *, bandwidth: bool) -> Refusal:
    why = "while it yields memory bandwidth to higher priority" if bandwidth else "with room for the expected load"
    message = (
        f"This request could take {_needs(job, job.end + spare_s)} behind {ahead} others, {why}, and "
        f"{_allowed(job)}. Retry shortly, or raise deadline_ms."
    )
    return Refusal("bandwidth" if bandwidth else "deadline", message, job.end + spare_s - job.due)


def slowed(job: Job, alone_end: float) -> Refusal:
    message = (
        f"Sharing memory bandwidth with the other devices, this request would take {_needs(job, job.end)} "
        f"({_ms(job.end - alone_end)} more than alone), and {_allowed(job)}. Retry shortly, or raise deadline_ms."
    )
    return Refusal("bandwidth", message, job.end - job.due)


def harms(job: Job, victim: Job, late_s: float) -> Refusal:
    same_lane = victim.lane is job.lane
    how = "going ahead of it" if same_lane else "taking memory bandwidth"
    message = (
        f"This request would make an admitted one for {victim.cost.model.name} on {victim.lane.device} "
        f"{_ms(late_s)} late by {how}. Retry shortly, or raise deadline_ms."
    )
    return Refusal("deadline" if same_lane else "bandwidth", message, max(late_s, job.cost.typical_s))


def too_costly(job: Job, victim: Job) -> Refusal:
    name, other, same_lane = job.cost.model.name, victim.cost.model.name, victim.lane is job.lane
    how = "keep the device from" if same_lane else "take memory bandwidth from"
    why = "has higher priority" if victim.priority < job.stream.priority else "would lose more than one request to it"
    message = (
        f"A run of {name} ({_ms(job.cost.typical_s)} on {job.lane.device}) would {how} {other}, which has too little "
        f"time to spare and {why}. Set min_rate on {name}, or give {other} a longer deadline or fewer requests."
    )
    return Refusal("deadline" if same_lane else "bandwidth", message, 1.0)
