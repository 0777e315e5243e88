"""Work that goes on beside the requests."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

Returned = TypeVar("Returned")


class BackgroundTasks:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    async def watch(self) -> None:
        """Never returns. Raises what a task raised, since the server must not go on without one."""
        raise await self._errors.get()

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _ended(self, task: "asyncio.Task[None]") -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._errors.put_nowait(error)


def on_daemon_thread(function: Callable[[], Returned]) -> "asyncio.Future[Returned]":
    """So that a signal need not wait out a build of minutes."""
    ended: Future[Returned] = Future()
    ended.set_running_or_notify_cancel()

    def work() -> None:
        try:
            ended.set_result(function())
        except Exception as error:
            ended.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return asyncio.wrap_future(ended)
