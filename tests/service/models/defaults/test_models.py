import ast
import contextlib
import errno
import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import onnx
import pytest
import safetensors.numpy

from engines.core.errors import AbreastError
from service.config.schema import Config
from service.models.defaults import fetching, sources
from service.models.defaults.embedded import SHAPES_MODEL
from service.models.defaults.models import default_models
from service.processes.calls import CallFailed
from tests.service.models.defaults.tiny_resnet import tiny_weights

NAMES = ["tench", "jack-o'-lantern", "café"]
FILES = {
    "yolov5n.onnx": bytes(range(256)) * 200,
    "model.safetensors": safetensors.numpy.save(tiny_weights()),
    "config.json": json.dumps({"id2label": dict(reversed(list(enumerate(NAMES))))}).encode(),
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name = self.path.rpartition("/")[2]
        fault, body = self.server.faults.get(name), FILES[name]
        if fault == "missing":
            self.send_error(404)
        elif fault == "silent":
            self.server.closing.wait()
        elif fault == "not http":
            self.wfile.write(b"hello\r\n")
        elif fault == "moved" and not self.path.startswith("/cdn/"):
            self.send_response(302)
            self.send_header("Location", f"/cdn/{name}")
            self.end_headers()
        else:
            with contextlib.suppress(ConnectionError):
                self.send_body(body, fault)

    def send_body(self, body, fault):
        self.send_response(200)
        if fault != "endless":
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        sent = {"altered": body[::-1], "cut": body[:999], "stall": body[:999], "trickle": b""}.get(fault, body)
        self.wfile.write(sent)
        while fault in ("stall", "trickle", "endless") and not self.server.closing.wait(0.02):
            self.wfile.write({"stall": b"", "trickle": b"x", "endless": body}[fault])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Every source points here, so that no test can leave loopback."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.requests, server.faults, server.closing = [], {}, threading.Event()
    for variable in list(os.environ):
        if variable.lower().endswith("_proxy") or variable == "ABREAST_OFFLINE":
            monkeypatch.delenv(variable)
    monkeypatch.setenv("HF_ENDPOINT", f"{server.url}/mirror/")
    monkeypatch.setenv("ABREAST_DOWNLOAD_TIMEOUT", "60")
    for constant in ("YOLOV5N", "RESNET18_WEIGHTS", "IMAGENET_NAMES"):
        real = getattr(sources, constant)
        location = f"{server.url}/{real.name}" if constant == "YOLOV5N" else real.location
        body = FILES[real.name]
        monkeypatch.setattr(sources, constant, sources.Source(location, len(body), hashlib.sha256(body).hexdigest()))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def folder(tmp_path):
    models = tmp_path / "my caché" / "models"
    models.mkdir(parents=True)
    return models


@pytest.fixture
def only_yolo_missing(folder):
    (folder / "resnet18.onnx").write_bytes(b"the user's own")


def listing(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


def assert_yolo_is_replaced(folder, caplog, cause):
    tables = default_models(folder.parent)
    assert list(tables) == ["shapes-dla", "resnet18"]
    assert tables["shapes-dla"] == {"path": str(SHAPES_MODEL), "devices": ["dla"], "fallback": "cpu"}
    assert cause in caplog.text
    assert f"save it as {folder / 'yolov5n.onnx'}" in caplog.text
    assert listing(folder) == ["resnet18.onnx"]


def test_starts_side_by_side_download_each_file_once(hub, folder, capsys):
    hub.faults["model.safetensors"] = "moved"
    (folder / ".fetching-killed").mkdir()
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(default_models, [folder.parent] * 3)
    assert others == [first, first]
    assert sorted(hub.requests) == [
        "/cdn/model.safetensors",
        f"/mirror/{sources.IMAGENET_NAMES.location}",
        f"/mirror/{sources.RESNET18_WEIGHTS.location}",
        "/yolov5n.onnx",
    ]
    assert listing(folder) == ["resnet18.onnx", "yolov5n.onnx"]

    models = Config.model_validate({"models": first}).models
    placed = {name: (str(model.devices[0]), str(model.fallback)) for name, model in models.items()}
    assert placed == {"yolov5n": ("dla", "cpu"), "resnet18": ("gpu", "cpu")}
    assert models["yolov5n"].path.read_bytes() == FILES["yolov5n.onnx"]
    assert ast.literal_eval(metadata(models["resnet18"].path)["names"]) == dict(enumerate(NAMES))
    assert (models["resnet18"].preprocess.resize, models["resnet18"].preprocess.interpolation) == (235, "bicubic")
    printed = capsys.readouterr()
    assert printed.out == ""
    assert "51.2/51.2 kB" in printed.err


def test_the_users_own_files_are_used_as_they_are(hub, folder, monkeypatch):
    for name in ("YOLOv5n.onnx", "resnet18.onnx"):
        (folder / name).write_bytes(b"the user's own")
    monkeypatch.chdir(folder.parent)
    assert default_models(Path())["yolov5n"]["path"] == str(folder / "YOLOv5n.onnx")
    assert hub.requests == []
    assert len(list(folder.iterdir())) == 2  # not even a lock, so the folder may be read-only


def test_raw_weights_are_converted_offline_and_without_names(hub, folder, monkeypatch, caplog):
    monkeypatch.setenv("ABREAST_OFFLINE", "1")
    (folder / "model.safetensors").write_bytes(FILES["model.safetensors"])
    tables = default_models(folder.parent)
    assert list(tables) == ["shapes-dla", "resnet18"]
    assert metadata(tables["resnet18"]["path"]) == {}
    assert "class numbers" in caplog.text
    assert f"save it as {folder / 'config.json'}" in caplog.text
    assert listing(folder) == ["model.safetensors", "resnet18.onnx"]
    assert hub.requests == []


def test_damaged_raw_weights_are_named_and_kept(hub, folder, caplog):
    hub.faults["model.safetensors"] = "missing"
    (folder / "model.safetensors").write_bytes(FILES["model.safetensors"][::-1])
    assert list(default_models(folder.parent)) == ["yolov5n", "shapes-gpu"]
    assert "cut short or another file" in caplog.text
    assert listing(folder) == ["model.safetensors", "yolov5n.onnx"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("missing", "answered 404"),
        ("altered", "pinned sha256"),
        ("endless", "pinned sha256"),
        ("cut", "only 999 of 51200 bytes"),
        ("not http", "hello"),
        ("silent", "for 0.3 s"),
        ("stall", "for 0.3 s"),
        ("trickle", "for 0.3 s"),
    ],
)
def test_a_failed_download_leaves_nothing_behind(hub, folder, only_yolo_missing, monkeypatch, caplog, fault, cause):
    hub.faults["yolov5n.onnx"] = fault
    if cause == "for 0.3 s":
        monkeypatch.setenv("ABREAST_DOWNLOAD_TIMEOUT", "0.3")
    assert_yolo_is_replaced(folder, caplog, cause)


def test_the_next_start_tries_again(hub, folder, only_yolo_missing):
    hub.faults["yolov5n.onnx"] = "cut"
    assert "shapes-dla" in default_models(folder.parent)
    hub.faults.clear()
    assert "yolov5n" in default_models(folder.parent)


def test_a_name_look_up_that_hangs(hub, folder, only_yolo_missing, monkeypatch, caplog):
    monkeypatch.setenv("ABREAST_DOWNLOAD_TIMEOUT", "0.2")
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: hub.closing.wait() and [])
    assert_yolo_is_replaced(folder, caplog, "no answer for 0.2 s")


def test_a_refused_connection(folder, only_yolo_missing, monkeypatch, caplog):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        assert_yolo_is_replaced(folder, caplog, "Connection refused")


def test_a_proxy_is_used(hub, folder, only_yolo_missing, monkeypatch):
    monkeypatch.setenv("http_proxy", hub.url)
    assert "yolov5n" in default_models(folder.parent)
    assert hub.requests == [f"{hub.url}/yolov5n.onnx"]  # only a proxy is sent the whole URL


@pytest.mark.parametrize("endpoint", ["no-scheme", "http://me:hunter2@127.0.0.1:port"])
def test_a_mistyped_mirror(folder, monkeypatch, caplog, endpoint):
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    assert list(default_models(folder.parent)) == ["yolov5n", "shapes-gpu"]
    assert "model.safetensors was not downloaded" in caplog.text
    assert "hunter2" not in caplog.text


def test_a_full_disk_while_downloading(folder, only_yolo_missing, monkeypatch, caplog):
    real_open = Path.open
    monkeypatch.setattr(Path, "open", lambda path, mode: real_open(Path("/dev/full") if mode == "wb" else path, mode))
    assert_yolo_is_replaced(folder, caplog, "No space left on device")


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), AbreastError("No memory left")])
def test_a_failed_conversion_spares_the_other_model(folder, monkeypatch, caplog, error):
    def fail(*_, **__):
        raise CallFailed(str(error), "", error)

    monkeypatch.setattr(fetching.Child, "call", fail)
    assert list(default_models(folder.parent)) == ["yolov5n", "shapes-gpu"]
    assert " left" in caplog.text
    assert listing(folder) == ["yolov5n.onnx"]


def test_a_home_that_cannot_be_made(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert list(default_models(tmp_path / "file")) == ["shapes-dla", "shapes-gpu"]
    assert "set ABREAST_HOME" in caplog.text


@pytest.mark.parametrize("text", ["soon", "0", "nan"])
def test_a_timeout_that_is_no_time(folder, monkeypatch, text):
    monkeypatch.setenv("ABREAST_DOWNLOAD_TIMEOUT", text)
    with pytest.raises(AbreastError, match="number of seconds"):
        default_models(folder.parent)


def test_the_front_imports_nothing_heavy():
    script = "import sys, service.models.defaults.models; print({'onnx', 'safetensors', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
