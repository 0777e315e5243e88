"""Publishes the cameras' events to an MQTT broker, and never waits for it."""

import asyncio
import logging
import secrets
import time
from functools import lru_cache
from urllib.parse import quote

from paho.mqtt.enums import MQTTProtocolVersion
from pydantic import BaseModel, Field

from engines.core.errors import AbreastError
from service.cameras.broker_session import BrokerSession, OlderBroker
from service.cameras.events import Backlog
from service.config.mqtt import MqttConfig

log = logging.getLogger("abreast")

MOST_EVENTS, _MOST_BYTES = 4096, 16 << 20  # that wait for the broker
FIRST_RETRY_S, _LAST_RETRY_S = 0.25, 4.0

_STEADY_S = 10  # a connection that has lasted so long starts the delays anew
_ANNOUNCE_EVERY_S = 30  # the will of an earlier connection can come after this one's "online"
_FLUSH_S = 1.0


class MqttStatus(BaseModel):
    url: str
    connected: bool
    error: str | None = Field(description="Why events do not reach the broker, while they do not.")
    published: int = Field(description="Events that the broker has confirmed or, with qos 0, that were sent.")
    lost: int = Field(description="Events dropped for newer ones, refused, or unconfirmed when a connection ended.")
    waiting: int


@lru_cache(maxsize=1024)
def events_topic(prefix: str, camera: str) -> str:
    """The name stays one level, and no wildcard."""
    level = "".join(each if each.isprintable() and each not in "%/+#" else quote(each, safe="") for each in camera)
    return f"{prefix}/{level}/events"


class MqttPublisher:
    """It lives on the event loop, and tries for ever."""

    def __init__(self, config: MqttConfig) -> None:
        self.config = config
        self._client_id = config.client_id or f"abreast{secrets.token_hex(8)}"
        self._version = MQTTProtocolVersion.MQTTv5  # only this one says when an event is refused
        self._backlog = Backlog(MOST_EVENTS, _MOST_BYTES)
        self._session: BrokerSession | None = None  # while connected
        self._task: asyncio.Task[None] | None = None
        self._published = self._lost = 0
        self._error: str | None = None
        self._logged: str | None = None

    @property
    def status(self) -> MqttStatus:
        return MqttStatus(
            url=self.config.url,
            connected=self._session is not None,
            error=self._error,
            published=self._published,
            lost=self._lost,
            waiting=len(self._backlog) + (self._session.unconfirmed if self._session else 0),
        )

    def start(self) -> None:
        self._task = asyncio.create_task(self._stay_connected())

    def publish(self, camera: str, event: bytes) -> None:
        self._lost += self._backlog.add(camera, event)
        self._send_waiting()

    async def stop(self) -> None:
        """Gives a broker that is connected a moment to take what still waits."""
        if self._task is None:
            return
        give_up = time.monotonic() + _FLUSH_S
        try:
            while self._session is not None and self.status.waiting and time.monotonic() < give_up:
                await asyncio.sleep(0.01)
        finally:
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _stay_connected(self) -> None:
        delay_s = FIRST_RETRY_S
        while True:
            began = time.monotonic()
            try:
                await self._serve_one_connection()
            except AbreastError as error:
                if isinstance(error, OlderBroker) and self._version == MQTTProtocolVersion.MQTTv5:
                    self._version = MQTTProtocolVersion.MQTTv311
                    continue
                self._report(str(error))
            except Exception as error:
                self._report(f"The connection failed ({type(error).__name__}). Check the keys of [mqtt].")
            delay_s = FIRST_RETRY_S if time.monotonic() - began > _STEADY_S else delay_s
            await asyncio.sleep(delay_s)
            delay_s = min(2 * delay_s, _LAST_RETRY_S)

    async def _serve_one_connection(self) -> None:
        session = BrokerSession(self.config, self._client_id, self._version, self._count, self._send_waiting)
        try:
            await session.open()
            log.info("Publishing events to %s", self.config.url)
            self._session, self._error, self._logged = session, None, None
            session.announce("online")
            self._send_waiting()
            while True:
                await session.keep_alive(_ANNOUNCE_EVERY_S)
                if session.has_room:
                    session.announce("online")
        finally:
            self._session = None
            self._lost += session.unconfirmed  # sent again, an event that the broker hangs up on would stop all others
            session.close()

    def _send_waiting(self) -> None:
        session = self._session
        while session is not None and self._backlog and session.has_room:
            camera, event = self._backlog.take()
            session.send(events_topic(self.config.topic_prefix, camera), event)

    def _count(self, refusal: str | None) -> None:
        if refusal is not None:
            self._lost += 1
            self._report(f"The broker refuses events: {refusal}.")
        else:
            self._published += 1
            self._error = None

    def _report(self, error: str) -> None:
        self._error = error
        if error != self._logged:
            self._logged = error
            log.warning("MQTT at %s: %s", self.config.url, error)
