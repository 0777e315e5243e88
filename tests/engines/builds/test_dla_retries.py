"""From an ONNX file to a loadable, against a builder that refuses as the real one does."""

import numpy as np
import pytest

from engines.builds.building import build_artifact, toolchain
from engines.builds.store import Store
from engines.core.errors import BuildError, DoesNotFitDla
from engines.core.plan import BuildConfig
from tests import graphs
from tests.engines.gpu.standins import standins_fixture  # noqa: F401
from tests.engines.graph.plans import assert_exact


@pytest.fixture
def build(standins, tmp_path):
    def build(path, version="10.3", **settings):
        standins(version)
        toolchain.cache_clear()
        return build_artifact(BuildConfig(path=path, **settings), "dla", Store(tmp_path / "store"), build.said.append)

    build.said = []
    yield build
    toolchain.cache_clear()


def mobile_network(path, hard_swish):
    """Normalises in the graph, and has MobileNetV3's blocks, a ShuffleNet's slice and a dense layer with a bias."""
    graph = graphs.Graph(opset=14)
    x = graph.add("Sub", graph.input("x", [1, 3, 16, 16]), np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1))
    x = hard_swish(graph, graph.conv(graph.add("Div", x, 0.25), 3, 8, 3, 2))
    gate = graph.add("HardSigmoid", graph.conv(graph.add("GlobalAveragePool", x), 8, 8), alpha=1 / 6)
    x = graph.add("Slice", graph.add("Mul", x, gate), [-4], [2**63 - 1], [-3])
    x = graph.add("PRelu", graph.conv(x, 4, 8), np.linspace(0, 0.5, 8).reshape(8, 1, 1))
    x = graph.add("Flatten", graph.add("GlobalAveragePool", graph.add("Resize", x, "", [1.0, 1.0, 2.0, 2.0])))
    x = hard_swish(graph, graph.add("Mul", graph.add("MatMul", x, np.eye(8)), np.arange(8.0)))
    return graph.save(path, [graph.add("Add", graph.add("MatMul", x, np.eye(8, 5)), np.arange(5.0))])


def as_old_yolov5_writes_it(graph, x):
    return graph.add("Div", graph.add("Mul", x, graph.add("Clip", graph.add("Add", x, 3.0), 0.0, 6.0)), 6.0)


@pytest.mark.parametrize("version", ["8.5", "10.3", "11.4.1"])
@pytest.mark.parametrize("hard_swish", [lambda graph, x: graph.add("HardSwish", x), as_old_yolov5_writes_it])
def test_constants_and_slices_keep_nothing_off_the_dla(build, tmp_path, version, hard_swish):
    path = mobile_network(tmp_path / "m.onnx", hard_swish)
    artifact = build(path, version, task="raw")
    assert [node.op for node in artifact.plan.moved] == ["Reshape"]
    assert not any("again" in line for line in build.said)
    assert_exact(path, artifact.plan, artifact.folder)


@pytest.mark.parametrize("model", ["yolov5n.onnx", "yolov5n-dynamo-opset18.onnx"])
def test_jetpack_7_builds_yolov5_whole(build, shared_data, model):
    plan = build(shared_data / "models" / model, "11.4.1").plan
    assert (plan.moved, plan.device_macs) == ((), plan.total_macs)


def test_jetpack_7_refuses_int8_before_it_calibrates(build, tmp_path):
    with pytest.raises(BuildError, match=r'11\.4\.1 takes no INT8 scales.*"fp16".*JetPack 6'):
        build(graphs.classifier(tmp_path / "m.onnx"), "11.4.1", precision="int8", calibration=tmp_path / "none")


@pytest.mark.parametrize("culprit", ["down2", "head1"])
def test_a_refusal_that_names_no_layer_is_traced_to_one(build, tmp_path, monkeypatch, culprit):
    monkeypatch.setenv("STANDIN_DLA_BUILD_FAULT", f"split:{culprit}")
    path = graphs.detector(tmp_path / "m.onnx", ending="convolutions")
    artifact = build(path, task="raw")
    assert [node.name for node in artifact.plan.moved if "TensorRT rejects" in node.reason] == [culprit]
    assert_exact(path, artifact.plan, artifact.folder)


def test_a_refusal_that_no_cut_avoids_ends(build, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_DLA_BUILD_FAULT", "split")
    with pytest.raises(DoesNotFitDla, match="stops at stem"):
        build(graphs.classifier(tmp_path / "m.onnx"))


def test_a_failed_int8_build_is_tried_again_with_only_the_head_in_fp16(build, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_DLA_BUILD_FAULT", "mixed")
    images = graphs.pictures(tmp_path / "images", 2)
    plan = build(graphs.detector(tmp_path / "m.onnx"), precision="int8", calibration=images).plan
    assert (set(plan.fp16_nodes), plan.moved) == ({"head0", "head1", "head2"}, ())
    assert "only the head stays FP16" in plan.warnings[0]

    monkeypatch.setenv("STANDIN_DLA_BUILD_FAULT", "error")
    with pytest.raises(BuildError, match="Could not find any implementation"):
        build(graphs.detector(tmp_path / "m.onnx", seed=1), precision="int8", calibration=images)
