"""Clients that use HTTP in less usual ways."""

import asyncio
import http.client
import itertools
import re
import signal
import socket
import time
import urllib.error
import urllib.request

import pytest
import uvloop

from service.api.heads import RequestHead
from tests.scenes import PICTURE
from tests.servers import until
from tests.service.api.in_process import connected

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


def chunked(model, chunks):
    return b"POST /v1/models/%b/infer HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n%b" % (model, chunks)


def test_a_chunked_body_is_followed_by_the_next_request_whether_it_is_read_or_refused(server):
    pieces = [PICTURE[start : start + 7] for start in range(0, len(PICTURE), 7)]
    chunks = b"".join(b"%X;note=1\r\n%b\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\nSum: 1\r\n\r\n"
    requests = chunked(b"shapes", chunks) + chunked(b"nothing", chunks) + b"\r\n" + post(b"Connection: close\r\n")
    replies = all_replies(server, requests)
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"404", b"200"]
    assert replies.count(b'"blue disc"') == 2


@pytest.mark.parametrize(
    "malformed",
    [
        *(chunked(b"shapes", each) for each in (b"-1\r\n", b"0x1\r\n", b"1\r\nab\r\n", b"1\nx\r\n", b"1" * 20_000)),
        post(b"Transfer-Encoding: chunked\r\n"),
        post(b"Content-Length: 1\r\n"),
        b"POST /v2 HTTP/1.1\r\nTransfer-Encoding: gzip\r\n\r\n",
        b"POST /v2 HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"POST /v2 HTTP/1.1\r\nTransfer-Encoding: gzip\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"POST /v2 HTTP/1.1\r\nContent-Length: 1, 1\r\n\r\nx",
        b"POST /v2 HTTP/1.1\r\nContent-Length : 1\r\n\r\nx",
        b"POST /v2 HTTP/1.1\r\nA: b\r\n Content-Length: 1\r\n\r\nx",
        b"POST /v2 HTTP/1.1\nContent-Length: 1\n\nx",
        "GET /å HTTP/1.1\r\n\r\n".encode(),
    ],
    ids=itertools.count(),
)
def test_a_request_whose_end_is_in_doubt_is_the_last(server, malformed):
    replies = all_replies(server, malformed + GET)
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"400"]


def test_a_head_serves_again_only_if_nothing_but_the_length_differs():
    first, head = b"POST /a HTTP/1.1\r\ncontent-LENGTH: 12\r\nX-Key: k\r\n\r\n", RequestHead()
    assert head.take(bytearray(first))
    again = bytearray(first.replace(b"12", b"345") + b"body")
    assert (head.take_again(again), head.length, again) == (True, 345, b"body")
    changes = [(b"/a", b"/b"), (b": k", b": x"), (b"12", b"+1"), (b"12", b""), (b"12", b"1\r\nA: 2"), (b"k\r\n", b"k")]
    assert not any(head.take_again(bytearray(first.replace(*change))) for change in changes)


def test_an_absolute_url_needs_no_path(server):
    assert b"<title>" in all_replies(server, b"GET http://localhost HTTP/1.0\r\n\r\n")


def test_a_body_is_invited_only_where_it_will_be_read(server):
    asking = post(b"Expect: 100-continue\r\n").removesuffix(PICTURE)
    with socket.create_connection(server.address, timeout=60) as connection, connection.makefile("rb") as file:
        for _ in range(2):
            connection.sendall(asking)
            assert file.readline() + file.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
            connection.sendall(PICTURE)
            assert file.readline().startswith(b"HTTP/1.1 200")
            file.read(int(http.client.parse_headers(file)["content-length"]))
        connection.sendall(asking.replace(b"shapes", b"nothing"))
        refusal = file.read()
    # Its next bytes could be the body or a request, so the client is told to use the connection no more.
    assert refusal.startswith(b"HTTP/1.1 404") and b"connection: close" in refusal
    old_client = asking.replace(b"HTTP/1.1", b"HTTP/1.0") + PICTURE
    assert all_replies(server, old_client).startswith(b"HTTP/1.1 200")


def test_requests_with_one_head_have_their_own_ids(server):
    replies = all_replies(server, post() * 2 + post(b"X-Request-Id: mine\r\n") * 2 + post(b"Connection: close\r\n"))
    first, second, *given, last = re.findall(rb"x-request-id: (\S+)", replies)
    assert given == [b"mine"] * 2 and len({first, second, last}) == 3


def test_the_last_reply_survives_what_the_client_sent_after_it(server):
    replies = all_replies(server, post(b"Connection: close\r\n") + post() * 50)
    assert replies.count(b'"blue disc"') == 1


def test_the_wait_in_the_kernel_counts_against_the_deadline(server):
    request = post().replace(b"/infer", b"/infer?deadline_ms=500")
    server.process.send_signal(signal.SIGSTOP)
    try:
        connection = socket.create_connection(server.address, timeout=60)
        connection.sendall(request)
        time.sleep(0.6)
    finally:
        server.process.send_signal(signal.SIGCONT)
    with connection:
        assert connection.recv(12) in (b"HTTP/1.1 429", b"HTTP/1.1 504")


def test_a_long_body_in_pieces_is_whole_and_a_short_request_follows_it(server):
    body = PICTURE + bytes(3 << 20)
    request = b"POST /v1/models/shapes/infer HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    with socket.create_connection(server.address, timeout=60) as connection, connection.makefile("rb") as file:
        for start in range(0, len(request), 100_000):
            connection.sendall(request[start : start + 100_000])
            server.http.get("/v2/health/live")  # so that the server has seen the piece
        connection.sendall(b"GET /v2 HTTP/1.0\r\n\r\n")
        replies = file.read()
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200"] * 2 and b'"blue disc"' in replies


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


def replying(size):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % size)]})
        await send({"type": "http.response.body", "body": bytes(size)})

    return app


def test_a_client_that_never_reads_loses_its_connection():
    async def scenario():
        async with connected(replying(4 << 20), body_timeout_s=0.05) as (protocol, client):
            client.sendall(GET)
            await until(protocol.transport.is_closing)

    uvloop.run(scenario())


def test_a_connection_that_is_idle_after_an_early_refusal_is_closed():
    async def scenario():
        async with connected(replying(1)) as (protocol, client):
            client.sendall(b"POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\n")
            assert (await asyncio.to_thread(client.recv, 99)).startswith(b"HTTP/1.1 200")
            await asyncio.sleep(0.05)
            assert not protocol.transport.is_closing()
            client.sendall(b"x")
            await until(protocol.transport.is_closing)

    uvloop.run(scenario())


def test_a_line_break_after_a_request_begins_no_other():
    async def scenario():
        async with connected(replying(1), body_timeout_s=0.05) as (_, client):
            client.sendall(GET + b"\r\n")
            return await asyncio.to_thread(client.makefile("rb").read)

    assert re.findall(rb"HTTP/1.1 (\d+)", uvloop.run(scenario())) == [b"200"]


def test_pipelined_requests_wait_while_their_client_does_not_read():
    async def scenario():
        begun = []

        def responder(exchange):
            async def respond():
                begun.append(exchange)
                exchange.reply(bytes(1 << 20))

            return respond

        async with connected(None, responder=responder) as (protocol, client):
            client.sendall(GET * 5)
            await until(lambda: protocol.drained)
            await asyncio.sleep(0.05)
            assert len(begun) == 1
            assert (await asyncio.to_thread(client.makefile("rb").read)).count(b"HTTP/1.1 200") == 5

    uvloop.run(scenario())


def test_pipelined_requests_are_read_no_faster_than_they_are_answered():
    async def scenario():
        buffered = []

        async def app(scope, receive, send):
            await asyncio.sleep(0)
            buffered.append(len(protocol.pending))
            await replying(1)(scope, receive, send)

        async with connected(app) as (protocol, client):
            reader = asyncio.create_task(asyncio.to_thread(client.makefile("rb").read))
            client.sendall(GET * 2000)
            await reader
        assert len(buffered) == 2000
        assert max(buffered) < len(GET) * 500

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
            await asyncio.sleep(0.01)
        assert heard == ["http.request", "http.disconnect"]

    uvloop.run(scenario())


def test_a_reply_of_unknown_length_ends_with_its_connection():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/plain")]})
        await send({"type": "http.response.body", "body": b"one ", "more_body": True})
        await send({"type": "http.response.body", "body": b"two"})

    async def scenario():
        async with connected(app) as (_, client):
            client.sendall(GET * 2)
            return await asyncio.to_thread(client.makefile("rb").read)

    assert uvloop.run(scenario()).endswith(b"\r\nconnection: close\r\n\r\none two")
