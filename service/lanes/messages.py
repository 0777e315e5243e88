"""What the front and a lane say to each other. Times are `time.monotonic`, which all processes share."""

from typing import NamedTuple

from engines.core.devices import Device
from engines.core.errors import InputError
from engines.core.payloads import Options, Payload, Result
from engines.core.plan import Artifact
from engines.tasks.warm_up import StageTimes

HEARTBEAT_S = 0.25


# To the lane.
class LaneModel(NamedTuple):
    name: str
    artifact: Artifact
    reduced_decode: bool = False


class LaneSpec(NamedTuple):
    device: Device
    models: tuple[LaneModel, ...]
    prepare_workers: int
    cpu_threads: int
    device_timeout_s: float | None
    log_format: str


class Measure(NamedTuple):
    """Asks for each model's times, while the other lanes are quiet."""


class SubmitJob(NamedTuple):
    id: int
    model: str
    payload: Payload
    options: Options
    priority: int
    deadline: float  # not started after this


class Grant(NamedTuple):
    id: int


class Drop(NamedTuple):
    id: int


class Stop(NamedTuple):
    pass


# To the front. Each job ends with exactly one of Done, Rejected and Skipped.
class LaneReady(NamedTuple):
    pass


class Heartbeat(NamedTuple):
    pass


class Measured(NamedTuple):
    by_model: dict[str, StageTimes]


class Prepared(NamedTuple):
    """Follows Skipped where the job was dropped during its decoding."""

    id: int
    at: float
    prepare_s: float


class Started(NamedTuple):
    id: int
    at: float


class Finished(NamedTuple):
    id: int
    at: float
    run_s: float


class Done(NamedTuple):
    id: int
    result: Result
    prepare_s: float
    finish_s: float


class Rejected(NamedTuple):
    id: int
    error: InputError | None  # None where the fault is ours; the lane has logged it


class Skipped(NamedTuple):
    id: int


class Failed(NamedTuple):
    """The lane's last word."""

    reason: str
    device_at_fault: bool
