"""Uses Abreast as a user would and lists what it shows. record.py keeps the list, and the tests compare with it.

A list is a dictionary from each name to its kind, such as a JSON type or a status. None stands for any kind.
"""

import base64
import http.client
import io
import json
import re
import shutil
import socket
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import cached_property

import onnx
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.servers import ROOT, eventually, run_abreast, serving

# Their keys are data, such as names and reasons, or are private to the writer.
OPAQUE = {"refusals", "failures", "scales", "files", "key", "software", "facts", "details", "busy", "profiled"}
BY_NAME = {"loadables", "policies"}
# The labels whose values are fixed words, which queries and alerts name.
ENUMERATED = {"outcome", "reason", "stage", "state"}
KINDS = {bool: "boolean", int: "number", float: "number", str: "string", list: "list", dict: "object"}
TENSOR = {"name": "image", "datatype": "FP32", "shape": [1, 3, 8, 8], "data": [0.5] * 192}


def lost(promised, found):
    return [
        f"{name} ({kind}) is {found.get(name, 'gone')}"
        for name, kind in promised.items()
        if name not in found or (kind and found[name] and kind != found[name])
    ]


def keys(value, path=""):
    found = {path: KINDS.get(type(value))} if path else {}
    children, last = [], path.rpartition(".")[2]
    if isinstance(value, list):  # one of plain values may be empty in one run and not in the next
        children = [(f"{path}[]", item) for item in value if isinstance(item, dict)]
    elif isinstance(value, dict) and last not in OPAQUE:
        children = [(f"{path}.{'*' if last in BY_NAME else key}".lstrip("."), item) for key, item in value.items()]
    for child, item in children:
        for name, kind in keys(item, child).items():
            found[name] = found.get(name) or kind
    return found


def product_files(pattern):
    """By search, so that files may move."""
    return [path for package in ("engines", "service") for path in sorted((ROOT / package).rglob(pattern))]


def quoted_words():
    return {word for path in product_files("*.py") for word in re.findall(r'"(\w+)"', path.read_text("utf-8"))}


def blank(width, height):
    file = io.BytesIO()
    Image.new("RGB", (width, height)).save(file, "JPEG")
    return file.getvalue()


def flags(text):
    options = text.partition("\nOptions:\n")[2]
    found = {}
    for names, value in re.findall(r"^  (-[\w-]+(?:(?:,| /) -[\w-]+)*)( \S)?", options, re.MULTILINE):
        found |= dict.fromkeys(re.findall(r"-[\w-]+", names), "takes a value" if value else "switch")
    return found


def metrics(text):
    found = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            found[sample.name] = family.type
            for label, value in sample.labels.items():
                found[f"{sample.name}{{{label}={value}}}" if label in ENUMERATED else f"{sample.name}{{{label}}}"] = (
                    None
                )
    return found


def described(openapi):
    found = {}
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            found[route] = None
            found |= {f"{route} answers {status}": None for status in operation["responses"]}
            found |= {f"{route} takes {each['name']}": each["in"] for each in operation.get("parameters", ())}
            for media, body in operation.get("requestBody", {}).get("content", {}).items():
                found |= {f"{route} takes {media} {key}": None for key in body.get("schema", {}).get("properties", ())}
    for name, schema in openapi["components"]["schemas"].items():
        found |= {f"schema {name}": None} | {f"schema {name}.{key}": None for key in schema.get("properties", ())}
    return found


class Site:
    """A folder with a release's inputs and a home. Each command runs once, however many tests ask for its output."""

    def __init__(self, release, folder):
        self.release = release
        self.folder = folder
        self.home = folder / "home"
        self.env = {"ABREAST_HOME": self.home, "ABREAST_COUNTERS": folder / "counters.json", "STANDIN_DLA_CORES": 1}
        self._runs = {}
        shutil.copytree(release / "inputs", folder, dirs_exist_ok=True)
        (folder / "images").mkdir()
        shutil.copy(product_files("shapes.onnx")[0], folder)
        shutil.copy(product_files("shapes.jpg")[0], folder / "images")
        (folder / "huge.jpg").write_bytes(blank(1500, 1500))
        self.picture = (folder / "images" / "shapes.jpg").read_bytes()
        self.key = (folder / "key.txt").read_text().strip()

    def run(self, line, **env):
        if line not in self._runs:
            self._runs[line] = run_abreast(*line.split(), jetson=True, env=self.env | env, cwd=self.folder)
        return self._runs[line]

    def json(self, line):
        done = self.run(f"{line} --json")
        assert done.stdout, done.stderr
        return json.loads(done.stdout)

    @cached_property
    def entries(self):
        """The store's folders by MODEL@DEVICE."""
        builds = self.json("build abreast.toml")["builds"]
        return {f"{each['model']}@{each['device']}": self.folder / each["folder"] for each in builds}

    @contextmanager
    def serving(self, config="abreast.toml", key=None, **env):
        headers = {"X-API-Key": key or self.key}
        arguments = {"jetson": True, "env": self.env | env, "headers": headers}
        with self._fresh_counters(), serving(self.folder / config, **arguments) as server:
            yield server

    @contextmanager
    def _fresh_counters(self):
        """A reading counts for 3 s, so the time in the release's file is moved on. Nothing else in it changes."""
        counters = json.loads((self.release / "counters.json").read_text())
        stop = threading.Event()

        def keep_fresh():
            draft = self.folder / f"counters.{threading.get_ident()}"
            while not stop.wait(0.2):
                draft.write_text(json.dumps(counters | {"written_at": time.time()}))
                draft.replace(self.env["ABREAST_COUNTERS"])

        thread = threading.Thread(target=keep_fresh)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def command_flags(site, command):
    text = site.run(f"{command} --help".removeprefix("abreast")).stdout
    commands = re.findall(r"^  (\w+)", text.partition("\nCommands:\n")[2], re.MULTILINE)
    return flags(text) | dict.fromkeys(commands, "command")


def command_output(site, server, line):
    """The keys that a command prints, and its exit status."""
    line = line.replace("URL", server.url)
    done = site.run(line, ABREAST_API_KEY=site.key)
    printed = keys(json.loads(done.stdout)) if "--json" in line and done.stdout else {}
    return printed | {"exit status": str(done.returncode)}


def replies(site, server):
    """A request for each route and each way to send an image, and for each error that needs no load or fault."""
    get, post, picture = server.http.get, server.http.post, site.picture
    encoded = base64.b64encode(picture).decode()
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [encoded]}
    parameters = {"priority": 1, "timeout": 60_000_000, "conf": 0.3, "iou": 0.5, "max_det": 9, "classes": "0,1"}
    query = {"conf": 0.3, "iou": 0.5, "max_det": 9, "classes": "0,1", "deadline_ms": 60_000, "priority": 2}
    native, kserve = "/v1/models/shapes/infer", "/v2/models/shapes/infer"
    form = {"files": {"image": picture}}
    stranger = {"X-API-Key": "wrong"}
    sent = {
        "POST /v1/models/{name}/infer, a detector": post(native, content=picture, params=query),
        "POST /v1/models/{name}/infer, a form": post(native, **form),
        "POST /v1/models/{name}/infer, base64": post(native, json={"image": encoded}),
        "POST /v1/models/{name}/infer, a classifier": server.infer("colours", picture, top_k=2),
        "POST /v1/models/{name}/infer, a frame": server.infer("colours", bytes(24), format="nv12", width=4, height=4),
        "POST /v1/detect": post("/v1/detect", content=picture),
        "POST /v1/vision/detection": post("/v1/vision/detection", data={"min_confidence": 0.3}, **form),
        "POST /v1/vision/custom/{name}": post("/v1/vision/custom/shapes", **form),
        "POST /v2/models/{name}/infer, a detector": post(
            kserve, json={"id": "a", "inputs": [image], "parameters": parameters}
        ),
        "POST /v2/models/{name}/infer, a classifier": post(
            "/v2/models/colours/infer", json={"inputs": [image], "parameters": {"top_k": 2}}
        ),
        "POST /v2/models/{name}/infer, binary": post(
            kserve, json={"inputs": [image], "outputs": [{"name": "boxes", "parameters": {"binary_data": True}}]}
        ),
        "POST /v2/models/{name}/versions/1/infer, tensors": post(
            "/v2/models/tensors/versions/1/infer", json={"inputs": [TENSOR]}
        ),
        "error empty_image": post(native),
        "error damaged_image": post(native, content=picture[:20]),
        "error no_image": post(native, files={"other": picture}),
        "error bad_frame": server.infer("shapes", bytes(5), format="rgb", width=4, height=4),
        "error bad_tensor": post(kserve, json={"inputs": [TENSOR]}),
        "error bad_form": post(native, content=b'--x\r\nContent-Disposition: form-data; name="image"\r\n\r\ncut short'),
        "error bad_json": post(kserve, content=b"{"),
        "error bad_base64": post(native, json={"image": "?"}),
        "error bad_request": post(kserve, json={"inputs": 1}),
        "error not_a_detector": post("/v1/vision/custom/colours", **form),
        "error unauthorized": get("/v1/models", headers=stranger),
        "error unauthorized, DeepStack": post("/v1/vision/detection", headers=stranger, **form),
        "error unknown_model": server.infer("nobody", picture),
        "error unknown_model, KServe": get("/v2/models/nobody"),
        "error no_such_route": get("/nowhere"),
        "error wrong_method": get(native),
        "error body_too_large": post(native, content=bytes(2**21 + 1)),
        "error image_too_large": post(native, content=(site.folder / "huge.jpg").read_bytes()),
        "error request_too_large": post(native, content=blank(1300, 1300)),
        "error unsupported_image": post(native, content=b"%PDF-1.7" + bytes(64)),
        "error bad_parameter": server.infer("shapes", picture, conf=7),
        "error deadline": server.infer("headless", picture, deadline_ms=0.001),
    }
    for route in (
        *("/", "/docs", "/openapi.json", "/metrics", "/v1/models", "/v1/lanes", "/v1/contention"),
        *("/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/{name}", "/v2/models/{name}/ready"),
        *("/v2/models/{name}/versions/1", "/v2/models/{name}/versions/1/ready"),
    ):
        sent[f"GET {route}"] = get(route.format(name="shapes"))
        sent[f"HEAD {route}"] = server.http.head(route.format(name="shapes"))
    found = {name: _reply(name, each.status_code, each.headers, each.content) for name, each in sent.items()}
    found["error connections"] = _reply("error", *_one_connection_too_many(server))
    return found


def unfinished_request(server):
    with socket.create_connection(server.address, timeout=90) as connection:
        connection.sendall(b"POST /v1/detect HTTP/1.1\r\n")
        return _reply("error", *_read(connection))


def _one_connection_too_many(server):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_connection(server.address, timeout=90)) for _ in range(25)]
        held[-1].sendall(b"GET /v2 HTTP/1.1\r\nHost: abreast\r\n\r\n")
        reply = _read(held[-1])
    eventually(lambda: _has_room(server), what="room for connections")
    return reply


def _has_room(server):
    with socket.create_connection(server.address, timeout=90) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nHost: abreast\r\n\r\n")
        return _read(connection)[0] != 429


def _read(connection):
    with http.client.HTTPResponse(connection) as reply:
        reply.begin()
        return reply.status, reply.headers, reply.read()


def _reply(name, status, headers, body):
    media = headers.get("Content-Type", "").partition(";")[0]
    found = {"HTTP status": str(status), "header Content-Type": media}
    for header in ("X-Request-Id", "Retry-After", "Inference-Header-Content-Length"):
        if header in headers:
            found[f"header {header}"] = None
    if name.startswith("HEAD") or name == "GET /openapi.json":
        return found
    if length := headers.get("Inference-Header-Content-Length"):
        body = body[: int(length)]
    elif media != "application/json":
        return found
    value = json.loads(body)
    found |= keys(value)
    for side in ("inputs", "outputs"):
        found |= {f"{side} named {tensor['name']}": tensor["datatype"] for tensor in value.get(side, ())}
    return found | ({"code": value["code"]} if "code" in value else {})


def live_metrics(server):
    """Some exist only once the counters file has been read, and after the requests of `replies`."""

    def with_a_reading():
        found = metrics(server.http.get("/metrics").text)
        return "abreast_bandwidth_outside_bytes_per_second" in found and found

    return eventually(with_a_reading, what="abreast_bandwidth_outside_bytes_per_second")


def written_files(site):
    """The keys of the files that the commands write. Those of a profile are under `profile --json`."""
    site.json("doctor --selftest -o selftest.json")
    entries = site.entries.values()
    return {
        "selftest": keys(json.loads((site.folder / "selftest.json").read_text())),
        "manifest.json": keys([json.loads((entry / "manifest.json").read_text()) for entry in entries]),
        "plan.json": keys([json.loads((entry / "plan.json").read_text()) for entry in entries]),
    }


def tightened(site):
    """The configuration with another classifier, and with the settings that would get in the way of other requests."""
    model = onnx.load(site.folder / "colours.onnx")
    weights = model.graph.initializer[0]
    weights.raw_data = bytes(4) + weights.raw_data[4:]
    onnx.save(model, site.folder / "other.onnx")
    text = (site.folder / "abreast.toml").read_text().replace("colours.onnx", "other.onnx")
    for key, value in {"body_timeout_s": 5, "max_candidates": 1, "policy": '"fifo"'}.items():
        text = re.sub(rf"{key} = .*", f"{key} = {value}", text)
    (site.folder / "tight.toml").write_text(text)
    return "tight.toml"
