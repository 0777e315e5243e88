"""Finds a YOLOv5 head by its structure, and reads its anchors by running it."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

import numpy as np

from engines.core.errors import ModelError
from engines.core.plan import YoloHead, YoloLevel
from engines.core.tensors import Array
from engines.graph.network import Network, Node, Runner

BOX_FIELDS = 5  # x, y, width, height, objectness
Anchors = Sequence[Sequence[float]]


def find_head(network: Network) -> YoloHead | None:
    """The head behind an output of decoded rows, if that output is what YOLOv5's formula gives on probes."""
    for output in network.outputs:
        shape = network.shapes.get(output, ())
        levels = last_convolutions(network, [output]) if len(shape) == 3 and shape[0] == 1 else []
        if not levels or shape[2] <= BOX_FIELDS:
            continue
        anchor_count, rest = divmod(network.shapes[levels[0]][1], shape[2])
        if rest or shape[1] != anchor_count * sum(math.prod(network.shapes[name][2:]) for name in levels):
            continue
        with suppress(ModelError):  # layers that do not run are not YOLOv5's
            if head := _probe(network, levels, output, anchor_count):
                return head
    return None


def head_with_anchors(network: Network, levels: Sequence[str], anchors: Anchors) -> YoloHead:
    channels = network.shapes[levels[0]][1]
    if len(anchors) != len(levels):
        raise ModelError(
            f"The model has {len(levels)} levels, but anchors has {len(anchors)}. Give a list a level, finest first."
        )
    count, odd = divmod(len(anchors[0]), 2)
    if odd or not count or any(len(level) != 2 * count for level in anchors):
        raise ModelError("Each level of anchors needs the same number of width, height pairs. Check the lists.")
    stated = {network.shapes[name][1] for name in network.outputs if len(network.shapes[name]) == 5}
    if channels % count or channels // count <= BOX_FIELDS or stated - {count}:
        raise ModelError(
            f"The head's {channels} channels do not fit {count} anchors a level. Give the anchors that the model was "
            "trained with."
        )
    return YoloHead(
        levels=tuple(
            YoloLevel(
                tensor=name, stride=_stride(network, name), anchors=tuple(zip(sides[::2], sides[1::2], strict=True))
            )
            for name, sides in zip(levels, anchors, strict=True)
        )
    )


def class_count(network: Network, head: YoloHead) -> int:
    return network.shapes[head.levels[0].tensor][1] // len(head.levels[0].anchors) - BOX_FIELDS - head.skipped


def append_decoding(network: Network, levels: Sequence[YoloLevel]) -> None:
    """Ends the network in decoded rows, 1 x N x (5 + classes), by YOLOv5's formula."""

    def add(op: str, inputs: list[str], shape: Sequence[int], **attributes: object) -> str:
        network.nodes.append(network.new_node(f"decode/{op}", op, inputs, shape, **attributes))
        return network.nodes[-1].outputs[0]

    def reshape(name: str, *shape: int) -> str:
        return add("Reshape", [name, network.new_constant("decode/shape", shape, np.int64)], shape)

    parts = []
    for level in levels:
        _, channels, height, width = network.shapes[level.tensor]
        count = len(level.anchors)
        fields = channels // count
        shape = (1, count, height, width, fields)
        # With s the sigmoid, every field is (s * square + linear) * s + offset.
        square, linear = np.zeros((count, 1, 1, fields)), np.ones(fields)
        square[:, 0, 0, 2:4] = 4 * np.array(level.anchors)
        linear[:4] = 2 * level.stride, 2 * level.stride, 0, 0
        offset = np.zeros((height, width, fields))
        offset[..., :2] = (np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) - 0.5) * level.stride
        logits = add("Transpose", [reshape(level.tensor, 1, count, fields, height, width)], shape, perm=[0, 1, 3, 4, 2])
        sigmoid = add("Sigmoid", [logits], shape)
        rows = add("Mul", [sigmoid, network.new_constant("decode/square", square)], shape)
        rows = add("Add", [rows, network.new_constant("decode/linear", linear)], shape)
        rows = add("Mul", [rows, sigmoid], shape)
        rows = add("Add", [rows, network.new_constant("decode/offset", offset)], shape)
        parts.append(reshape(rows, 1, count * height * width, fields))
    network.outputs = [add("Concat", parts, (1, sum(network.shapes[part][1] for part in parts), fields), axis=1)]


def _stride(network: Network, level: str) -> float:
    return network.shapes[network.inputs[0]][2] / network.shapes[level][2]


def last_convolutions(network: Network, outputs: Sequence[str]) -> list[str]:
    """The convolutions' outputs from which alone `outputs` are computed, finest first, if they form a pyramid."""
    producers = network.producers()
    pending, seen, levels = list(outputs), set(outputs), []
    while pending:
        name = pending.pop()
        node: Node | None = producers.get(name)
        if node is None:
            return []
        if node.op == "Conv":
            levels.append(name)
        else:
            fresh = set(network.variables(node)) - seen
            seen |= fresh
            pending.extend(fresh)
    shapes = [network.shapes.get(name, ()) for name in levels]
    _, _, height, width = network.shapes[network.inputs[0]]
    if any(len(s) != 4 or s[:2] != (1, shapes[0][1]) or height * s[3] != width * s[2] for s in shapes):
        return []
    levels.sort(key=network.size, reverse=True)
    return levels if all(network.size(a) > network.size(b) for a, b in pairwise(levels)) else []


def _probe(network: Network, levels: list[str], output: str, anchor_count: int) -> YoloHead | None:
    original = Runner(network.between(levels, [output]))
    # At zero logits a box is its anchor. Each level gets its own objectness, which tells where its rows lie.
    marked = {name: np.zeros(network.shapes[name], np.float32) for name in levels}
    for index, logits in enumerate(marked.values()):
        logits[:, 4 :: logits.shape[1] // anchor_count] = index / 2
    rows = original(marked)[output][0]
    by_first_row = {}
    for index, name in enumerate(levels):
        own = np.flatnonzero(np.abs(rows[:, 4] - 1 / (1 + math.exp(-index / 2))) < 1e-3)
        cells = math.prod(network.shapes[name][2:])
        if len(own) != anchor_count * cells:
            return None
        anchors = tuple((float(f"{width:.7g}"), float(f"{height:.7g}")) for width, height in rows[own[::cells], 2:4])
        by_first_row[int(own[0])] = YoloLevel(tensor=name, stride=_stride(network, name), anchors=anchors)

    ours = network.between(levels, levels)
    append_decoding(ours, [by_first_row[row] for row in sorted(by_first_row)])
    decode = Runner(ours)
    for seed in range(2):
        noise = _noise(network, levels, seed)
        if not _close(original(noise)[output], decode(noise)[ours.outputs[0]]):
            return None
    return YoloHead(levels=tuple(by_first_row.values()))


def _noise(network: Network, levels: Sequence[str], seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    return {name: random.random(network.shapes[name], np.float32) * 16 - 8 for name in levels}


def _close(values: Array, expected: Array) -> bool:
    return values.shape == expected.shape and bool(np.allclose(values, expected, rtol=1e-4, atol=1e-4))
