"""What the front and a lane say to each other. A job's steps go another way: see progress.py."""

import math
from typing import NamedTuple

from engines.core.devices import Device
from engines.core.errors import InputError
from engines.core.payloads import Result
from engines.core.plan import Artifact
from engines.tasks.warm_up import StageTimes
from service.lanes.handles import Handle
from service.processes.channel import send_compactly

HEARTBEAT_S = 0.25

Answer = Result | bytes  # the latter `as_json`


# To the lane.
class LaneModel(NamedTuple):
    key: str  # tells a model from the one that it replaces
    artifact: Artifact
    labels: tuple[str, ...]
    reduced_decode: bool = False


class LaneSpec(NamedTuple):
    device: Device
    models: tuple[LaneModel, ...]
    prepare_workers: int
    cpu_threads: int
    device_timeout_s: float | None
    log_format: str
    shared_memory_fd: int
    progress_fd: int


class Measure(NamedTuple):
    """Asks for each model's times, while the other lanes are quiet."""


class Load(NamedTuple):
    """Adds models to a lane that is serving. The answer is Measured or NotLoaded."""

    models: tuple[LaneModel, ...]


class Unload(NamedTuple):
    """Each of their jobs has ended, or has been dropped."""

    keys: tuple[str, ...]


class SegmentRoute(NamedTuple):
    """How a job is joined to those of the segments before and after it."""

    resumes: int = 0  # the job of this lane whose slot it takes over; a payload is then what a GPU segment gave
    hands_over: Handle = ()  # where it writes the tensors that another lane reads next
    is_part: bool = False  # its model is another's GPU segment, and hands over its results


class SubmitJob(NamedTuple):
    id: int
    model: str
    payload: Handle
    options: bytes  # from `pack_options`
    priority: int
    deadline: float  # not started after this, by `time.monotonic`
    as_json: bool = False
    is_permitted: bool = False  # the lane may grant it by itself
    due: float = math.inf  # when it should leave the device, which a batch must not keep it from
    route: SegmentRoute | None = None  # for a model of several segments


class Grant(NamedTuple):
    id: int


class Revoke(NamedTuple):
    """The jobs that are permitted so far must wait for their grants after all."""


class Drop(NamedTuple):
    """Also frees the slot that a job keeps for its model's next segment."""

    id: int


class Stop(NamedTuple):
    pass


# To the front. Each job ends with exactly one of Done, Rejected and Skipped, which also gives its shared
# memory back, unless it says otherwise.
class LaneReady(NamedTuple):
    pass


class Heartbeat(NamedTuple):
    pass


class Measured(NamedTuple):
    by_model: dict[str, StageTimes]


class NotLoaded(NamedTuple):
    key: str
    reason: str


class Unloaded(NamedTuple):
    pass


class Starved(NamedTuple):
    """This job is prepared and has no grant, and no granted one is ready to follow what the device has."""

    id: int


class Done(NamedTuple):
    id: int
    result: Answer | list[Answer] | None  # a list for crops; None where another segment follows
    prepare_s: float
    finish_s: float


class Rejected(NamedTuple):
    id: int
    error: InputError | MemoryError | None  # None for any other fault of ours; the lane has logged it


class Skipped(NamedTuple):
    id: int
    still_read: bool = False  # a thread has its payload in hand, and Released follows


class Released(NamedTuple):
    id: int


class Failed(NamedTuple):
    """The lane's last word."""

    reason: str
    device_at_fault: bool


send_compactly(SubmitJob, Grant, Starved, Done)
