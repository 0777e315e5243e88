"""From the file that a user brings to a static FP32 network with its constants folded."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
import onnxruntime  # noqa: F401 (a failure to load must not pass for a graph that cannot be run)
import onnxslim
from onnx import TensorProto, numpy_helper

from engines.core.errors import ModelError
from engines.core.plan import BuildConfig
from engines.graph.files import graphs_in, read_model, tensors_in
from engines.graph.network import Network, Runner, probe_inputs
from engines.graph.qdq import lift_scales

DETECTOR_SIDE = 640
CLASSIFIER_SIDE = 224
OLDEST_OPSET = 11  # from here on, Slice, Clip and Resize take the operands that the rules and rewrites read
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.DOUBLE)
NMS_PLUGINS = {"EfficientNMS_TRT", "BatchedNMS_TRT", "BatchedNMSDynamic_TRT"}  # only TensorRT runs them
SIZED_BY_DATA = {"NonMaxSuppression", "NonZero", "Unique", "Compress", *NMS_PLUGINS}


def load_network(build_config: BuildConfig) -> tuple[Network, dict[str, float]]:
    """The network, and the INT8 scales that were in it as Q/DQ nodes."""
    model = read_model(build_config.path)
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in [value for value in model.graph.input if value.name in weights]:
        model.graph.input.remove(value)
    pinned = _pin_inputs(model, build_config)
    advice = (
        f"Its input was set to {pinned}: set input_size to a size that it takes, such as a multiple of its stride."
        if pinned
        else "Export it again."
    )
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model)
        _make_fp32(model)
        network = _fold(_raise_opset(model))
        metadata, count = network.metadata, len(network.nodes)
        scales = lift_scales(network)
        if len(network.nodes) != count or scales:  # Q/DQ nodes stood between layers that can now be fused
            network = replace(_fold(network.to_model()), metadata=metadata)
    except Exception as error:  # ONNX, protobuf and onnxslim raise all kinds on a malformed graph
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"The graph in {build_config.path} is not valid ({cause}). {advice}") from error
    _complete_shapes(network)
    return network, scales


def _fold(model: onnx.ModelProto) -> Network:
    """Simplifies as far as the results stay the same, since onnxslim's fusions get a few graphs wrong."""
    # The file's own IR version may be newer than the ONNX Runtime that folds the constants.
    model.ir_version = max(7, onnx.helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True))
    _forget_shapes(model)
    for skipped in ([], ["graph_fusion"]):
        with suppress(Exception):  # a fault of the graph itself comes up again below
            network = _slim(model, skipped)
            if _computes_the_same(model, network):
                return network
    return _slim(model, ["graph_fusion", "dead_node_elimination", "subexpression_elimination", "weight_tying"])


def _slim(model: onnx.ModelProto, skipped: list[str]) -> Network:
    with _quiet():
        slim = onnxslim.slim(onnx.shape_inference.infer_shapes(model, data_prop=True), skip_optimizations=skipped)
    _forget_shapes(slim)
    network = Network.from_model(onnx.shape_inference.infer_shapes(slim, strict_mode=True, data_prop=True))
    known = {*network.inputs, *network.constants, *network.producers()}
    for name in (*(value.name for value in model.graph.output), *(name for n in network.nodes for name in n.reads)):
        if name not in known:
            raise ValueError(f"nothing computes {name}")
    network.metadata = {entry.key: entry.value for entry in model.metadata_props}
    network.name_nodes()
    return network


def _computes_the_same(model: onnx.ModelProto, network: Network) -> bool:
    original = Network.from_model(model)
    try:
        feeds = probe_inputs(original)
        expected = Runner(original)(feeds)
    except ModelError:
        return True  # nothing to hold it against: the operators may be ones that only TensorRT has
    for name, values in Runner(network)(feeds).items():
        ours, theirs = (
            np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0) for array in (values, expected[name])
        )
        if ours.shape != theirs.shape or not np.allclose(ours, theirs, 1e-3, 1e-5 * np.abs(theirs).max(initial=1)):
            return False
    return True


@contextmanager
def _quiet() -> Iterator[None]:
    """onnxslim sets up the root logger for itself, and warns of each thing that it leaves unfolded."""
    root = logging.getLogger()
    handlers, level, disabled = root.handlers[:], root.level, root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(disabled)
        root.handlers[:] = handlers
        root.setLevel(level)


def _forget_shapes(model: onnx.ModelProto) -> None:
    """Exporters leave symbolic and stale shapes behind, which inference would take for the truth."""
    del model.graph.value_info[:]
    inputs = {value.name for value in model.graph.input}
    for value in model.graph.output:
        if value.type.HasField("tensor_type") and value.name not in inputs:
            value.type.tensor_type.ClearField("shape")


def _pin_inputs(model: onnx.ModelProto, build_config: BuildConfig) -> str | None:
    """Makes every input static. Gives the image size where one had to be chosen."""
    pinned = None
    if not model.graph.input:
        raise ModelError(f"{build_config.path} has no input. Export it again.")
    for value in model.graph.input:
        if not value.type.tensor_type.HasField("shape"):
            raise ModelError(
                f"The input {value.name} of {build_config.path} has no shape. Export it with fixed shapes."
            )
        sides = value.type.tensor_type.shape.dim
        wanted = {0: 1}
        if len(sides) == 4:
            channels_last = sides[3].dim_value in (1, 3) and sides[1].dim_value <= 0
            spatial = (1, 2) if channels_last else (2, 3)
            fixed = [sides[axis].dim_value for axis in spatial]
            size = build_config.input_size or _default_size(model, build_config)
            if build_config.input_size and any(0 < side != asked for side, asked in zip(fixed, size, strict=True)):
                raise ModelError(
                    f"input_size is {size[0]}x{size[1]}, but {build_config.path} was exported for "
                    f"{fixed[0]}x{fixed[1]}. Remove input_size, or export the model at that size or with dynamic "
                    "shapes."
                )
            if min(fixed) <= 0:
                _check_stride(model, size)
                pinned = f"{size[0]}x{size[1]}"
            wanted |= {1: 3} | dict(zip(spatial, size, strict=True))
        for axis, side in enumerate(sides):
            if side.dim_value > 0:
                continue
            if axis not in wanted:
                raise ModelError(
                    f"Axis {axis} of the input {value.name} of {build_config.path} has no fixed size, and only a "
                    "batch or an image's sides can be chosen here. Export the model with fixed shapes."
                )
            side.dim_value = wanted[axis]
    return pinned


def _metadata_numbers(model: onnx.ModelProto, key: str) -> list[int]:
    text = next((entry.value for entry in model.metadata_props if entry.key == key), "")
    return [int(float(number)) for number in re.findall(r"[1-9][0-9]{0,3}(?:\.[0-9]*)?", text)]


def _default_size(model: onnx.ModelProto, build_config: BuildConfig) -> tuple[int, int]:
    if build_config.preprocess and build_config.preprocess.crop:
        return build_config.preprocess.crop, build_config.preprocess.crop
    if trained := _metadata_numbers(model, "imgsz"):
        return trained[0], trained[-1]
    flat = all(len(value.type.tensor_type.shape.dim) == 2 for value in model.graph.output)
    side = CLASSIFIER_SIDE if flat or build_config.task == "classify" else DETECTOR_SIDE
    return side, side


def _check_stride(model: onnx.ModelProto, size: tuple[int, int]) -> None:
    stride = max(_metadata_numbers(model, "stride"), default=1)
    if any(side % stride for side in size):
        height, width = (-(-side // stride) * stride for side in size)
        raise ModelError(
            f"The input size {size[0]}x{size[1]} is not a multiple of the model's stride, {stride}. "
            f"Set input_size = [{height}, {width}]."
        )


def _make_fp32(model: onnx.ModelProto) -> None:
    for tensor in tensors_in(model):
        if tensor.data_type in _OTHER_FLOATS:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for graph in graphs_in(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in _OTHER_FLOATS:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _OTHER_FLOATS:
                attribute.i = TensorProto.FLOAT


def _raise_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    if all(opset.version >= OLDEST_OPSET for opset in model.opset_import if opset.domain in ("", "ai.onnx")):
        return model
    model.ir_version = max(model.ir_version, 7)
    raised = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    onnx.helper.set_model_props(raised, {entry.key: entry.value for entry in model.metadata_props})
    # The converter leaves Resize with the new defaults, which sample other pixels than the old operators did.
    old_sampling = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    for node in raised.graph.node:
        if node.op_type == "Resize":
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(onnx.helper.make_attribute(k, v) for k, v in old_sampling.items() if k not in given)
    return raised


def _varying(network: Network) -> dict[str, str]:
    """The tensors whose size depends on the data, each with the operator that makes it so."""
    varying: dict[str, str] = {}
    for node in network.nodes:
        cause = node.op if node.op in SIZED_BY_DATA else next((varying[n] for n in node.reads if n in varying), None)
        if cause:
            varying.update((name, cause) for name in node.outputs if name not in network.shapes)
    return varying


def _complete_shapes(network: Network) -> None:
    """Measures, in one run, the shapes that inference could not tell."""
    varying = _varying(network)
    unknown = [name for name in network.producers() if name not in network.shapes and name not in varying]
    if unknown:
        for name, values in Runner(network.between(network.inputs, unknown))(probe_inputs(network)).items():
            if isinstance(values, np.ndarray):
                network.shapes[name], network.dtypes[name] = values.shape, values.dtype
    for name in (*network.inputs, *(name for name in network.outputs if name not in varying)):
        if name not in network.shapes or network.dtypes[name].kind not in "fiub" or not network.size(name):
            raise ModelError(f"{name} is not a tensor of numbers. Export the model with such inputs and outputs only.")


def require_fixed_outputs(network: Network) -> None:
    varying = _varying(network)
    for name in network.outputs:
        if name in varying:
            raise ModelError(
                f"The size of the output {name} depends on the data ({varying[name]}), and engines have fixed buffers. "
                "Export the model without that step; Abreast does a detector's NMS itself."
            )
