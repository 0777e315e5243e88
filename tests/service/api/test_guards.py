"""The API key, the limits and the logs, on a server with all of them set tight."""

import gzip
import json
import socket
import struct
from contextlib import ExitStack

import httpx
import numpy as np
import pytest

from engines.core.errors import AbreastError
from service.api.keys import load_api_key
from tests.scenes import PICTURE, assert_error, encoded, shapes_table
from tests.servers import eventually, serving

KEY = "correct-horse"
CONFIG = """
[server]
log_format = "json"
access_log = true
[limits]
max_body_mb = 1
max_megapixels = 1
max_held_mb = 2.5
body_timeout_s = 3
max_candidates = 2
"""
HEAD = f"POST /v1/models/shapes/infer HTTP/1.1\r\nHost: x\r\nX-API-Key: {KEY}\r\n".encode()


@pytest.fixture(scope="module")
def server():
    options = {"env": {"ABREAST_API_KEY": KEY}, "headers": {"authorization": f"Bearer {KEY}"}}
    with serving(config=CONFIG + shapes_table("shapes", "cpu"), **options) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
def connect(server):
    with ExitStack() as stack:

        def connect(first_bytes=b""):
            connection = stack.enter_context(socket.create_connection(server.address, timeout=60))
            connection.sendall(first_bytes)
            return connection

        yield connect


def raw_reply(connection):
    with connection.makefile("rb") as file:
        status = int(file.readline().split()[1])
        headers = dict(line.decode().strip().split(": ", 1) for line in iter(file.readline, b"\r\n"))
        return httpx.Response(status, headers=headers, content=file.read(int(headers["content-length"])))


def test_the_key_guards_everything_but_the_probes(server, stranger):
    documented = server.http.get("/openapi.json").json()["paths"]
    routes = [(method, path.format(name="shapes")) for path, methods in documented.items() for method in methods]
    routes += [("get", path) for path in ("/", "/docs", "/openapi.json", "/metrics", "/nothing")]
    unguarded = [path for method, path in routes if stranger.request(method, path).status_code != 401]
    assert sorted(unguarded) == ["/v2/health/live", "/v2/health/ready"]


def test_the_ways_to_give_the_key(stranger):
    assert stranger.get("/v1/lanes", headers={"x-api-key": KEY}).status_code == 200
    assert stranger.get("/v1/lanes", auth=("anyone", KEY)).status_code == 200
    for wrong in (f"Bearer {KEY}x", "Bearer", "Basic !!!", KEY, "Bearer å".encode()):
        reply = stranger.get("/v1/lanes", headers={"authorization": wrong})
        assert_error(reply, 401, "unauthorized")
        assert reply.headers["www-authenticate"].startswith("Basic")


def test_deepstack_takes_the_key_in_its_form(stranger):
    def status(path, key):
        return stranger.post(f"/v1/vision/{path}", data={"api_key": key}, files={"image": PICTURE}).status_code

    assert [status("detection", KEY), status("detection", "wrong"), status("custom/nothing", "")] == [200, 401, 401]


def test_a_key_file_may_have_a_mark_and_a_line_end_but_not_be_empty(tmp_path):
    (tmp_path / "key").write_bytes(f"{KEY}\r\n".encode("utf-8-sig"))
    assert load_api_key(tmp_path / "key").matches(KEY.encode())
    (tmp_path / "key").write_text("\n")
    with pytest.raises(AbreastError, match="one line"):
        load_api_key(tmp_path / "key")


def test_logs_are_json_with_the_request_id_and_without_the_key(server):
    reply = server.http.get(f'/a%0A{{"level": "x"}}%1b?api_key={KEY}', headers={"x-request-id": "trace-1"})
    assert reply.headers["x-request-id"] == "trace-1"
    assert server.http.get("/v2", headers={"x-request-id": "<b>"}).headers["x-request-id"] != "<b>"
    eventually(lambda: "trace-1" in server.log)
    lines = [json.loads(line) for line in server.log.splitlines()]
    (line,) = [line for line in lines if line.get("request_id") == "trace-1"]
    assert (line["path"], line["status"]) == ('/a\n{"level": "x"}\x1b', 404)
    assert KEY not in server.log


def test_a_large_body_is_refused_before_it_is_sent(connect):
    assert_error(raw_reply(connect(HEAD + b"Content-Length: 2000000\r\n\r\n")), 413, "body_too_large", "max_body_mb")


def test_a_large_body_is_refused_however_it_is_sent(server):
    assert_error(server.infer("shapes", (bytes(100_000) for _ in range(30))), 413, "body_too_large")
    bomb = {"content": gzip.compress(bytes(50 << 20), 1), "headers": {"content-encoding": "gzip"}}
    assert_error(server.http.post("/v1/models/shapes/infer", **bomb), 413, "body_too_large")


def test_pixels_are_limited_from_the_header(server):
    small = encoded(np.zeros((1, 1), np.uint8))
    liar = small[:16] + struct.pack(">II", 60_000, 60_000) + small[24:]
    assert_error(server.infer("shapes", liar), 413, "image_too_large", "60000x60000")


def test_decoded_bytes_count_towards_what_is_held(server):
    assert_error(server.infer("shapes", encoded(np.zeros((990, 990), np.uint8))), 413, "request_too_large")


def test_bytes_held_by_others_refuse_a_request_until_they_are_freed(server, connect):
    stalled = [connect(HEAD + b"Content-Length: 1000000\r\n\r\n" + bytes(999_000)) for _ in range(2)]
    larger = encoded(np.zeros((600, 600), np.uint8), "JPEG")

    def would_be_refused():  # asking first takes no bytes, which would refuse the stalled uploads instead
        with connect(HEAD + b"Content-Length: 700000\r\nExpect: 100-continue\r\n\r\n") as probe:
            return probe.recv(12).endswith(b"429")

    eventually(would_be_refused)
    assert_error(server.infer("shapes", larger), 429, "memory", "max_held_mb")
    for connection in stalled:
        connection.close()
    eventually(lambda: server.infer("shapes", larger).status_code == 200)


def test_slow_senders_are_cut_off(connect):
    silent, in_headers, in_body = connect(), connect(HEAD), connect(HEAD + b"Content-Length: 9\r\n\r\n1")
    assert_error(raw_reply(in_headers), 408, "too_slow", "body_timeout_s")
    assert_error(raw_reply(in_body), 408, "too_slow")
    assert silent.recv(1) == b""


def test_malformed_and_endless_headers_get_json(connect):
    assert_error(raw_reply(connect(b"\x16\x03\x01 hello")), 400, "bad_request", "TLS")
    assert_error(raw_reply(connect(HEAD + b"X: " + b"x" * 600_000)), 400, "bad_request", "too long")


def test_only_the_best_candidates_enter_nms(server):
    assert len(server.infer("shapes", PICTURE, iou=1).json()["detections"]) == 2
