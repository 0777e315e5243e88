"""A server's cameras and its broker, kept in line with the configuration."""

import asyncio
from collections.abc import Coroutine, Iterator, Mapping
from typing import Any

from service.cameras.analysis import model_of
from service.cameras.camera import Camera
from service.cameras.events import EventHub
from service.cameras.mqtt import MqttPublisher
from service.cameras.pacer import Pacer, PacerGroup
from service.cameras.turns import spread
from service.config.mqtt import MqttConfig
from service.runtime.runtime import Runtime


class CameraRegistry(Mapping[str, Camera]):
    """By name, in the configuration's order."""

    def __init__(self, runtime: Runtime) -> None:
        self.events = EventHub()
        self.mqtt: MqttPublisher | None = None
        self._runtime = runtime
        self._cameras: dict[str, Camera] = {}
        self._pacers = PacerGroup()
        self._leaving: set[asyncio.Task[None]] = set()
        self._broker_change: asyncio.Task[None] | None = None

    def __getitem__(self, name: str) -> Camera:
        return self._cameras[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras)

    def __len__(self) -> int:
        return len(self._cameras)

    def follow_config(self) -> None:
        """A camera whose source has not changed stays connected."""
        runtime, config = self._runtime, self._runtime.config
        self._remove([name for name in self._cameras if name not in config.cameras])
        self._cameras = {
            name: self._cameras.get(name) or Camera(name, runtime, Pacer(self._pacers), self._publish)
            for name in config.cameras
        }
        plans = {name: model.plan for name, model in runtime.models.items()}
        phases = spread({name: 1 / each.fps for name, each in config.cameras.items() if each.fps})
        for name, camera in self._cameras.items():
            camera.configure(config.cameras[name], runtime.model(model_of(name, config, plans)), phases.get(name, 0.0))
        self._use_broker(config.mqtt)

    async def stop(self) -> None:
        self._remove(list(self._cameras))
        self._use_broker(None)
        await asyncio.gather(*self._leaving)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self.events.end(name)
            self._finish(self._cameras.pop(name).stop())

    def _use_broker(self, config: MqttConfig | None) -> None:
        if config != (self.mqtt.config if self.mqtt else None):
            old, self.mqtt = self.mqtt, MqttPublisher(config) if config else None
            self._broker_change = self._finish(_change_over(old, self.mqtt, self._broker_change))

    def _finish(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._leaving.add(task := asyncio.create_task(work))
        task.add_done_callback(self._leaving.discard)
        return task

    def _publish(self, camera: str, event: bytes) -> None:
        self.events.publish(camera, event)
        if self.mqtt is not None:
            self.mqtt.publish(camera, event)


async def _change_over(old: MqttPublisher | None, new: MqttPublisher | None, after: asyncio.Task[None] | None) -> None:
    """The old one says "offline" before the new one says "online". Events wait in the new one meanwhile."""
    if after is not None:
        await asyncio.wait([after])
    if old is not None:
        await old.stop()
    if new is not None:
        new.start()
