"""The steps of jobs through the lanes, on one pipe that they all share.

Writing there wakes nobody. The front reads it before each decision, and listens to it only while a lane is starved.
"""

import ctypes
import os
import struct
from collections.abc import Iterable
from typing import Final

# At a time of `time.monotonic`, which all processes share. PREPARED and FINISHED also say how long the step took.
PREPARED: Final = 0
QUEUED: Final = 1  # about to be handed to the driver, behind the job that runs
STARTED: Final = 2
FINISHED: Final = 3
JOINED: Final = 4  # in place of STARTED, for a job in the batch of the one that has just started

Step = tuple[float, int, int, float]  # when, the kind, the job, and the seconds taken

_STEP: Final = struct.Struct("<dqqd")
_PIPE_BYTES: Final = 64 << 10
_MOST_AT_ONCE: Final = 4096 // _STEP.size  # PIPE_BUF: a longer write could mix with another lane's


class ProgressWriter:
    """A lane's side, for any of its threads: so short a write is never split."""

    def __init__(self, fd: int) -> None:
        os.set_inheritable(fd, False)
        self._fd = fd
        self._write = ctypes.PyDLL(None).write  # `os.write` gives up the GIL, which takes longer to get back
        self._write.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t

    def report(self, at: float, kind: int, job: int, seconds: float = 0.0) -> None:
        """It fails only once the front has gone, which ends the lane anyway."""
        self._write(self._fd, _STEP.pack(at, kind, job, seconds), _STEP.size)

    def report_together(self, steps: list[Step]) -> None:
        for first in range(0, len(steps), _MOST_AT_ONCE):
            data = b"".join([_STEP.pack(*step) for step in steps[first : first + _MOST_AT_ONCE]])
            self._write(self._fd, data, len(data))


class ProgressReader:
    """The front's side. Each lane inherits `writing_fd`."""

    def __init__(self) -> None:
        self.fd, self.writing_fd = os.pipe()
        os.set_blocking(self.fd, False)
        self._file = os.fdopen(self.fd, "rb", buffering=0)
        self._buffer = memoryview(bytearray(_PIPE_BYTES))

    def read(self) -> Iterable[Step]:
        """Use them up before the next call."""
        count = self._file.readinto(self._buffer)
        return _STEP.iter_unpack(self._buffer[:count]) if count else ()

    def close(self) -> None:
        self._file.close()
        os.close(self.writing_fd)
