import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from engines.builds.building import build_artifact
from engines.builds.store import Store
from engines.core.devices import Device
from engines.core.errors import AbreastError
from service.cli.main import app
from service.config.schema import ModelConfig
from service.models.defaults.embedded import SHAPES_PICTURE
from service.models.placement import Placement
from service.models.profiles import load_profile
from service.telemetry.board import read_board
from service.tools.planning.inputs import mismatch, read_portable
from service.tools.profiler.process_executor import ProcessExecutor
from tests.graphs import classifier, detector, raw_model
from tests.segmented import segmented_classifier
from tests.servers import AS_JETSON


@pytest.mark.slow
def test_a_profile_of_the_stand_ins_says_that_they_are_stand_ins(tmp_path):
    detector(tmp_path / "yolo.onnx")
    classifier(tmp_path / "net.onnx")
    raw_model(tmp_path / "raw.onnx")
    (tmp_path / "abreast.toml").write_text(
        '[models.yolo]\npath = "yolo.onnx"\ndevices = "dla:1"\ndeadline_ms = 50\npriority = 1\n'
        '[models."[b]net"]\npath = "net.onnx"\ndevices = "cpu:0"\n'
        '[models.raw]\npath = "raw.onnx"\ndevices = "cpu:0"\n'
    )
    options = ["--seconds", "0.5", "--repeats", "2", "--rate", "raw=100", "--image", SHAPES_PICTURE]
    finished = subprocess.run(
        [AS_JETSON, sys.executable, "-m", "service", "profile", "abreast.toml", "-o", "new/p.json", *options],
        cwd=tmp_path,
        env={**os.environ, "ABREAST_HOME": str(tmp_path / "home")},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert "beside [b]net@cpu:0" in finished.stdout
    profile = load_profile(tmp_path / "new" / "p.json")
    assert [load_profile(path) for path in (tmp_path / "home" / "profiles").iterdir()] == [profile]

    yolo, net, raw = profile.replicas
    assert (yolo.label, yolo.precision, yolo.deadline_ms, yolo.priority) == ("yolo@dla:1", "fp16", 50, 1)
    assert (yolo.megapixels, raw.megapixels, net.precision) == (0.1536, 0, "fp32")
    assert min(yolo.prepare_ms, yolo.finish_ms, yolo.demand_gbps) > 0
    assert [mix.beside for mix in profile.together if mix.victim == "raw@cpu:0"] == [("yolo@dla:1",)]
    if not profile.board.is_jetson:
        assert yolo.stand_in and not net.stand_in
        assert "stand-in for a DLA" in profile.notes[0]


@pytest.fixture(scope="module")
def placement(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    raw_model(folder / "raw.onnx")
    config = ModelConfig(path=folder / "raw.onnx")
    return Placement(
        "raw", Device("cpu", 0), build_artifact(config.build_config(), "cpu", Store(folder / "store")), config
    )


def test_an_executor_keeps_its_period_and_names_a_crash(placement):
    with closing(ProcessExecutor([placement], read_board(), None, None)) as executor:
        executor.start("raw", 3600)
        assert len(executor.stop()) == 1
        executor.start("raw", 0)
        os.kill(executor._child.process.pid, signal.SIGKILL)
        with pytest.raises(AbreastError, match="cpu:0 was ended by signal 9"):
            executor.stop()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--seconds", "nan"], "--seconds is nan"),
        (["--rate", "30"], "NAME=N"),
        (["--rate", "rav=30"], "Did you mean raw"),
        (["-o", "."], "is a folder"),
        (["-o", "model.ONNX"], "would overwrite"),
        (["-o", "notes.json/profile.json"], "Cannot write"),
        (["--image", "notes.json"], "--image notes.json"),
    ],
)
def test_mistakes_show_before_anything_is_measured(placement, tmp_path, monkeypatch, options, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ABREAST_HOME", str(tmp_path / "home"))
    (tmp_path / "notes.json").write_text(json.dumps({"not": "an image"}))
    error = CliRunner().invoke(app, ["profile", "--model", f"raw={placement.config.path}@cpu", *options]).exception
    assert isinstance(error, AbreastError) and words in str(error)
    assert not (tmp_path / "home").exists()


@pytest.mark.slow
def test_segments_batches_and_pipelines_are_profiled(tmp_path):
    detector(tmp_path / "yolo.onnx")
    segmented_classifier(tmp_path / "split.onnx")
    (tmp_path / "abreast.toml").write_text(
        '[models.yolo]\npath = "yolo.onnx"\ndevices = "gpu"\nmax_batch = 3\n'
        '[models.split]\npath = "split.onnx"\ndevices = "dla:0"\nunsupported_on = "gpu"\n'
        '[pipelines.both]\ndetector = "yolo"\ncrops = [{ model = "split", max_count = 5 }]\n'
    )
    finished = subprocess.run(
        [AS_JETSON, sys.executable, "-m", "service", "profile", "abreast.toml", "--seconds", "0.2", "--repeats", "2"],
        cwd=tmp_path,
        env={**os.environ, "ABREAST_HOME": str(tmp_path / "home"), "STANDIN_DLA_REPLAY_MS": "1"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert "batch of 3" in finished.stdout and "Its least deadline is" in finished.stdout
    (profile,) = map(load_profile, (tmp_path / "home" / "profiles").iterdir())
    entries = {entry.label: entry for entry in profile.replicas}
    later = profile.later_segments(entries["split@dla:0"])
    assert [entry.label for entry in later] == ["split (segment 2)@gpu", "split (segment 3)@dla:0"]
    assert entries["split@dla:0"].finish_ms == 0 < later[-1].finish_ms
    assert [batch.inputs for batch in entries["yolo@gpu"].batches] == [2, 3]
    assert entries["split@dla:0"].crop_ms > 0 and profile.pipelines[0].crops == {"split": 5}
    assert [size for size, _ in entries["yolo@gpu"].frame_ms] == [0.2304, 2.0736] and not later[0].frame_ms
    config = read_portable(tmp_path / "abreast.toml")
    assert (profile.models["yolo"].task, mismatch(config, profile)) == ("detect", ([], []))
