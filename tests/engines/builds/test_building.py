import shutil
import subprocess
import sys

import pytest

from engines.builds.building import build_artifact
from engines.builds.keys import BUILDER_REVISIONS
from engines.builds.store import Store, key_digest
from engines.core.plan import BuildConfig
from engines.dla.builder import build_loadable
from engines.gpu.builder import build_engine
from tests import graphs
from tests.engines.dla.test_builder import small_plan
from tests.engines.gpu import plans
from tests.engines.gpu.standins import standins_fixture  # noqa: F401
from tests.servers import AS_JETSON, ROOT


def test_the_store_goes_by_content_and_settings_and_not_by_path(tmp_path):
    def folder_of(path, **settings):
        return build_artifact(BuildConfig(path=path, **settings), "cpu", Store(tmp_path / "store")).folder

    graphs.classifier(tmp_path / "a.onnx")
    shutil.copy(tmp_path / "a.onnx", tmp_path / "b.onnx")
    first = folder_of(tmp_path / "a.onnx")
    assert folder_of(tmp_path / "b.onnx") == first
    assert folder_of(tmp_path / "a.onnx", precision="int8") == first, "the CPU computes in FP32 whatever is asked"
    assert folder_of(tmp_path / "a.onnx", task="raw") != first
    graphs.classifier(tmp_path / "a.onnx", seed=1)
    assert folder_of(tmp_path / "a.onnx") != first


@pytest.mark.parametrize(
    ("file", "old", "new", "is_rebuilt"),
    [
        ("layouts.py", '"""Chooses', '"""Picks', False),
        ("planner.py", "FP16 is several times slower", "FP16 is much slower", False),
        ("tensors.py", '"dla_linear": 64', '"dla_linear": 1', True),  # another layout is then the smallest
        (
            "inputs.py",
            "def model_input(",
            "def model_input(*given):\n    return _input(*given) / 2\n\n\ndef _input(",
            True,
        ),
    ],
)
@pytest.mark.slow
def test_a_change_of_the_code_rebuilds_only_what_comes_out_differently(tmp_path, file, old, new, is_rebuilt):
    graph = graphs.Graph()
    graph.save(tmp_path / "raw.onnx", [graph.conv(graph.input("x", [1, 15, 4, 4]), 15, 16)])
    graphs.classifier(tmp_path / "classifier.onnx")
    graphs.pictures(tmp_path / "images", 1)
    script = """
from engines.builds.building import *
settings = {"path": "classifier.onnx", "precision": "int8", "calibration": "images"}, {"path": "raw.onnx"}
print([build_artifact(BuildConfig(**each), "dla", Store(Path("store")), lambda text: None).key for each in settings])
"""

    def keys():
        run = subprocess.run([AS_JETSON, sys.executable, "-Bc", script], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stderr
        return run.stdout

    shutil.copytree(ROOT / "engines", tmp_path / "engines")
    before = keys()
    (source,) = (tmp_path / "engines").rglob(file)
    assert old in source.read_text()
    source.write_text(source.read_text().replace(old, new))
    assert (keys() != before) == is_rebuilt


@pytest.mark.parametrize(
    ("kind", "revision", "digest"), [("dla", 1, "bb400b3db9aeb62359ccac9d"), ("gpu", 1, "cde421d26d34d0b83e280d87")]
)
def test_a_builder_that_asks_tensorrt_for_something_new_has_a_new_revision(
    standins, tmp_path, monkeypatch, kind, revision, digest
):
    from tensorrt import Builder

    asked = []

    def record(self, network, config):
        tensors = [(tensor.name, tensor.dtype.name, tensor.allowed_formats) for tensor in network._tensors.values()]
        nodes = [(node.op_type, *node.input, *node.output) for node in network._model.graph.node]
        flags = sorted(flag.name for flag in config._flags)
        asked.append([tensors, nodes, flags, config.get_tactic_sources(), config._pools])
        return b"built"

    monkeypatch.setattr(Builder, "build_serialized_network", record)
    if kind == "dla":
        build_loadable(small_plan(tmp_path, int8=True), tmp_path, tmp_path)
    else:
        build_engine(plans.detector(tmp_path), tmp_path, tmp_path, timing_cache=tmp_path / "timings")
    assert (BUILDER_REVISIONS[kind], key_digest(asked)) == (revision, digest), "raise the revision, then note it here"
