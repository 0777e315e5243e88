"""Cuts a network into segments, where returning to the DLA or calling on the GPU is faster than a tail on the CPU."""

from collections.abc import Mapping
from dataclasses import replace

from engines.core.plan import MovedNode
from engines.graph.alternation import Alternation, Turns, dla_turn_count
from engines.graph.network import Network
from engines.graph.paces import is_faster_on_gpu
from engines.graph.partition import COULD_RUN, Cut, Subgraph, own_objection

NOT_WORTH_RETURNING = f"{COULD_RUN}, but crossing to it and back would take longer than that saves"
NO_SEGMENT_LEFT = f"{COULD_RUN}, but that would be slower, or take more segments than max_dla_segments"


def cut_into_segments(
    network: Network, in_one: Cut, rejected: Mapping[str, str], most_dla_segments: int, use_gpu: bool
) -> Cut:
    """`in_one` is the best cut with one part on the DLA. It is the result itself, unless segments are faster."""
    if in_one.tail is None or not in_one.device.nodes:
        return in_one
    network = replace(network, nodes=network.between(network.inputs, network.outputs).nodes)
    objections = {node: reason for node in network.nodes if (reason := own_objection(network, node, rejected))}
    search = Alternation(network, objections)
    plain = search.earliest(in_one.tail.nodes)
    options = [turns for turns in search.candidates(most_dla_segments) if _has_fixed_borders(network, turns)]
    turns = max([plain, *reversed(options)], key=search.saved_ns)  # of equals, the one with the fewest segments
    segments = _segments(network, turns, use_gpu)
    if turns is plain:
        return _cut(network, segments, in_one.moved) if segments[-1].device == "gpu" else in_one
    reason = NO_SEGMENT_LEFT if dla_turn_count(turns) == most_dla_segments else NOT_WORTH_RETURNING
    on_host = (node for node, turn in turns.items() if turn % 2)
    moved = (MovedNode(name=node.name, op=node.op, reason=objections.get(node, reason)) for node in on_host)
    return _cut(network, segments, tuple(moved))


def _subgraphs(network: Network, turns: Turns) -> list[Network]:
    """One for each turn, whose outputs are what later ones read and what the model gives."""
    graphs: list[Network] = []
    for turn in range(max(turns.values()) + 1):
        needed = {*network.outputs, *(name for node in turns if turns[node] > turn for name in node.reads)}
        outputs = [name for node in turns if turns[node] == turn for name in node.outputs if name in needed]
        graphs.append(network.between(_known_before(network, graphs), outputs))
    return graphs


def _known_before(network: Network, earlier: list[Network]) -> list[str]:
    return [*network.inputs, *(name for graph in earlier for name in graph.outputs)]


def _has_fixed_borders(network: Network, turns: Turns) -> bool:
    names = _known_before(network, _subgraphs(network, turns))
    return all(name in network.shapes and name in network.dtypes for name in names)


def _segments(network: Network, turns: Turns, use_gpu: bool) -> list[Subgraph]:
    """A last one on the CPU is the tail, which gives all the model's outputs."""
    graphs = _subgraphs(network, turns)
    known = _known_before(network, graphs)
    needs_tail = not set(network.outputs) <= set(known)  # for an output that is a constant
    if needs_tail and len(graphs) % 2:
        graphs.append(network.between(known, []))
    segments = []
    for turn, graph in enumerate(graphs):
        is_last = graph is graphs[-1]
        if turn % 2 == 0:
            segments.append(Subgraph("dla", graph))
        elif use_gpu and not (is_last and needs_tail) and is_faster_on_gpu(graph):
            segments.append(Subgraph("gpu", graph))
        else:
            tail = network.between(_known_before(network, graphs[:-1]), network.outputs)
            segments.append(Subgraph("cpu", tail if is_last else graph))
    return segments


def _cut(network: Network, segments: list[Subgraph], moved: tuple[MovedNode, ...]) -> Cut:
    on_dla, on_host = ([segment.graph for segment in segments[side::2]] for side in (0, 1))
    nodes = {node for graph in on_dla for node in graph.nodes}
    read_on_dla = {name for graph in on_dla for name in graph.inputs}
    read_on_host = {*network.outputs, *(name for graph in on_host for name in graph.inputs)}
    device = replace(
        network,
        nodes=[node for node in network.nodes if node in nodes],
        inputs=[name for name in dict.fromkeys(_known_before(network, on_host)) if name in read_on_dla],
        outputs=[name for graph in on_dla for name in graph.outputs if name in read_on_host],
    )
    made_on_dla = device.producers()
    device.inputs = [name for name in device.inputs if name not in made_on_dla]  # the tail passes some on
    tail = segments[-1].graph if segments[-1].device == "cpu" else None
    return Cut(device, tail, moved, segments=tuple(segments))
