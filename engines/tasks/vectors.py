"""Tells an embedding from class scores, by the layers that give the vector."""

from engines.graph.network import RESHAPES, Network, Node

_POOLS = {"GlobalAveragePool", "GlobalMaxPool", "AveragePool", "MaxPool", "ReduceMean", "ReduceMax"}
_NORMALISING = {"LpNormalization", "ReduceL2", "Sqrt", "LayerNormalization", "BatchNormalization"}
_LINEAR = {"Gemm", "MatMul", "Conv", "ConvInteger", "MatMulInteger", "QGemm", "QLinearMatMul", "QLinearConv"}
_ACTIVATIONS = {"Relu", "LeakyRelu", "PRelu", "Clip", "HardSwish", "HardSigmoid", "Sigmoid", "Erf", "Gelu", "Tanh"}
_USUAL_WIDTH = 16  # the width of a backbone is a multiple of it, and a count of classes seldom is


def last_step(network: Network, name: str) -> Node | None:
    producers = network.producers()
    last = producers.get(name)
    while last and last.op in RESHAPES:
        last = producers.get(last.inputs[0])
    return last


def is_embedding(network: Network, name: str) -> bool:
    """Class scores come from a linear layer, with at most a pool after it. SqueezeNet's have a ReLU before that."""
    producers = network.producers()
    pending, seen, ops, layers = [name], {name}, set[str](), list[Node]()
    while pending:
        node = producers.get(pending.pop())
        if node and node.op in _LINEAR:
            layers.append(node)
        elif node and node.op != "DynamicQuantizeLinear":
            ops.add(node.op)
            pending += set(network.variables(node)) - seen
            seen.update(pending)
    if not layers or "LogSoftmax" in ops or "Softmax" in ops:
        return False
    if ops & _NORMALISING:
        return True
    if not ops & _ACTIVATIONS:
        return False
    pointwise = all(set(layer.get("kernel_shape", [1])) == {1} for layer in layers)
    like_squeezenet = len(layers) == 1 and pointwise and ops & _POOLS and ops & _ACTIVATIONS == {"Relu"}
    width = network.size(name)
    return not (like_squeezenet and (width % _USUAL_WIDTH or width < 16 * _USUAL_WIDTH))
