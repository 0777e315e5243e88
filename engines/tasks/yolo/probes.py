"""Finds out what the last layers of a network do, by running them on values of our choosing."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from engines.core.errors import ModelError
from engines.core.tensors import Array
from engines.graph.network import RESHAPES, Network, Node, Runner, probe_inputs

WILD_LOGIT = 8
_WEIGHTED = {"Conv", "ConvTranspose", "Gemm", "MatMul", "ConvInteger", "MatMulInteger"}
_PASSING_ON = {*RESHAPES, "Transpose", "Cast", "DynamicQuantizeLinear"}


def last_layers(network: Network, outputs: Sequence[str]) -> list[str]:
    """The outputs of the last trained layers, or failing those the inputs, from which alone `outputs` follow."""
    producers = network.producers()
    pending, seen, found = list(outputs), set(outputs), []
    while pending:
        name = pending.pop(0)
        if name not in producers or (network.dtypes.get(name) == np.float32 and _is_trained(network, producers, name)):
            found.append(name)
        else:
            fresh = [read for read in dict.fromkeys(network.variables(producers[name])) if read not in seen]
            seen.update(fresh)
            pending += fresh
    return [name for name in found if name not in network.constants]


def _is_trained(network: Network, producers: dict[str, Node], name: str) -> bool:
    """Whether a layer with weights gives it, with at most its bias and a quantiser's scale after it."""
    node = producers.get(name)
    if node and node.op == "Add" and len(network.variables(node)) == 1:
        bias = next(read for read in node.inputs if read in network.constants)
        node = (
            producers.get(network.variables(node)[0])
            if network.size(bias) in (1, *network.shapes.get(name, ()))
            else None
        )
    if node and node.op == "Mul" and (cast := producers.get(node.inputs[0])) and cast.op == "Cast":
        node = producers.get(cast.inputs[0])
    if node is None or node.op not in _WEIGHTED:
        return False
    before = producers.get(node.inputs[0])
    while before and before.op in _PASSING_ON:
        before = producers.get(before.inputs[0])
    return not (before and before.op == "Softmax")  # then it only takes the mean of a distribution


class TailProbes:
    """Raises ModelError where ONNX Runtime cannot run the layers."""

    def __init__(self, network: Network, outputs: Sequence[str]) -> None:
        self._network, self._outputs = network, outputs
        self.sources = last_layers(network, outputs)
        if not network.shapes.keys() >= set(self.sources):
            raise ModelError("The size of its last layers depends on the data.")
        tail = network.between(self.sources, outputs)
        self.nodes = tail.nodes
        self.run = Runner(tail)
        self._zeros = {name: np.zeros(network.shapes[name], network.dtypes[name]) for name in self.sources}
        self.noise = {name: self._noise(name, seed) for seed, name in enumerate(self.sources)}
        self.calm = self.run(self._zeros)  # what is left is what the graph adds: its grid and its anchors
        self.wild = self.run(self.noise)  # only what passes a sigmoid stays between 0 and 1

    def _noise(self, name: str, seed: int) -> Array:
        values = np.random.default_rng(seed).random(self._network.shapes[name], np.float32)
        return values if name in self._network.inputs else (2 * values - 1) * WILD_LOGIT

    @cached_property
    def natural(self) -> dict[str, Array]:
        """From the whole network, for an image of noise."""
        return Runner(self._network.between(self._network.inputs, self._outputs))(probe_inputs(self._network))

    @cached_property
    def reach(self) -> dict[str, dict[str, Array]]:
        """For each source, which values of each output it moves."""
        moved = {name: self.run(self._zeros | {name: self.noise[name]}) for name in self.sources}
        return {name: {key: moved[name][key] != self.calm[key] for key in self._outputs} for name in self.sources}
