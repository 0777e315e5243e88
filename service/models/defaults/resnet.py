"""ResNet-18 as ONNX, from weights under torchvision's and timm's names. Needs no PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

INPUT_SIDE = 224
BATCH_NORM_EPSILON = 1e-5


def onnx_from_weights(weights: Mapping[str, NDArray[Any]], names: Sequence[str] | None) -> onnx.ModelProto:
    graph = _Graph(weights)
    x = graph.node("Relu", "relu", graph.convolution("conv1", "bn1", "images", stride=2))
    x = graph.node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage in range(1, 5):
        x = graph.block(f"layer{stage}.0", x, stride=1 if stage == 1 else 2)
        x = graph.block(f"layer{stage}.1", x, stride=1)
    x = graph.node("Flatten", "flatten", graph.node("GlobalAveragePool", "pool", x))
    classifier = [graph.constant(name, weights[name]) for name in ("fc.weight", "fc.bias")]
    graph.node("Gemm", "logits", x, *classifier, transB=1)

    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [1, 3, INPUT_SIDE, INPUT_SIDE])
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [1, len(weights["fc.bias"])])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "resnet18", [images], [logits], graph.constants),
        opset_imports=[helper.make_opsetid("", 13)],
        ir_version=7,  # onnx writes its newest by default, which TensorRT and ONNX Runtime may not know yet
        producer_name="abreast",
    )
    if names is not None:
        helper.set_model_props(model, {"names": str(dict(enumerate(names)))})
    return model


class _Graph:
    def __init__(self, weights: Mapping[str, NDArray[Any]]) -> None:
        self._weights = weights
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def node(self, op: str, name: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, name: str, value: NDArray[Any]) -> str:
        self.constants.append(numpy_helper.from_array(value.astype(np.float32), name))
        return name

    def convolution(self, name: str, norm: str, x: str, *, stride: int) -> str:
        """With the batch norm that follows it folded in."""
        gamma, beta, mean, variance = (
            self._weights[f"{norm}.{part}"].astype(np.float64)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gamma / np.sqrt(variance + BATCH_NORM_EPSILON)
        kernel = self._weights[f"{name}.weight"] * gain[:, None, None, None]
        inputs = x, self.constant(f"{name}.weight", kernel), self.constant(f"{name}.bias", beta - mean * gain)
        side = kernel.shape[-1]
        return self.node("Conv", name, *inputs, kernel_shape=[side] * 2, strides=[stride] * 2, pads=[side // 2] * 4)

    def block(self, name: str, x: str, *, stride: int) -> str:
        residual = self.convolution(f"{name}.conv1", f"{name}.bn1", x, stride=stride)
        residual = self.node("Relu", f"{name}.relu1", residual)
        residual = self.convolution(f"{name}.conv2", f"{name}.bn2", residual, stride=1)
        if stride > 1:
            x = self.convolution(f"{name}.downsample.0", f"{name}.downsample.1", x, stride=stride)
        return self.node("Relu", f"{name}.relu2", self.node("Add", f"{name}.add", residual, x))
