"""In a camera's process: the way of decoded frames into shared memory, and the count of those that do not go there."""

import threading
import time
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from service.cameras.messages import (
    FrameFormat,
    FramePace,
    FrameWritten,
    FreeBuffer,
    NeedBuffers,
    SkipReason,
    Skips,
    StillReceiving,
)
from service.cameras.turns import Turns
from service.processes.channel import Channel
from service.processes.shared_memory import Region
from service.processes.shared_reader import SharedWriter

_REPORT_EVERY_S = 0.2
_NEW_BUFFERS_S = 2.0

FrameBytes = NDArray[np.uint8]
Fill = Callable[[FrameBytes], object]  # is given the frame's bytes to write


class FrameSink(Protocol):
    """What a decoder needs. Any of its threads may call it."""

    def wants(self, arrived: float) -> bool:
        """For each whole frame, before the work of converting it."""

    def write(self, width: int, height: int, pixel_format: FrameFormat, arrived: float, fill: Fill) -> None: ...
    def skip(self, reason: SkipReason) -> None: ...


def frame_bytes(width: int, height: int, pixel_format: FrameFormat) -> int:
    return width * height * 3 // (2 if pixel_format == "nv12" else 1)


class FrameWriter:
    def __init__(self, channel: Channel, shared_memory_fd: int) -> None:
        self.whole_frame_at = time.monotonic()
        self._channel = channel
        self._memory = SharedWriter(shared_memory_fd)
        self._turns = Turns()
        self._deadline_s = 0.0
        self._changed = threading.Condition()
        self._free: list[Region] = []  # the last used is used first, so that the others need no pages
        self._generation = self._size = 0
        self._skips: Skips = {}
        self._reported_at = 0.0

    def set_pace(self, pace: FramePace) -> None:
        with self._changed:
            self._turns.period_s, self._turns.phase, self._deadline_s = pace

    def add_buffer(self, buffer: FreeBuffer) -> None:
        with self._changed:
            if buffer.generation == self._generation:
                self._free.append(buffer.region)
                self._changed.notify()

    def wants(self, arrived: float) -> bool:
        with self._changed:
            self.whole_frame_at = time.monotonic()
            if not self._turns.takes(arrived):
                self.skip("fps")
            elif self.whole_frame_at > arrived + self._deadline_s:
                self.skip("decoder")
            else:
                return True
            return False

    def write(self, width: int, height: int, pixel_format: FrameFormat, arrived: float, fill: Fill) -> None:
        with self._changed:
            if (size := frame_bytes(width, height, pixel_format)) != self._size:
                self._generation, self._size, self._free = self._generation + 1, size, []
                self._channel.send(NeedBuffers(self._generation, size, width, height))
                self._changed.wait_for(lambda: self._free, _NEW_BUFFERS_S)
            if not self._free:
                return self.skip("busy")
            region, period_s = self._free.pop(), self._turns.source_period_s
        fill(np.frombuffer(self._memory.view(region), np.uint8))
        self._channel.send(FrameWritten(region[0], width, height, pixel_format, arrived, period_s, self._take_skips()))
        return None

    def skip(self, reason: SkipReason) -> None:
        with self._changed:
            self._skips[reason] = self._skips.get(reason, 0) + 1
        if time.monotonic() > self._reported_at + _REPORT_EVERY_S:
            self.report_skips()

    def report_skips(self) -> None:
        self._channel.send(StillReceiving(self._take_skips()))

    def _take_skips(self) -> Skips:
        with self._changed:
            skips, self._skips, self._reported_at = self._skips, {}, time.monotonic()
        return skips
