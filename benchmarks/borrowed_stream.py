"""The product's GPU engine on a stream that its caller lends, such as a green context's."""

from contextlib import ExitStack, closing
from typing import Any

from engines.core.plan import Artifact
from engines.gpu.driver import call, import_bindings
from engines.gpu.engine import GpuEngine
from engines.gpu.memory import Transfer
from engines.gpu.stations import Station


class BorrowingEngine(GpuEngine):
    """All of its work goes to `stream`, a raw handle that outlives it. With None it opens its own, as usual."""

    def __init__(self, artifact: Artifact, *, stream: int | None, slots: int = 1) -> None:
        self._borrowed = stream
        self.runs = 1  # of the network for each `submit`, to stand for a larger one
        super().__init__(artifact, slots=slots)

    def _launch(self, station: Station, count: int) -> None:
        for _ in range(self.runs):
            super()._launch(station, count)

    def _open_streams(self, cleanup: ExitStack) -> Any:
        if self._borrowed is None:
            return super()._open_streams(cleanup)
        stream = cleanup.enter_context(closing(BorrowedStream(int(self._borrowed))))
        return stream, stream


class BorrowedStream:
    """The engine's `Stream` on a raw handle, which PyCUDA cannot wrap."""

    def __init__(self, handle: int) -> None:
        self._driver = import_bindings()
        self._events: list[Any] = []
        self.handle = handle

    def upload(self, transfer: Transfer) -> None:
        call(
            self._driver.cuMemcpyHtoDAsync, transfer.device, transfer.host.ctypes.data, transfer.host.size, self.handle
        )

    def download(self, transfer: Transfer) -> None:
        call(
            self._driver.cuMemcpyDtoHAsync, transfer.host.ctypes.data, transfer.device, transfer.host.size, self.handle
        )

    def create_event(self) -> Any:
        flags = self._driver.CUevent_flags
        sleeping = int(flags.CU_EVENT_BLOCKING_SYNC) | int(flags.CU_EVENT_DISABLE_TIMING)
        self._events.append(call(self._driver.cuEventCreate, sleeping))
        return self._events[-1]

    def record(self, event: Any) -> None:
        call(self._driver.cuEventRecord, event, self.handle)

    def follow(self, event: Any) -> None:
        call(self._driver.cuStreamWaitEvent, self.handle, event, 0)

    def wait(self, event: Any) -> None:
        call(self._driver.cuEventSynchronize, event)

    def synchronize(self) -> None:
        call(self._driver.cuStreamSynchronize, self.handle)

    def close(self) -> None:
        while self._events:
            call(self._driver.cuEventDestroy, self._events.pop())
