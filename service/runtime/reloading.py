"""Reads the configuration and the model files again, and brings a running server in line with them."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

from pydantic import BaseModel, Field

from engines.core.errors import AbreastError
from service.config.schema import Config
from service.models.selection import ConfigSource
from service.runtime.background import on_daemon_thread
from service.runtime.errors import RequestError, stopping
from service.runtime.runtime import Runtime

log = logging.getLogger("abreast")

Change = Literal["added", "changed", "removed", "unchanged"]

_READ_AT_THE_START = ("server", "limits", "admission")


class Changes(BaseModel):
    added: list[str]
    changed: list[str] = Field(description="Their file, labels or settings.")
    removed: list[str]
    unchanged: list[str]

    @classmethod
    def between(cls, before: Mapping[str, object], now: Mapping[str, object]) -> "Changes":
        return Changes(
            added=[name for name in now if name not in before],
            changed=[name for name in now if before.get(name, now[name]) != now[name]],
            removed=[name for name in before if name not in now],
            unchanged=[name for name in now if before.get(name) == now[name]],
        )

    def phrases(self, kind: str) -> list[str]:
        verbs = ("added", "changed", "removed")
        return [
            f"{verb} {', '.join(kind + name for name in names)}" for verb in verbs if (names := getattr(self, verb))
        ]


_NO_CHANGES = Changes.between({}, {})


class Reloaded(Changes):
    """The first four keys name models."""

    pipelines: Changes = _NO_CHANGES
    cameras: Changes = _NO_CHANGES
    mqtt: Change = "unchanged"
    needs_restart: list[str] = Field(
        description="Settings that have changed, and keep their old values until a restart.", examples=[["server.port"]]
    )
    notes: list[str] = Field(description="Models that are not on a device that they asked for, and a stale profile.")

    def summary(self) -> str:
        changes = [*self.phrases(""), *self.pipelines.phrases("pipeline "), *self.cameras.phrases("camera ")]
        changes += [f"{self.mqtt} the broker"] * (self.mqtt != "unchanged")
        return f"Reloaded: {'; '.join(changes) or 'no model has changed'}."

    def restart_notice(self) -> str | None:
        names = ", ".join(self.needs_restart)
        return f"Restart the server to apply {names}." if names else None


class Reloader:
    """One reload runs at a time. All who ask meanwhile share the next, which reads the files after they asked."""

    def __init__(
        self, runtime: Runtime, source: ConfigSource, key_has_changed: Callable[[], bool] = lambda: False
    ) -> None:
        self._runtime = runtime
        self._source = source
        self._key_has_changed = key_has_changed
        self._turn = asyncio.Lock()
        self._next: asyncio.Task[Reloaded | RequestError] | None = None
        self._tasks: set[asyncio.Task[Reloaded | RequestError]] = set()
        self._stopping = False

    def begin(self) -> "asyncio.Task[Reloaded | RequestError]":
        """During the start, it waits for that to end. The outcome is logged."""
        if self._next is None:
            self._next = asyncio.create_task(self._take_turn())
            self._tasks.add(self._next)
            self._next.add_done_callback(self._tasks.discard)
        return self._next

    async def reload(self) -> Reloaded:
        """It goes on if the caller leaves."""
        await asyncio.wait([task := self.begin()])
        outcome = stopping() if task.cancelled() else task.result()
        if isinstance(outcome, RequestError):
            raise RequestError(*outcome.args)  # each caller's own
        return outcome

    def stop(self) -> None:
        self._stopping = True
        for task in self._tasks:
            task.cancel()

    async def _take_turn(self) -> Reloaded | RequestError:
        runtime = self._runtime
        if self._stopping:
            return stopping()
        async with self._turn:
            await runtime.has_started.wait()
            self._next = None
            log.info("Reloading")
            try:
                reloaded = await self._reload()
            except Exception as error:
                message = f"The reload failed, and the server goes on as before. {_cause(error)}"
                log.error("%s", message, exc_info=not isinstance(error, AbreastError | OSError))
                runtime.reloads["failed"] += 1
                runtime.reload_error = message
                return RequestError("reload_failed", message)
            runtime.reloads["done"] += 1
            runtime.reload_error = None
            log.info("%s", reloaded.summary())
            if notice := reloaded.restart_notice():
                log.warning("%s", notice)
            return reloaded

    async def _reload(self) -> Reloaded:
        runtime = self._runtime
        config, origin = await on_daemon_thread(self._source.read_again)
        needs_restart = list(_changed_settings(self._source.first, config))
        needs_restart += ["the API key"] * await on_daemon_thread(self._key_has_changed)
        before, old = dict(runtime.models), runtime.config
        await runtime.serve_models(
            config.model_copy(update={key: getattr(runtime.config, key) for key in _READ_AT_THE_START})
        )
        runtime.origin, now = origin, runtime.models
        notes = [
            f"{name} runs on {', '.join(model.devices)}. {' '.join(model.placements[0].notes)}"
            for name, model in now.items()
            if model.placements[0].notes and model is not before.get(name)
        ]
        return Reloaded(
            **dict(Changes.between(before, now)),
            pipelines=Changes.between(old.pipelines, config.pipelines),
            cameras=Changes.between(old.cameras, config.cameras),
            mqtt=_change_of(old.mqtt, config.mqtt),
            needs_restart=needs_restart,
            notes=[*notes, *filter(None, [runtime.costs.found.stale_reason])],
        )


def _change_of(before: object, now: object) -> Change:
    return "unchanged" if before == now else "added" if before is None else "removed" if now is None else "changed"


def _changed_settings(first: Config, now: Config) -> Iterator[str]:
    for table in _READ_AT_THE_START:
        yield from (
            f"{table}.{key}" for key, value in getattr(now, table) if value != getattr(getattr(first, table), key)
        )


def _cause(error: Exception) -> str:
    if isinstance(error, OSError):
        return f"{error}. Check the path, its permissions and the free space."
    return str(error) if isinstance(error, AbreastError) else f"{error!r}. The server's log has more."
