"""In the front: keeps a camera's source connected, for ever."""

import asyncio
import logging
import time
from typing import Literal, Protocol
from urllib.parse import quote

from service.cameras.frames import CameraFrame
from service.cameras.messages import FaultCode, FileEnded, FramePace, Skips, SourceFault, SourceSpec
from service.cameras.source_process import SourceProcess
from service.config.cameras import CameraAddress, CameraConfig
from service.config.credentials import strike
from service.processes.shared_memory import SharedPool

log = logging.getLogger("abreast")

FeedState = Literal["connecting", "streaming", "down", "ended"]

_FIRST_BACKOFF_S = 0.25
_MOST_BACKOFF_S = 1.0  # so that a camera's return is soon noticed. Such an attempt costs next to nothing
# Cameras lock an account after a few wrong logins, and the others need a new process each time.
_SLOW_TO_MEND: tuple[FaultCode, ...] = ("password", "codec", "decoder", "size", "crashed")
_MOST_SLOW_BACKOFF_S = 30.0
_STEADY_AFTER_S = 10.0
_ATTEMPTS_A_PROCESS = 100  # whatever a library leaks in a failed attempt goes with the process
_LINES_A_MINUTE = 20
_MOST_DETAIL = 400  # characters


def source_spec(config: CameraConfig, is_jetson: bool, shared_memory_fd: int = -1) -> SourceSpec:
    kind, location, user, password = config.address
    if user is not None:
        location = location.replace("://", f"://{quote(user, safe='')}:{quote(password or '', safe='')}@", 1)
    hardware = kind == "csi" or config.decoder == "gstreamer" or (config.decoder == "auto" and is_jetson)
    keys = ("transport", "verify_tls", "loop", "capture_size", "max_width", "timeout_s")
    settings = {key: getattr(config, key) for key in keys}
    return SourceSpec(kind, location, hardware, **settings, shared_memory_fd=shared_memory_fd)


class FeedListener(Protocol):
    def frame_came(self, frame: CameraFrame) -> None: ...
    def frames_skipped(self, skips: Skips) -> None: ...
    def went_down(self) -> None: ...


class Feed:
    def __init__(self, name: str, pool: SharedPool, most_megapixels: float, listener: FeedListener) -> None:
        self.state: FeedState = "connecting"
        self.decoder: str | None = None
        self.reconnections = 0
        self.last_error: str | None = None
        self.last_error_code: FaultCode | None = None
        self.last_error_at: float | None = None  # in seconds since the epoch
        self._name, self._pool, self._most_megapixels, self._listener = name, pool, most_megapixels, listener
        self._spec: SourceSpec | None = None
        self._address = CameraAddress("file", "")
        self._pace = FramePace(0.0, 0.0, 0.0)
        self._process: SourceProcess | None = None
        self._task: asyncio.Task[None] | None = None
        self._has_streamed = False
        self._lines_printed = 0, 0  # in which minute, and how many

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    @property
    def is_streaming(self) -> bool:
        return self.state == "streaming"

    def follow(self, spec: SourceSpec, address: CameraAddress) -> None:
        """In the place of the source that it had, unless that is the same."""
        if spec != self._spec:
            self._spec, self._task = spec, asyncio.create_task(self._supervise(spec, address, self._task))

    def set_pace(self, pace: FramePace) -> None:
        self._pace = pace
        if self._process is not None:
            self._process.send(pace)

    async def stop(self) -> None:
        await self._end(self._task)

    def connected(self, decoder: str) -> None:
        self.decoder = decoder

    def frame_came(self, frame: CameraFrame) -> None:
        self._note_streaming()
        self._listener.frame_came(frame)

    def frames_skipped(self, skips: Skips) -> None:
        if "decoder" in skips or "fps" in skips:
            self._note_streaming()
        self._listener.frames_skipped(skips)

    def library_printed(self, line: str) -> None:
        minute, (last_minute, count) = int(time.monotonic() / 60), self._lines_printed
        self._lines_printed = minute, count + 1 if minute == last_minute else 1
        if self._lines_printed[1] <= _LINES_A_MINUTE:
            log.info("The camera %s printed: %s", self._name, self._struck(line))

    def _note_streaming(self) -> None:
        if not self.is_streaming:
            self.reconnections += self._has_streamed
            self.state, self._has_streamed = "streaming", True
            log.info("The camera %s is streaming, through %s", self._name, self.decoder)

    async def _supervise(self, spec: SourceSpec, address: CameraAddress, earlier: asyncio.Task[None] | None) -> None:
        await self._end(earlier)  # first, since a USB camera opens only once
        self.state, self.decoder, self._address = "connecting", None, address
        backoff_s, attempts = 0.0, 0
        while True:
            began, attempts = time.monotonic(), attempts + 1
            ending = await self._attempt(spec)
            is_steady = self.is_streaming and time.monotonic() - began > _STEADY_AFTER_S
            self._report(ending)
            if self._process and (not self._process.is_fresh or attempts % _ATTEMPTS_A_PROCESS == 0):
                await self._end(None)
            if isinstance(ending, FileEnded):
                return
            most_s = _MOST_SLOW_BACKOFF_S if ending.code in _SLOW_TO_MEND else _MOST_BACKOFF_S
            backoff_s = 0.0 if is_steady else min(most_s, max(_FIRST_BACKOFF_S, 2 * backoff_s))
            await asyncio.sleep(backoff_s)

    async def _attempt(self, spec: SourceSpec) -> SourceFault | FileEnded:
        if self._process is None:
            try:
                self._process = SourceProcess(spec, self._pool, self._most_megapixels, self)
                await self._process.start()
            except OSError as error:
                await self._end(None)
                return SourceFault("crashed", "Its process cannot be started.", str(error))
            self._process.send(self._pace)
        return await self._process.stream()

    async def _end(self, task: asyncio.Task[None] | None) -> None:
        """That task, and the process."""
        if task is not None:
            task.cancel()
            await asyncio.wait([task])
        if self._process is not None:
            await self._process.stop()
            self._process = None

    def _report(self, ending: SourceFault | FileEnded) -> None:
        self._listener.went_down()
        if isinstance(ending, FileEnded):
            self.state = "ended"
            log.info("The camera %s has played its file. With loop = true it would begin again.", self._name)
            return
        message = f"{ending.message} ({self._struck(ending.detail)})" if ending.detail else ending.message
        if self.state != "down" or ending.code != self.last_error_code:
            log.warning("The camera %s (%r) is down, and will be tried again: %s", self._name, self._address, message)
        self.state = "down"
        self.last_error, self.last_error_code, self.last_error_at = message, ending.code, time.time()

    def _struck(self, text: str) -> str:
        return strike(text, *self._address[1:])[-_MOST_DETAIL:].strip()
