"""The minimum cut of a flow network."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterable

UNCUTTABLE = 1 << 62


def sink_side(edges: Iterable[tuple[Hashable, Hashable, int]], source: Hashable, sink: Hashable) -> set[Hashable]:
    """The smallest sink side among the minimum cuts, by Edmonds and Karp's shortest augmenting paths."""
    spare: defaultdict[Hashable, defaultdict[Hashable, int]] = defaultdict(lambda: defaultdict(int))
    for start, end, capacity in edges:
        spare[start][end] += capacity
        spare[end][start] += 0
    while True:
        # The search runs backwards, so that when it fails it has found all that can still reach the sink.
        toward_sink, pending = {sink: sink}, deque([sink])
        while pending and source not in toward_sink:
            end = pending.popleft()
            for start in spare[end]:
                if start not in toward_sink and spare[start][end] > 0:
                    toward_sink[start] = end
                    pending.append(start)
        if source not in toward_sink:
            return set(toward_sink)
        path = [(source, toward_sink[source])]
        while path[-1][1] != sink:
            path.append((path[-1][1], toward_sink[path[-1][1]]))
        flow = min(spare[start][end] for start, end in path)
        for start, end in path:
            spare[start][end] -= flow
            spare[end][start] += flow
