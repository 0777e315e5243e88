"""In the front: a camera's frames, in shared memory."""

from collections.abc import Callable

from engines.core.payloads import RawFrame
from service.cameras.messages import FrameWritten, FreeBuffer, NeedBuffers
from service.cameras.pacer import MOST_IN_FLIGHT
from service.processes.shared_memory import SharedBuffer, SharedPool

_BUFFERS = MOST_IN_FLIGHT + 3  # and the one that is being written, the one that waits, and the last analysed


class CameraFrame:
    """It has one user at first. Its buffer is written again only after the last has released it."""

    number = 0  # among all that the camera has received

    def __init__(self, written: FrameWritten, buffer: SharedBuffer, give_back: Callable[[], None]) -> None:
        self.pixels = RawFrame(buffer.view, written.width, written.height, written.pixel_format)
        self.arrived, self.source_period_s = written.arrived, written.source_period_s
        self.buffer = buffer
        self._give_back = give_back
        self._users = 1

    def lend(self) -> Callable[[], None]:
        self._users += 1
        return self.release

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._give_back()


class FrameBuffers:
    """Of one process. Each is either with the process, which may write it, or in a `CameraFrame`."""

    def __init__(self, pool: SharedPool, send: Callable[[FreeBuffer], None]) -> None:
        self._pool, self._send = pool, send
        self._generation: int | None = None
        self._with_process: dict[int, SharedBuffer] = {}

    def provide(self, need: NeedBuffers) -> None:
        """Raises OSError where the shared memory cannot grow."""
        self.take_back()
        self._generation = need.generation
        for _ in range(_BUFFERS):
            self._free(self._pool.acquire(need.size), need.generation)

    def frame_of(self, written: FrameWritten) -> CameraFrame:
        buffer, generation = self._with_process.pop(written.offset), self._generation
        return CameraFrame(written, buffer, lambda: self._free(buffer, generation))

    def take_back(self) -> None:
        """Once the process cannot write them any more."""
        self._generation = None
        while self._with_process:
            self._pool.release(self._with_process.popitem()[1])

    def _free(self, buffer: SharedBuffer, generation: int | None) -> None:
        if generation is None or generation != self._generation:
            self._pool.release(buffer)
        else:
            self._with_process[buffer.offset] = buffer
            self._send(FreeBuffer(generation, (buffer.offset, len(buffer.view))))
