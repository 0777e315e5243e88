"""Rewrites the operands of which TensorRT's parser would make Constant layers, since a loadable can hold none.

Batch normalisation is the one way to give the DLA a scale and a shift: its constants stay weights.
"""

import numpy as np

from engines.core.tensors import Array
from engines.graph.network import Network, Node


def scale_node(network: Network, hint: str, source: str, scale: Array | float, shift: Array | float) -> Node:
    """source * scale + shift, with one value in all or one a channel."""
    shape = network.shapes[source]
    operands = {"scale": scale, "shift": shift, "mean": 0, "variance": 1}
    names = [network.new_constant(f"{hint}_{key}", np.broadcast_to(value, shape[1])) for key, value in operands.items()]
    return network.new_node(hint, "BatchNormalization", [source, *names], shape, epsilon=0.0)


def arithmetic_as_scale(network: Network, node: Node) -> str | None:
    """A sum, difference, product or quotient of a tensor and a constant."""
    values = _channel_values(network, node)
    if values is None:
        return None
    constant_first = node.inputs[0] in network.constants
    if node.op == "Div" and (constant_first or not values.all()):
        return None
    scale: Array | float
    shift: Array | float
    if node.op in ("Mul", "Div"):
        scale, shift = values if node.op == "Mul" else 1 / values, 0
    elif node.op == "Sub":
        scale, shift = (-1, values) if constant_first else (1, -values)
    else:
        scale, shift = 1, values
    network.substitute(node, [scale_node(network, node.name, network.variables(node)[0], scale, shift)])
    return f"The {node.op} {node.name} with a constant became a scale and a shift."


def prelu_as_scales(network: Network, node: Node) -> str | None:
    """PRelu(x) is slope * x + (1 - slope) * Relu(x)."""
    source, slopes = node.inputs[0], _channel_values(network, node)
    if slopes is None or source in network.constants:
        return None
    shape = network.shapes[source]
    if (slopes == slopes[0]).all():
        network.substitute(node, [network.new_node(node.name, "LeakyRelu", [source], shape, alpha=float(slopes[0]))])
        return f"The PRelu {node.name} became a LeakyRelu."
    relu = network.new_node(f"{node.name}/Relu", "Relu", [source], shape)
    positive = scale_node(network, f"{node.name}/positive", relu.outputs[0], 1 - slopes, 0)
    linear = scale_node(network, f"{node.name}/linear", source, slopes, 0)
    total = network.new_node(node.name, "Add", [*linear.outputs, *positive.outputs], shape)
    network.substitute(node, [relu, positive, linear, total])
    return f"The PRelu {node.name} became a Relu and two scales."


def narrow_slice_bounds(network: Network, node: Node) -> None:
    """From TensorRT 10 on, only INT32 bounds are read as they are. These are also complete and within the tensor."""
    shape = network.shapes[node.inputs[0]]
    starts, ends, axes, steps = (network.operand(node, index) for index in range(1, 5))
    if starts is None or ends is None or network.variables(node) != node.inputs[:1]:
        return
    if steps is not None and (steps != 1).any():
        return
    spans = [range(side) for side in shape]
    for axis, start, end in zip(range(len(starts)) if axes is None else axes, starts, ends, strict=True):
        spans[axis] = spans[axis][start:end]
    bounds = {
        "starts": [span.start for span in spans],
        "ends": [span.stop for span in spans],
        "axes": range(len(shape)),
        "steps": [1] * len(shape),
    }
    node.inputs[1:] = [network.new_constant(f"{node.name}_{key}", values, np.int32) for key, values in bounds.items()]


def _channel_values(network: Network, node: Node) -> Array | None:
    """The constant of a node with two operands, if it is the same all over each channel of the other."""
    variables = network.variables(node)
    if len(node.inputs) != 2 or len(variables) != 1:
        return None
    shape = network.shapes[variables[0]]
    if network.shapes.get(node.outputs[0]) != shape:
        return None
    values = np.broadcast_to(network.constants[next(name for name in node.inputs if name not in variables)], shape)
    first = values[:1, :, :1, :1]
    return first.ravel().astype(np.float64) if (values == first).all() else None
