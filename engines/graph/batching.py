"""Turns a static network for one input into a graph for any number of them, and proves that it is right.

A batch lays its inputs end to end along their first axis, and gets its outputs the same way.
"""

import math
from dataclasses import replace

import numpy as np
import onnx

from engines.core.errors import ModelError
from engines.core.tensors import Array
from engines.graph.network import RESHAPES, Network, Node, Runner, Shape

# Of the probe's inputs. They differ in size too, since noise alone pools to nearly the same values.
_PROBE_GAINS = (0.3, 1.0, 0.6)


class NotBatchable(Exception):
    """Its text says why, as a clause about the model."""


def batched_model(network: Network) -> onnx.ModelProto:
    """The first side of its inputs and outputs varies. Raises NotBatchable."""
    for name in (*network.inputs, *network.outputs):
        if not network.shapes[name]:
            raise NotBatchable(f"{name} has no axis for a batch")
    batched = _rewritten(network)
    _prove(network, batched)
    model = batched.to_model()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim.add()
        for side in network.shapes[value.name][1:]:
            value.type.tensor_type.shape.dim.add(dim_value=side)
    return model


def batch_axes(network: Network, batch: int = 1) -> dict[str, int]:
    """A best guess at the axis that holds the network's batch, for each tensor that has one."""
    axes, shapes = dict.fromkeys(network.inputs, 0), network.shapes
    for node in network.nodes:
        if (source := _source(network, node, axes)) is None:
            continue
        for name in (name for name in node.outputs if shapes.get(name)):
            guess, shape = _follow(node, axes[source], shapes[source], shapes[name]), shapes[name]
            able = [axis for axis, side in enumerate(shape) if side % batch == 0]
            if able:
                axes[name] = min(able, key=lambda axis: (axis < guess, abs(axis - guess)))
    return axes


def _source(network: Network, node: Node, axes: dict[str, int]) -> str | None:
    """The largest tensor with a batch that the node reads."""
    return max((name for name in node.reads if name in axes), key=network.size, default=None)


def _rewritten(single: Network) -> Network:
    """A best effort, which keeps the names of nodes and tensors. It knows no shapes."""
    network, axes = single.copy(), batch_axes(single)
    network.nodes = []
    for original in single.nodes:
        node = replace(original, inputs=list(original.inputs))
        if node.outputs[0] in axes and (source := _source(single, node, axes)):
            node = _free_batch(network, node, source, axes[node.outputs[0]])
        network.nodes.append(node)
    network.shapes = {}
    return network


def _follow(node: Node, axis: int, before: Shape, after: Shape) -> int:
    """The axis in which the node leaves the batch."""
    if node.op in RESHAPES:
        starts = [math.prod(after[:index]) for index in range(len(after))]
        return starts.index(max((start for start in starts if start <= math.prod(before[:axis])), default=1))
    if node.op == "Transpose":
        return list(node.get("perm", range(len(before))[::-1])).index(axis)
    grown = len(after) - len(before)
    if node.op == "Gather":
        grown *= node.get("axis", 0) % len(before) < axis
    elif grown < 0:
        grown = 0  # a reduction, which is seldom over an axis before the batch's
    return max(0, min(axis + grown, len(after) - 1))


def _free_batch(network: Network, node: Node, source: str, axis: int) -> Node:
    """Takes the batch of one out of the node's constants."""
    shape = network.shapes[node.outputs[0]]
    if node.op in RESHAPES and node.op != "Identity":
        target = network.new_constant(f"{node.name}_shape", (*shape[:axis], -1, *shape[axis + 1 :]), np.int64)
        return replace(node, op="Reshape", inputs=[source, target], attributes=[])
    if node.op == "Resize" and network.operand(node, 3) is not None:
        node.inputs[3] = _shape_with_batch(network, f"{node.name}_sizes", shape, source, axis)
    elif node.op == "Concat":  # such as a transformer's class token
        for index, name in enumerate(node.inputs):
            if name in network.constants:
                sides = _shape_with_batch(network, f"{node.name}_{index}", network.shapes[name], source, axis)
                node.inputs[index] = _append(network, f"{node.name}_{index}", "Expand", name, sides)
    return node


def _shape_with_batch(network: Network, hint: str, shape: Shape, source: str, axis: int) -> str:
    """A tensor that holds `shape`, but with the source's side along the axis."""
    is_batch = np.arange(len(shape)) == axis
    mask = network.new_constant(f"{hint}_mask", is_batch, np.int64)
    others = network.new_constant(f"{hint}_sides", np.where(is_batch, 0, shape), np.int64)
    batch = _append(network, hint, "Mul", _append(network, hint, "Shape", source), mask)
    return _append(network, hint, "Add", batch, others)


def _append(network: Network, hint: str, op: str, *inputs: str) -> str:
    network.nodes.append(network.new_node(f"{hint}/{op}", op, inputs, ()))
    return network.nodes[-1].outputs[0]


def _prove(single: Network, batched: Network) -> None:
    """Each input of a batch must get what it gets alone, and not what the others get."""
    random = np.random.default_rng(0)
    feeds = [{name: _probe(single, name, gain, random) for name in single.inputs} for gain in _PROBE_GAINS]
    try:
        alone = list(map(Runner(single), feeds))
    except ModelError as error:
        raise NotBatchable("ONNX Runtime cannot run it, so a batch's results cannot be checked") from error
    try:
        together = Runner(batched)({name: np.concatenate([feed[name] for feed in feeds]) for name in single.inputs})
    except ModelError as error:
        raise NotBatchable("its layers take no other batch than the one that it was exported with") from error
    for name, found in together.items():
        expected = [outputs[name] for outputs in alone]
        if not _are_close(found, np.concatenate(expected)):
            raise NotBatchable(f"in a batch, its output {name} is not what each input gives alone")
    if all(_are_close(alone[0][name], alone[1][name]) for name in single.outputs):
        raise NotBatchable("it gives the same outputs for different test inputs, so a batch's cannot be checked")


def _probe(network: Network, name: str, gain: float, random: np.random.Generator) -> Array:
    """Integers, which may be indices, are zeros and ones."""
    noise, dtype = random.random(network.shapes[name]), network.dtypes[name]
    return (noise * gain if dtype.kind == "f" else noise < gain).astype(dtype)


def _are_close(found: Array, expected: Array) -> bool:
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(found, expected)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(found, expected, 1e-3, 1e-5 * largest, equal_nan=True)
