"""The self-test's small ONNX graphs, from "input" to "output"."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from engines.core.tensors import Array
from service.tools.doctor.selftest.cases import Convolution

SILU_INPUT = "sums"
SILU_RANGE = 90.0  # a sigmoid rounded to this scale would give 0.7 for 1, which no tolerance hides
SEGMENT_RANGES = {"passing": 1.5, "leaving": 2.5, "returning": 1.0, "joined": 2.0}


def convolution_graph(convolution: Convolution, random: np.random.Generator) -> onnx.ModelProto:
    batch, channels, height, width = convolution.input_shape
    side, count = min(3, height), convolution.output_channels
    constants: dict[str, Array] = {"weights": random.uniform(-1, 1, (count, channels, side, side)).astype(np.float32)}
    layers: list[tuple[str, list[str], str]] = []
    if convolution.then == "constants":  # the planner must keep each of them from becoming a Constant layer
        constants |= {name: random.uniform(0.5, 1.5, (count, 1, 1)).astype(np.float32) for name in ("mean", "std")}
        constants |= {"start": np.array([1]), "end": np.array([2**63 - 1]), "axis": np.array([2])}
        constants["last"] = random.uniform(-1, 1, (count, count, 1, 1)).astype(np.float32)
        layers = [
            ("Sub", ["features", "mean"], "centred"),
            ("Div", ["centred", "std"], "normalised"),
            ("HardSwish", ["normalised"], "active"),
            ("Slice", ["active", "start", "end", "axis"], "rows"),
            ("Conv", ["rows", "last"], "output"),
        ]
        height -= 1
    elif convolution.then == "SiLU":
        constants["weights"] *= 10  # to fill the range
        layers = [("Sigmoid", [SILU_INPUT], "gate"), ("Mul", [SILU_INPUT, "gate"], "output")]
    elif convolution.then == "two segments":  # the CPU computes the Softsign, and the features pass around it
        constants["weights"] /= 6  # within SEGMENT_RANGES
        constants["branch"] = random.uniform(-1, 1, (count, count, 1, 1)).astype(np.float32) / 3
        constants["last"] = random.uniform(-1, 1, (count, count, 5, 5)).astype(np.float32)
        layers = [
            ("Conv", ["passing", "branch"], "leaving"),
            ("Softsign", ["leaving"], "returning"),
            ("Add", ["passing", "returning"], "joined"),
            ("Conv", ["joined", "last"], "output"),
        ]
        height, width = height - 4, width - 4
    first = layers[0][1][0] if layers else "output"
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["input", "weights"], [first], "conv", pads=[side // 2] * 4),
            *(helper.make_node(op, inputs, [output], f"{output}/{op}") for op, inputs, output in layers),
        ],
        "convolution",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, convolution.input_shape)],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, (batch, count, height, width))],
        [numpy_helper.from_array(values, name) for name, values in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=7)
