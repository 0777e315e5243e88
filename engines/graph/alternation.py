"""Finds the fastest way for the DLA and the host to take turns on a network.

Each node gets a turn, no earlier than those of the nodes that it reads. Even turns are the DLA's, and odd ones the
host's. The search starts with all that it can on the DLA, and gives up one of its turns after another.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator

from engines.graph.costs import multiply_adds
from engines.graph.mincut import UNCUTTABLE, sink_side
from engines.graph.network import Network, Node
from engines.graph.paces import PACES, crossing_ns, layer_ns

Turns = dict[Node, int]


def dla_turn_count(turns: Turns) -> int:
    return max(turns.values(), default=0) // 2 + 1


class Alternation:
    def __init__(self, network: Network, unsupported: Collection[Node]) -> None:
        self._network, self._unsupported = network, set(unsupported)
        producers, consumers = network.producers(), network.consumers()
        self._sources = {node: [producers[name] for name in node.reads if name in producers] for node in network.nodes}
        able = [node for node in network.nodes if node not in self._unsupported]
        self._saved_ns = {node: layer_ns(network, node, "cpu") - layer_ns(network, node, "dla") for node in able}
        self._tensors = {node: {*network.variables(node), *filter(None, node.outputs)} for node in able}
        self._crossing_ns = {name: crossing_ns(network, name) for node in able for name in self._tensors[node]}
        # The nodes that write or read each tensor. None is the host itself, for the model's inputs and outputs.
        self._users: dict[str, list[Node | None]] = {
            name: [producers.get(name), *consumers[name], *[None] * (name in network.outputs)]
            for name in self._crossing_ns
        }

    def candidates(self, most_dla_turns: int) -> Iterator[Turns]:
        """The best found for each number of the DLA's turns from two to the limit, the most first."""
        turns = self.earliest(self._unsupported)
        while dla_turn_count(turns) > 1 and self._starts_on_dla(turns):
            if dla_turn_count(turns) <= most_dla_turns:
                turns = self._polished(turns)
                if dla_turn_count(turns) == 1:
                    return
                yield turns
            on_host = _on_host(turns)
            given_up = min(self._bound_to_turns(turns), key=lambda nodes: self._loss_ns(on_host, nodes))
            turns = self.earliest(on_host | given_up)

    def earliest(self, on_host: Collection[Node]) -> Turns:
        turns: Turns = {}
        for node in self._network.nodes:
            turn = max((turns[source] for source in self._sources[node]), default=0)
            turns[node] = turn + (turn % 2 != (node in on_host))
        return turns

    def saved_ns(self, turns: Turns) -> int:
        """Against running the whole network on the CPU."""
        on_host = _on_host(turns)
        layers = sum(saved for node, saved in self._saved_ns.items() if node not in on_host)
        starts = round(dla_turn_count(turns) * PACES["dla"].start)
        return layers - starts - self._crossings_ns(self._users, on_host)

    def _crossings_ns(self, names: Iterable[str], on_host: Collection[Node]) -> int:
        sides = ((name, {user is None or user in on_host for user in self._users[name]}) for name in names)
        return sum(self._crossing_ns[name] for name, used_on in sides if len(used_on) == 2)

    def _loss_ns(self, on_host: set[Node], nodes: set[Node]) -> int:
        """From moving these nodes to the host too."""
        names = {name for node in nodes for name in self._tensors[node]}
        more_crossings = self._crossings_ns(names, on_host | nodes) - self._crossings_ns(names, on_host)
        return more_crossings + sum(self._saved_ns[node] for node in nodes)

    def _bound_to_turns(self, turns: Turns) -> list[set[Node]]:
        """For each of the DLA's turns but the first, the nodes that cannot wait for its next."""
        last = 2 * (dla_turn_count(turns) - 1)
        bound: dict[int, set[Node]] = {turn: set() for turn in range(2, last + 1, 2)}
        awaited: set[Node] = set()
        for node in reversed(self._network.nodes):
            turn = turns[node]
            if turn in bound and (turn == last or node in awaited):
                bound[turn].add(node)
            if turn % 2 or node in awaited:
                awaited.update(source for source in self._sources[node] if turns[source] == turn - turn % 2)
        return list(bound.values())

    def _starts_on_dla(self, turns: Turns) -> bool:
        return any(turn == 0 and multiply_adds(self._network, node) for node, turn in turns.items())

    def _polished(self, turns: Turns) -> Turns:
        """Moves each border between two turns to its best place, until none gains from moving."""
        border = 0
        while border <= max(turns.values()):
            on_host = sink_side(self._edges(turns, border), "dla", "host")
            kept = {node for node in _on_host(turns) if node in self._unsupported or turns[node] - border not in (0, 1)}
            trial = self.earliest(kept | {node for node in turns if node in on_host})
            is_allowed = dla_turn_count(trial) <= dla_turn_count(turns) and self._starts_on_dla(trial)
            if is_allowed and self.saved_ns(trial) > self.saved_ns(turns):
                turns, border = trial, max(border - 1, 0)
            else:
                border += 1
        return turns

    def _edges(self, turns: Turns, border: int) -> Iterator[tuple[Hashable, Hashable, int]]:
        """A flow network whose cuts divide the nodes of this turn and the next anew. A cut's capacity is its time."""
        both = dict.fromkeys(node for node, turn in turns.items() if turn - border in (0, 1))
        free = dict.fromkeys(node for node in both if node not in self._unsupported)

        def vertex(node: Node | None) -> Hashable:
            return node if node in free else "host" if node is None or turns[node] % 2 else "dla"

        for node in free:
            saved = self._saved_ns[node]
            yield ("dla", node, saved) if saved > 0 else (node, "host", -saved)
        for node in both:
            for source in filter(both.__contains__, self._sources[node]):
                # Nothing in the earlier turn reads from the later one.
                on_dla, also_on_dla = (source, node) if border % 2 else (node, source)
                yield vertex(on_dla), vertex(also_on_dla), UNCUTTABLE
        for name in {name for node in free for name in self._tensors[node]}:
            yield ("before", name), ("after", name), self._crossing_ns[name]  # paid once, however many use it
            for user in self._users[name]:
                yield vertex(user), ("before", name), UNCUTTABLE
                yield ("after", name), vertex(user), UNCUTTABLE


def _on_host(turns: Turns) -> set[Node]:
    return {node for node, turn in turns.items() if turn % 2}
