import json
import threading

import onnx
import pytest

from engines.core.errors import BuildError, DeviceUnavailable
from engines.gpu.builder import build_engine
from engines.gpu.manifest import ENGINE_FILE
from engines.tensorrt import building
from tests.engines.gpu import plans
from tests.engines.gpu.standins import standins_fixture  # noqa: F401

pytestmark = pytest.mark.usefixtures("standins")


def built(plan, folder, cache=None, **options):
    """What the stand-in was asked for, and the graph that it was given."""
    from tensorrt._runtime import read_engine

    build_engine(plan, folder, folder / "out", timing_cache=cache or folder / "cache" / "timings", **options)
    settings, graph = read_engine((folder / "out" / ENGINE_FILE).read_bytes())
    return settings, onnx.load_from_string(graph).graph


def one_node(folder, op):
    return plans.save_plan(
        folder, [plans.node(op, ["x"], "y")], {}, (plans.floats("x", 2, 2),), (plans.floats("y", 2, 2),)
    )


def timed_layers(cache):
    return json.loads(cache.read_bytes())["layers"]


@pytest.mark.parametrize(
    ("version", "precision", "flags", "weight_type"),
    [
        ("8.5", "fp16", ["FP16", "TF32"], "FLOAT"),
        ("10.13", "fp16", ["FP16", "TF32"], "FLOAT"),
        ("10.3", "fp32", [], "FLOAT"),
        ("11.4", "fp16", ["TF32"], "FLOAT16"),
        ("11.4", "fp32", [], "FLOAT"),
    ],
)
def test_precision_is_a_flag_or_else_in_the_graph(standins, tmp_path, version, precision, flags, weight_type):
    standins(version)
    settings, graph = built(plans.detector(tmp_path, precision=precision), tmp_path)
    assert settings["flags"] == flags
    assert {item.name: onnx.TensorProto.DataType.Name(item.data_type) for item in graph.initializer}[
        "w4"
    ] == weight_type


@pytest.mark.parametrize("version", ["8.5", "10.3", "11.4"])
def test_only_the_libraries_tactics_are_off_and_the_workspace_is_capped(standins, tmp_path, version):
    standins(version)
    settings, _ = built(one_node(tmp_path, "Neg"), tmp_path)
    assert settings["tactic_sources"] == ["EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"]
    assert settings["pools"] == {"WORKSPACE": 2**30}


def test_int8_takes_the_plans_scales(standins, tmp_path):
    scales = {"images": 1 / 127, "fine": 0.1}
    plan = plans.detector(tmp_path, precision="int8", scales=scales, fp16_nodes=("coarse/Conv",))
    settings, _ = built(plan, tmp_path)
    assert settings["flags"] == ["FP16", "INT8", "PREFER_PRECISION_CONSTRAINTS", "TF32"]
    assert settings["scales"] == pytest.approx(scales)
    assert settings["fp16_layers"] == ["coarse/Conv"]

    standins("11.4")
    with pytest.raises(BuildError, match=r'11\.4.*no INT8 scales.*"fp16"'):
        built(plan, tmp_path)


def test_an_operator_that_tensorrt_lacks_is_named(tmp_path):
    with pytest.raises(BuildError, match=r'Det node y/Det.*"cpu"'):
        built(one_node(tmp_path, "Det"), tmp_path)


def test_a_failed_build_gives_tensorrts_reason_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_NO_GPU", "1")
    with pytest.raises(BuildError, match="no CUDA-capable device"):
        built(one_node(tmp_path, "Neg"), tmp_path)
    assert not (tmp_path / "out").exists()
    monkeypatch.setenv("STANDIN_DLA_CORES", "0")
    with pytest.raises(DeviceUnavailable, match="CUDA initialization failure"):
        built(one_node(tmp_path, "Neg"), tmp_path)


def test_the_timing_cache_keeps_earlier_and_concurrent_builds(tmp_path):
    cache = tmp_path / "timings"
    built(one_node(tmp_path, "Neg"), tmp_path, cache)

    def build_another(text):
        if text.startswith("Building"):
            built(one_node(tmp_path / "other", "Abs"), tmp_path / "other", cache)

    built(one_node(tmp_path, "Relu"), tmp_path, cache, progress=build_another)
    assert timed_layers(cache) == ["y/Abs", "y/Neg", "y/Relu"]


@pytest.mark.parametrize("content", [b"", b"\xff\x00 damaged", b'{"version": "8.0.1", "layers": ["foreign"]}'])
@pytest.mark.parametrize("version", ["8.5", "10.3"])
def test_an_unusable_timing_cache_is_replaced(standins, tmp_path, content, version):
    standins(version)
    cache = tmp_path / "timings"
    cache.write_bytes(content)
    built(one_node(tmp_path, "Neg"), tmp_path, cache)
    assert timed_layers(cache) == ["y/Neg"]


def test_a_timing_cache_that_loads_and_then_breaks_the_build_is_replaced(tmp_path, monkeypatch):
    from tensorrt import _builder

    cache = tmp_path / "timings"
    built(one_node(tmp_path, "Abs"), tmp_path, cache)
    build = _builder._build_engine

    def fail_on_old_timings(network, config):
        if config.get_timing_cache()._layers:
            raise ValueError("Could not find the cached tactic")
        return build(network, config)

    monkeypatch.setattr(_builder, "_build_engine", fail_on_old_timings)
    built(one_node(tmp_path, "Neg"), tmp_path, cache)
    assert timed_layers(cache) == ["y/Neg"]


def test_a_timing_cache_that_cannot_be_saved_costs_only_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    settings, _ = built(one_node(tmp_path, "Neg"), tmp_path, tmp_path / "file" / "timings")
    assert list(settings["outputs"]) == ["y"]
    assert "was not saved" in caplog.text


@pytest.mark.parametrize(("version", "ending"), [("8.5", " s."), ("10.3", " s (Timing: 3 of 9).")])
def test_a_long_build_reports_progress(standins, tmp_path, monkeypatch, version, ending):
    standins(version)
    from tensorrt import _builder

    lines, reported, build = [], threading.Semaphore(0), _builder._build_engine

    def slow_build(network, config):
        if version != "8.5":
            config.progress_monitor.phase_start("Timing", None, 9)
            config.progress_monitor.step_complete("Timing", 2)
        while not lines[-1].startswith("Still") or not lines[-1].endswith(ending):
            assert reported.acquire(timeout=60)
        return build(network, config)

    monkeypatch.setattr(building, "PROGRESS_INTERVAL_S", 0.001)
    monkeypatch.setattr(_builder, "_build_engine", slow_build)
    built(one_node(tmp_path, "Neg"), tmp_path, progress=lambda text: (lines.append(text), reported.release()))
    assert lines[0].startswith("Building the FP16 GPU engine")
    assert lines[-1].startswith("Built the FP16 GPU engine in")
