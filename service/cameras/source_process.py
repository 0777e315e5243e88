"""In the front: one life of a camera's process."""

import asyncio
import time
from typing import Protocol, cast

from service.cameras.frames import CameraFrame, FrameBuffers
from service.cameras.messages import (
    LONGEST_FILE_GAP_S,
    Connect,
    Connected,
    FileEnded,
    FrameWritten,
    NeedBuffers,
    Printed,
    Skips,
    SourceFault,
    SourceSpec,
    StillReceiving,
)
from service.processes.channel import MessageDecoder, encode
from service.processes.child import EXIT_WAIT_S, ChildProcess, describe_exit
from service.processes.shared_memory import SharedPool

_BEAT_S = 0.25
_START_LIMIT_S = 60.0  # beyond the source's own timeout. GStreamer's first start lists all its plug-ins


class SourceListener(Protocol):
    def connected(self, decoder: str) -> None: ...
    def frame_came(self, frame: CameraFrame) -> None: ...
    def frames_skipped(self, skips: Skips) -> None: ...
    def library_printed(self, line: str) -> None: ...


class SourceProcess(asyncio.Protocol):
    def __init__(self, spec: SourceSpec, pool: SharedPool, most_megapixels: float, listener: SourceListener) -> None:
        self.is_fresh = True  # it has only failed to connect so far, and can try again
        self._spec, self._most_megapixels, self._listener = spec, most_megapixels, listener
        self._buffers = FrameBuffers(pool, self.send)
        self._child = ChildProcess("service.cameras.process", [pool.fd])
        self._transport: asyncio.Transport | None = None
        self._decoder = MessageDecoder()
        self._ending: SourceFault | FileEnded | None = None
        self._has_ended: asyncio.Future[None] = asyncio.Future()
        self._is_decoding = False
        self._silent_beats = 0

    @property
    def pid(self) -> int:
        return self._child.process.pid

    async def start(self) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=self._child.connection)

    def send(self, message: object) -> None:
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(encode((message,)))

    async def stream(self) -> SourceFault | FileEnded:
        """Returns why it ended. Beats are counted, not timed, so that a stall of the front's blames no camera."""
        self._ending, self._silent_beats, timeout_s = None, 0, self._spec.timeout_s
        timeout_s += LONGEST_FILE_GAP_S if self._spec.kind == "file" else 0
        self._has_ended = asyncio.Future()
        self.send(Connect())
        while self._ending is None and self._transport is not None:
            if self._silent_beats * _BEAT_S > timeout_s + (0 if self._is_decoding else _START_LIMIT_S):
                self.is_fresh = False
                remedy = "Check the camera and the network, or raise timeout_s for a camera that is this slow."
                return SourceFault("stalled", f"No frame has come for {timeout_s:g} s. {remedy}")
            await asyncio.wait([self._has_ended], timeout=_BEAT_S)  # `wait_for` can swallow a cancellation
            self._silent_beats += 1
        if self._ending is None:
            await self.stop()
            return SourceFault("crashed", f"Its process {describe_exit(self._child.process.returncode)}.")
        return self._ending

    async def stop(self) -> None:
        self.is_fresh, process = False, self._child.process
        process.kill()
        if self._transport is not None:
            self._transport.abort()
        give_up = time.monotonic() + EXIT_WAIT_S
        while process.poll() is None and time.monotonic() < give_up:
            await asyncio.sleep(0.005)
        self._buffers.take_back()  # killed, it runs no more of its own code, even if it is stuck in the kernel

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.send(self._spec)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        self._end(None)

    def data_received(self, data: bytes) -> None:
        listener = self._listener
        for message in self._decoder.feed(data):
            if isinstance(message, Printed):
                listener.library_printed(message.line)
                continue
            self._silent_beats = 0
            if isinstance(message, FrameWritten | StillReceiving) and message.skips:
                listener.frames_skipped(message.skips)
            if isinstance(message, FrameWritten):
                listener.frame_came(self._buffers.frame_of(message))
            elif isinstance(message, NeedBuffers):
                self._provide(message)
            elif isinstance(message, Connected):
                self.is_fresh, self._is_decoding = False, message.decoder is not None
                if message.decoder is not None:
                    listener.connected(message.decoder)
            elif not isinstance(message, StillReceiving):
                self._end(message)

    def _provide(self, need: NeedBuffers) -> None:
        frames = f"Its frames are {need.width}x{need.height}"
        if need.width * need.height > self._most_megapixels * 1e6:
            remedy = "Set max_width, or raise limits.max_megapixels."
            self._end(SourceFault("size", f"{frames}, over {self._most_megapixels:g} megapixels. {remedy}"))
            return
        try:
            self._buffers.provide(need)
        except OSError as error:
            self._end(SourceFault("size", f"{frames}, and there is no memory for them. Set max_width.", str(error)))

    def _end(self, ending: SourceFault | FileEnded | None) -> None:
        if not self._has_ended.done():
            self._ending = ending
            self._has_ended.set_result(None)
