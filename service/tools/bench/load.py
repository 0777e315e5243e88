"""Open-loop load: each request goes out at its time whatever became of the earlier ones, and is timed from then."""

import asyncio
import json
import resource
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import orjson
import uvloop

from engines.core.errors import AbreastError
from service.common.progress import ShareProgress
from service.tools.bench.connection import API_KEY_VARIABLE, NO_REPLY, Connection, Target
from service.tools.bench.streams import Load, schedule

UNSENT = -1  # every connection was in use
WARM_CONNECTIONS = 4
_TICK_S = 0.2
_SPARE_FILES = 64


@dataclass(slots=True)
class SentRequest:
    """One request. Times are seconds."""

    load: int  # an index into the loads
    image: int  # and one into the images
    scheduled: float  # from the start
    lag: float = 0.0  # how much later than that the generator got to it
    latency: float = 0.0  # from the scheduled time to the reply's last byte
    status: int = UNSENT  # HTTP's, NO_REPLY or UNSENT
    body: bytes = b""  # of an error only; with NO_REPLY, what happened
    crops: tuple[int, int] | None = None  # of a pipeline's answer: those done, and those left out


@dataclass(frozen=True)
class LoadRun:
    loads: Sequence[Load]
    requests: list[SentRequest]  # in the order of their times
    seconds: float  # over which they were scheduled
    cpu_share: float  # of one core, used by this process


def run_load(
    url: str,
    loads: Sequence[Load],
    images: Sequence[bytes],
    seconds: float,
    *,
    connections: int = 256,
    timeout_s: float = 10.0,
    seed: int = 0,
    progress: ShareProgress = lambda done, text: None,
    stop: threading.Event | None = None,
) -> LoadRun:
    """Each load goes through the images in turn.

    Once `stop` is set nothing more is sent, and the run ends with the replies that are still owed.
    """
    counts = [0] * len(loads)
    requests = []
    for at, index in schedule(loads, seconds, seed):
        requests.append(SentRequest(index, counts[index] % len(images), at))
        counts[index] += 1
    sender = _Sender(Target(url), loads, images, min(connections, _file_limit()), timeout_s)
    began, cpu_began = time.monotonic(), time.process_time()
    uvloop.run(sender.send_all(requests, progress, stop or threading.Event()))
    if sender.cancelled:
        seconds, requests = max(requests[-sender.cancelled].scheduled, 1e-3), requests[: -sender.cancelled]
    elapsed = max(time.monotonic() - began, seconds)  # a sparse load may end at once
    return LoadRun(loads, requests, seconds, (time.process_time() - cpu_began) / elapsed)


def fetch(target: Target, path: str, timeout_s: float = 10.0, method: str = "GET") -> tuple[int, bytes]:
    """The status and the body of the reply, or NO_REPLY and what happened."""

    async def ask() -> tuple[int, bytes]:
        answer: asyncio.Future[tuple[int, bytes]] = asyncio.get_running_loop().create_future()
        connection = await _connect(target, {}, min(timeout_s, 10.0))
        connection.send(target.head(method, path), b"", lambda *reply: answer.set_result(reply))
        await asyncio.wait([answer], timeout=timeout_s)
        connection.abort(f"no reply in {timeout_s:g} s")
        return answer.result()

    status, body = uvloop.run(ask())
    if status == 401:
        raise AbreastError(f"{target.url} wants its API key. Set {API_KEY_VARIABLE} to it.")
    return status, body


def served_models(url: str, timeout_s: float = 10.0) -> dict[str, dict[str, Any]]:
    """The models and pipelines of GET /v1/models, by name."""
    target = Target(url)
    status, body = fetch(target, "/v1/models", timeout_s)
    if status == 200:
        with suppress(ValueError, KeyError, TypeError):
            listed = json.loads(body)
            return {str(entry["name"]): entry for entry in listed["models"] + listed.get("pipelines", [])}
    answer = body.decode() if status == NO_REPLY else f"status {status}"
    raise AbreastError(f"{target.url}/v1/models lists no models ({answer}). Give --url the root of a ready server.")


async def _connect(target: Target, idle: dict[Connection, None], timeout_s: float) -> Connection:
    try:
        return await asyncio.wait_for(target.connect(idle), timeout_s)
    except (OSError, asyncio.TimeoutError) as error:
        raise AbreastError(
            f"Cannot reach {target.url} ({str(error) or 'no answer'}). Check --url, and that `abreast serve` runs."
        ) from error


def _file_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(1, soft - _SPARE_FILES)


def _count_crops(body: bytes) -> tuple[int, int]:
    reply = orjson.loads(body)
    return sum(len(each.get("crops", ())) for each in reply["detections"]), sum(reply["crops_left_out"].values())


def _infer_path(load: Load) -> str:
    query = urlencode(load.model_dump(include={"deadline_ms", "priority"}, exclude_none=True))
    return f"/v1/models/{quote(load.model, safe='')}/infer{'?' if query else ''}{query}"


class _Sender:
    def __init__(
        self, target: Target, loads: Sequence[Load], images: Sequence[bytes], connections: int, timeout_s: float
    ) -> None:
        self._target = target
        self._heads = [target.head("POST", _infer_path(load)) for load in loads]
        self._patience_s = [timeout_s + (load.deadline_ms or 0) / 1000 for load in loads]
        self._images = images
        self._connections = connections
        self._timeout_s = timeout_s
        self._idle: dict[Connection, None] = {}
        self._busy: dict[Connection, SentRequest] = {}
        self._opening: set[asyncio.Task[None]] = set()
        self._origin = 0.0
        self._unfinished = self._answered = self._refused = 0
        self.cancelled = 0  # the last requests, whose time had not come when the run was stopped

    async def send_all(
        self, requests: Sequence[SentRequest], progress: ShareProgress, stopping: threading.Event
    ) -> None:
        self._finished = asyncio.Event()
        self._unfinished = len(requests)
        for _ in range(min(WARM_CONNECTIONS, self._connections)):
            self._idle[await _connect(self._target, self._idle, self._timeout_s)] = None
        pacer = threading.Thread(target=self._pace, args=(requests, asyncio.get_running_loop(), stopping))
        self._origin = time.monotonic() + 0.01
        pacer.start()
        try:
            while self._unfinished:
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._finished.wait(), _TICK_S)
                self._time_out()
                progress(1 - self._unfinished / len(requests), f"{self._answered} answered, {self._refused} refused")
        finally:
            stopping.set()
            pacer.join()
            for connection in (*self._idle, *self._busy):
                connection.abort("the run was stopped")

    def _pace(
        self, requests: Sequence[SentRequest], loop: asyncio.AbstractEventLoop, stopping: threading.Event
    ) -> None:
        """On a thread, because an event loop's timers are only good to a millisecond."""
        for launched, request in enumerate(requests):
            while (wait_s := self._origin + request.scheduled - time.monotonic()) > 0 and not stopping.is_set():
                time.sleep(min(wait_s, _TICK_S))
            if stopping.is_set():
                loop.call_soon_threadsafe(self._cancel, len(requests) - launched)
                return
            loop.call_soon_threadsafe(self._launch, request)

    def _cancel(self, count: int) -> None:
        self.cancelled = count
        self._unfinished -= count

    def _since_scheduled(self, request: SentRequest) -> float:
        return time.monotonic() - self._origin - request.scheduled

    def _launch(self, request: SentRequest) -> None:
        request.lag = self._since_scheduled(request)
        if self._idle:
            self._send(self._idle.popitem()[0], request)  # the latest, which the server is furthest from closing
        elif len(self._busy) + len(self._opening) < self._connections:
            self._opening.add(asyncio.create_task(self._open_and_send(request)))
        else:
            self._finish(request, UNSENT, b"")

    async def _open_and_send(self, request: SentRequest) -> None:
        try:
            self._send(await _connect(self._target, self._idle, self._timeout_s), request)
        except AbreastError:
            self._finish(request, NO_REPLY, b"no connection could be made")
        finally:
            self._opening -= {asyncio.current_task()}

    def _send(self, connection: Connection, request: SentRequest) -> None:
        def on_reply(status: int, body: bytes) -> None:
            del self._busy[connection]
            self._finish(request, status, body)

        self._busy[connection] = request
        connection.send(self._heads[request.load], self._images[request.image], on_reply)

    def _finish(self, request: SentRequest, status: int, body: bytes) -> None:
        request.latency, request.status = self._since_scheduled(request), status
        if status != 200:
            request.body = body
        elif b'"crops_left_out":' in body:
            request.crops = _count_crops(body)
        self._answered += status == 200
        self._refused += status == 429
        self._unfinished -= 1
        if not self._unfinished:
            self._finished.set()

    def _time_out(self) -> None:
        for connection, request in list(self._busy.items()):
            if self._since_scheduled(request) > self._patience_s[request.load]:
                connection.abort(f"no reply in {self._patience_s[request.load]:g} s")
