import json
import signal
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from engines.core.errors import AbreastError
from service.cli.commands import bench
from service.models.defaults.embedded import SHAPES_PICTURE
from service.tools.bench.connection import NO_REPLY, Target
from service.tools.bench.load import UNSENT, LoadRun, SentRequest, _Sender, run_load, served_models
from service.tools.bench.streams import Load, parse_load, read_images, schedule
from service.tools.bench.summary import summarise
from tests.servers import abreast, environment, eventually

MODELS = [
    {"name": "echo", "task": "detect", "deadline_ms": 60_000, "priority": 2},
    {"name": "full", "task": "classify"},
    {"name": "tensors", "task": "raw"},
]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def do_GET(self):
        if self.path != "/v1/models":
            self.reply(404, b"<html>")
        elif self.headers["Authorization"] != "Bearer secret":
            self.reply(401, b"{}")
        else:
            self.reply(200, json.dumps({"models": MODELS}).encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.paths.append(self.path)
        model = self.path.split("/")[3]
        if model == "gate":
            self.server.gate.wait(30)
        if model == "hang":
            self.rfile.read()
        if model in ("hang", "crash") or body.endswith(b"poison"):
            self.close_connection = True
        elif model == "full":
            self.reply(429, b'{"code": "queue"}', close=True)
        else:
            self.reply(200, body)

    def reply(self, status, body, close=False):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        if close:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("ABREAST_API_KEY", "secret\n")
    with Server(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def invoke(*arguments):
    app = typer.Typer()
    app.command()(bench.command)
    return CliRunner().invoke(app, arguments)


def test_arrivals_have_their_rate_and_their_shape():
    loads = [Load(model="m", rate=50, arrivals=kind, burst=5) for kind in ("periodic", "poisson", "bursts")]
    plan = schedule(loads, 100, seed=1)
    periodic, poisson, bursts = (np.array([at for at, index in plan if index == own]) for own in range(3))
    assert len(periodic) == len(bursts) == 5000 and len(poisson) == pytest.approx(5000, rel=0.05)
    assert np.diff(periodic) == pytest.approx(0.02)
    assert np.diff(poisson).std() == pytest.approx(0.02, rel=0.1)
    assert set(np.unique(bursts, return_counts=True)[1]) == {5}
    assert plan[-1][0] < 100 and plan == sorted(plan) == schedule(loads, 100, seed=1) != schedule(loads, 100, seed=2)


@pytest.mark.parametrize(("seconds", "words"), [(1e4, "the limit is"), (0, "above 0"), (float("nan"), "above 0")])
def test_a_run_is_bounded(seconds, words):
    with pytest.raises(AbreastError, match=words):
        schedule([Load(model="m", rate=1000)], seconds, 0)


def test_a_streams_own_settings_beat_the_options():
    load = parse_load("cats, dogs, Rate = 30,deadline-ms=50,arrivals=Poisson", {"rate": 5, "priority": 1})
    assert load == Load(model="cats, dogs", rate=30, deadline_ms=50, arrivals="poisson", priority=1)
    for flag, words in (("yolo,rat=3", "Did you mean rate"), ("yolo,rate=nan", "rate is"), ("yolo,priority=0", "prio")):
        with pytest.raises(AbreastError, match=words):
            parse_load(flag, {})


def test_a_load_that_ends_at_once_does_not_blame_the_generator(server):
    sparse = Load(model="a", rate=1e-9, arrivals="poisson")
    run = run_load(server.url, [sparse], [b""], 1000)
    assert not run.requests and run.cpu_share < 0.01


def test_a_folder_as_people_keep_it(tmp_path):
    picture = SHAPES_PICTURE.read_bytes()
    for name in ("b.JPG", "a é.png", "._b.JPG", "notes.txt", "more.jpg/c.gif"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(picture + name.encode())
    assert read_images(tmp_path) == [picture + name.encode() for name in ("a é.png", "b.JPG", "more.jpg/c.gif")]
    (tmp_path / "page.jpg").write_text("<html>")
    (tmp_path / "empty").mkdir()
    for name, words in (("empty", "holds no images"), ("absent", "does not exist"), ("", "page.jpg cannot be sent")):
        with pytest.raises(AbreastError, match=words):
            read_images(tmp_path / name)


def test_each_reply_belongs_to_its_request(server, monkeypatch):
    finish = _Sender._finish

    def keep_body(sender, request, status, body):
        request.body = body
        finish(sender, request, status, body)

    monkeypatch.setattr(_Sender, "_finish", keep_body)
    images = [b"small", b"x" * 3_000_000, b""]
    loads = [Load(model="a/b é", rate=60, deadline_ms=50.5, priority=1), Load(model="full", rate=40)]
    run = run_load(server.url, loads, images, 0.2)
    answered = [(each.status, each.body) for each in run.requests if each.load == 0]
    assert answered == [(200, image) for image in images] * 4
    assert [each.status for each in run.requests if each.load == 1] == [429] * 8
    assert all(0 <= each.lag <= each.latency for each in run.requests)
    assert set(server.paths) == {"/v1/models/a%2Fb%20%C3%A9/infer?deadline_ms=50.5&priority=1", "/v1/models/full/infer"}


def test_the_loop_is_open(server):
    server.gate = threading.Barrier(10)  # nothing is answered until all ten have arrived
    requests = run_load(server.url, [Load(model="gate", rate=100)], [b"x"], 0.1, timeout_s=60).requests
    assert [each.status for each in requests] == [200] * 10
    assert requests[0].latency >= 0.09


def test_a_stalled_generator_counts_in_the_latency_and_says_so(server):
    run = run_load(server.url, [Load(model="echo", rate=50)], [b"x"], 0.5, progress=lambda *_: time.sleep(0.15))
    assert max(each.latency for each in run.requests) >= 0.1
    assert "left" in summarise(run).generator.limits[0]


def test_a_server_that_hangs_or_crashes_does_not_hang_the_run(server):
    burst = Load(model="hang", rate=50, arrivals="bursts", burst=5)
    run = run_load(server.url, [burst], [b"x"], 0.1, connections=3, timeout_s=0.5)
    summary = summarise(run)
    assert (summary.loads[0].failures, summary.loads[0].unsent) == ({"no reply in 0.5 s": 3}, 2)
    assert "--connections" in summary.generator.limits[0]
    run = run_load(server.url, [Load(model="crash", rate=100)], [b"x"], 0.1)
    assert summarise(run).loads[0].failures == {"the connection was closed": 10}


def test_the_summary_counts_each_request_once():
    outcomes = [(200, 0.01), (200, 0.05), (200, 0.2), (429, 0.001), (504, 0.05), (500, 1), (NO_REPLY, 9), (UNSENT, 0)]
    requests = [SentRequest(0, 0, 0.0, 0.0, latency, status, b'{"code": "x"}') for status, latency in outcomes]
    load = summarise(LoadRun([Load(model="m")], requests, 2.0, 0.1), {"m": {"deadline_ms": 50}}).loads[0]
    assert (load.on_time, load.late, load.refused, load.dropped, load.failed, load.unsent) == (2, 1, 1, 1, 2, 1)
    assert (load.goodput_per_s, load.latency_ms.p50, load.latency_ms.p99, load.refusals) == (1, 50, 200, {"x": 1})


def test_the_command_loads_every_image_model(server, tmp_path):
    result = invoke("--url", server.url.removeprefix("http://") + "/", "--seconds", "0.1", "--rate", "50", "--json")
    echo, full = json.loads(result.stdout)["loads"]
    assert (result.exit_code, echo["on_time"], echo["deadline_ms"], full["refusals"]) == (0, 5, 60_000, {"queue": 5})

    (tmp_path / "a.jpg").write_bytes(SHAPES_PICTURE.read_bytes() + b"poison")
    result = invoke("--url", server.url, "--seconds", "0.1", "--model", "echo,rate=30", "--images", str(tmp_path))
    assert result.exit_code == 1
    assert "echo: 3 failed: the connection was closed" in result.stdout
    assert "Did you mean echo" in str(invoke("--url", server.url, "--model", "ehco").exception)


def test_ctrl_c_reports_what_was_sent(server):
    command = abreast("bench", "--url", server.url, "--model", "echo,rate=50", "--seconds", 100, "--json")
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as process:
        eventually(lambda: len(server.paths) >= 5)
        process.send_signal(signal.SIGINT)
        summary = json.loads(process.communicate(timeout=60)[0])
    (load,) = summary["loads"]
    assert process.returncode == 0 and summary["seconds"] < 100
    assert load["offered"] == load["on_time"] == len(server.paths) == pytest.approx(50 * summary["seconds"], abs=1)


def test_a_server_that_cannot_be_used_is_explained(server, monkeypatch):
    with pytest.raises(AbreastError, match=r"status 404.*root of"):
        served_models(f"{server.url}/docs")
    monkeypatch.delenv("ABREAST_API_KEY")
    with pytest.raises(AbreastError, match="ABREAST_API_KEY"):
        served_models(server.url)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(AbreastError, match="Cannot reach"):
            served_models(f"127.0.0.1:{deaf.getsockname()[1]}")


@pytest.mark.parametrize("url", ["ftp://127.0.0.1", "http://", "127.0.0.1:port", "http://me:secret@127.0.0.1"])
def test_a_bad_address_is_refused_before_any_connection(url):
    with pytest.raises(AbreastError, match="--url") as caught:
        Target(url)
    assert "secret" not in str(caught.value)
