import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from engines.cpu.session import open_session
from tests.drivers.python.standin_rounding import round_like_dla
from tests.engines.dla.loadables import onnx_model

SHAPE = (1, 2, 4, 4)
X = np.random.default_rng(0).uniform(-3, 3, SHAPE).astype(np.float32)
WEIGHTS = np.array([[1.0003, 0.3001], [0.01, -0.00377]], np.float32)
SCALES = {"x": 0.031, "c": 0.02, "s": 0.0079, "y": 0.017}  # "c" saturates
CONV = make_node("Conv", ["x", "w"], ["c"], name="conv")
SILU = [CONV, make_node("Sigmoid", ["c"], ["s"]), make_node("Mul", ["c", "s"], ["y"])]


def run(nodes, **rounding):
    model = round_like_dla(onnx_model(nodes, {"x": SHAPE}, {"y": SHAPE}, {"w": WEIGHTS[..., None, None]}), **rounding)
    onnx.checker.check_model(model)
    return open_session(model.SerializeToString()).run(None, {"x": X})[0]


def half(values):
    return values.astype(np.float16).astype(np.float32)


def int8(values, scale):
    return np.clip(np.rint(values / np.float32(scale)), -128, 127) * np.float32(scale)


def conv(values, weights):
    return np.einsum("oi,nihw->nohw", weights, values)


def int8_conv():
    return conv(int8(X, SCALES["x"]), np.stack([int8(row, abs(row).max() / 127) for row in WEIGHTS]))


def sigmoid(values):
    return half(1 / (1 + np.exp(-values)))


def int8_product(c):
    return int8(int8(c, SCALES["c"]) * sigmoid(c), SCALES["y"])


def test_fp16_rounds_weights_and_every_activation():
    c = half(conv(half(X), half(WEIGHTS)))
    assert np.array_equal(run(SILU, precision="fp16", scales=SCALES), half(c * sigmoid(c)))


def test_int8_has_a_scale_for_each_tensor_and_each_channel_of_weights():
    expected = int8_product(int8(int8_conv(), SCALES["c"]))
    assert run(SILU, precision="int8", scales=SCALES) == pytest.approx(expected, abs=1e-6)


def test_a_node_held_in_fp16_is_rounded_to_int8_only_by_its_readers():
    expected = int8_product(half(conv(X, half(WEIGHTS))))
    assert run(SILU, precision="int8", scales=SCALES, fp16_nodes={"conv"}) == pytest.approx(expected, abs=1e-6)


def test_a_sigmoid_that_gates_another_tensor_is_rounded_to_its_scale():
    gate = int8(sigmoid(int8(int8_conv(), SCALES["c"])), SCALES["s"])
    result = run([*SILU[:2], make_node("Mul", ["x", "s"], ["y"])], precision="int8", scales=SCALES)
    assert result == pytest.approx(int8(int8(X, SCALES["x"]) * gate, SCALES["y"]), abs=1e-6)


def test_a_tensor_without_a_scale_is_fp16():
    c = int8(int8_conv(), SCALES["c"])
    scales = {name: scale for name, scale in SCALES.items() if name != "y"}
    assert np.array_equal(run(SILU, precision="int8", scales=scales), half(c * sigmoid(c)))


def test_a_convolution_and_its_relu_round_once():
    result = run([CONV, make_node("Relu", ["c"], ["y"])], precision="int8", scales=SCALES)
    assert result == pytest.approx(int8(np.maximum(int8_conv(), 0), SCALES["y"]), abs=1e-6)
