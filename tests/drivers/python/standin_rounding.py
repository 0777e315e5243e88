"""Rewrites an FP32 graph so that it rounds where a DLA would. A model of the hardware, not a copy of it.

A node runs in INT8 when every tensor that it reads and writes has a scale and nothing holds it in FP16. It then reads
and writes multiples of those scales, and its weights have a scale for each output channel. Any other node has FP16
weights and results. Sums are FP32 in both, and a convolution followed only by a ReLU is rounded once, after the ReLU.

A SiLU's sigmoid is not rounded to its scale. NVIDIA's YOLOv5 (cuDLA-samples, qat2ptq.cache) gives its first sigmoids
scales of a quarter, and loses 0.3 points of mAP on a real DLA. With four steps from 0 to 1 it would lose far more.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ALWAYS_FP16 = {"Sigmoid", "Tanh", "LRN", "Softmax"}
WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
EXACT = {"Concat", "Identity", "MaxPool", "Relu", "Reshape", "Slice", "Split", "Transpose"}  # FP16 in, FP16 out
FP16_MAX = 65504.0


def round_like_dla(model, *, precision, scales=None, fp16_nodes=()):
    """A new ModelProto with the same FP32 inputs and outputs. `precision` is "fp16" or "int8"."""
    if any(opset.domain in ("", "ai.onnx") and opset.version < 10 for opset in model.opset_import):
        model = onnx.version_converter.convert_version(model, 11)  # for QuantizeLinear
    model = onnx.shape_inference.infer_shapes(model)
    model.ir_version = max(model.ir_version, 4)  # from which an initializer need not be an input
    _Rewrite(model.graph, (scales or {}) if precision == "int8" else {}, set(fp16_nodes)).apply()
    return model


class _Rewrite:
    def __init__(self, graph, scales, fp16_nodes):
        self.graph, self.scales, self.fp16_nodes = graph, scales, fp16_nodes
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.readers = defaultdict(list)
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t
            for name in node.input:
                self.readers[name].append(node)
        self.activations = {
            value.name
            for value in (*graph.input, *graph.value_info, *graph.output)
            if value.type.tensor_type.elem_type == TensorProto.FLOAT and value.name not in self.constants
        }
        self.outputs = {value.name for value in graph.output}
        self.sigmoids = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Sigmoid"}
        self.nodes = []
        self.forms = {}  # (tensor, "fp16" or "int8"): the name under which it has been rounded so
        self.added = 0

    def apply(self):
        for value in self.graph.input:
            if value.name in self.activations and value.name not in self.scales:
                self.forms[value.name, "fp16"] = self.to_fp16(value.name, self.new_name())
        for original in self.graph.node:
            node = onnx.NodeProto()
            node.CopyFrom(original)
            self.rewrite(node)
        del self.graph.node[:]
        self.graph.node.extend(self.nodes)
        used = {name for node in self.nodes for name in node.input} | self.outputs
        for values, keep in (
            (self.graph.initializer, used),
            (self.graph.input, used | {value.name for value in self.graph.input} - set(self.constants)),
        ):
            for index in reversed(range(len(values))):
                if values[index].name not in keep:
                    del values[index]

    def rewrite(self, node):
        int8 = self.runs_in_int8(node)
        gates = [name for name in node.input if node.op_type == "Mul" and self.sigmoids.get(name) in node.input]
        for index, name in enumerate(node.input):
            if name in self.activations:
                node.input[index] = (
                    self.as_int8(name) if int8 and name not in gates else self.forms.get((name, "fp16"), name)
                )
            elif name in self.constants and self.constants[name].data_type == TensorProto.FLOAT:
                node.input[index] = self.rounded_constant(node, index, int8)
        self.nodes.append(node)
        for index, name in enumerate(node.output):
            if name not in self.activations:
                continue
            if self.fused_relu(node) is not None:
                self.forms[name, "int8"] = name
            elif int8:
                node.output[index] = self.new_name()
                self.forms[name, "int8"] = self.to_int8(node.output[index], name, self.scales[name])
            elif node.op_type not in EXACT or node.op_type == "Relu":
                node.output[index] = self.new_name()
                self.to_fp16(node.output[index], name)

    def fused_relu(self, node):
        readers = self.readers[node.output[0]]
        alone = len(readers) == 1 and node.output[0] not in self.outputs
        return readers[0] if node.op_type == "Conv" and alone and readers[0].op_type == "Relu" else None

    def runs_in_int8(self, node):
        if node.name in self.fp16_nodes or node.op_type in ALWAYS_FP16:
            return False
        written = (self.fused_relu(node) or node).output
        return all(
            name in self.scales or (name, "int8") in self.forms
            for name in (*node.input, *written)
            if name in self.activations
        )

    def rounded_constant(self, node, index, int8):
        name = node.input[index]
        if node.op_type in ("Resize", "Upsample"):
            return name
        values = numpy_helper.to_array(self.constants[name])
        if int8 and node.op_type in WEIGHTED and index == 1:
            transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
            channel = {"Conv": 0, "ConvTranspose": 1, "Gemm": 0 if transposed else 1}.get(node.op_type, values.ndim - 1)
            others = tuple(axis for axis in range(values.ndim) if axis != channel)
            step = np.maximum(np.abs(values).max(axis=others, keepdims=True), 1e-30) / 127
            return self.constant((np.rint(values / step) * step).astype(np.float32))
        return self.constant(np.clip(values, -FP16_MAX, FP16_MAX).astype(np.float16).astype(np.float32))

    def as_int8(self, name):
        if (name, "int8") not in self.forms:
            self.forms[name, "int8"] = self.to_int8(name, self.new_name(), self.scales[name])
        return self.forms[name, "int8"]

    def to_fp16(self, source, target):
        half = self.emit("Cast", [source], self.new_name(), to=TensorProto.FLOAT16)
        return self.emit("Cast", [half], target, to=TensorProto.FLOAT)

    def to_int8(self, source, target, scale):
        # Cast and Mul in place of DequantizeLinear, which ONNX Runtime would fuse into integer kernels of its own.
        step = self.constant(np.float32(scale))
        stored = self.emit("QuantizeLinear", [source, step, self.constant(np.int8(0))], self.new_name())
        whole = self.emit("Cast", [stored], self.new_name(), to=TensorProto.FLOAT)
        return self.emit("Mul", [whole, step], target)

    def emit(self, op, inputs, output, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [output], name=self.new_name(), **attributes))
        return output

    def constant(self, values):
        name = self.new_name()
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def new_name(self):
        self.added += 1
        return f"standin/{self.added}"
