"""Clients that use HTTP in less usual ways."""

import asyncio
import socket
import urllib.error
import urllib.request
from contextlib import asynccontextmanager

import pytest
import uvicorn
import uvloop
from uvicorn.server import ServerState

from service.api.connections import LimitedProtocol
from service.config.schema import LimitsConfig
from tests.scenes import PICTURE

GET = b"GET / HTTP/1.1\r\n\r\n"


def post(headers=b""):
    return b"POST /v1/models/shapes/infer HTTP/1.1\r\n%sContent-Length: %d\r\n\r\n%s" % (headers, len(PICTURE), PICTURE)


def all_replies(server, requests):
    with socket.create_connection(server.address, timeout=60) as connection, connection.makefile("rb") as file:
        connection.sendall(requests)
        return file.read()


def test_an_offer_of_http2_is_declined_and_the_body_is_kept(server):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
    replies = all_replies(server, post(offer) * 2 + post(b"Connection: close\r\n"))
    assert replies.count(b"HTTP/1.1 ") == replies.count(b'"blue disc"') == 3


def test_a_tunnel_is_refused(server):
    assert b"bad_request" in all_replies(server, b"CONNECT /v2 HTTP/1.1\r\n\r\n")


def test_an_early_refusal_reaches_a_client_that_reads_only_after_sending(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as caught:
        opener.open(f"{server.url}/v1/models/shapes/infer", bytes(33 << 20), timeout=60)
    with caught.value as reply:
        assert b"body_too_large" in reply.read()


def test_head_is_get_without_the_body(server):
    reply = all_replies(server, b"HEAD /v2/health/ready HTTP/1.0\r\n\r\n")
    assert reply.startswith(b"HTTP/1.1 200")
    assert reply.endswith(b"\r\n\r\n")


@asynccontextmanager
async def connected(app, body_timeout_s=60):
    """The protocol on one end of a socket pair, with no keep-alive time."""
    config = uvicorn.Config(app, interface="asgi3", log_config=None, proxy_headers=False, timeout_keep_alive=0.01)
    limits, state = LimitsConfig(body_timeout_s=body_timeout_s), ServerState()
    ours, client = socket.socketpair()
    with client:
        transport, protocol = await asyncio.get_running_loop().create_unix_connection(
            lambda: LimitedProtocol(limits, config=config, server_state=state, app_state={}), sock=ours
        )
        yield protocol, client
        transport.abort()


async def until(condition):
    for _ in range(2000):
        if condition():
            return
        await asyncio.sleep(0.005)
    pytest.fail("the condition did not come true")


def replying(size):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % size)]})
        await send({"type": "http.response.body", "body": bytes(size)})

    return app


def test_a_client_that_never_reads_loses_its_connection():
    async def scenario():
        async with connected(replying(4 << 20), body_timeout_s=0.05) as (protocol, _):
            protocol.data_received(GET)
            await until(lambda: not protocol.connections)

    uvloop.run(scenario())


def test_a_connection_that_is_idle_after_an_early_refusal_is_closed():
    async def scenario():
        async with connected(replying(1), body_timeout_s=0.2) as (protocol, _):
            protocol.data_received(b"POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\n")
            await asyncio.gather(*protocol.tasks)
            protocol.data_received(b"x")
            await until(lambda: not protocol.connections)

    uvloop.run(scenario())


def test_pipelined_requests_are_read_no_faster_than_they_are_answered():
    async def scenario():
        reading = []

        async def app(scope, receive, send):
            await receive()
            reading.append(protocol.transport.is_reading())
            await replying(1)(scope, receive, send)

        async with connected(app) as (protocol, client):
            client.sendall(GET * 4)
            await until(lambda: len(reading) == 4)
        assert reading == [False, False, False, True]

    uvloop.run(scenario())


def test_a_request_hears_that_its_client_left_though_another_waits_behind_it():
    async def scenario():
        heard = []

        async def app(scope, receive, send):
            heard.append((await receive())["type"])
            protocol.transport.abort()
            heard.append((await receive())["type"])

        async with connected(app) as (protocol, client):
            client.sendall(GET * 2)
            await until(lambda: len(heard) == 2)
        assert heard == ["http.request", "http.disconnect"]

    uvloop.run(scenario())
