import hashlib
import http.client
import json
import subprocess
import threading
from contextlib import ExitStack, closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from service.config.schema import MEGABYTE, LimitsConfig
from tests.deploy.nginx import NGINX, balancer, write_configuration

pytestmark = pytest.mark.skipif(NGINX is None, reason="needs nginx")

PATH = "/v1/models/my%20yolo/infer?conf=0.5"


class Node(BaseHTTPRequestHandler):
    """Answers with its server's `status`, or hangs up where that is None."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.asked += 1
        if self.server.status is None:
            return
        seen = {"path": self.path, "key": self.headers["Authorization"], "body": hashlib.sha256(body).hexdigest()}
        self.send_response(self.server.status)
        if self.server.status == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(json.dumps(seen).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def nodes():
    with ExitStack() as stack:
        servers = [stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Node)) for _ in range(2)]
        for server in servers:
            server.status, server.asked = 200, 0
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
        yield servers


@pytest.fixture
def post(nodes):
    def post(body=b"image", **headers):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("POST", PATH, body, {"Authorization": "Bearer key", **headers})
            reply = connection.getresponse()
            return reply.status, reply.getheader("Retry-After"), json.loads(reply.read())

    with balancer([node.server_port for node in nodes]) as port:
        yield post


def as_sent(body=b"image"):
    return {"path": PATH, "key": "Bearer key", "body": hashlib.sha256(body).hexdigest()}


def test_nginx_accepts_the_configuration(tmp_path):
    command = write_configuration(tmp_path, [8001, 8002], "8080")
    configuration = tmp_path / "nginx.conf"
    configuration.write_text(configuration.read_text().replace("127.0.0.1:8080", "unix:socket"))
    checked = subprocess.run([*command, "-t"], capture_output=True, text=True, cwd=tmp_path)
    assert checked.returncode == 0, checked.stderr


@pytest.mark.parametrize("status", [429, 503, 504, None])
def test_a_refused_or_failed_request_reaches_the_other_node_whole(nodes, post, status):
    nodes[0].status = status
    for body in (bytes(range(256)) * 8192, b"a", b"b", b"c"):  # the first is too large for nginx's buffer
        assert post(body) == (200, None, as_sent(body))
    assert nodes[0].asked > 0


def test_a_dead_node_is_rested(nodes, post):
    nodes[0].status = None
    assert [post()[0] for _ in range(20)] == [200] * 20
    assert nodes[0].asked < 5


def test_overload_reaches_the_client_and_rests_no_node(nodes, post):
    for node in nodes:
        node.status = 429
    assert [post() for _ in range(4)] == [(429, "7", as_sent())] * 4
    for node in nodes:
        node.status, node.asked = 200, 0
    assert [post()[0] for _ in range(4)] == [200] * 4
    assert [node.asked for node in nodes] == [2, 2]


def test_a_callers_mistake_is_not_repeated(nodes, post):
    for node in nodes:
        node.status = 400
    assert post() == (400, None, as_sent())
    assert sum(node.asked for node in nodes) == 1


def test_with_no_node_the_error_is_json_and_the_first_node_back_serves_at_once(nodes, post):
    for node in nodes:
        node.status = None
    status, retry_after, body = post()
    assert (status, retry_after, body["code"]) == (503, "1", "no_node")
    nodes[1].status = 200
    assert post()[0] == 200


def test_the_limit_on_bodies_is_the_nodes_own(post):
    limit = int(LimitsConfig().max_body_mb * MEGABYTE)
    assert post(bytes(limit))[0] == 200
    status, _, body = post(b"", **{"Content-Length": str(limit + 1)})
    assert (status, body["code"]) == (413, "body_too_large")
