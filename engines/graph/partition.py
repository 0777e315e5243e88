"""Cuts a network into one closed part for the DLA and a tail for the CPU."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from engines.core.devices import DeviceKind
from engines.core.plan import MovedNode
from engines.core.tensors import size_bytes
from engines.graph.costs import multiply_adds
from engines.graph.layouts import dla_input, dla_output
from engines.graph.mincut import UNCUTTABLE, sink_side
from engines.graph.network import Network, Node
from engines.graph.rules import objection

COULD_RUN = "the DLA could run it"
NOT_WORTH_CROSSING = f"{COULD_RUN}, but more bytes would cross"


class Subgraph(NamedTuple):
    device: DeviceKind
    graph: Network


@dataclass(frozen=True)
class Cut:
    device: Network  # with segments, all the DLA's as one graph, whose inputs and outputs are what the host touches
    tail: Network | None = None
    moved: tuple[MovedNode, ...] = ()
    own_tail: Network | None = None  # from the results to the outputs of the model's file, where they differ
    segments: tuple[Subgraph, ...] = ()


def cut_for_dla(network: Network, rejected: Mapping[str, str]) -> Cut:
    """Of the cuts that keep the most multiply-adds on the DLA, the one where the fewest bytes cross."""
    reasons = _objections(network, rejected)
    able = [node for node in network.nodes if node not in reasons]
    heavy = [name for node in able if multiply_adds(network, node) for name in node.outputs]
    required = network.between(network.inputs, heavy).nodes
    on_cpu = sink_side(_edges(network, set(able), set(required)), "dla", "cpu")
    for node in able:
        if node in on_cpu:
            reasons[node] = NOT_WORTH_CROSSING

    read_on_cpu = {*network.outputs, *(name for node in reasons for name in node.reads)}
    crossing = [name for node in able if node not in reasons for name in node.outputs if name in read_on_cpu]
    if not reasons and set(crossing) == set(network.outputs):
        return Cut(network.between(network.inputs, network.outputs))
    return Cut(
        network.between(network.inputs, crossing),
        network.between([*crossing, *network.inputs], network.outputs),
        tuple(MovedNode(name=node.name, op=node.op, reason=reasons[node]) for node in network.nodes if node in reasons),
    )


def own_objection(network: Network, node: Node, rejected: Mapping[str, str]) -> str | None:
    return f"TensorRT rejects it: {rejected[node.name]}" if node.name in rejected else objection(network, node)


def _objections(network: Network, rejected: Mapping[str, str]) -> dict[Node, str]:
    reasons: dict[Node, str] = {}
    blocker: dict[str, str] = {}  # for each tensor of the tail, the node that first left the DLA
    for node in network.nodes:
        upstream = next((blocker[name] for name in node.reads if name in blocker), None)
        own = own_objection(network, node, rejected)
        if own or upstream:
            reasons[node] = own or f"it comes after {upstream}"
            blocker.update(dict.fromkeys(node.outputs, upstream or node.name))
    return reasons


def _edges(network: Network, able: set[Node], required: set[Node]) -> Iterator[tuple[Hashable, Hashable, int]]:
    """A flow network in which a finite cut is a closed part, and its capacity the bytes that cross.

    Each tensor has a vertex of its own, so that it is paid for once however many nodes read it.
    """

    def vertex(node: Node) -> Hashable:
        return "dla" if node in required else node if node in able else "cpu"

    consumers = network.consumers()
    for name in network.inputs:
        if readers := [node for node in consumers[name] if node in able]:
            yield ("tensor", name), "cpu", size_bytes(dla_input(network, name))
            yield from ((vertex(node), ("tensor", name), UNCUTTABLE) for node in readers)
    for name, producer in network.producers().items():
        if producer not in able:
            continue
        yield vertex(producer), ("tensor", name), size_bytes(dla_output(network, name))
        if name in network.outputs:
            yield ("tensor", name), "cpu", UNCUTTABLE
        for node in consumers[name]:
            yield ("tensor", name), vertex(node), UNCUTTABLE
            if node in able:
                yield vertex(node), vertex(producer), UNCUTTABLE  # nothing returns from the CPU to the DLA
