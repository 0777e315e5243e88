"""What is known of a request on its way through admission and a lane."""

from collections.abc import Callable
from typing import Final, Literal

from engines.core.payloads import Result
from service.lanes.handles import Handle
from service.runtime.budget import MemoryClaim
from service.runtime.errors import RequestError

Outcome = Literal["on_time", "late", "refused", "dropped", "abandoned", "invalid", "failed"]

REFUSAL_CODES: Final = ("deadline", "bandwidth", "queue", "memory")
_OUTCOME_BY_CODE: dict[str, Outcome] = {
    **dict.fromkeys(REFUSAL_CODES, "refused"),
    "client_left": "abandoned",
    **dict.fromkeys(("lane_down", "out_of_memory", "failed", "internal"), "failed"),
    "deadline_missed": "dropped",
}


class RequestRecord:
    """Times are seconds of `time.monotonic`. The ledger gets it when the request has ended."""

    handle: Handle = ()
    memory: MemoryClaim | None = None
    options: bytes = b""
    as_json: bool = False
    megapixels: float | None = None
    image_format: str | None = None  # a file's, as "jpeg", or a raw frame's, as "nv12"

    id: int = 0  # new for each lane that it is offered to
    device: str = ""  # until it is admitted
    granted: bool = False
    prepared: bool = False
    queued: bool = False  # handed to the driver, behind another job
    started: float | None = None
    run_s: float | None = None
    prepare_s: float | None = None
    finish_s: float | None = None
    held_s: float = 0.0  # ready, with its device free, and held back for another lane's sake
    ended: float = 0.0
    result: Result | None = None
    json: bytes = b""  # `as_json`, in place of the result: an object with `image` and the task's own keys
    error: RequestError | None = None

    is_settled: bool = False  # it has its result or its error, though a lane may still hold the job
    on_settled: Callable[[], None] | None = None

    def __init__(self, model: str, arrived: float, deadline: float, priority: int, model_key: str = "") -> None:
        self.model, self.arrived, self.deadline, self.priority = model, arrived, deadline, priority
        self.model_key = model_key  # what the scheduler and the lanes call the model

    @property
    def outcome(self) -> Outcome:
        if self.error is None:
            return "on_time" if self.ended <= self.deadline else "late"
        return _OUTCOME_BY_CODE.get(self.error.code, "invalid")
