"""Records what a release promises. To record the next one, in a checkout of its commit:

1. Copy the last release's `inputs/` to `release-VERSION/inputs/`, and add the new keys to its two TOML files.
2. Add new commands to COMMANDS below, and new routes to `surface.replies`. Bring the imports in INSIDE up to date.
3. Run `python -m tests.compatibility.record VERSION`, and commit the folder. The tests find it by its name.

Never record an earlier release again, or edit its folder: a test that fails against it has found a broken promise.

Every file but those in `inputs/` is as the release wrote it, except that the CPU's name is replaced by "a CPU".
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.compatibility import surface
from tests.servers import ROOT, environment

COMMANDS = (
    "--version",
    "bench --url URL --model colours,rate=20,arrivals=bursts,burst=2,deadline_ms=60000,priority=2 "
    "--model colours,deadline_ms=0.001 --seconds 0.3 --timeout 90 --json",
    "bench --url URL --model colours --images huge.jpg --seconds 0.3 --timeout 90",
    "build abreast.toml --json",
    "doctor --json",
    "doctor --selftest -o selftest.json --json",
    "eval colours.onnx --images images --device cpu --input-size 32 --json",
    "eval shapes.onnx --images images --device cpu --annotations boxes.json --threshold 0.99 --json",
    "inspect headless.onnx --config abreast.toml --json",
    "inspect unfit.onnx --json",
    "profile --model one=colours-32.onnx@cpu:0,cpu:1 --seconds 0.2 --repeats 2 --json",
    "report profile.json --url URL --json",
    "simulate scenario.toml --json",
    "simulate scenario.toml --profile profile.json --policy all --json",
    "simulate fit.toml --fit camera --json",
    "build missing.toml",
    "build --no-such-flag",
)
# Looked for in the source, since no quick and steady request or setting shows them.
WORDS = (
    *("ABREAST_HOME", "ABREAST_API_KEY", "ABREAST_API_KEY_FILE", "ABREAST_COUNTERS", "ABREAST_OFFLINE"),
    *("ABREAST_DOWNLOAD_TIMEOUT", "HF_ENDPOINT", "ORT_DISABLE_TELEMETRY"),
    *("starting", "stopping", "lane_down", "deadline_missed", "failed", "queue", "bandwidth", "memory"),
)
# What no command gives here: `abreast counters` needs a Jetson, so its code reads a made-up one; and the lists of keys.
INSIDE = """
import json, sys, tempfile, threading, time
from pathlib import Path
from service.config import Config
from service.reports.scenario import Scenario
from service.telemetry.relay import relay_counters
from tests.boards import ACTIVITY, write_files, write_jetson

with tempfile.TemporaryDirectory() as folder:
    root = write_files(write_jetson(Path(folder), locked=True), {ACTIVITY: 500_000})
    stop = threading.Event()
    threading.Timer(2, stop.set).start()
    relay_counters(Path(sys.argv[1]), stop, root)
schemas = {"abreast.toml": Config, "scenario.toml": Scenario}
print(json.dumps({name: model.model_json_schema() for name, model in schemas.items()}))
"""


def schema_keys(schema, definitions, path=""):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    found = set()
    for key, child in schema.get("properties", {}).items():
        found |= {f"{path}{key}"} | schema_keys(child, definitions, f"{path}{key}.")
    if isinstance(schema.get("additionalProperties"), dict):
        found |= schema_keys(schema["additionalProperties"], definitions, f"{path}*.")
    for child in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        found |= schema_keys(child, definitions, path)
    return found


def write_models(folder):
    """A classifier, a model that the DLA cannot finish and a YOLO without its head: tiny, so that builds are kept."""
    random = np.random.default_rng(0)

    def conv(name, source, inputs, outputs, stride=1):
        values = random.normal(size=(outputs, inputs, 1, 1)).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"{name}.weight"))
        return helper.make_node("Conv", [source, f"{name}.weight"], [name], name, strides=[stride] * 2)

    def save(name, nodes, side, outputs):
        image, *results = (
            helper.make_tensor_value_info(tensor, onnx.TensorProto.FLOAT, shape)
            for tensor, shape in {"image": [1, 3, *side], **outputs}.items()
        )
        graph = helper.make_graph(nodes, name, [image], results, weights)
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), folder / name)

    weights = []
    nodes = [
        conv("first", "image", 3, 4),
        helper.make_node("Relu", ["first"], ["active"], "active"),
        conv("second", "active", 4, 3),
        helper.make_node("GlobalAveragePool", ["second"], ["pooled"], "pooled"),
        helper.make_node("Flatten", ["pooled"], ["logits"], "logits"),
    ]
    save("colours.onnx", nodes, ["height", "width"], {"logits": [1, 3]})
    save("colours-32.onnx", nodes, [32, 32], {"logits": [1, 3]})
    weights = []
    nodes = [conv("first", "image", 3, 3), helper.make_node("Erf", ["first"], ["unfit"], "unfit")]
    save("unfit.onnx", nodes, [8, 8], {"unfit": [1, 3, 8, 8]})
    weights = []
    nodes = [conv("fine", "image", 3, 21, stride=8), conv("coarse", "image", 3, 21, stride=16)]
    save("headless.onnx", nodes, [64, 64], {"fine": [1, 21, 8, 8], "coarse": [1, 21, 4, 4]})


def record(release, folder):
    if not (release / "inputs" / "colours.onnx").exists():
        write_models(release / "inputs")
    inside = [sys.executable, "-c", INSIDE, release / "counters.json"]
    schemas = json.loads(subprocess.check_output(inside, env=environment(), cwd=ROOT))
    site = surface.Site(release, folder)
    profile = site.json("profile abreast.toml --seconds 10 --repeats 2 -o profile.json")
    neutral = (folder / "profile.json").read_text().replace(profile["board"]["name"], "a CPU")
    (release / "profile.json").write_text(neutral)
    shutil.rmtree(release / "store", ignore_errors=True)
    for label, entry in site.entries.items():
        if not label.startswith("shapes@"):  # a megabyte each
            shutil.copytree(entry, release / "store" / entry.relative_to(site.home / "store"))

    commands = [name for name, kind in surface.command_flags(site, "abreast").items() if kind == "command"]
    with site.serving() as server:
        promises = {
            "replies": surface.replies(site, server),
            "metrics": surface.live_metrics(server),
            "openapi": surface.described(server.http.get("/openapi.json").json()),
            "outputs": {line: surface.command_output(site, server, line) for line in COMMANDS},
        }
    with site.serving(surface.tightened(site)) as server:
        promises["too_slow"] = surface.unfinished_request(server)
    for name, reply in promises["replies"].items():
        assert reply["HTTP status"] == "200" or name.startswith(f"error {reply['code']}"), (name, reply)
    promises |= {
        "flags": {command: surface.command_flags(site, command) for command in ("abreast", *commands)},
        "files": surface.written_files(site),
        "keys": {name: sorted(schema_keys(schema, schema["$defs"])) for name, schema in schemas.items()},
        "words": WORDS,
        "entries": {label: str(entry.relative_to(site.home)) for label, entry in site.entries.items()},
    }
    (release / "promises.json").write_text(json.dumps(promises, indent=1, sort_keys=True) + "\n")
    trace = re.compile(b"|".join(re.escape(str(each).encode()) for each in (folder, ROOT, profile["board"]["name"])))
    assert not [path for path in release.rglob("*") if path.is_file() and trace.search(path.read_bytes())]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(__file__).resolve().with_name(f"release-{sys.argv[1]}"), Path(scratch))
