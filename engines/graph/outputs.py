"""Gives a network other outputs than those at which it was ended."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from engines.core.tensors import Array
from engines.graph.network import Network


def continued(network: Network, whole: Network, ends: Sequence[str], outputs: Sequence[str]) -> Network:
    """The network, which may have been rewritten since it was cut from `whole` at `ends`, with the rest put back."""
    made = network.producers()
    rest = whole.between([*ends, *whole.inputs], outputs).nodes
    return replace(
        network,
        nodes=network.nodes + [node for node in rest if not made.keys() & node.outputs],
        outputs=list(outputs),
        constants=whole.constants | network.constants,
        shapes=whole.shapes | network.shapes,
        dtypes=whole.dtypes | network.dtypes,
    )


def joined(network: Network) -> Network:
    """With all its outputs end to end in one."""
    if len(network.outputs) == 1:
        return network
    network, parts = network.copy(), []
    for name in network.outputs:
        flat, shape = network.new_constant("joined/shape", [-1], np.int64), (network.size(name),)
        cast = network.new_node("joined/Cast", "Cast", [name], network.shapes[name], to=TensorProto.FLOAT)
        network.nodes += [cast, network.new_node("joined/Reshape", "Reshape", [*cast.outputs, flat], shape)]
        parts += network.nodes[-1].outputs
    network.nodes.append(network.new_node("joined/Concat", "Concat", parts, (sum(map(network.size, parts)),), axis=0))
    network.outputs = network.nodes[-1].outputs
    return network


def split(values: Array, sizes: Mapping[str, int]) -> dict[str, Array]:
    """Undoes `joined`, but for the shapes."""
    return dict(zip(sizes, np.split(values.ravel(), np.cumsum(list(sizes.values()))[:-1]), strict=True))
