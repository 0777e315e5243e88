"""Multiply-adds and memory traffic, counted from shapes."""

import math
from collections.abc import Callable

from engines.graph.network import RESHAPES, Network, Node

_WEIGHT_POSITION = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}
_PRODUCTS = {"Gemm", "MatMul", "MatMulInteger", "QLinearMatMul"}
_POINTWISE = {"Relu", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "Clip", "HardSigmoid", "HardSwish", "BatchNormalization"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_IN_PLACE = RESHAPES | {"Concat", "Split"}


def multiply_adds(network: Network, node: Node) -> int:
    if node.own_multiply_adds is not None:
        return node.own_multiply_adds
    if node.op in _WEIGHT_POSITION:
        weight = network.shapes.get(node.inputs[_WEIGHT_POSITION[node.op]], ())
        return network.size(node.outputs[0]) * math.prod(weight[1:])
    if node.op == "ConvTranspose":
        return network.size(node.inputs[0]) * math.prod(network.shapes.get(node.inputs[1], ())[1:])
    if node.op in _PRODUCTS:
        return network.size(node.outputs[0]) * network.shapes.get(node.inputs[0], (0,))[0 if node.get("transA") else -1]
    return 0


def total_multiply_adds(network: Network) -> int:
    return sum(multiply_adds(network, node) for node in network.nodes)


def traffic_bytes(network: Network, value_bytes: Callable[[Node], int]) -> int:
    """Each layer reads its inputs and weights and writes its output once.

    Activations (SiLU too) count as part of the layer before them, and joins and reshapes as free.
    """
    layer: dict[str, Node] = {}
    total = 0
    for node in network.nodes:
        sources = {layer.get(name) for name in network.variables(node)}
        fused = sources.pop() if node.op in _POINTWISE | _ARITHMETIC and len(sources) == 1 else None
        layer.update(dict.fromkeys(node.outputs, fused or node))
        if fused is None and node.op not in _IN_PLACE:
            total += value_bytes(node) * sum(network.size(name) for name in {*node.reads, *node.outputs})
    return total
