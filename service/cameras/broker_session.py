"""One connection to an MQTT broker, from its opening to its end.

paho speaks the protocol, and the event loop drives it. Its own thread would fight the front for the GIL, queue without
a limit, and fail on a socket whose number is above 1023.
"""

import asyncio
import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.reasoncodes import ReasonCode

from engines.core.errors import AbreastError
from service.cameras.broker_access import ANSWER_WITHIN_S, explain_refusal, explain_silence, open_socket
from service.config.mqtt import MqttConfig

_MOST_UNCONFIRMED = 64
_MOST_PACKET_BYTES = (1 << 28) - 1  # the protocol's own limit
_FRAMING_BYTES = 10


class OlderBroker(AbreastError):
    """It does not speak this version of MQTT."""


class BrokerSession:
    """`on_verdict` is told of each event why it was refused, or None. `on_room` is called when more may be sent."""

    def __init__(
        self,
        config: MqttConfig,
        client_id: str,
        version: MQTTProtocolVersion,
        on_verdict: Callable[[str | None], None],
        on_room: Callable[[], None],
    ) -> None:
        self.unconfirmed = 0  # events
        self._config = config
        self._on_verdict, self._on_room = on_verdict, on_room
        self._loop = asyncio.get_running_loop()
        self._status_topic = f"{config.topic_prefix}/status"
        self._status_ids: set[int] = set()
        self._most_unconfirmed = 0  # until the broker has accepted the connection
        self._most_bytes = _MOST_PACKET_BYTES
        self._descriptor = -1
        self._is_writing = False
        self._changed = asyncio.Event()
        self._failure: AbreastError | None = None
        self._client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=version, reconnect_on_failure=False)
        self._client.max_inflight_messages = 0  # no limit but ours
        self._client.will_set(self._status_topic, "offline", qos=1, retain=True)

    @property
    def has_room(self) -> bool:
        return self.unconfirmed + len(self._status_ids) < self._most_unconfirmed and self._failure is None

    async def open(self) -> None:
        client = self._client
        await self._open_socket()
        if (opened := client.socket()) is None:
            raise AbreastError(explain_silence(self._config))
        assert isinstance(opened, socket.socket)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.on_connect, client.on_disconnect, client.on_publish = self._answered, self._disconnected, self._confirmed
        client.on_socket_close = self._unwatch
        self._descriptor = opened.fileno()
        self._loop.add_reader(self._descriptor, self._read)
        self._write_later()
        await self._wait(ANSWER_WITHIN_S)
        if not self._most_unconfirmed:
            raise AbreastError(explain_silence(self._config))

    async def keep_alive(self, seconds: int) -> None:
        """Raises as soon as the connection has ended."""
        for _ in range(seconds):
            self._client.loop_misc()
            self._write_later()
            await self._wait(1)

    def send(self, topic: str, event: bytes) -> None:
        if len(event) + len(topic.encode()) + _FRAMING_BYTES > self._most_bytes:  # it would hang up
            self._on_verdict(f"it takes at most {self._most_bytes} bytes. Raise its limit on a packet's size")
            return
        self.unconfirmed += 1
        self._client.publish(topic, event, self._config.qos)
        self._write_later()

    def announce(self, status: str) -> None:
        self._status_ids.add(self._client.publish(self._status_topic, status, qos=1, retain=True).mid)
        self._write_later()

    def close(self) -> None:
        """With no DISCONNECT, so that the broker publishes the last will."""
        self._unwatch()
        self._most_unconfirmed = 0
        client = self._client
        client.on_connect = client.on_disconnect = client.on_publish = client.on_socket_close = None
        if (opened := client.socket()) is not None:
            opened.close()

    async def _open_socket(self) -> None:
        """In a thread that nothing waits for at exit, since a name server can take half a minute."""
        loop, client, config = self._loop, self._client, self._config
        opened: asyncio.Future[Exception | None] = loop.create_future()

        def report(error: Exception | None) -> None:
            if opened.cancelled():
                self.close()
            else:
                opened.set_result(error)

        def connect() -> None:
            failure = None
            try:
                open_socket(client, config)
            except Exception as error:
                failure = error.with_traceback(None)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(report, failure)

        threading.Thread(target=connect, name="mqtt-connect", daemon=True).start()
        if error := await opened:
            raise error

    async def _wait(self, seconds: float) -> None:
        timer = self._loop.call_later(seconds, self._changed.set)
        try:
            await self._changed.wait()
        finally:
            timer.cancel()
        self._changed.clear()
        if self._failure is not None:
            raise self._failure

    def _read(self) -> None:
        client = self._client
        try:
            client.loop_read()
            while isinstance(opened := client.socket(), ssl.SSLSocket) and opened.pending():
                client.loop_read()
        except Exception:  # paho raises all sorts on bytes that are not MQTT
            self._unwatch()
            self._fail(AbreastError(explain_silence(self._config)))
        self._carry_on()

    def _write(self) -> None:
        self._client.loop_write()
        self._carry_on()

    def _carry_on(self) -> None:
        self._write_later()
        self._on_room()

    def _write_later(self) -> None:
        """Watches the socket for as long as paho has bytes that it would not take."""
        wants = self._descriptor >= 0 and self._client.want_write()
        if wants and not self._is_writing:
            self._loop.add_writer(self._descriptor, self._write)
        elif self._is_writing and not wants:
            self._loop.remove_writer(self._descriptor)
        self._is_writing = wants

    def _unwatch(self, *_: object) -> None:
        if self._descriptor >= 0:
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)
        self._descriptor, self._is_writing = -1, False

    def _fail(self, failure: AbreastError) -> None:
        self._failure = self._failure or failure
        self._changed.set()

    def _answered(self, _client: Client, _data: object, _flags: object, reason: ReasonCode, limits: Any) -> None:
        if reason.is_failure:
            kind = OlderBroker if reason == "Unsupported protocol version" else AbreastError
            self._fail(kind(explain_refusal(reason, self._config)))
        else:
            self._most_unconfirmed = min(_MOST_UNCONFIRMED, getattr(limits, "ReceiveMaximum", _MOST_UNCONFIRMED))
            self._most_bytes = getattr(limits, "MaximumPacketSize", _MOST_PACKET_BYTES)
            self._changed.set()

    def _disconnected(self, _client: Client, _data: object, flags: Any, reason: ReasonCode, _more: object) -> None:
        if not self._most_unconfirmed:
            message = explain_silence(self._config)
        elif flags.is_disconnect_packet_from_server:
            message = f"The broker ended the connection: {reason}. Its own log says more."
        else:
            message = "The connection was lost. Check the broker and the network."
        self._fail(AbreastError(message))

    def _confirmed(self, _client: Client, _data: object, message_id: int, verdict: ReasonCode, _more: object) -> None:
        if message_id in self._status_ids:
            self._status_ids.remove(message_id)
        else:
            self.unconfirmed -= 1
            remedy = f"Let this user write to {self._config.topic_prefix}/#"
            self._on_verdict(f"{verdict}. {remedy}" if verdict.is_failure else None)
