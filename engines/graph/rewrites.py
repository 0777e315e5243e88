"""Exact rewrites of layers that the DLA lacks into layers that it has."""

from collections.abc import Callable, Mapping

import numpy as np

from engines.core.tensors import Array
from engines.graph.channels import channel_moves_as_convolutions
from engines.graph.constant_channels import compute_constant_channels
from engines.graph.dense import dense_as_convolutions
from engines.graph.network import Network, Node
from engines.graph.operands import arithmetic_as_scale, narrow_slice_bounds, prelu_as_scales, scale_node
from engines.graph.rules import MAX_KERNEL, MAX_WINDOW, kernel, pads

Pixel = tuple[int, int]
Rewrite = Callable[[Network, Node], str | None]


def rewrite_for_dla(network: Network) -> list[str]:
    """Changes the network, and gives a sentence for each change."""
    notes = _apply(network, _LAYER_REWRITES)
    notes += dense_as_convolutions(network)
    network.prune()
    notes += channel_moves_as_convolutions(network)
    notes += _apply(network, {"Concat": compute_constant_channels})
    notes += _apply(network, _OPERAND_REWRITES)  # last, since they also serve what was a dense layer's
    network.prune()
    network.name_nodes()
    return notes


def _apply(network: Network, rewrites: Mapping[str, Rewrite]) -> list[str]:
    notes = []
    for node in list(network.nodes):
        if node.op in rewrites and not node.domain and _reads_images(network, node):
            notes.append(rewrites[node.op](network, node))
    return [note for note in notes if note]


def _reads_images(network: Network, node: Node) -> bool:
    first = next(iter(network.variables(node)), "")
    return len(network.shapes.get(first, ())) == 4 and network.dtypes[first] == np.float32


def _focus(network: Network, concat: Node) -> str | None:
    """Old YOLOv5 stacks every second pixel, four ways, along the channels."""
    producers = network.producers()
    parts = [_every_second_pixel(network, producers, name) for name in concat.inputs]
    sources = {part[0] if part else None for part in parts}
    if concat.get("axis") not in (1, -3) or len(sources) != 1 or (source := sources.pop()) is None:
        return None
    _stack_pixels(network, concat, source, [part[1] for part in parts if part], 2)
    return f"The Focus slices before {concat.name} became a convolution."


def _every_second_pixel(network: Network, producers: dict[str, Node], name: str) -> tuple[str, Pixel] | None:
    """The tensor and the first pixel, where `name` is tensor[:, :, y::2, x::2] by one or two slices."""
    result = network.shapes.get(name)
    first: dict[int, int] = {}
    while len(first) < 2:
        node = producers.get(name)
        if node is None or node.op != "Slice":
            return None
        starts, axes, steps = (network.operand(node, index) for index in (1, 3, 4))
        if starts is None or axes is None or steps is None:
            return None
        for start, axis, step in zip(starts.tolist(), (axes % 4).tolist(), steps.tolist(), strict=True):
            if axis < 2 or axis in first or step != 2 or start not in (0, 1):
                return None
            first[axis] = start
        name = node.inputs[0]
    whole = result is not None and network.shapes.get(name) == (*result[:2], 2 * result[2], 2 * result[3])
    return (name, (first[2], first[3])) if whole else None


def _space_to_depth(network: Network, node: Node) -> str:
    block = node.get("blocksize")
    _stack_pixels(network, node, node.inputs[0], [(y, x) for y in range(block) for x in range(block)], block)
    return f"The SpaceToDepth {node.name} became a convolution."


def _stack_pixels(network: Network, node: Node, source: str, pixels: list[Pixel], block: int) -> None:
    """Folds the stacking into the convolution that follows, as YOLOv5 6.0 did, or else makes it one of its own."""

    def spread(weight: Array) -> Array:
        outputs, _, height, width = weight.shape
        wide = np.zeros((outputs, network.shapes[source][1], block * height, block * width), np.float32)
        for part, (y, x) in zip(np.split(weight, len(pixels), axis=1), pixels, strict=True):
            wide[:, :, y::block, x::block] += part
        return wide

    readers = network.consumers()[node.outputs[0]]
    if len(readers) == 1 and node.outputs[0] not in network.outputs and (conv := readers[0]).op == "Conv":
        weight, strides = network.operand(conv, 1), [block * stride for stride in conv.get("strides", [1, 1])]
        plain = conv.get("group", 1) == 1 and set(conv.get("dilations", [1])) == {1}
        if weight is not None and plain and block * max(weight.shape[2:]) <= MAX_KERNEL and max(strides) <= 8:
            padding = [block * pad for pad in pads(network, conv)]
            conv.inputs[:2] = source, network.new_constant(f"{conv.name}_weight", spread(weight))
            conv.set(kernel_shape=network.shapes[conv.inputs[1]][2:], strides=strides, pads=padding, auto_pad=None)
            return
    shape = network.shapes[node.outputs[0]]
    picks = network.new_constant(f"{node.name}_weight", spread(np.eye(shape[1])[:, :, None, None]))
    window = [block, block]
    network.substitute(
        node, [network.new_node(node.name, "Conv", [source, picks], shape, kernel_shape=window, strides=window)]
    )


def _large_max_pool(network: Network, node: Node) -> str | None:
    """The maximum of maxima: windows of a and b in a row cover a + b - 1."""
    window, padding = kernel(network, node), pads(network, node)
    centred = all(2 * pad + 1 == side for pad, side in zip(padding, window * 2, strict=True))
    plain = len(node.outputs) == 1 and not node.get("ceil_mode") and set(node.get("dilations", [1])) == {1}
    if max(window) <= MAX_WINDOW or not plain or (any(padding) and not centred):
        return None
    chain: list[Node] = []
    source, reach = node.inputs[0], [side - 1 for side in window]
    while any(reach):
        step = [min(left, 6) for left in reach]  # even, so that padding stays centred
        reach = [left - taken for left, taken in zip(reach, step, strict=True)]
        batch, channels, height, width = network.shapes[source]
        shape = (batch, channels, height, width) if centred else (batch, channels, height - step[0], width - step[1])
        chain.append(
            network.new_node(
                f"{node.name}/part",
                "MaxPool",
                [source],
                shape,
                kernel_shape=[taken + 1 for taken in step],
                pads=[taken // 2 if centred else 0 for taken in step * 2],
                strides=[1, 1] if any(reach) else node.get("strides", [1, 1]),
            )
        )
        source = chain[-1].outputs[0]
    network.substitute(node, chain)
    return f"The {window[0]}x{window[1]} MaxPool {node.name} became a chain of {len(chain)} small ones."


def _global_average(network: Network, node: Node) -> str | None:
    """The mean of means over equal tiles. A tile too large to pool is averaged by a depthwise convolution."""
    source = node.inputs[0]
    batch, channels, height, width = network.shapes[source]
    if node.op == "ReduceMean":
        axes = node.get("axes", network.operand(node, 1))
        if axes is None or sorted(int(axis) % 4 for axis in axes) != [2, 3]:
            return None
    elif node.op == "AveragePool":
        covers_all = kernel(network, node) == [height, width] and not any(pads(network, node))
        if not covers_all or max(height, width) <= MAX_WINDOW:
            return None
    chain: list[Node] = []
    while height * width > 1 or not chain:
        tile = [_tile(height), _tile(width)]
        if max(tile) > MAX_KERNEL:
            return None
        height, width = height // tile[0], width // tile[1]
        hint, shape = f"{node.name}/part", (batch, channels, height, width)
        if max(tile) <= MAX_WINDOW:
            chain.append(network.new_node(hint, "AveragePool", [source], shape, kernel_shape=tile, strides=tile))
        else:
            weight = network.new_constant(f"{hint}_weight", np.full((channels, 1, *tile), 1 / (tile[0] * tile[1])))
            chain.append(network.new_node(hint, "Conv", [source, weight], shape, kernel_shape=tile, group=channels))
            whole = [side == part for side, part in zip(network.shapes[source][2:], tile, strict=True)]
            chain[-1].set(strides=[1 if covered else part for covered, part in zip(whole, tile, strict=True)])
        source = chain[-1].outputs[0]
    if len(result := network.shapes[node.outputs[0]]) != 4:
        flat = network.new_constant(f"{node.name}_shape", result, np.int64)
        chain.append(network.new_node(f"{node.name}/flatten", "Reshape", [source, flat], result))
    network.substitute(node, chain)
    return f"The global average {node.name} became pooling over tiles."


def _tile(side: int) -> int:
    return next((size for size in range(MAX_WINDOW, 1, -1) if side % size == 0), side)


def _resize(network: Network, node: Node) -> str | None:
    after = network.shapes.get(node.outputs[0])
    if after is None:
        return None
    # PyTorch's coordinates differ from the DLA's only where a side shrinks to one pixel.
    if node.get("coordinate_transformation_mode") == "pytorch_half_pixel" and min(after[2:]) > 1:
        node.set(coordinate_transformation_mode="half_pixel")
    return _halving(network, node) or _resize_by_scales(network, node)


def _halving(network: Network, node: Node) -> str | None:
    """Linear sampling midway between pixels is their mean, and nearest sampling takes every second one."""
    before, after = network.shapes[node.inputs[0]], network.shapes[node.outputs[0]]
    scales = network.operand(node, 2)
    if before != (*after[:2], 2 * after[2], 2 * after[3]) or node.get("antialias"):
        return None
    if scales is not None and not set(scales.tolist()) <= {0.5, 1}:
        return None
    mode, coordinates = node.get("mode", "nearest"), node.get("coordinate_transformation_mode", "half_pixel")
    if (mode, coordinates) == ("linear", "half_pixel"):
        op, window = "AveragePool", [2, 2]
    elif (mode, coordinates) == ("nearest", "asymmetric"):
        op, window = "MaxPool", [1, 1]
    else:
        return None
    pool = network.new_node(node.name, op, node.inputs[:1], after, kernel_shape=window, strides=[2, 2])
    network.substitute(node, [pool])
    return f"The Resize {node.name} to half the size became pooling."


def _resize_by_scales(network: Network, node: Node) -> str | None:
    before, after = network.shapes[node.inputs[0]], network.shapes[node.outputs[0]]
    sizes = network.operand(node, 3)
    if sizes is None or any(new % old for new, old in zip(after, before, strict=True)):
        return None
    scales = network.new_constant(f"{node.name}_scales", np.divide(after, before))
    node.inputs[1:] = node.inputs[1], scales
    node.set(axes=None, keep_aspect_ratio_policy=None)
    return f"The Resize {node.name} takes scales in place of an output size."


def _hard_activation(network: Network, node: Node) -> str:
    source, shape = node.inputs[0], network.shapes[node.inputs[0]]
    slope, offset = (1 / 6, 0.5) if node.op == "HardSwish" else (node.get("alpha", 0.2), node.get("beta", 0.5))
    line = scale_node(network, f"{node.name}/scale", source, slope, offset)
    bounds = [network.new_constant(f"{node.name}/Clip_bound", bound) for bound in (0, 1)]
    chain = [line, network.new_node(f"{node.name}/Clip", "Clip", [*line.outputs, *bounds], shape)]
    if node.op == "HardSwish":
        chain.append(network.new_node(f"{node.name}/gate", "Mul", [source, chain[-1].outputs[0]], shape))
    network.substitute(node, chain)
    return f"The {node.op} {node.name} became a scale, a shift and a clip."


_LAYER_REWRITES: dict[str, Rewrite] = {
    "Concat": _focus,
    "SpaceToDepth": _space_to_depth,
    "MaxPool": _large_max_pool,
    "GlobalAveragePool": _global_average,
    "ReduceMean": _global_average,
    "AveragePool": _global_average,
    "Resize": _resize,
}
_OPERAND_REWRITES: dict[str, Rewrite] = {
    **dict.fromkeys(("HardSigmoid", "HardSwish"), _hard_activation),
    **dict.fromkeys(("Add", "Sum", "Sub", "Mul", "Div"), arithmetic_as_scale),
    "PRelu": prelu_as_scales,
    "Slice": narrow_slice_bounds,
}
