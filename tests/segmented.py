"""Small models that the planner cuts into segments, and a way to make it cut the tiniest."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from engines.graph.paces import PACES
from tests.graphs import ANCHORS, Graph

WIDTH = 64


def _stem(graph, name, size, stride):
    return graph.add("Relu", graph.conv(graph.input(name, [1, 3, size, size]), 3, WIDTH, stride, stride, pads=[0] * 4))


def _layer(graph, x, kernel=3, name=None):
    return graph.add("Relu", graph.conv(x, WIDTH, WIDTH, kernel, gain=1.2, name=name))


def _attention(graph, x, side, name, rounds):
    """Products of computed tensors, which the DLA lacks: 8 million multiply-adds a round at a side of 16."""
    rows = graph.add("Reshape", x, [1, WIDTH, side * side], name=name)
    for _ in range(rounds):
        likeness = graph.add("MatMul", graph.add("Transpose", rows, perm=[0, 2, 1]), rows)
        rows = graph.add("MatMul", rows, graph.add("Softmax", graph.add("Mul", likeness, 0.05), axis=1))
    return graph.add("Reshape", rows, [1, WIDTH, side, side])


def _body(graph, x, blocks, rounds):
    """Each block has a tensor that passes around its attention, from one DLA segment to the next."""
    x = _layer(graph, x, 5, "first")
    for block in range(blocks):
        around = _layer(graph, x, 1, f"around{block}")
        attended = _attention(graph, _layer(graph, x, 1), 16, f"attention{block}", rounds)
        x = _layer(graph, _layer(graph, graph.add("Add", attended, around)), name=f"after{block}")
    return x


def segmented_classifier(path, *, blocks=1, rounds=2, tail=False, classes=10, seed=0):
    """With the input "input". It is cut into DLA, then CPU and DLA for each block, then with `tail` CPU again.

    With unsupported_on = "gpu" the blocks go to the GPU, and the tail is too light for that. More `rounds` make the
    blocks heavier.
    """
    graph = Graph(seed)
    x = graph.add("GlobalAveragePool", _body(graph, _stem(graph, "input", 32, 2), blocks, rounds))
    x = graph.conv(x, WIDTH, classes, gain=6)
    x = graph.add("Softsign", x) if tail else x
    names = {"names": str([f"kind {number}" for number in range(classes)])}
    return graph.save(path, [graph.add("Flatten", x, name="logits")], names)


def segmented_detector(path, *, rounds=2, classes=3, seed=0):
    """Bare YOLOv5 heads on "images" of 128 pixels: DLA, CPU, DLA, with one head in each DLA segment.

    Serve it with anchors = DETECTOR_ANCHORS.
    """
    graph = Graph(seed)
    early = _stem(graph, "images", 128, 8)
    late = graph.conv(_body(graph, early, 1, rounds), WIDTH, WIDTH, 3, 2)
    bias = np.tile([0, 0, 0, 0, -2.5] + [0] * classes, 3).astype(float)
    heads = [graph.conv(x, WIDTH, len(bias), gain=2, bias=bias) for x in (early, late)]
    return graph.save(path, heads, {"names": str([f"thing {number}" for number in range(classes)])})


DETECTOR_ANCHORS = [list(level) for level in ANCHORS[:2]]


def with_heavy_tail(path, seed=0):
    """A feature extractor on "input" that ends in attention: one DLA segment, and a tail that is worth the GPU."""
    graph = Graph(seed)
    return graph.save(path, [_attention(graph, _layer(graph, _stem(graph, "input", 32, 2)), 16, "attention", 2)])


@contextmanager
def eager_to_cut(start_ns=0):
    """Segments and crossings cost next to nothing, in this process."""
    cheap = {device: replace(PACES[device], start=start_ns, crossing_byte=0.02) for device in ("dla", "gpu")}
    with mock.patch.dict(PACES, cheap):
        yield
