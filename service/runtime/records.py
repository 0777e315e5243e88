"""What is known of a request on its way through admission and a lane."""

import asyncio
from dataclasses import dataclass
from typing import Literal

from engines.core.payloads import Options, Result
from service.lanes.handles import Handle
from service.runtime.budget import MemoryClaim
from service.runtime.errors import RequestError

Outcome = Literal["on_time", "late", "refused", "dropped", "abandoned", "invalid", "failed"]

REFUSAL_CODES = ("deadline", "bandwidth", "queue", "memory")
_OUTCOME_BY_CODE: dict[str, Outcome] = {
    **dict.fromkeys(REFUSAL_CODES, "refused"),
    "client_left": "abandoned",
    **dict.fromkeys(("lane_down", "out_of_memory", "failed", "internal"), "failed"),
    "deadline_missed": "dropped",
}
_DEFAULT_OPTIONS = Options()


@dataclass(eq=False, slots=True)
class RequestRecord:
    """Times are seconds of `time.monotonic`. Listeners get it when the request has ended."""

    model: str
    arrived: float
    deadline: float
    priority: int
    handle: Handle = ()
    memory: MemoryClaim | None = None
    options: Options = _DEFAULT_OPTIONS
    megapixels: float | None = None
    image_format: str | None = None  # a file's, as "jpeg", or a raw frame's, as "nv12"

    id: int = 0  # new for each lane that it is offered to
    device: str | None = None
    prepared: bool = False
    queued: bool = False  # handed to the driver, behind another job
    started: float | None = None
    run_s: float | None = None
    prepare_s: float | None = None
    finish_s: float | None = None
    held_s: float = 0.0  # ready, with its device free, and held back for another lane's sake
    ended: float = 0.0
    result: Result | None = None
    error: RequestError | None = None

    settled: "asyncio.Future[None] | None" = None
    timer: asyncio.TimerHandle | None = None

    @property
    def is_settled(self) -> bool:
        """Its client has had an answer or has left, though a lane may still hold the job."""
        return self.settled is not None and self.settled.done()

    @property
    def outcome(self) -> Outcome:
        if self.error is None:
            return "on_time" if self.ended <= self.deadline else "late"
        return _OUTCOME_BY_CODE.get(self.error.code, "invalid")

    def timing_ms(self, now: float) -> dict[str, float]:
        """`queue` is all that is not one of the three stages."""
        stages = {"preprocess": self.prepare_s or 0.0, "infer": self.run_s or 0.0, "postprocess": self.finish_s or 0.0}
        total = now - self.arrived
        seconds = {"queue": max(0.0, total - sum(stages.values())), **stages, "total": total}
        return {stage: round(1000 * value, 3) for stage, value in seconds.items()}
