"""Starts a coroutine at once, as Python 3.12's eager tasks do. Until it first waits, there is no current task."""

import asyncio
from collections.abc import Coroutine, Generator
from typing import Any


def start_eagerly(coroutine: Coroutine[Any, Any, None]) -> "asyncio.Task[None] | None":
    """Returns the task that carries it on, or None where it has ended without waiting."""
    try:
        awaited = coroutine.send(None)
    except StopIteration:
        return None
    return asyncio.get_running_loop().create_task(_Started(coroutine, awaited))


class _Started(Coroutine[Any, Any, None]):
    """Shows a task the wait that it missed."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], awaited: "asyncio.Future[Any] | None") -> None:
        self._coroutine = coroutine
        self._awaited = awaited

    def send(self, value: Any) -> Any:
        awaited, self._awaited = self._awaited, None
        return self._coroutine.send(value) if awaited is None or awaited.done() else awaited

    def throw(self, *error: Any) -> Any:
        if self._awaited is not None:
            self._awaited.cancel()
            self._awaited = None
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, Any, None]:
        raise TypeError("Await its task.")
