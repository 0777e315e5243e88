"""The manual's commands are run, its configurations loaded and its links followed."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import pytest

from service.config.pipelines import CropConfig, PipelineConfig
from service.config.schema import Config, LimitsConfig, ModelConfig, ServerConfig
from service.models.selection import load_config
from service.tools.simulator.scenario import load_scenario
from tests import graphs
from tests.scenes import PICTURE, distinct_pictures, shapes_table
from tests.servers import AS_JETSON, ROOT, environment, serving

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted((ROOT / "docs").glob("*.md")),
    ROOT / "training" / "README.md",
]

NOT_RUN = {
    r"sudo |journalctl |docker |kubectl |deploy/install\.sh|\. ~/|key=|curl .*\$key": "changes or needs the machine",
    r"make ": "is how these tests are run",
    r"python -m (training|benchmarks)": "takes minutes, or a GPU",
    r"perf_analyzer |.* > photo\.json": "needs a client that is no dependency",
    r"abreast doctor --selftest": "is run by tests/service/tools/doctor",
    r"export |echo .* >> /tmp": "would touch files outside the test's folder",
}
SHORTER = {"profile": "--seconds 1", "bench": "--seconds 0.5"}

QUICK_REPORT = (  # with short simulations, and one row of rates
    "from service.tools.report import capacity; capacity.REQUESTS, capacity.MOST_REQUESTS = 200, 100; "
    "from service.cli.main import main; main()"
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(page):
    lines = (
        line.split("  # ")[0].strip() for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()
    )
    return [line for line in lines if line and not any(re.match(pattern, line) for pattern in NOT_RUN)]


def named(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """What the manual takes its reader to have, with small models under the usual names."""
    folder = tmp_path_factory.mktemp("reader")
    graphs.detector(folder / "yolov5s.onnx")
    graphs.classifier(folder / "resnet18.onnx", size=224)
    for name in ("frames", "other-frames", "val/0", "docs", "service/models/defaults"):
        (folder / name).mkdir(parents=True)
    for number, picture in enumerate(distinct_pictures(4)):
        (folder / ("frames", "other-frames")[number % 2] / f"{number}.jpg").write_bytes(picture)
    for name in ("photo.jpg", "val/0/1.jpg", "service/models/defaults/shapes.jpg"):
        (folder / name).write_bytes(PICTURE)
    for name in ("service/models/defaults/shapes.onnx", "service/models/defaults/shapes.mp4"):
        shutil.copy(ROOT / name, folder / name)
    boxes = {"images": [{"id": 0, "file_name": "0.jpg"}], "categories": [{"id": 0, "name": "thing 0"}]}
    boxes["annotations"] = [{"image_id": 0, "category_id": 0, "bbox": [0, 0, 1, 1]}]
    (folder / "boxes.json").write_text(json.dumps(boxes))
    shutil.copy(ROOT / "docs" / "sample-profile.json", folder / "docs")
    shutil.copytree(ROOT / "scenarios", folder / "scenarios")
    for scenario in (folder / "scenarios").iterdir():
        scenario.write_text(re.sub(r"(?m)^seconds = .*", "seconds = 0.5", scenario.read_text()))
    (folder / "abreast.toml").write_text(blocks(ROOT / "docs" / "configuration.md", "toml")[0])
    return folder


@pytest.fixture(scope="module")
def server():
    with serving(
        config="".join(shapes_table(name, "cpu:0") for name in ("shapes-dla", "yolov5n", "yolo", "resnet"))
    ) as server:
        yield server


@named([page for page in PAGES if commands(page)])
@pytest.mark.slow
def test_the_commands_run(page, folder, server):
    for tool in ("curl", "jq"):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    env = environment({"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "STANDIN_DLA_REPLAY_MS": 3.82})
    preamble = 'set -euo pipefail; curl() { command curl -sS --noproxy "*" --fail-with-body "$@"; }\n'
    served = set()
    for line in commands(page):
        line = line.replace("http://127.0.0.1:8000", server.url).replace("tests/drivers/as-jetson ", "")
        if re.fullmatch(r"\w+=\S+", line):
            preamble += line + "\n"
        elif serve := re.search(r"abreast serve([^&]*)", line):
            flags = tuple(shlex.split(serve[1].replace("=", f"={folder}/")))
            if flags not in served:
                served.add(flags)
                with serving(*flags, jetson=True) as started:
                    assert started.http.get("/v2/health/ready").status_code == 200
        else:
            name = re.match(r"abreast (\w+)", line)
            line = line.replace("abreast report", f"python -c {shlex.quote(QUICK_REPORT)} report")
            script = f"{preamble}{line} {SHORTER.get(name and name[1], '')}"
            run = subprocess.run([AS_JETSON, "bash", "-c", script], cwd=folder, env=env, capture_output=True, text=True)
            assert run.returncode == 0, f"{line}\n{run.stdout[-1500:]}\n{run.stderr[-1500:]}"
            assert run.stdout or run.stderr, line


def test_the_python_example_prints_boxes(folder, server):
    (example,) = blocks(ROOT / "docs" / "http-api.md", "python")
    example = example.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    run = subprocess.run([sys.executable, "-c", example], cwd=folder, capture_output=True, text=True, check=True)
    assert len(run.stdout.splitlines()) == 5


def test_the_camera_example_prints_the_boxes_of_each_frame(folder, server):
    (example,) = blocks(ROOT / "docs" / "camera.md", "python")
    example = example.replace("127.0.0.1:8000", server.url.removeprefix("http://"))
    example = example.replace("deadline_ms=100", "deadline_ms=60000")  # for a busy machine
    frame = cv2.imread(str(folder / "photo.jpg"))
    video = cv2.VideoWriter(str(folder / "video.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 30, frame.shape[1::-1])
    for _ in range(3):
        video.write(frame)
    video.release()
    command = [sys.executable, "-c", example, "video.avi"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    assert len(run.stdout.splitlines()) == 3 * 5


@named([page for page in PAGES if blocks(page, "toml")])
def test_the_configurations_load(page, folder):
    for block in blocks(page, "toml"):
        is_fragment = not re.search(r"(?m)^\[", block)
        (folder / "example.toml").write_text('[models.m]\npath = "yolov5s.onnx"\n' * is_fragment + block)
        assert (load_scenario if "arrivals" in block else load_config)(folder / "example.toml").models


def test_every_key_of_the_configuration_is_documented():
    text = (ROOT / "docs" / "configuration.md").read_text()
    tables = [
        ModelConfig,
        PipelineConfig,
        CropConfig,
        ServerConfig,
        LimitsConfig,
        *(Config.model_fields[name].annotation for name in ("admission", "deepstack")),
    ]
    assert [key for table in tables for key in table.model_fields if f"| `{key}` |" not in text] == []


@named(PAGES)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], anchor
