import json
import socket
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from engines.core.errors import AbreastError
from service.cli.main import app
from tests.service.tools.report.examples import contention, pair, profile, replica

ONE_MODEL = profile([replica("[bold]a\x1b[2J", "gpu", 2, 9)], levels=())


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("ABREAST_API_KEY", raising=False)
    return tmp_path / "home"


@pytest.fixture
def served():
    """Answers /v1/contention with `body`, to those who give `key`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = not host.key or self.headers["Authorization"] == f"Bearer {host.key}"
            self.send_response(401 if not allowed else 200 if self.path == "/v1/contention" else 404)
            self.send_header("Content-Length", str(len(host.body)))
            self.end_headers()
            self.wfile.write(host.body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.url, host.key = f"http://127.0.0.1:{host.server_port}", None
        host.body = contention().model_dump_json().encode()
        threading.Thread(target=host.serve_forever, args=(0.01,)).start()
        yield host
        host.shutdown()


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False).stdout


def test_a_profile_becomes_a_page_and_a_table(tmp_path):
    path, page = tmp_path / "my profilé.json", tmp_path / "new folder" / "report.html"
    path.write_text(ONE_MODEL.model_dump_json(), encoding="utf-16")
    table = report(path, "-o", page)
    assert "[bold]a [2J@gpu" in table and "2.00 / 2.05" in table and "\x1b" not in table
    assert "measured alone only</h1>" in page.read_text(encoding="utf-8")
    assert [each.name for each in page.parent.iterdir()] == ["report.html"]


def test_the_newest_profile_is_the_default_and_json_is_only_json(home):
    with pytest.raises(AbreastError, match=r"There is no profile in .*Run `abreast profile`"):
        report()
    newer = profile([replica("newer", "gpu", 2, 9)]).model_copy(update={"created": ONE_MODEL.created + timedelta(1)})
    newer.save(home / "profiles" / "a.json")
    ONE_MODEL.save(home / "profiles" / "b.json")
    (home / "profiles" / "c.json").write_text("{")
    printed = json.loads(report("--json"))
    assert (printed["version"], printed["server"]) == (1, None)
    assert printed["headline"] == "newer takes 40% longer beside a load of 80.0 GB/s"
    assert printed["figures"]["replicas"][0]["load_dram_share"] == 1


def test_a_server_is_joined_only_by_a_profile_of_its_own_models(home, served):
    ONE_MODEL.save(home / "profiles" / "a.json")
    alone = json.loads(report("--url", served.url, "--json"))
    assert (alone["headline"], alone["figures"]) == ("yolo takes 30% longer beside resnet", None)
    pair(first={"deadline_ms": 3}).save(home / "profiles" / "b.json")
    both = report("--url", served.url)
    assert both.startswith("yolo takes 25% longer beside resnet") and "On the server, yolo takes 30% longer" in both


def test_a_server_that_wants_a_key(served, monkeypatch):
    served.key = "sesame"
    with pytest.raises(AbreastError, match=r"wants its API key\. Set ABREAST_API_KEY"):
        report("--url", served.url)
    monkeypatch.setenv("ABREAST_API_KEY", "sesame")
    printed = report("--url", served.url, "--json")
    assert json.loads(printed)["server"]["url"] == served.url and "sesame" not in printed


def test_an_unreachable_server_leaves_an_older_report_whole(tmp_path):
    (tmp_path / "report.html").write_text("older")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(AbreastError, match=r"Cannot reach .*`abreast serve` runs"):
            report("--url", f"http://127.0.0.1:{closed.getsockname()[1]}", "-o", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text() == "older"


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/elsewhere", b"", "status 404"),
        ("", b"<html>", "does not answer in JSON"),
        ("", b"[]", "is not Abreast's"),
        ("", b'{"version": 2}', "version 2, and this Abreast reads 1"),
        ("", b'{"uptime_s": NaN}', "not finite"),
    ],
)
def test_another_kind_of_server(served, path, body, message):
    served.body = body
    with pytest.raises(AbreastError, match=message):
        report("--url", served.url + path)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (".", "is a folder"),
        ("kept", "overwrite the profile"),
        ("a.TOML", "writes HTML"),
        ("kept/r.html", "Cannot write"),
    ],
)
def test_an_output_that_cannot_be_written_or_would_destroy_something(tmp_path, out, message):
    ONE_MODEL.save(tmp_path / "kept")
    before = (tmp_path / "kept").read_bytes()
    with pytest.raises(AbreastError, match=message):
        report(tmp_path / "kept", "-o", tmp_path / out)
    assert (tmp_path / "kept").read_bytes() == before
