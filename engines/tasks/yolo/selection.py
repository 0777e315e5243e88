"""Finds what a detector holds before its own NMS or choice of the best boxes, which Abreast then does in its place."""

from dataclasses import dataclass

from engines.graph.folding import SIZED_BY_DATA
from engines.graph.network import Network
from engines.tasks.yolo.columns import BOX, table_sides
from engines.tasks.yolo.probes import last_layers


@dataclass(frozen=True)
class Selection:
    ops: tuple[str, ...]  # one for each node that selects
    untouched: list[str]  # the outputs that do not pass it
    candidates: list[list[str]]  # tensors that may hold every box and its scores, the likeliest first


def find_selection(network: Network) -> Selection | None:
    sources = last_layers(network, network.outputs)
    tail = network.between(sources, network.outputs)
    selecting = [node for node in tail.nodes if node.op in {"TopK", *SIZED_BY_DATA}]
    if not selecting:
        return None
    after: set[str] = set()
    entering: dict[str, None] = {}
    for node in tail.nodes:
        if node in selecting or after.intersection(node.reads):
            entering |= dict.fromkeys(name for name in network.variables(node) if name not in after)
            after.update(node.outputs)
    before = [node for node in tail.nodes if not after.intersection(node.outputs)]
    tables = [name for node in before for name in node.outputs if table_sides(network, name)]

    def hold_all(names: list[str]) -> bool:
        return set(tail.between([*names, *sources], list(entering)).inputs) == set(names)

    class_numbers = [node for node in before if node.op == "ArgMax"]
    # Boxes that are moved apart by their class, for one NMS to serve all classes, are of no use.
    boxes = [
        name
        for name in entering
        if BOX in table_sides(network, name) and not set(class_numbers) & set(tail.between(sources, [name]).nodes)
    ]
    scores = [node.inputs[0] for node in class_numbers] or [name for name in entering if name not in boxes]
    sets = [[name] for name in tables] + [[one, other] for one in boxes for other in scores]
    candidates = list(filter(hold_all, sets))
    return Selection(tuple(node.op for node in selecting), [n for n in network.outputs if n not in after], candidates)
