"""The GPU as a device."""

import logging
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from engines.core.engine import Engine, Slot
from engines.core.errors import DeviceUnavailable
from engines.core.plan import Artifact
from engines.core.tensors import size_bytes
from engines.gpu.batch_sizes import STATIONS
from engines.gpu.context import Context
from engines.gpu.driver import import_pycuda
from engines.gpu.manifest import SCORE_COLUMN, BatchManifest, Manifest
from engines.gpu.network import LoadedNetwork
from engines.gpu.stations import BatchStation, Launch, SlotRows, SlotStation, Station
from engines.gpu.streams import Stream, shared_stream

MOST_SLOT_BYTES = 32 << 20  # of pinned memory, beyond what one full batch and the single runs need

log = logging.getLogger("abreast")


class GpuEngine(Engine):
    queue_depth = STATIONS
    batch_sizes: tuple[int, ...] = (1,)  # a run takes as long as one of the first of these that holds it

    def __init__(self, artifact: Artifact, *, slots: int = 1) -> None:
        """`slots` counts runs. With batches there are that many full ones' worth, as far as memory allows."""
        manifest = Manifest.load(artifact.folder)
        self._cuda = cuda = import_pycuda()
        self._cleanup = ExitStack()
        self._submitted: deque[tuple[Sequence[Slot], Station]] = deque()
        self._own: dict[Slot, Station] = {}  # without batches
        self._shared: deque[Station] = deque()  # with batches: taken in turn
        self._on_device = Context(cuda)
        with self._on_device, ExitStack() as cleanup:
            self._compute, self._copies = self._open_streams(cleanup)
            network = LoadedNetwork(cuda, artifact.folder, manifest, cleanup)
            if BatchManifest.is_in(artifact.folder):
                self._open_batches(artifact.folder, network, slots, cleanup)
            else:
                stations = [SlotStation(cuda, network, self._compute, cleanup) for _ in range(slots)]
                self._own = {station.slot: station for station in stations}
                self.slots = list(self._own)
            self._record_graphs()
            self._cleanup = cleanup.pop_all()
        self._cleanup.callback(self._forget_shortlists)

    @property
    def driver_queue(self) -> object:
        return self._compute

    def _open_streams(self, cleanup: ExitStack) -> tuple[Stream, Stream]:
        """For runs and for copies. A thread's engines share the first, so one's run can queue behind another's."""
        return cleanup.enter_context(shared_stream(self._cuda)), cleanup.enter_context(closing(Stream(self._cuda)))

    def _open_batches(self, folder: Path, single: LoadedNetwork, runs: int, cleanup: ExitStack) -> None:
        cuda, manifest = self._cuda, BatchManifest.load(folder)
        batched = LoadedNetwork(cuda, folder, manifest, cleanup)
        self.max_batch, self.batch_sizes = manifest.sizes[-1], (1, *manifest.sizes)
        slot_bytes = sum(size_bytes(binding.spec) for group in manifest.groups for binding in group)
        count = min(runs * self.max_batch, runs - 1 + self.max_batch + MOST_SLOT_BYTES // slot_bytes)
        rows = SlotRows(cuda, single.manifest, count, cleanup)
        self.slots = list(rows.row_of)
        self._shared.extend(BatchStation(cuda, single, batched, rows, self._compute, cleanup) for _ in range(STATIONS))

    def _record_graphs(self) -> None:
        self._launches: list[Launch] = []
        for station in (*self._own.values(), *self._shared):
            for transfer in station.take(self.slots[: self.max_batch]):
                self._compute.upload(transfer)
            self._launches += list(dict.fromkeys(station.launches))
        for launch in self._launches:  # a context's first run sets things up in ways that cannot be recorded
            launch.enqueue()
        self._compute.synchronize()
        try:
            for launch in self._launches:
                launch.record_graph()
        except (DeviceUnavailable, RuntimeError) as error:  # cuda-bindings raises the latter on an older driver
            log.warning("The GPU engine runs without a CUDA graph, which costs more CPU time: %s", error)

    def submit(self, slot: Slot) -> None:
        self.submit_batch((slot,))

    def submit_batch(self, slots: Sequence[Slot]) -> None:
        slots, chosen = tuple(slots), set(slots)
        if not 0 < len(chosen) == len(slots) <= self.max_batch:
            raise ValueError(f"A run takes 1 to {self.max_batch} slots, each once.")
        if len(self._submitted) == self.queue_depth or not all(chosen.isdisjoint(run) for run, _ in self._submitted):
            raise ValueError("Wait for a submitted slot first.")
        station = self._shared[0] if self._shared else self._own[slots[0]]
        for slot in slots:
            slot.shortlist = None
        with self._on_device:
            for transfer in station.take(slots):
                self._copies.upload(transfer)
            self._copies.record(station.copied)
            self._compute.follow(station.copied)
            self._launch(station, len(slots))
            self._compute.record(station.done)
        self._shared.rotate()
        self._submitted.append((slots, station))

    def _launch(self, station: Station, count: int) -> None:
        station.launches[count - 1].enqueue()
        for transfer in station.downloads():
            self._compute.download(transfer)

    def wait(self, slot: Slot) -> None:
        if not self._submitted or self._submitted[0][0][0] is not slot:
            raise ValueError("Wait for the slots in the order in which they were submitted.")
        _, station = self._submitted.popleft()
        with self._on_device:
            self._compute.wait(station.done)
            is_short = False
            for each, shortlist in station.collect():
                if float(shortlist.logits[-1, SCORE_COLUMN]) <= each.score_floor:
                    each.shortlist = shortlist
                    continue
                is_short = True  # even the weakest row passes, so rows that were left out may pass too
                for transfer in station.whole_outputs(each):
                    self._copies.download(transfer)
            if is_short:
                self._copies.record(station.copied)
                self._copies.wait(station.copied)

    def _forget_shortlists(self) -> None:
        for slot in self.slots:
            slot.shortlist = None

    def close(self) -> None:
        if self._on_device.unusable is not None:
            return
        with self._on_device:
            self._compute.synchronize()
            self._copies.synchronize()
            self._cleanup.close()
        self._on_device.unusable = "The GPU engine is closed."
