import struct

import numpy as np
import onnx
import pytest
from PIL import Image

from engines.core.errors import ModelError
from engines.core.plan import DEVICE_GRAPH_FILE
from engines.graph.int8 import SILU_FLOOR
from engines.graph.scale_cache import read_scale_cache
from engines.images.folders import image_files
from engines.images.inputs import model_input
from tests import graphs
from tests.drivers.python.standin_rounding import round_like_dla
from tests.engines.graph.plans import device_nodes, device_ops, noise, plan_for, run_plan

HEAD = {"head0", "head1", "head2"}
SILUS_BEFORE_HEAD = {"feature0", "merged", "pooled"}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return graphs.pictures(tmp_path_factory.mktemp("images"), 4)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return graphs.detector(tmp_path_factory.mktemp("model") / "m.onnx")


@pytest.fixture(scope="module")
def calibrated(detector, images):
    return plan_for(detector, precision="int8", calibration=images, folder=detector.parent / "calibrated")


def write_cache(path, scales):
    lines = [f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items()]
    path.write_text("\n".join(["TRT-8600-EntropyCalibration2", *lines, ""]))
    return path


def int8_error(plan, folder, feeds):
    """The relative error of the device's outputs when it rounds as the stand-in DLA does."""
    exact = graphs.run(folder / DEVICE_GRAPH_FILE, feeds)
    model = onnx.load(folder / DEVICE_GRAPH_FILE)
    onnx.save(
        round_like_dla(model, precision="int8", scales=plan.scales, fp16_nodes=plan.fp16_nodes), folder / "r.onnx"
    )
    rounded = graphs.run(folder / "r.onnx", feeds)
    return max(np.linalg.norm(rounded[name] - exact[name]) / np.linalg.norm(exact[name]) for name in exact)


def assert_scales_are_complete_and_shared(plan, folder):
    computed = {spec.name for spec in plan.inputs} | {name for node in device_nodes(folder) for name in node.output}
    for node in device_nodes(folder):
        if node.name not in plan.fp16_nodes:
            scales = [plan.scales[name] for name in (*node.input, *node.output) if name in computed]
            shared = {"Concat": scales, "MaxPool": scales, "AveragePool": scales, "Add": scales[:-1]}
            if plan.target == "dla":
                shared |= {"Sigmoid": scales, "Mul": scales}  # these graphs have no other product than SiLU's
            assert len(set(shared.get(node.op_type, ()))) <= 1, node.name


def with_silus(folder, names):
    """These nodes, and for each product among them also its sigmoid and its convolution."""
    producers = {node.output[0]: node.name for node in device_nodes(folder)}
    products = [node for node in device_nodes(folder) if node.name in names and node.op_type == "Mul"]
    return names | {producers[name] for node in products for name in node.input}


def test_calibration_gives_scales_that_keep_the_results(calibrated, tmp_path):
    plan, folder = calibrated
    assert set(plan.fp16_nodes) == with_silus(folder, HEAD | SILUS_BEFORE_HEAD)
    assert len(plan.fp16_nodes) == 12
    assert (plan.inputs[0].dtype, plan.inputs[0].layout, plan.inputs[0].scale) == ("int8", "dla_hwc4", 1 / 127)
    assert {(spec.dtype, spec.layout) for spec in plan.outputs} == {("float16", "chw16")}
    assert_scales_are_complete_and_shared(plan, folder)
    (unseen,) = graphs.pictures(tmp_path, 1, seed=9).iterdir()
    assert 1e-3 < int8_error(plan, folder, {"images": model_input(unseen.read_bytes(), plan.image)}) < 0.06


def test_rare_large_values_that_decide_the_result_are_not_clipped(tmp_path):
    """Least squared error alone would clip the one bright pixel, on which the classifier's answer rests."""
    pixels = np.random.default_rng(0).integers(0, 32, (448, 448, 3), np.uint8)
    pixels[224:226, 224:226] = 255
    (tmp_path / "images").mkdir()
    Image.fromarray(pixels).save(tmp_path / "images" / "star.png")
    graph = graphs.Graph()
    x = graph.add("Conv", graph.input("x", [1, 3, 448, 448]), np.ones((8, 3, 1, 1)), np.full(8, 5.4), name="sum")
    x = graph.add("Conv", graph.add("GlobalMaxPool", x), np.eye(2, 8)[:, :, None, None])
    path = graph.save(tmp_path / "m.onnx", [x])
    plan, folder = plan_for(path, precision="int8", calibration=tmp_path / "images")
    assert (
        int8_error(plan, folder, {"x": model_input((tmp_path / "images" / "star.png").read_bytes(), plan.image)}) < 0.02
    )


@pytest.mark.parametrize("target", ["dla", "gpu"])
def test_a_classifier_and_an_anchor_free_head_keep_their_last_layers_in_fp16(tmp_path, images, target):
    plan, folder = plan_for(graphs.classifier(tmp_path / "c.onnx"), target, precision="int8", calibration=images)
    held = [node.op_type for node in device_nodes(folder) if node.name in plan.fp16_nodes]
    assert held == {"dla": ["AveragePool", "Conv"], "gpu": ["GlobalAveragePool", "Flatten", "Gemm"]}[target]
    assert plan.scales["input"] == pytest.approx((1 - 0.406) / 0.225 / 127)
    assert_scales_are_complete_and_shared(plan, folder)

    plan, folder = plan_for(
        graphs.anchor_free_detector(tmp_path / "d.onnx"), target, precision="int8", calibration=images
    )
    int8 = [node.op_type for node in device_nodes(folder) if node.name not in plan.fp16_nodes]
    assert int8.count("Conv") == 5 and not {"Softmax", "Reshape", "Split"} & set(int8)
    assert_scales_are_complete_and_shared(plan, folder)


def test_a_hard_gate_stays_fp16(tmp_path, images):
    graph = graphs.Graph(opset=14)
    x = graph.add("HardSwish", graph.conv(graph.input("x", [1, 3, 8, 8]), 3, 8), name="swish")
    path = graph.save(tmp_path / "m.onnx", [graph.conv(x, 8, 4, 8, pads=[0] * 4, name="last")])
    assert plan_for(path, precision="int8", calibration=images)[0].fp16_nodes == ("swish/gate", "last")


def test_a_sigmoid_that_gates_another_tensor_keeps_its_product_in_fp16(tmp_path, images):
    graph = graphs.Graph()
    x = graph.conv(graph.input("x", [1, 3, 8, 8]), 3, 8)
    x = graph.add("Mul", x, graph.add("Sigmoid", graph.conv(graph.add("GlobalMaxPool", x), 8, 8)), name="excite")
    path = graph.save(tmp_path / "m.onnx", [graph.conv(x, 8, 4, 8, pads=[0] * 4, name="last")])
    assert plan_for(path, precision="int8", calibration=images)[0].fp16_nodes == ("excite", "last")


def test_the_only_convolution_before_the_head_is_not_spared(tmp_path, images):
    graph = graphs.Graph()
    x = graph.silu(graph.conv(graph.input("x", [1, 3, 8, 8]), 3, 8))
    path = graph.save(tmp_path / "m.onnx", [graph.conv(x, 8, 4, 8, pads=[0] * 4, name="last")])
    assert plan_for(path, precision="int8", calibration=images)[0].fp16_nodes == ("last",)


def test_named_layers_stay_fp16(detector, calibrated, tmp_path):
    cache = write_cache(tmp_path / "cache", calibrated[0].scales)
    settings = {"precision": "int8", "calibration": cache, "folder": tmp_path}
    plan, _ = plan_for(detector, fp16_layers=("stem", "down[01]"), **settings)
    assert set(plan.fp16_nodes) == {*calibrated[0].fp16_nodes, "stem", "down0", "down1"}
    assert (plan.inputs[0].dtype, plan.inputs[0].scale) == ("float16", None)
    assert plan.traffic_bytes > calibrated[0].traffic_bytes
    with pytest.raises(ModelError, match=r"no node matches 'steem'.*'stem'"):
        plan_for(detector, fp16_layers=("steem",), **settings)
    with pytest.raises(ModelError, match="No layer is left for INT8"):
        plan_for(detector, fp16_layers=("*",), **settings)


def test_a_cache_is_taken_as_it_is_where_it_obeys_the_rules(detector, calibrated, tmp_path):
    cache = write_cache(tmp_path / "cache", calibrated[0].scales | {"of another graph": 1.0})
    plan, _ = plan_for(detector, precision="int8", calibration=cache, folder=tmp_path)
    assert plan.scales == pytest.approx(calibrated[0].scales)


def test_a_cache_from_another_network_is_refused(detector, calibrated, tmp_path):
    def plan(names):
        cache = write_cache(tmp_path / "cache", dict.fromkeys(names, 0.05))
        return plan_for(detector, precision="int8", calibration=cache, folder=tmp_path)

    own = list(calibrated[0].scales)
    other = [f"other/layer{number}" for number in range(40)]
    with pytest.raises(ModelError, match=r"another network.*40 of its 43 tensor names.*'other/layer0'"):
        plan(own[:3] + other)
    extra = other[: len(own) // 5]
    with pytest.raises(ModelError, match="another network"):  # a deeper model of the same family
        plan(own[:9] + extra + own[9:])
    plan(own + extra)  # the same model, before its head was cut off
    plan([f"(Unnamed Layer* {number}) [Constant]_output" for number in range(99)] + own)


def test_a_cache_that_shares_only_the_first_names_is_refused(shared_data, tmp_path):
    case = shared_data / "cases" / "foreign-calibration-cache"
    with pytest.raises(ModelError, match="40 of its 43"):
        plan_for(case / "model.onnx", precision="int8", calibration=case / "other.cache", folder=tmp_path)


def test_a_sparse_cache_is_completed(detector, calibrated, tmp_path):
    """Quantisers scale only the inputs of convolutions and residuals, and know nothing of shared scales."""
    plan, folder = calibrated
    read = [name for node in device_nodes(folder) if node.op_type in ("Conv", "Add") for name in node.input]
    read = [name for name in read if not name.startswith("constant")]
    sparse = {name: plan.scales.get(name, 0.03) * (1 + index / 200) for index, name in enumerate(read)}
    sigmoid = next(node.output[0] for node in device_nodes(folder) if node.op_type == "Sigmoid")
    cache = write_cache(tmp_path / "cache", sparse | {sigmoid: 0.25})
    assert plan_for(detector, "gpu", precision="int8", calibration=cache, folder=tmp_path)[0].scales[sigmoid] == 1 / 127
    plan, folder = plan_for(detector, precision="int8", calibration=cache, folder=tmp_path)
    assert (plan.fp16_nodes, plan.scales[sigmoid]) == (calibrated[0].fp16_nodes, SILU_FLOOR / 127)
    assert_scales_are_complete_and_shared(plan, folder)
    assert int8_error(plan, folder, noise(plan)) < 0.15


def test_layers_that_a_cache_leaves_out_stay_fp16_and_are_named(detector, tmp_path):
    cache = write_cache(tmp_path / "cache", {"images": 0.01, "stem_out": 0.05})
    plan, _ = plan_for(detector, precision="int8", calibration=cache, folder=tmp_path)
    assert "stem" not in plan.fp16_nodes and "down0" in plan.fp16_nodes
    assert "have no scale there and stay FP16" in plan.rewrites[-1]
    with pytest.raises(ModelError, match="cover no convolution"):
        plan_for(detector, precision="int8", calibration=write_cache(cache, {"images": 0.01}), folder=tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cache_is_read_however_it_was_saved(tmp_path, encoding):
    text = (
        "\r\nTRT-100300-EntropyCalibration2 \r\nonnx::Conv_1: 3C00F9F4\r\n\r\n größe 1:3f000000 \r\na: 0\r\nb: 7f800000"
    )
    (tmp_path / "cache").write_bytes(text.encode(encoding))
    assert read_scale_cache(tmp_path / "cache") == pytest.approx({"onnx::Conv_1": 0.00787209, "größe 1": 0.5})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "does not start with TRT-"),
        (b"\xff\xd8\xff\xe0", "not a calibration cache"),
        (b"TRT-8600-EntropyCalibration2\na: 3c00f9f4\nb: 3c00", "line 3"),
        (b"TRT-8600-EntropyCalibration2\na: 3c00f9f4\na: 3d00f9f4", "two different scales"),
    ],
)
def test_a_damaged_cache_is_refused(tmp_path, content, message):
    (tmp_path / "cache").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        read_scale_cache(tmp_path / "cache")


def test_calibration_that_cannot_work_is_refused(tmp_path, images):
    path, folder = graphs.classifier(tmp_path / "m.onnx"), tmp_path / "set"
    for calibration, message in (
        (None, "INT8 needs scales"),
        (folder, "does not exist"),
        (tmp_path, "holds no images"),
    ):
        with pytest.raises(ModelError, match=message):
            plan_for(path, precision="int8", calibration=calibration)
    (graphs.pictures(folder, 1) / "broken.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(ModelError, match=r"broken\.jpg cannot be read"):
        plan_for(path, precision="int8", calibration=folder)
    with pytest.raises(ModelError, match="takes no images"):
        plan_for(path, precision="int8", calibration=images, task="raw")
    assert plan_for(path, "cpu", precision="int8")[0].scales == {}


def test_images_are_found_in_subfolders_and_in_any_case(tmp_path):
    (tmp_path / "day 1").mkdir()
    (tmp_path / ".thumbnails").mkdir()
    for name in ("day 1/A.JPG", "b.png", "._b.png", "labels.txt", ".thumbnails/c.png"):
        (tmp_path / name).touch()
    assert image_files(tmp_path) == [tmp_path / "b.png", tmp_path / "day 1" / "A.JPG"]


def pair(graph, x, step, zero=None, **options):
    zero = np.zeros(np.shape(step), np.int8) if zero is None else zero
    return graph.add("DequantizeLinear", graph.add("QuantizeLinear", x, step, zero, **options), step, zero, **options)


def test_a_qat_models_scales_are_lifted_out(tmp_path):
    graph = graphs.Graph()

    def layer(x, before, after, step, name):
        weight = graph.random.normal(0, 0.2, (after, before, 3, 3))
        rounded = pair(graph, weight, np.abs(weight).max((1, 2, 3)) / 127, axis=0)
        return graph.add("Conv", pair(graph, x, step), rounded, name=name)

    x = layer(graph.input("x", [1, 3, 7, 7]), 3, 8, 2**-7, "first")
    x = graph.add("BatchNormalization", x, *(graph.random.uniform(0.5, 1, 8) for _ in range(4)))
    x = graph.add("Relu", layer(activation := graph.silu(x), 8, 8, 2**-6, "second"), name="relu")
    path = graph.save(tmp_path / "m.onnx", [layer(x, 8, 4, 2**-5, "last")])

    plan, folder = plan_for(path, precision="int8")
    assert device_ops(folder) == ["Conv", "Sigmoid", "Mul", "Conv", "Relu", "Conv"]
    assert [plan.scales[name] for name in ("x", "second_out", "relu_out")] == [2**-7, 2**-5, 2**-5]
    assert plan.scales[activation] == SILU_FLOOR / 127, "its input shares the scale, and 2**-6 would clip that at -2"
    assert plan.fp16_nodes == ("last",)
    feeds = noise(plan)
    np.testing.assert_allclose(
        run_plan(plan, folder, feeds)["last_out"], graphs.run(path, feeds)["last_out"], atol=0.04
    )
    assert plan_for(path)[0].scales == {}


@pytest.mark.parametrize(("ceiling", "op"), [(4.0, "Relu"), (6.0, "Clip")])
def test_a_relu_that_a_quantiser_folded_into_the_range_comes_back(tmp_path, ceiling, op):
    graph = graphs.Graph()
    weight = graph.add("DequantizeLinear", graph.random.integers(-127, 128, (8, 5, 1, 1), np.int8), 0.01, np.int8(0))
    bias = graph.add("DequantizeLinear", np.arange(-4, 4, dtype=np.int32), 0.1)
    x = graph.add("Conv", pair(graph, graph.input("x", [1, 5, 6, 6]), 0.01, np.uint8(55)), weight, bias)
    path = graph.save(tmp_path / "m.onnx", [result := pair(graph, x, ceiling / 255, np.uint8(0))])
    plan, folder = plan_for(path, precision="int8")
    assert device_ops(folder) == ["Conv", op]
    assert plan.scales == pytest.approx({"x": 2 / 127, x: ceiling / 127, result: ceiling / 127})
    feeds = noise(plan)
    np.testing.assert_allclose(run_plan(plan, folder, feeds)[result], graphs.run(path, feeds)[result], atol=0.03)
