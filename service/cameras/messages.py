"""What the front and a camera's process tell each other. Times are seconds of `time.monotonic`, which they share."""

from typing import Literal, NamedTuple

from service.processes.channel import send_compactly
from service.processes.shared_memory import Region

# Nothing of `engines` is imported here: with pydantic, it would double the time that a process takes to start.
FrameFormat = Literal["nv12", "bgr"]
SkipReason = Literal["fps", "busy", "overload", "late", "joining", "damaged", "decoder", "failed"]
FaultCode = Literal["address", "password", "codec", "decoder", "size", "stalled", "disconnected", "damaged", "crashed"]
Skips = dict[SkipReason, int]  # since the last message

LONGEST_FILE_GAP_S = 10.0  # between two frames. A longer one is a fault of its times, and is left out


class SourceSpec(NamedTuple):
    """The first message. It holds the password, which is why none of it is on the process's command line."""

    kind: str
    location: str
    hardware: bool = False
    transport: str = "tcp"
    verify_tls: bool = True
    loop: bool = False
    capture_size: tuple[int, int] | None = None
    max_width: int | None = None
    timeout_s: float = 3.0
    shared_memory_fd: int = -1

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """At which a frame of this size is passed on."""
        if self.max_width is None or width <= self.max_width:
            return width, height
        return self.max_width // 2 * 2, max(2, round(height * self.max_width / width / 2) * 2)


class Connect(NamedTuple):
    """Try the source once."""


class FramePace(NamedTuple):
    period_s: float  # between the frames to pass on; 0 for all
    phase: float  # of its turns, as a share of the period
    deadline_s: float


class FreeBuffer(NamedTuple):
    generation: int  # of the `NeedBuffers` that it answers
    region: Region


class Connected(NamedTuple):
    decoder: str | None  # None until that has started


class NeedBuffers(NamedTuple):
    """The process will not touch those that it had."""

    generation: int
    size: int
    width: int
    height: int


class FrameWritten(NamedTuple):
    offset: int
    width: int
    height: int
    pixel_format: FrameFormat
    arrived: float
    source_period_s: float | None
    skips: Skips


class StillReceiving(NamedTuple):
    skips: Skips


class Printed(NamedTuple):
    """By a library. It may hold the password."""

    line: str


class FileEnded(NamedTuple):
    pass


class SourceFault(Exception):
    """Also a message. `detail` is a library's words, and may hold the password."""

    def __init__(self, code: FaultCode, message: str, detail: str = "") -> None:
        super().__init__(code, message, detail)  # all of them, so that it can be pickled
        self.code: FaultCode = code
        self.message, self.detail = message, detail


send_compactly(FreeBuffer, FrameWritten)
