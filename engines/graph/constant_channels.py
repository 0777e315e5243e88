"""Computes the constant inputs of a Concat on the DLA, since a loadable can hold constants only as weights."""

import math

import numpy as np

from engines.core.tensors import Array
from engines.graph.network import Network, Node

_MOST_TILE = 22  # square deconvolution kernels of 23 to 32 are reported to be turned off


def compute_constant_channels(network: Network, concat: Node) -> str | None:
    constants = [name for name in dict.fromkeys(concat.inputs) if name in network.constants]
    if concat.get("axis") not in (1, -3) or not constants:
        return None
    source, chain, computed = network.variables(concat)[0], [], {}
    for name in constants:
        values = network.constants[name]
        if not values.size:
            continue
        if not (values == values[:1]).all():
            return None
        flat = (values == values[:, :, :1, :1]).all()
        hint = f"{concat.name}/constant"
        nodes = [_fill(network, hint, source, values[0, :, 0, 0])] if flat else _paint(network, hint, source, values[0])
        if not nodes:
            return None
        chain += nodes
        computed[name] = nodes[-1].outputs[0]
    for node in chain:
        node.own_multiply_adds = 0
    concat.inputs = [computed.get(name, name) for name in concat.inputs if network.size(name)]
    network.substitute(concat, [*chain, concat])
    return f"The constant channels of the Concat {concat.name} became weights of convolutions."


def _fill(network: Network, hint: str, source: str, values: Array) -> Node:
    """Channels of one value each, as large as the source: the bias of a convolution that ignores its input."""
    batch, channels, height, width = network.shapes[source]
    weight = network.new_constant(f"{hint}_weight", np.zeros((len(values), channels, 1, 1)))
    inputs = [source, weight, network.new_constant(f"{hint}_bias", values)]
    return network.new_node(hint, "Conv", inputs, (batch, len(values), height, width), kernel_shape=[1, 1])


def _paint(network: Network, hint: str, source: str, picture: Array) -> list[Node]:
    """Any picture, such as CoordConv's coordinates, or nothing if it is too large.

    A deconvolution turns a single 1 into a grid in which each cell has a channel of its own. A second one then draws
    each cell's tile of the picture.
    """
    batch, (channels, height, width) = network.shapes[source][0], picture.shape
    rows, columns = math.ceil(height / _MOST_TILE), math.ceil(width / _MOST_TILE)
    tall, wide = math.ceil(height / rows), math.ceil(width / columns)
    if max(rows, columns) > _MOST_TILE:
        return []
    padded = np.pad(picture, [(0, 0), (0, rows * tall - height), (0, columns * wide - width)])
    tiles = padded.reshape(channels, rows, tall, columns, wide).transpose(1, 3, 0, 2, 4)
    cells = np.eye(rows * columns).reshape(1, -1, rows, columns)

    chain = [_crop(network, f"{hint}/corner", source, (batch, 1, 1, 1))]
    chain.append(_fill(network, f"{hint}/one", chain[-1].outputs[0], np.ones(1)))
    for step, weight, shape in (
        ("cells", cells, (batch, rows * columns, rows, columns)),
        ("tiles", tiles.reshape(-1, channels, tall, wide), (batch, *padded.shape)),
    ):
        inputs, size = [chain[-1].outputs[0], network.new_constant(f"{hint}/{step}_weight", weight)], weight.shape[2:]
        chain.append(
            network.new_node(f"{hint}/{step}", "ConvTranspose", inputs, shape, kernel_shape=size, strides=size)
        )
    if padded.shape != picture.shape:
        chain.append(_crop(network, f"{hint}/crop", chain[-1].outputs[0], (batch, *picture.shape)))
    return chain


def _crop(network: Network, hint: str, source: str, shape: tuple[int, ...]) -> Node:
    bounds = [network.new_constant(f"{hint}_bounds", values, np.int32) for values in ([0] * 4, shape)]
    return network.new_node(hint, "Slice", [source, *bounds], shape)
