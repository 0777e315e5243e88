"""A network's image input: brought to one form, and what the first layers tell of the values that it expects."""

from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from engines.core.errors import ModelError
from engines.core.tensors import Array
from engines.graph.batching import batch_axes
from engines.graph.network import Network, Node, Runner, probe_inputs, unused_name

_PLANES, _CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)  # which of N, C, H and W each axis is
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_REARRANGING = ("Slice", "Concat", "Pad", "SpaceToDepth", "Reshape", "Transpose")
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class ImagePlanes:
    network: Network  # takes FP32 of 1 x C x H x W, under the input's own name
    channels_last: bool  # in the file
    gain: float  # the network's own first step is input * gain + shift, on average over the channels
    shift: float


def input_fault(network: Network) -> str | None:
    shape, dtype = network.shapes[network.inputs[0]], network.dtypes[network.inputs[0]]
    if len(network.inputs) != 1:
        return f"it has {len(network.inputs)} inputs, and needs one"
    if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3} or dtype not in (np.float32, np.uint8):
        return (
            f"its input is {dtype} {'x'.join(map(str, shape))}, "
            "and needs to be float or uint8, as NxCxHxW or NxHxWxC with 1 or 3 channels"
        )
    return None


def as_planes(original: Network) -> ImagePlanes:
    """Casts and transpositions at the start are taken out, and added only where the network really needs them."""
    network = original.copy()
    network.nodes = [replace(node, inputs=list(node.inputs), outputs=list(node.outputs)) for node in network.nodes]
    name = network.inputs[0]
    if network.shapes[name][0] > 1:
        _take_one_image(network, original)
    channels_last = network.shapes[name][1] not in (1, 3)
    axes: tuple[int, ...] = _CHANNELS_LAST if channels_last else _PLANES
    shape = tuple(network.shapes[name][axes.index(axis)] for axis in _PLANES)
    consumers, start, end = network.consumers(), list[Node](), name  # `end` is as far as `start` has been rebuilt
    gain, shift = np.ones(1), np.zeros(1)
    while len(consumers[end]) == 1 and not {end, *consumers[end][0].outputs} & set(network.outputs):
        node = consumers[end][0]
        if node.op == "Transpose":
            axes = tuple(axes[axis] for axis in node.get("perm", (3, 2, 1, 0)))
        elif (operand := _operand_in_planes(network, node, end, axes)) is not None:
            gain, shift = _applied(node.op, gain, shift, operand)
            hint = f"{node.name}_operand"
            constant = network.new_constant(hint, operand) if axes != _PLANES else (set(node.inputs) - {end}).pop()
            start.append(replace(node, inputs=[start[-1].outputs[0] if start else name, constant]))
        elif not (node.op == "Cast" and node.get("to") == TensorProto.FLOAT):
            break
        network.nodes.remove(node)
        end = node.outputs[0]

    wanted_shape, wanted_type = network.shapes[end], network.dtypes[end]
    for tensor in (name, *(node.outputs[0] for node in start)):
        network.shapes[tensor], network.dtypes[tensor] = shape, _FLOAT
    for op, needed, attributes in (
        ("Transpose", axes != _PLANES, {"perm": axes}),
        ("Cast", wanted_type != _FLOAT, {"to": TensorProto.UINT8}),
    ):
        if needed:
            source = start[-1].outputs[0] if start else name
            hint = unused_name(f"input/{op}", {node.name for node in network.nodes})
            start.append(network.new_node(hint, op, [source], wanted_shape, **attributes))
    source = start[-1].outputs[0] if start else name
    network.dtypes[source] = wanted_type
    for node in network.nodes:
        node.inputs = [source if read == end else read for read in node.inputs]
    network.nodes = start + network.nodes
    return ImagePlanes(network, channels_last, float(gain.mean()), float(shift.mean()))


def _operand_in_planes(network: Network, node: Node, source: str, axes: tuple[int, ...]) -> Array | None:
    """The constant of a step that is linear in the source and keeps its shape."""
    if node.op not in _ARITHMETIC or network.variables(node) != [source] or network.dtypes[source] != _FLOAT:
        return None
    constant_first = node.inputs[0] != source
    values = network.constants[node.inputs[0 if constant_first else 1]]
    if network.shapes[node.outputs[0]] != network.shapes[source] or (constant_first and node.op in ("Sub", "Div")):
        return None
    values = values.reshape((1,) * (4 - values.ndim) + values.shape).transpose([axes.index(axis) for axis in _PLANES])
    return values if values.size <= 3 else None


def _applied(op: str, gain: Array, shift: Array, operand: Array) -> tuple[Array, Array]:
    if op in ("Mul", "Div"):
        factor = operand if op == "Mul" else 1 / operand
        return gain * factor, shift * factor
    return gain, shift + operand if op == "Add" else shift - operand


def largest_first_filter(network: Network) -> float | None:
    """The greatest length of a filter of the convolution that reads the pixels, if one does."""
    consumers, name = network.consumers(), network.inputs[0]
    while consumers[name] and consumers[name][0].op in _REARRANGING:
        name = consumers[name][0].outputs[0]
    if not consumers[name] or consumers[name][0].op != "Conv":
        return None
    weights, after = network.operand(consumers[name][0], 1), consumers[consumers[name][0].outputs[0]]
    if weights is None or any("Norm" in node.op for node in after):  # a normalisation hides their size
        return None
    return float(np.linalg.norm(weights.reshape(len(weights), -1), axis=1).max())


def _take_one_image(network: Network, original: Network) -> None:
    """Divides the batch out of every shape, and checks on a probe that an image's outputs stay the same."""
    batch = network.shapes[network.inputs[0]][0]
    for name, axis in batch_axes(original, batch).items():
        shape = network.shapes[name]
        network.shapes[name] = (*shape[:axis], shape[axis] // batch, *shape[axis + 1 :])
    for node in network.nodes:
        shape = network.shapes.get(node.outputs[0], ())
        for index, name in enumerate(node.inputs):
            values = network.constants.get(name)
            if values is None or not shape:
                continue
            if (node.op, index) in (("Reshape", 1), ("Expand", 1), ("Resize", 3)):
                node.inputs[index] = network.new_constant(name, shape, np.int64)
            elif node.op in (*_ARITHMETIC, "Concat", "Pow") and values.ndim == len(shape) and len(values) == batch:
                node.inputs[index] = network.new_constant(name, values[:1], values.dtype)
    feeds = probe_inputs(original)
    expected = Runner(original)(feeds)
    try:
        found = Runner(network)({name: values[:1] for name, values in feeds.items()})
    except ModelError:
        found = {}
    for name, values in expected.items():
        first, ours = values[: len(values) // batch], found.get(name, np.empty(0))
        if ours.shape != first.shape or not np.allclose(ours, first, 1e-3, 1e-4 * np.abs(first).max(initial=1)):
            raise ModelError(
                f"The model takes a fixed batch of {batch} and does not run with one image. "
                "Export it with a batch of 1, or a dynamic one."
            )
