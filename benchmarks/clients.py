"""Clients that send ready-made requests to any server on loopback, so that every contestant meets the same load."""

import asyncio
import itertools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import uvloop

from service.common.percentiles import nearest_rank
from service.tools.bench.connection import Connection, Target

_PATIENCE_S = 60


class Message(NamedTuple):
    head: bytes  # up to the value of Content-Length
    body: bytes


def post(path: str, body: bytes, headers: dict[str, object] | None = None) -> Message:
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: 127.0.0.1",
        *(f"{name}: {value}" for name, value in (headers or {}).items()),
    ]
    return Message("\r\n".join([*lines, "Content-Length: "]).encode(), body)


@dataclass(slots=True)
class Reply:
    message: int  # an index into the messages
    status: int
    body: bytes
    latency_s: float
    at: float  # from the start of the run


class Pool:
    def __init__(self, url: str) -> None:
        self._target = Target(url)
        self._idle: dict[Connection, None] = {}

    async def open(self, count: int) -> None:
        for _ in range(count):
            self._idle[await self._target.connect(self._idle)] = None

    async def ask(self, message: Message) -> tuple[int, bytes]:
        """A second reply to one request raises."""
        connection = self._idle.popitem()[0] if self._idle else await self._target.connect(self._idle)
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        timer = loop.call_later(_PATIENCE_S, connection.abort, "no reply")
        connection.send(*message, lambda *reply: answer.set_result(reply))
        try:
            return await answer
        finally:
            timer.cancel()

    def close(self) -> None:
        for connection in list(self._idle):
            connection.abort()


def closed_loop(
    url: str, messages: Sequence[Message], clients: int, seconds: float, also_to: str | None = None
) -> list[Reply]:
    """Each client sends its next request when the last is answered. Only replies within the time count.

    With `also_to`, it sends each request to that server as well, before it goes on.
    """

    async def run() -> list[Reply]:
        pool, replies, turns = Pool(url), [], itertools.cycle(range(len(messages)))
        pools = [pool, *([Pool(also_to)] if also_to else [])]
        for each in pools:
            await each.open(clients)
        start = time.monotonic()

        async def client() -> None:
            while (sent := time.monotonic()) < start + seconds:
                index = next(turns)
                status, body = await pool.ask(messages[index])
                now = time.monotonic()
                replies.append(Reply(index, status, body, now - sent, now - start))
                for other in pools[1:]:
                    await other.ask(messages[index])

        await asyncio.gather(*(client() for _ in range(clients)))
        for each in pools:
            each.close()
        return [reply for reply in replies if reply.at <= seconds]

    return uvloop.run(run())


def open_loop(url: str, messages: Sequence[Message], per_second: float, seconds: float) -> list[Reply]:
    """The same Poisson arrivals on every call, timed from when each was due."""

    async def run() -> list[Reply]:
        pool, chance, tasks = Pool(url), random.Random(1), []
        await pool.open(32)
        start = due = time.monotonic()

        async def ask(index: int, due: float) -> Reply:
            status, body = await pool.ask(messages[index])
            now = time.monotonic()
            return Reply(index, status, body, now - due, now - start)

        while (due := due + chance.expovariate(per_second)) < start + seconds:
            while (early := due - time.monotonic()) > 0:
                await asyncio.sleep(max(early, 0.001))
            tasks.append(asyncio.create_task(ask(len(tasks) % len(messages), due)))
        replies = await asyncio.gather(*tasks)
        pool.close()
        return replies

    return uvloop.run(run())


def answered_per_second(replies: Sequence[Reply], seconds: float) -> float:
    return sum(reply.status == 200 for reply in replies) / seconds


def on_time_per_second(replies: Sequence[Reply], deadline_s: float, seconds: float) -> float:
    """Without those that came after the run, as a flood's last ones do."""
    return answered_per_second(
        [each for each in replies if each.latency_s <= deadline_s and each.at <= seconds], seconds
    )


def percentile_ms(replies: Sequence[Reply], percent: int) -> float:
    return 1000 * nearest_rank(sorted(reply.latency_s for reply in replies), percent)
