"""Connections beyond the limit."""

import asyncio
import os
import signal
import socket
from contextlib import ExitStack, contextmanager
from functools import partial

import httpx
import pytest
import uvicorn
import uvloop
from uvicorn.server import ServerState

from service.api.acceptor import Acceptor
from service.api.connections import HttpConnection
from service.config.schema import LimitsConfig
from tests.scenes import PICTURE, assert_error, assert_found_the_scene, shapes_table
from tests.servers import descendants, eventually, is_running, serving

MOST = 4
CONFIG = f"[limits]\nmax_connections = {MOST}\n" + shapes_table("shapes", "cpu")


@pytest.fixture(scope="module")
def server():
    with serving(config=CONFIG) as server:
        yield server
        assert "Traceback" not in server.log


def ask(server, method, path, **options):
    """On a new connection."""
    return httpx.request(method, server.url + path, trust_env=False, timeout=60, **options)


def raw_reply(server, *pieces):
    with socket.create_connection(server.address, timeout=60) as connection, connection.makefile("rb") as file:
        for piece in pieces:
            connection.sendall(piece)
            ask(server, "GET", "/v2/health/live")  # so that the piece is read on its own
        return file.read()


@contextmanager
def filled(server):
    with ExitStack() as stack:

        def take_a_place():
            client = stack.enter_context(httpx.Client(base_url=server.url, trust_env=False, timeout=60))
            return client if client.get("/v2").status_code == 200 else None

        yield [eventually(take_a_place) for _ in range(MOST)]


def refusers(server, inside):
    return set(descendants(server.process.pid)) - {lane["pid"] for lane in inside.get("/v1/lanes").json()["lanes"]}


def test_beyond_the_limit_only_health_checks_are_answered(server):
    with filled(server) as inside:
        for _ in range(3 * MOST):
            assert_error(ask(server, "GET", "/v2"), 429, "connections", "max_connections")
            assert ask(server, "GET", "/v2/health/ready").json()["ready"]
        assert ask(server, "HEAD", "/v2/health/live").status_code == 200
        assert_error(ask(server, "GET", "/v2/health/lively"), 429, "connections")
        assert raw_reply(server, b"GET /v2/hea", b"lth/live HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 200")
        assert_found_the_scene(inside[0].post("/v1/models/shapes/infer", content=PICTURE))
        inside[0].close()
        eventually(lambda: ask(server, "GET", "/v2").status_code == 200)


def test_the_refusal_reaches_a_client_that_sends_much_or_nothing(server):
    with filled(server):
        assert_error(ask(server, "POST", "/v1/detect", content=bytes(20 << 20)), 429, "connections")
        assert raw_reply(server).startswith(b"HTTP/1.1 429")


def test_silent_connections_keep_no_health_check_out(server):
    with filled(server), ExitStack() as stack:
        for _ in range(20 * MOST):
            stack.enter_context(socket.create_connection(server.address, timeout=60))
        assert ask(server, "GET", "/v2/health/live").status_code == 200


def test_refusing_goes_on_while_the_front_is_frozen_and_after_a_refuser_is_killed(server):
    with filled(server) as inside:
        assert_error(ask(server, "GET", "/v2"), 429, "connections")
        server.process.send_signal(signal.SIGSTOP)
        try:
            assert_error(ask(server, "GET", "/v2"), 429, "connections")
        finally:
            server.process.send_signal(signal.SIGCONT)
        killed = refusers(server, inside[0])
        for pid in killed:
            os.kill(pid, signal.SIGKILL)
        eventually(lambda: not any(map(is_running, killed)))
        assert_error(ask(server, "GET", "/v2"), 429, "connections")
        assert "refuses connections was ended by signal 9" in server.log


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_refusers_start_only_when_needed_and_end_with_the_front(ending):
    with serving(config=CONFIG) as server, filled(server) as inside:
        assert not refusers(server, inside[0])
        assert_error(ask(server, "GET", "/v2"), 429, "connections")
        started = refusers(server, inside[0])
        server.process.send_signal(ending)
        assert server.process.wait(60) == (0 if ending == signal.SIGTERM else -ending)
        assert started and eventually(lambda: not any(map(is_running, started)))
        assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("burst", "is_overloaded", "served"), [(40, True, 40), (60, False, 40), (60, True, 16)], ids=str
)
def test_a_flood_is_refused_below_the_limit_only_while_the_front_is_overloaded(
    burst, is_overloaded, served, monkeypatch
):
    monkeypatch.setattr("service.api.acceptor.FLOOD_S", 600)

    def responder(exchange):
        async def respond():
            exchange.reply(b"{}")

        return respond

    def is_served(address):
        with socket.create_connection(address, 60) as client:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            return client.recv(12).endswith(b"200")

    async def scenario(listener, clients):
        new_connection = partial(
            HttpConnection, responder, LimitsConfig(), uvicorn.Config(None, log_config=None), ServerState()
        )
        acceptor = Acceptor(listener, 40, new_connection, lambda: is_overloaded)
        try:
            statuses = [await asyncio.to_thread(client.recv, 12) for client in clients]
            clients[0].close()
            await asyncio.to_thread(eventually, lambda: is_served(listener.getsockname()), what="a free place")
            return statuses
        finally:
            await acceptor.close()

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection(listener.getsockname(), 60)) for _ in range(burst)]
        for client in clients:
            client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        statuses = uvloop.run(scenario(listener, clients))
    assert statuses == [b"HTTP/1.1 200"] * served + [b"HTTP/1.1 429"] * (burst - served)
