"""What the DLA compiler accepts on Orin. Written from NVIDIA's documentation, apart from the product's own rules."""

import copy
import math
import os
import signal

import numpy as np

from ._common import IS_8, IS_11, BuilderFlag, DataType, DeviceType, TensorFormat, dla_cores, numpy_name

ELEMENTWISE = {"Add", "Sub", "Mul", "Max", "Sum"} | (set() if IS_8 else {"Div", "Pow"})
UNLIMITED = {"Relu", "Sigmoid", "Tanh", "LeakyRelu", "Abs", "BatchNormalization"} | (
    set() if IS_8 else {"Sin", "Cos", "GlobalMaxPool"}
)
NEAREST_MODES = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}
BUILD_FAULTS = {
    "split": "Error Code 2: Internal Error (Safety certified DLA should only have one graph for the whole network.)",
    "error": "Error Code 10: Internal Error (Could not find any implementation for node {ForeignNode[first...last]}.)",
}


def _within(values, low, high):
    return all(low <= value <= high for value in values)


def refusal_message(layer):
    """As users have reported it: NVIDIA-AI-IOT/cuDLA-samples issue 19 for version 8, and on JetPack 6 for 10.3."""
    if IS_8:
        return f"DLA Standalone is enabled but layer: '{layer.name}' is not supported on DLA."
    if layer._node is None:
        return f"layer '{layer.name}' is not supported on DLA"
    return f"Layer '{layer.name}' is not supported on DLA but GPU fallback is not enabled."


def refusal(layer, network):
    """Why the layer cannot run on the DLA, or None."""
    from onnx.helper import get_attribute_value

    node = layer._node
    rejected = [name.strip() for name in os.environ.get("STANDIN_DLA_REJECT", "").split(",")]
    if (node.name and node.name in rejected) or node.op_type in rejected:
        return "The DLA compiler refuses this layer."
    shapes = [network._tensors[name].shape for name in (*node.input, *node.output) if name in network._tensors]
    is_matrix = node.op_type in ("Gemm", "MatMul")
    if not all((len(shape) == 4 or is_matrix) and _within(shape, 1, 8192) for shape in shapes):
        return "DLA takes only four static dimensions of at most 8192."
    types = ("HALF", "INT8") if IS_11 else ("FLOAT", "HALF", "INT8")  # strong typing lowers nothing
    if any(tensor.dtype.name not in types for tensor in _activations(layer, network)):
        return "DLA only supports FP16 and Int8 precision type."
    attributes = {item.name: get_attribute_value(item) for item in node.attribute}
    attributes = {name: value.decode() if isinstance(value, bytes) else value for name, value in attributes.items()}
    constants = [network._constants.get(name) for name in node.input] + [None] * 4
    if node.op_type in UNLIMITED or _fits(node.op_type, attributes.get, constants, shapes):
        return None
    return f"DLA does not support {node.op_type} with these parameters."


def _fits(op, attribute, constants, shapes):
    strides, pads, dilations = attribute("strides", [1, 1]), attribute("pads", [0] * 4), attribute("dilations", [1, 1])
    if op in ("Conv", "ConvTranspose"):
        if constants[1] is None:
            return False
        kernel = constants[1].shape[2:]
        if op == "ConvTranspose":
            plain = not any(pads) and attribute("group", 1) == 1 and dilations == [1, 1]
            return plain and _within([*kernel, *strides], 1, 32)
        reach = [(side - 1) * dilation + 1 for side, dilation in zip(kernel, dilations, strict=True)]
        padded = all(pad < min(side, 32) for pad, side in zip(pads, reach * 2, strict=True))
        return padded and _within([*kernel, *dilations], 1, 32) and _within(strides, 1, 8)
    if op in ("MaxPool", "AveragePool"):
        window = _within(attribute("kernel_shape"), 1, 8) and dilations == [1, 1]
        return window and _within(strides, 1, 16) and _within(pads, 0, 7)
    if op in ELEMENTWISE:
        batch, channels = shapes[-1][:2]
        return all(shape in (shapes[-1], (batch, channels, 1, 1), (batch, 1, 1, 1)) for shape in shapes)
    if op in ("Gemm", "MatMul", "PRelu"):
        return constants[1] is not None
    if op == "Clip":
        low = attribute("min", -math.inf) if constants[1] is None else constants[1]
        high = attribute("max", math.inf) if constants[2] is None else constants[2]
        return low == 0 and 1 <= high <= 127
    if op == "LRN":
        return attribute("size") in (3, 5, 7, 9)
    if op == "Concat":
        return attribute("axis") in (1, -3) and len(shapes) > 2
    if op in ("Slice", "Split"):
        return shapes[0][0] == shapes[-1][0] and (constants[4] is None or (constants[4] == 1).all())
    if op == "Softmax":
        axis = attribute("axis", -1) % 4
        return axis > 0 and (shapes[0][axis] <= 1024 or math.prod(shapes[0][1:]) == shapes[0][axis])
    if op in ("Reshape", "Transpose"):
        return shapes[0][0] == shapes[-1][0] and (op == "Reshape" or attribute("perm", [3])[0] == 0)
    if op == "ReduceMax":
        return not IS_8 and shapes[0][0] == shapes[-1][0]
    return op in ("Resize", "Upsample") and _resize_fits(op, attribute, constants, shapes)


def _resize_fits(op, attribute, constants, shapes):
    factors = np.divide(shapes[-1], shapes[0])
    has_sizes = constants[3] is not None and constants[3].size > 0
    if has_sizes or (factors[:2] != 1).any() or (factors % 1).any():
        return False
    is_old = op == "Upsample" or constants[2] is None  # before opset 11 there was one mode
    coordinates = "asymmetric" if is_old else attribute("coordinate_transformation_mode", "half_pixel")
    if attribute("mode", "nearest") == "nearest":
        rounding = "floor" if is_old else attribute("nearest_mode", "round_prefer_floor")
        return _within(factors, 1, 32) and (coordinates, rounding) in NEAREST_MODES
    return attribute("mode") == "linear" and coordinates == "half_pixel" and _within(factors, 1, 4)


def check_settings(config):
    """Raises ValueError, as do the functions below."""
    if config.default_device_type is not DeviceType.DLA or not 0 <= config.DLA_core < dla_cores():
        raise ValueError("DLA_STANDALONE needs the DLA as the default device, and a core that exists.")
    if BuilderFlag.GPU_FALLBACK in config._flags or BuilderFlag.DIRECT_IO not in config._flags:
        raise ValueError("DLA_STANDALONE needs DIRECT_IO, and cannot have GPU_FALLBACK.")
    if not IS_11 and not config._flags & {BuilderFlag.FP16, BuilderFlag.INT8}:
        raise ValueError("The DLA needs FP16 or INT8.")


def compile_loadable(network, config):
    from standin_loadable import write_loadable

    flags, layers = {flag.name for flag in config._flags}, network._layers
    is_int8 = "INT8" in flags
    scales = {name: tensor._scale for name, tensor in network._tensors.items() if tensor._scale and is_int8}
    obeyed = "OBEY_PRECISION_CONSTRAINTS" in flags
    fp16_nodes = [layer.name for layer in layers if obeyed and layer.precision is DataType.HALF]
    _inject_fault(layers, fp16_nodes)
    int8_layers = [
        layer
        for layer in layers
        if layer.name not in fp16_nodes and all(tensor.name in scales for tensor in _activations(layer, network))
    ]
    if is_int8 and len(int8_layers) < len(layers) and "FP16" not in flags:
        raise ValueError("Some layers have no INT8 scales, and FP16 is off.")
    for layer in int8_layers:
        _check_shared_scales(layer, network)
    for tensor in network._inputs:
        if _format(tensor) == "DLA_HWC4":
            _check_image_input(tensor, [layer for layer in layers if tensor in layer._inputs], int8_layers)
    inputs, outputs = (
        [(tensor.name, tensor.shape, numpy_name(tensor.dtype), _format(tensor)) for tensor in tensors]
        for tensors in (network._inputs, network._outputs)
    )
    graph, precision = _in_fp32(network._model).SerializeToString(), "int8" if is_int8 else "fp16"
    return write_loadable(graph, inputs, outputs, precision=precision, scales=scales, fp16_nodes=fp16_nodes)


def _inject_fault(layers, fp16_nodes):
    """`split` and `error` fail in the words above, `crash` as in TensorRT issue 2190, and `mixed` is an `error` in
    those INT8 builds that hold more than convolutions in FP16."""
    fault, _, node = os.environ.get("STANDIN_DLA_BUILD_FAULT", "").partition(":")
    if not fault or (node and node not in [layer.name for layer in layers]):
        return
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if fault != "mixed":
        raise ValueError(BUILD_FAULTS[fault])
    if any(layer.name in fp16_nodes and layer._node.op_type != "Conv" for layer in layers):
        raise ValueError(BUILD_FAULTS["error"])


def _in_fp32(model):
    """The stand-in DLA takes an FP32 graph, and rounds by itself."""
    from onnx import TensorProto, numpy_helper

    model = copy.deepcopy(model)
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for value in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT16:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    return model


def _activations(layer, network):
    return [tensor for tensor in layer._inputs + layer._outputs if tensor.name in network._tensors]


def _format(tensor):
    names = [form.name for form in TensorFormat if tensor.allowed_formats == 1 << int(form)]
    if not names:
        raise ValueError(f"{tensor.name} must allow exactly one format.")
    return names[0]


def _check_shared_scales(layer, network):
    op, sharing = layer._node.op_type, _activations(layer, network)
    if op in ELEMENTWISE:
        sharing = sharing[:-1]
    elif op not in ("MaxPool", "AveragePool", "Concat"):
        return
    if not all(math.isclose(tensor._scale, sharing[0]._scale, rel_tol=1e-5) for tensor in sharing):
        raise ValueError(f"{layer.name}: in INT8, {', '.join(tensor.name for tensor in sharing)} must share one scale.")


def _check_image_input(tensor, consumers, int8_layers):
    for layer in consumers:
        if layer._node.op_type != "Conv" or (layer in int8_layers) != (tensor.dtype is DataType.INT8):
            raise ValueError(f"{tensor.name}: DLA_HWC4 must feed convolutions of its own precision.")
