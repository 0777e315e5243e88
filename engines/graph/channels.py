"""Rewrites layers that only reorder or pick channels, such as a channel shuffle, into convolutions.

Exporters write a shuffle in many ways, nearly all through five dimensions. So no pattern is matched: the layers are
run on numbered values, and the result shows what they do.
"""

from collections import defaultdict

import numpy as np

from engines.core.tensors import Array
from engines.graph.costs import multiply_adds
from engines.graph.network import RESHAPES, Network, Node, Runner, unused_name
from engines.graph.rules import objection

_MOVES = RESHAPES | {"Transpose", "Slice", "Split", "Gather"}
_MOST_VALUES = 1 << 24  # that FP32 can number


def channel_moves_as_convolutions(network: Network) -> list[str]:
    """A convolution that reads the moved channels takes them from their old places. For other readers, one copies."""
    notes = []
    for (source, first), results in _moved_off_the_dla(network).items():
        picks = _picked_channels(network, source, results)
        for name, channels in picks.items():
            for reader in network.consumers()[name]:
                _fold_into(network, reader, name, source, channels)
            _copy_channels(network, name, source, channels)
        if picks:
            notes.append(f"The channel shuffle at {first} became weights of convolutions.")
    return notes


def _moved_off_the_dla(network: Network) -> dict[tuple[str, str], list[str]]:
    """By a tensor and the first move of it that the DLA lacks: the later results that have its height and width."""
    origins: dict[str, tuple[str, str]] = {}
    results = defaultdict(list)
    for node in network.nodes:
        if node.op not in _MOVES or node.domain or network.variables(node) != node.inputs[:1]:
            continue
        source, first = origin = origins.get(node.inputs[0], (node.inputs[0], node.name))
        shape = network.shapes.get(source, ())
        if len(shape) != 4 or network.dtypes[source] != np.float32 or network.size(source) > _MOST_VALUES:
            continue
        if node.inputs[0] in origins or objection(network, node):
            origins.update(dict.fromkeys(node.outputs, origin))
            for name in node.outputs:
                after = network.shapes.get(name, ())
                if (after[:1], after[2:]) == (shape[:1], shape[2:]) and after[1]:
                    results[source, first].append(name)
    return results


def _picked_channels(network: Network, source: str, results: list[str]) -> dict[str, Array]:
    """For each result that is source[:, channels], those channels."""
    shape = network.shapes[source]
    numbered = np.arange(network.size(source), dtype=np.float32).reshape(shape)
    picks = {}
    for name, values in Runner(network.between([source], results))({source: numbered}).items():
        channels = values[0, :, 0, 0].astype(np.int64) // (shape[2] * shape[3]) % shape[1]
        if np.array_equal(values, numbered[:, channels]):
            picks[name] = channels
    return picks


def _fold_into(network: Network, conv: Node, name: str, source: str, channels: Array) -> None:
    weight = network.operand(conv, 1)
    if conv.op != "Conv" or conv.domain or conv.inputs[0] != name or weight is None or conv.get("group", 1) != 1:
        return
    spread = np.zeros((len(weight), network.shapes[source][1], *weight.shape[2:]), np.float32)
    np.add.at(spread.swapaxes(0, 1), channels, weight.swapaxes(0, 1))
    conv.own_multiply_adds = multiply_adds(network, conv)
    conv.inputs[:2] = source, network.new_constant(f"{conv.name}_weight", spread)


def _copy_channels(network: Network, name: str, source: str, channels: Array) -> None:
    """Takes the tensor over from its producer, which may have other outputs. Unread nodes are pruned later."""
    old = network.producers()[name]
    ones = network.new_constant(f"{old.name}_weight", np.eye(network.shapes[source][1])[channels, :, None, None])
    copy = network.new_node(old.name, "Conv", [source, ones], network.shapes[name], kernel_shape=[1, 1])
    copy.name = unused_name(f"{old.name}/copy", {node.name for node in network.nodes})
    copy.own_multiply_adds, copy.copies = 0, True
    old.outputs[old.outputs.index(name)], copy.outputs = copy.outputs[0], [name]
    network.nodes.insert(network.nodes.index(old) + 1, copy)
