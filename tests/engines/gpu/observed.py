"""The GPU engine, with a view of its insides and a choice of stream."""

from benchmarks.borrowed_stream import BorrowingEngine


class ObservedEngine(BorrowingEngine):
    def __init__(self, artifact, *, slots=1, stream=None):
        super().__init__(artifact, slots=slots, stream=stream)

    @property
    def replays_graphs(self):
        return all(launch.graph is not None for launch in self._launches)
