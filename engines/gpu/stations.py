"""Where a run takes place: device buffers, the execution contexts bound to them, and the copies to and from slots."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from engines.core.engine import Shortlist, Slot
from engines.core.tensors import Array, size_bytes
from engines.gpu.driver import CudaError
from engines.gpu.manifest import Binding, Manifest
from engines.gpu.memory import DeviceBlock, HostBlock, Transfer
from engines.gpu.network import LoadedNetwork
from engines.gpu.replay import CudaGraph
from engines.gpu.streams import Stream
from engines.tensorrt.library import summarize, take_messages

MOST_STAGED_BYTES = 128 << 10  # of an input's outputs. Up to this, the host copies them faster than it calls CUDA


class Launch:
    """The network and the copy of its results. Each call gives up the GIL, so one CUDA graph has both."""

    def __init__(self, context: Any, stream: Stream, downloads: Sequence[Transfer], cleanup: ExitStack) -> None:
        self.graph: CudaGraph | None = None
        self._context, self._stream, self._downloads = context, stream, downloads
        cleanup.callback(self._close)

    def enqueue(self) -> None:
        if self.graph is not None:
            self.graph.launch()
            return
        if not self._context.execute_async_v3(self._stream.handle):
            raise CudaError(f"TensorRT cannot start a run: {summarize(take_messages())}")
        for transfer in self._downloads:
            self._stream.download(transfer)

    def record_graph(self) -> None:
        self.graph = CudaGraph(self._stream.handle, self.enqueue)

    def _close(self) -> None:
        if self.graph is not None:
            self.graph.close()
        self._context = None


class Station(ABC):
    """Holds one run from its submission until it has been waited for."""

    launches: list[Launch]  # for one slot, two slots, and so on

    def __init__(self, cuda: Any, manifest: Manifest, rows: int, stream: Stream, cleanup: ExitStack) -> None:
        blocks = [DeviceBlock(cuda, bindings, cleanup, rows) for bindings in manifest.groups]
        self._inputs, self._outputs, self._picked = blocks
        self._addresses = [address for block in blocks for address in block.addresses]
        self.copied, self.done = stream.create_event(), stream.create_event()
        cleanup.callback(self._close)

    @abstractmethod
    def take(self, slots: Sequence[Slot]) -> Iterable[Transfer]:
        """Begins a run, and gives its uploads."""

    def downloads(self) -> Iterable[Transfer]:
        """What must follow the launch."""
        return ()

    @abstractmethod
    def collect(self) -> Iterable[tuple[Slot, Shortlist]]:
        """Once the run has ended: leaves the outputs in the slots, or else gives each one's shortlist."""

    @abstractmethod
    def whole_outputs(self, slot: Slot) -> Iterable[Transfer]:
        """For a slot whose shortlist is too short."""

    def _close(self) -> None:
        self.copied = self.done = None


class SlotStation(Station):
    """In an engine without batches, each slot has its own. The results come straight into the slot."""

    def __init__(self, cuda: Any, single: LoadedNetwork, stream: Stream, cleanup: ExitStack) -> None:
        manifest = single.manifest
        super().__init__(cuda, manifest, 1, stream, cleanup)
        inputs, outputs, picked = (HostBlock(cuda, bindings, cleanup) for bindings in manifest.groups)
        self.slot = Slot(inputs.buffers(), outputs.buffers())
        self._uploads = [Transfer(inputs.memory, self._inputs.start)]
        self._whole = [Transfer(outputs.memory, self._outputs.start)]
        self._shortlists = [(self.slot, _shortlist(manifest.shortlist, picked.rows(0)))] if manifest.shortlist else []
        results = [Transfer(picked.memory, self._picked.start)] if manifest.shortlist else self._whole
        self.launches = [Launch(single.create_context(self._addresses, stream), stream, results, cleanup)]

    def take(self, slots: Sequence[Slot]) -> Iterable[Transfer]:
        return self._uploads

    def collect(self) -> Iterable[tuple[Slot, Shortlist]]:
        return self._shortlists

    def whole_outputs(self, slot: Slot) -> Iterable[Transfer]:
        return self._whole


class SlotRows:
    """The slots of an engine with batches. They are host memory only, and neighbours can share a copy."""

    def __init__(self, cuda: Any, manifest: Manifest, count: int, cleanup: ExitStack) -> None:
        self.inputs, self.outputs = (HostBlock(cuda, bindings, cleanup, count) for bindings in manifest.groups[:2])
        self.row_of = {Slot(self.inputs.buffers(row), self.outputs.buffers(row)): row for row in range(count)}
        self.results: dict[Slot, list[Array]] = {}  # the bytes of its shortlist, or else of its outputs
        self.shortlists: dict[Slot, Shortlist] = {}
        for slot, row in self.row_of.items():
            picked: list[Array] = [np.zeros(size_bytes(binding.spec), np.uint8) for binding in manifest.shortlist]
            self.results[slot] = picked or self.outputs.rows(row)
            if picked:
                self.shortlists[slot] = _shortlist(manifest.shortlist, picked)


class BatchStation(Station):
    """Takes any slots. One alone runs on the static network, and several on the one for batches.

    A CUDA graph has fixed addresses, so small results come to the station's own pinned memory first.
    """

    def __init__(
        self,
        cuda: Any,
        single: LoadedNetwork,
        batched: LoadedNetwork,
        rows: SlotRows,
        stream: Stream,
        cleanup: ExitStack,
    ) -> None:
        manifest, sizes = single.manifest, batched.sizes
        super().__init__(cuda, manifest, sizes[-1], stream, cleanup)
        self._rows = rows
        self._slots: Sequence[Slot] = ()
        self._stretches: list[tuple[int, int, int]] = []
        is_small = sum(size_bytes(binding.spec) for binding in manifest.outputs) <= MOST_STAGED_BYTES
        staged = manifest.shortlist or (manifest.outputs if is_small else ())
        staging = HostBlock(cuda, staged, cleanup, sizes[-1])
        self._staged = [staging.rows(row) for row in range(sizes[-1])] if staged else []
        self.launches = []
        for size in (1, *sizes):
            results = self._picked if manifest.shortlist else self._outputs
            downloads = staging.transfers(0, size, results, 0) if staged else []
            context = (single if size == 1 else batched).create_context(self._addresses, stream, size)
            self.launches += [Launch(context, stream, downloads, cleanup)] * (size - len(self.launches))

    def take(self, slots: Sequence[Slot]) -> Iterable[Transfer]:
        row_of = self._rows.row_of
        self._slots = sorted(slots, key=row_of.__getitem__)
        self._stretches = _stretches([row_of[slot] for slot in self._slots])
        return self._transfers(self._rows.inputs, self._inputs)

    def downloads(self) -> Iterable[Transfer]:
        return () if self._staged else self._transfers(self._rows.outputs, self._outputs)

    def collect(self) -> Iterable[tuple[Slot, Shortlist]]:
        for slot, staged in zip(self._slots, self._staged, strict=False):
            for target, source in zip(self._rows.results[slot], staged, strict=True):
                target.data[:] = source.data  # unlike NumPy's assignment, it keeps the GIL
        shortlists = self._rows.shortlists
        return [(slot, shortlists[slot]) for slot in self._slots] if shortlists else ()

    def whole_outputs(self, slot: Slot) -> Iterable[Transfer]:
        return self._rows.outputs.transfers(self._rows.row_of[slot], 1, self._outputs, self._slots.index(slot))

    def _transfers(self, host: HostBlock, device: DeviceBlock) -> list[Transfer]:
        return [each for first, count, place in self._stretches for each in host.transfers(first, count, device, place)]


def _stretches(rows: Sequence[int]) -> list[tuple[int, int, int]]:
    """For each stretch of adjacent rows: the first, how many, and its place in the batch."""
    starts = [place for place, row in enumerate(rows) if place == 0 or row != rows[place - 1] + 1]
    return [(rows[start], end - start, start) for start, end in zip(starts, [*starts[1:], len(rows)], strict=True)]


def _shortlist(bindings: Sequence[Binding], memories: Sequence[Array]) -> Shortlist:
    pairs = zip(bindings, memories, strict=True)
    return Shortlist(*(memory.view(binding.spec.dtype).reshape(binding.spec.shape) for binding, memory in pairs))
