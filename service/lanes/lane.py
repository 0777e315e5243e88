"""A lane as the front sees it: a process that is started, watched and started again."""

import asyncio
import logging
import subprocess
import time
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import suppress
from typing import Literal, Protocol, cast

from engines.core.errors import AbreastError
from engines.tasks.warm_up import StageTimes
from service.lanes.messages import (
    HEARTBEAT_S,
    Done,
    Failed,
    Heartbeat,
    LaneModel,
    LaneSpec,
    Load,
    Measure,
    Measured,
    NotLoaded,
    Rejected,
    Released,
    Skipped,
    Starved,
    Stop,
    Unload,
)
from service.processes.channel import MessageDecoder, encode
from service.processes.child import ChildProcess, describe_exit

log = logging.getLogger("abreast")

LaneState = Literal["starting", "ready", "down", "stopped"]

_START_LIMIT_S = 300.0
_SILENCE_LIMIT_S = 2.5
_EXIT_LIMIT_S = 3.0
_STEADY_AFTER_S = 10.0  # a lane that served this long starts again with no delay
_FIRST_BACKOFF_S = 0.25
_MOST_BACKOFF_S = 30.0


class LaneListener(Protocol):
    def lane_said(self, news: Iterable[Done | Rejected | Skipped | Starved]) -> None: ...
    def lane_went_down(self, lane: "Lane", device_at_fault: bool) -> None: ...
    def lane_came_up(self, lane: "Lane") -> None: ...


class Lane(asyncio.Protocol):
    def __init__(self, spec: LaneSpec, repair: Callable[[], Awaitable[None]]) -> None:
        """`repair` is awaited before each restart, to put right what the lane loads."""
        self._repair = repair
        self._loans: dict[int, Callable[[], None]] = {}
        self.spec = spec
        self.device = str(spec.device)
        self.state: LaneState = "starting"
        self.restarts = 0
        self.last_error: str | None = None
        self.last_error_at: float | None = None  # when it last went down, in seconds since the epoch
        self.listener: LaneListener | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: asyncio.Transport | None = None
        self._decoder = MessageDecoder()
        self._failure: Failed | None = None
        self._answer: asyncio.Future[object] | None = None
        self._asking = asyncio.Lock()  # one question at a time, and none during a start
        self._closed = asyncio.Event()
        self._silent_beats = 0
        self._retry_at = 0.0

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self.state in ("starting", "ready") else None

    @property
    def retry_after_s(self) -> float:
        return max(1.0, self._retry_at - time.monotonic())

    def send(self, *messages: object) -> None:
        """In one write, and so with one wake-up of the lane."""
        if self._transport is not None and not self._transport.is_closing():
            self._transport.write(encode(messages))

    def lend(self, job: int, give_back: Callable[[], None]) -> None:
        """`give_back` is called once the process can no longer read the job's shared memory."""
        self._loans[job] = give_back

    async def start(self) -> None:
        """Returns once the models are loaded and warm."""
        async with self._asking:
            self.state, self._failure, self._decoder = "starting", None, MessageDecoder()
            self._closed.clear()
            child = ChildProcess("service.lanes.process", [self.spec.shared_memory_fd, self.spec.progress_fd])
            self._process = child.process
            await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=child.connection)
            await self._ask(self.spec)

    async def measure(self) -> dict[str, StageTimes]:
        return cast(Measured, await self._ask(Measure())).by_model

    async def load(self, models: tuple[LaneModel, ...]) -> dict[str, StageTimes]:
        """Adds models while it serves, and returns their times."""
        async with self._asking:
            if self.state != "ready":
                raise AbreastError(f"{self.device} is down and starting again. Retry once /v1/lanes shows it as ready.")
            answer = await self._ask(Load(models), "failed while it loaded a model, and is started again without it")
            if isinstance(answer, NotLoaded):
                raise AbreastError(f"{answer.key} cannot be loaded on {self.device}: {answer.reason}")
            self.spec = self.spec._replace(models=self.spec.models + models)
            return cast(Measured, answer).by_model

    async def unload(self, keys: Collection[str]) -> None:
        """Returns once their engines are closed. It may be given keys that it does not have."""
        async with self._asking:
            if own := tuple(model.key for model in self.spec.models if model.key in keys):
                self.spec = self.spec._replace(models=tuple(each for each in self.spec.models if each.key not in own))
                if self.state == "ready":
                    with suppress(AbreastError):  # it has gone, and they with it
                        await self._ask(Unload(own))

    async def supervise(self) -> None:
        """Keeps a started lane serving, until cancelled."""
        backoff_s = 0.0
        while True:
            began = time.monotonic()
            await self._watch()
            self.last_error_at = time.time()
            self.last_error = await self._reap()
            log.error("%s is down and will be started again: %s", self.device, self.last_error)
            if time.monotonic() - began > _STEADY_AFTER_S:
                backoff_s = 0.0
            while self.state != "ready":
                self._retry_at = time.monotonic() + backoff_s
                await asyncio.sleep(backoff_s)
                backoff_s = min(_MOST_BACKOFF_S, max(_FIRST_BACKOFF_S, 2 * backoff_s))
                self.restarts += 1
                try:
                    await self._repair()
                    await self.start()
                except (AbreastError, OSError) as error:
                    self.state, self.last_error = "down", str(error)
                    log.error("%s Trying again in %.2f s.", error, backoff_s)
            log.info("%s is serving again", self.device)
            if self.listener:
                self.listener.lane_came_up(self)

    async def stop(self) -> None:
        was_ready, self.state = self.state == "ready", "stopped"
        if self._process is None:
            return
        if was_ready:
            self.send(Stop())
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closed.wait(), _EXIT_LIMIT_S)
        await self._reap()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._silent_beats = 0
        news, returned = [], []
        for message in self._decoder.feed(data):
            kind = type(message)
            if kind is Done or kind is Rejected or kind is Skipped:
                news.append(message)
                if kind is not Skipped or not message.still_read:
                    returned.append(message.id)
            elif kind is Starved:
                news.append(message)
            elif kind is Released:
                returned.append(message.id)
            elif kind is Failed:
                self._failure = message
                self._hang_up()
            elif kind is not Heartbeat:
                self.state = "ready"
                self._settle(message)
        if self.listener:  # at a heartbeat too, so that the progress is read
            self.listener.lane_said(news)
        for job in returned:
            self._loans.pop(job)()

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        was_ready = self.state == "ready"
        if self.state != "stopped":
            self.state = "down"
        self._closed.set()
        self._settle(None)
        if was_ready and self.listener:
            self.listener.lane_went_down(self, self._failure is not None and self._failure.device_at_fault)

    def _hang_up(self) -> None:
        """Before the process has gone: one that is stuck in a driver may take long to die."""
        if self._transport is not None:
            self._transport.abort()

    def _settle(self, answer: object) -> None:
        if self._answer is not None and not self._answer.done():
            self._answer.set_result(answer)

    async def _ask(self, question: object, failure: str = "could not start") -> object:
        self._answer = asyncio.get_running_loop().create_future()
        self.send(question)
        if self._transport is not None:
            try:
                if (answer := await asyncio.wait_for(self._answer, _START_LIMIT_S)) is not None:
                    return answer
            except asyncio.TimeoutError:
                self._failure = Failed(f"it did not answer within {_START_LIMIT_S:.0f} s", False)
        raise AbreastError(f"{self.device} {failure}: {await self._reap()}. Run `abreast doctor`.")

    async def _watch(self) -> None:
        """Returns when the lane has gone. Beats are counted, not timed, so that a stall of ours blames no lane."""
        self._silent_beats = 0
        while not self._closed.is_set():
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closed.wait(), HEARTBEAT_S)
            self._silent_beats += 1
            if self._silent_beats * HEARTBEAT_S > max(_SILENCE_LIMIT_S, self.spec.device_timeout_s or 0):
                self._failure = Failed("its process stopped answering", False)
                self._hang_up()

    async def _reap(self) -> str:
        """Makes sure that the process is gone, and says how it ended."""
        assert self._process is not None
        if self._transport is not None:
            self._hang_up()
            await self._closed.wait()
        self._process.kill()
        give_up = time.monotonic() + _EXIT_LIMIT_S
        while (code := self._process.poll()) is None and time.monotonic() < give_up:
            await asyncio.sleep(0.005)
        while self._loans:  # killed, it runs no more of its own code, even if it is stuck in the kernel
            self._loans.popitem()[1]()
        if self._failure is not None:
            return self._failure.reason.rstrip(".")
        return f"its process {describe_exit(code)}"
