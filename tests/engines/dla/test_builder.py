import importlib
import pickle
import sys

import numpy as np
import pytest

from engines.core.errors import BuildError, DeviceUnavailable, GraphRejected, LayersRejected
from engines.core.plan import DEVICE_GRAPH_FILE, TensorSpec
from engines.dla import builder
from engines.dla.builder import build_loadable, builder_identity
from engines.dla.loadables import LOADABLE_FILE
from tests.engines.gpu import plans
from tests.engines.gpu.plans import node
from tests.engines.gpu.standins import standins_fixture  # noqa: F401

pytestmark = pytest.mark.usefixtures("standins")

SCALES = {"image": 1 / 127, "features": 0.05, "scaled": 0.1, "pooled": 0.1}


def small_plan(folder, *, window=3, int8=False, middle=None, **fields):
    """`middle` is the operator and the constant operands of the second node."""
    op, *operands = middle or ("Relu",)
    nodes = [
        node("Conv", ["image", "w"], "features"),
        node(op, ["features", *(f"operand{index}" for index in range(len(operands)))], "scaled"),
        node("MaxPool", ["scaled"], "pooled", kernel_shape=[window] * 2, pads=[window // 2] * 4),
        node("Conv", ["pooled", "v"], "head"),
    ]
    constants = {"w": plans.weights(4, 3, 1, 1), "v": plans.weights(5, 4, 1, 1)}
    constants |= {f"operand{index}": values for index, values in enumerate(operands)}
    image = TensorSpec(name="image", shape=(1, 3, 10, 12), dtype="float16", layout="dla_linear")
    if int8:
        image = TensorSpec(name="image", shape=image.shape, dtype="int8", layout="dla_hwc4", scale=SCALES["image"])
        fields = {"precision": "int8", "scales": SCALES, "fp16_nodes": ("head/Conv",)} | fields
    head = TensorSpec(name="head", shape=(1, 5, 10, 12), dtype="float16", layout="chw16")
    return plans.save_plan(folder, nodes, constants, (image,), (head,), target="dla", **fields)


def built(plan, folder):
    build_loadable(plan, folder, folder / "out")
    return importlib.import_module("standin_loadable").read_loadable((folder / "out" / LOADABLE_FILE).read_bytes())


@pytest.mark.parametrize("version", ["8.5", "8.6", "10.3", "11.4.1"])
def test_an_fp16_loadable_has_the_plans_graph_and_layouts(standins, tmp_path, version):
    standins(version)
    settings, graph = built(small_plan(tmp_path), tmp_path)
    assert version == "11.4.1" or graph == (tmp_path / DEVICE_GRAPH_FILE).read_bytes()  # 11 gets it in FP16
    assert settings == {
        "precision": "fp16",
        "inputs": [["image", [1, 3, 10, 12], "float16", "DLA_LINEAR"]],
        "outputs": [["head", [1, 5, 10, 12], "float16", "CHW16"]],
        "scales": {},
        "fp16_nodes": [],
    }


@pytest.mark.parametrize("version", ["8.5", "10.3"])
def test_an_int8_loadable_has_the_plans_scales_and_fp16_nodes(standins, tmp_path, version):
    standins(version)
    settings, _ = built(small_plan(tmp_path, int8=True, fp16_nodes=("head/Conv", "scaled/Relu")), tmp_path)
    assert settings["precision"] == "int8"
    assert settings["inputs"] == [["image", [1, 3, 10, 12], "int8", "DLA_HWC4"]]
    assert settings["scales"] == pytest.approx(SCALES)
    assert settings["fp16_nodes"] == ["head/Conv", "scaled/Relu"]


@pytest.mark.parametrize(
    ("rejected", "window", "expected"),
    [
        ("", 9, {"pooled/MaxPool": "DLA does not support MaxPool with these parameters."}),
        ("Conv", 3, dict.fromkeys(["features/Conv", "head/Conv"], "The DLA compiler refuses this layer.")),
        ("scaled/Relu", 3, {"scaled/Relu": "The DLA compiler refuses this layer."}),
    ],
)
def test_refused_layers_are_named_by_node(tmp_path, monkeypatch, rejected, window, expected):
    monkeypatch.setenv("STANDIN_DLA_REJECT", rejected)
    with pytest.raises(LayersRejected) as raised:
        built(small_plan(tmp_path, window=window), tmp_path)
    assert pickle.loads(pickle.dumps(raised.value)).reasons == expected
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("version", "middle", "words"),
    [
        ("8.5", ("Mul", np.float32(2)), "DLA Standalone is enabled but layer: 'operand0' is not supported on DLA."),
        ("10.3", ("PRelu", np.ones((4, 1, 1), np.float32)), "layer 'operand0' is not supported on DLA"),
        ("10.3", ("Slice", np.int64([0]), np.int64([1])), "layer 'operand0' is not supported on DLA"),
    ],
)
def test_a_constant_layer_is_refused_and_its_node_is_blamed(standins, tmp_path, caplog, version, middle, words):
    standins(version)
    caplog.set_level("DEBUG", "abreast")
    with pytest.raises(LayersRejected) as raised:
        built(small_plan(tmp_path, middle=middle), tmp_path)
    assert list(raised.value.reasons) == [f"scaled/{middle[0]}"]
    assert words in caplog.text


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Validation failed for DLA layer: head/Conv. Switching to GPU fallback.", ["head/Conv"]),
        (
            "Layer 'head/Conv' (CONVOLUTION): Unsupported on DLA. Switching this layer's device type to GPU.",
            ["head/Conv"],
        ),
        ("Default DLA is enabled but layer head/Conv is not supported on DLA, falling back to GPU.", ["head/Conv"]),
        ("Default DLA is enabled but layer head/Conv is not running on DLA, falling back to GPU.", ["head/Conv"]),
        ("DLA Standalone is enabled but layer: 'head/Conv' is not supported on DLA.", ["head/Conv"]),
        ("Layer 'head/Conv' is not supported on DLA but GPU fallback is not enabled.", ["head/Conv"]),
        ("layer 'head/Conv' is not supported on DLA", ["head/Conv"]),
        ("layer 'a helper that only the builder knows' is not supported on DLA", GraphRejected),
        ("Safe DLA is enabled but not all layers are running on DLA.", GraphRejected),
        ("Safety certified DLA should only have one graph for the whole network.", GraphRejected),
        ("Cuda Runtime (out of memory) in head/Conv", BuildError),
    ],
)
def test_a_build_that_fails_though_each_layer_passes_is_explained_by_its_log(tmp_path, monkeypatch, line, expected):
    def fail(network, config):
        raise ValueError(line)

    monkeypatch.setattr("tensorrt._dla.compile_loadable", fail)
    with pytest.raises(BuildError) as raised:
        built(small_plan(tmp_path), tmp_path)
    if isinstance(expected, list):
        assert list(raised.value.reasons) == expected
    else:
        assert type(raised.value) is expected
        assert line in str(raised.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"precision": "fp32"}, "no FP32"),
        ({"int8": True, "scales": SCALES | {"pooled": 0.2}}, "must share one scale"),
        ({"int8": True, "scales": SCALES | {"pooled": float("nan")}}, "scale nan of pooled"),
        ({"int8": True, "fp16_nodes": ("features/Conv",)}, "DLA_HWC4 must feed"),
    ],
)
def test_a_plan_that_the_dla_cannot_take_is_an_error_and_no_cut(tmp_path, fields, message):
    with pytest.raises(BuildError, match=message) as raised:
        built(small_plan(tmp_path, **fields), tmp_path)
    assert not isinstance(raised.value, LayersRejected)


@pytest.mark.parametrize(
    ("version", "cores", "message"),
    [
        ("10.13", "2", r"10\.7 or older, and this is 10\.13"),
        ("11.4", "2", r"10\.7 or older"),
        ("10.3", "0", "no DLA core"),
    ],
)
def test_a_tensorrt_that_builds_no_loadables_says_so(standins, tmp_path, monkeypatch, version, cores, message):
    standins(version)
    monkeypatch.setenv("STANDIN_DLA_CORES", cores)
    with pytest.raises(DeviceUnavailable, match=message):
        builder_identity()
    with pytest.raises(DeviceUnavailable, match=message):
        built(small_plan(tmp_path), tmp_path)


def test_a_missing_dla_compiler_names_its_package(tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text('raise ImportError("libnvdla_compiler.so: file too short")')
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(DeviceUnavailable, match="nvidia-l4t-dla-compiler"):
        builder_identity()


def test_the_identity_has_the_board_and_needs_no_pycuda(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "L4T_RELEASE_FILE", tmp_path / "release")
    monkeypatch.setattr(builder, "SOC_FILE", tmp_path / "compatible")
    assert builder_identity() == {"tensorrt": "10.3.0", "l4t": "unknown", "soc": "unknown"}
    (tmp_path / "release").write_text("# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic\n")
    (tmp_path / "compatible").write_bytes(b"nvidia,p3737-0000+p3701-0005\0nvidia,tegra234\0")
    assert builder_identity() == {"tensorrt": "10.3.0", "l4t": "R36 (release), REVISION: 4.3", "soc": "tegra234"}
    assert "pycuda" not in sys.modules
