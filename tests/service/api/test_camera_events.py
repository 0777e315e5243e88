"""The stream of events, through a connection of the server's own."""

import asyncio
import re
import socket
from contextlib import asynccontextmanager

import pytest
import uvloop

from service.api import camera_events
from service.api.camera_events import EventStream
from service.api.exchanges import EXCHANGE
from service.cameras.events import Backlog, EventHub
from tests.servers import until
from tests.service.api.in_process import connected

LARGE = b'"%b"' % (b"x" * 10_000)


class Listener:
    def __init__(self, connection, client):
        self.connection, self.client, self.text, self.has_ended = connection, client, b"", False
        client.setblocking(False)

    def read(self):
        try:
            while piece := self.client.recv(1 << 20):
                self.text += piece
            self.has_ended = True
        except BlockingIOError:
            pass
        return self.text

    def frames(self):
        return [int(number) for number in re.findall(rb"\ndata: \[(\d+)[^\n]*\n(?=\n)", self.read())]

    async def until_the_end(self):
        await until(lambda: self.read() and self.has_ended)


@asynccontextmanager
async def listening(hub, camera="gate", method=b"GET", before=lambda connection: None):
    def responder(exchange):
        async def respond():
            before(exchange.connection)
            await EventStream(hub, camera)({EXCHANGE: exchange}, exchange.receive, exchange.send)

        return lambda: asyncio.create_task(respond())

    async with connected(None, responder=responder) as (connection, client):
        client.sendall(method + b" / HTTP/1.1\r\n\r\n")
        listener = Listener(connection, client)
        await until(listener.read)
        yield listener


async def fall_behind(hub, frames=1000):
    for frame in range(frames):
        hub.publish("gate", b"[%d,%b]" % (frame, LARGE))
        await asyncio.sleep(0)


def test_each_event_of_its_camera_is_sent_at_once_and_silence_is_filled(monkeypatch):
    monkeypatch.setattr(camera_events, "KEEP_ALIVE_S", 0.02)

    async def listen():
        hub = EventHub()
        async with listening(hub) as listener:
            await until(lambda: listener.read().count(b"\n: keep-alive\n\n") > 2)  # for longer than an idle one lives
            monkeypatch.setattr(camera_events, "KEEP_ALIVE_S", 600)
            for frame in range(3):
                hub.publish("yard", b"[9]")
                hub.publish("gate", b"[%d]" % frame)
                await until(lambda frame=frame: listener.frames() == list(range(frame + 1)))
            assert b"\r\ncontent-type: text/event-stream\r\n" in listener.text
            listener.client.shutdown(socket.SHUT_RDWR)
            await until(lambda: not hub.subscribers("gate"))

    uvloop.run(listen())


def test_a_slow_subscriber_loses_its_oldest_events_and_is_told_and_another_loses_none():
    async def listen():
        hub = EventHub()
        async with listening(hub) as slow, listening(hub) as quick:
            for frame in range(400):
                hub.publish("gate", b"[%d,%b]" % (frame, LARGE))
                await asyncio.sleep(0)
                quick.read()
            await until(lambda: len(quick.frames()) == 400)
            assert slow.connection.transport.get_write_buffer_size() < 100_000
            await until(lambda: 399 in slow.frames())
            lost = 400 - len(slow.frames())
            assert slow.frames()[-256:] == list(range(400 - 256, 400))
            assert lost == hub.lost("gate") > 0 and b"\n: lost %d\n\n" % lost in slow.text

    uvloop.run(listen())


@pytest.mark.parametrize("is_behind", [False, True])
@pytest.mark.parametrize("cause", ["stop", "removal"])
def test_a_stream_ends_without_waiting_for_its_client(cause, is_behind):
    async def listen():
        hub = EventHub()
        async with listening(hub) as listener:
            await fall_behind(hub, 400 * is_behind)
            hub.end("gate") if cause == "removal" else listener.connection.shutdown()
            await until(lambda: not listener.connection.server_state.connections)
            await listener.until_the_end()
            await until(lambda: not hub.subscribers("gate"))

    uvloop.run(listen())


@pytest.mark.parametrize("how", [{"method": b"HEAD"}, {"before": lambda connection: connection.shutdown()}])
def test_no_stream_goes_on_for_head_or_once_the_server_is_stopping(how):
    async def listen():
        async with listening(EventHub(), **how) as listener:
            await listener.until_the_end()
            assert listener.text.startswith(b"HTTP/1.1 200")

    uvloop.run(listen())


def test_a_backlog_is_bounded_in_bytes_too_but_keeps_the_newest():
    backlog = Backlog(most_events=100, most_bytes=10)
    assert [backlog.add("gate", bytes(size)) for size in (4, 4, 4, 30, 1, 9)] == [0, 0, 1, 2, 1, 0]
    assert [backlog.take()[1] for _ in range(len(backlog))] == [bytes(1), bytes(9)]
