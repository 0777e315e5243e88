"""What is known of a request on its way through admission and a lane."""

from collections.abc import Callable, Sequence
from typing import Final, Literal

from engines.core.payloads import Result
from service.admission.interface import StageSpec
from service.lanes.handles import Handle
from service.lanes.messages import Answer, SegmentRoute
from service.runtime.budget import MemoryClaim
from service.runtime.crops import Crops
from service.runtime.errors import RequestError

Outcome = Literal["on_time", "late", "refused", "dropped", "abandoned", "invalid", "failed"]

REFUSAL_CODES: Final = ("deadline", "bandwidth", "queue", "memory")
_OUTCOME_BY_CODE: dict[str, Outcome] = {
    **dict.fromkeys(REFUSAL_CODES, "refused"),
    "client_left": "abandoned",
    **dict.fromkeys(("lane_down", "out_of_memory", "failed", "internal"), "failed"),
    "deadline_missed": "dropped",
}


class JobRecord:
    """Times are seconds of `time.monotonic`."""

    handle: Handle = ()
    route: SegmentRoute | None = None
    memory: MemoryClaim | None = None
    options: bytes = b""
    as_json: bool = False
    inputs: int = 1
    # Of a request's first job, for its admission.
    megapixels: float | None = None
    image_format: str | None = None  # a file's, as "jpeg", or a raw frame's, as "nv12"
    stages: tuple[StageSpec, ...] = ()
    chain: str = ""
    source: str = ""

    id: int = 0  # new for each lane that it is offered to
    device: str = ""  # until it is admitted
    is_first: bool = True
    granted: bool = False
    prepared: bool = False
    queued: bool = False  # handed to the driver, behind another job
    joined: bool = False  # it ran in another job's batch, whose time its `run_s` is
    started: float | None = None
    run_s: float | None = None
    prepare_s: float | None = None
    finish_s: float | None = None
    held_s: float = 0.0  # ready, with its device free, and held back for another lane's sake
    result: Result | None = None
    json: bytes = b""  # `as_json`, in place of the result: an object with `image` and the task's own keys
    answers: Sequence[Answer] = ()  # in place of either, for crops
    error: RequestError | None = None

    is_settled: bool = False  # it has its result or its error, though a lane may still hold the job
    on_settled: Callable[[], None] | None = None

    def __init__(self, model: str, arrived: float, deadline: float, priority: int, model_key: str = "") -> None:
        self.model, self.arrived, self.deadline, self.priority = model, arrived, deadline, priority
        self.model_key = model_key  # what the scheduler and the lanes call the model


class RequestRecord(JobRecord):
    """A request of one job is that job, and any other sums up its `jobs`. The ledger gets it when it has ended."""

    ended: float = 0.0
    jobs: Sequence[JobRecord] = ()
    crops: Sequence[Crops] = ()  # a pipeline's, for each of its crop models

    @property
    def outcome(self) -> Outcome:
        if self.error is None:
            return "on_time" if self.ended <= self.deadline else "late"
        return _OUTCOME_BY_CODE.get(self.error.code, "invalid")

    def timing_ms(self, now: float) -> dict[str, float]:
        """Of an answered request, as its reply has it."""
        assert self.prepare_s is not None and self.run_s is not None and self.finish_s is not None
        # Whole microseconds, since `round` goes through decimal text.
        prepare, run, finish = int(1e6 * self.prepare_s), int(1e6 * self.run_s), int(1e6 * self.finish_s)
        total = int(1e6 * (now - self.arrived))
        return {
            "queue": max(0, total - prepare - run - finish) / 1000,
            "preprocess": prepare / 1000,
            "infer": run / 1000,
            "postprocess": finish / 1000,
            "total": total / 1000,
        }
