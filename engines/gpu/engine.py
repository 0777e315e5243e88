"""The GPU as a device."""

import logging
from collections import deque
from contextlib import ExitStack
from typing import Any

from engines.core.engine import Engine, Shortlist, Slot
from engines.core.errors import DeviceUnavailable
from engines.core.plan import Artifact
from engines.gpu.context import Context
from engines.gpu.driver import CudaError, import_pycuda
from engines.gpu.manifest import SCORE_COLUMN, Manifest
from engines.gpu.memory import Mirror
from engines.gpu.network import LoadedNetwork
from engines.gpu.replay import CudaGraph
from engines.gpu.streams import Stream
from engines.tensorrt.library import summarize, take_messages

log = logging.getLogger("abreast")


class _Run:
    """What stands behind a slot. Each has device buffers of its own, so that copies overlap the next run."""

    def __init__(
        self, cuda: Any, manifest: Manifest, network: LoadedNetwork, stream: Stream, cleanup: ExitStack
    ) -> None:
        mirrors = []
        for bindings in (manifest.inputs, manifest.outputs, manifest.shortlist):
            mirrors.append(Mirror(cuda, bindings))
            cleanup.callback(mirrors[-1].free)
        self.inputs, self.outputs, self.picked = mirrors
        picked = [item.memory.view(item.spec.dtype).reshape(item.spec.shape) for item in self.picked.buffers.values()]
        self.shortlist = Shortlist(*picked) if picked else None
        self.slot = Slot(self.inputs.buffers, self.outputs.buffers)
        self.graph: CudaGraph | None = None
        self._stream = stream
        self._context = network.create_context(self.inputs.addresses | self.outputs.addresses | self.picked.addresses)
        self.copied, self.done = stream.create_event(), stream.create_event()
        cleanup.callback(self._close)

    def enqueue(self) -> None:
        """The network and the copy of its results. Each call gives up the GIL, so the graph has both."""
        if self.graph is not None:
            self.graph.launch()
            return
        if not self._context.execute_async_v3(self._stream.handle):
            raise CudaError(f"TensorRT cannot start a run: {summarize(take_messages())}")
        self._stream.download(self.outputs if self.shortlist is None else self.picked)

    def record_graph(self) -> None:
        self.graph = CudaGraph(self._stream.handle, self.enqueue)

    def _close(self) -> None:
        if self.graph is not None:
            self.graph.close()
        self._context = self.copied = self.done = self.slot.shortlist = self.shortlist = None


class GpuEngine(Engine):
    queue_depth = 2

    def __init__(self, artifact: Artifact, *, slots: int = 1) -> None:
        manifest = Manifest.load(artifact.folder)
        self._cuda = cuda = import_pycuda()
        self._cleanup = ExitStack()
        self._submitted: deque[Slot] = deque()
        self._on_device = Context(cuda)
        with self._on_device, ExitStack() as cleanup:
            self._compute = self._open_stream()
            cleanup.callback(self._compute.close)
            self._copies = self._open_stream()
            cleanup.callback(self._copies.close)
            network = LoadedNetwork(cuda, artifact.folder, manifest)
            cleanup.callback(network.close)
            runs = [_Run(cuda, manifest, network, self._compute, cleanup) for _ in range(slots)]
            self._runs = {run.slot: run for run in runs}
            self.slots = list(self._runs)
            self._record_graphs(runs)
            self._cleanup = cleanup.pop_all()

    def _open_stream(self) -> Stream:
        """A subclass can put the work on a stream of its own."""
        return Stream(self._cuda)

    def _record_graphs(self, runs: list[_Run]) -> None:
        for run in runs:  # a context's first run sets things up in ways that cannot be recorded
            self._compute.upload(run.inputs)
            run.enqueue()
        self._compute.synchronize()
        try:
            for run in runs:
                run.record_graph()
        except (DeviceUnavailable, RuntimeError) as error:  # cuda-bindings raises the latter on an older driver
            log.warning("The GPU engine runs without a CUDA graph, which costs more CPU time: %s", error)

    def submit(self, slot: Slot) -> None:
        run = self._runs[slot]
        if slot in self._submitted or len(self._submitted) == self.queue_depth:
            raise ValueError("Wait for a submitted slot first.")
        slot.shortlist = None
        with self._on_device:
            self._copies.upload(run.inputs)
            self._copies.record(run.copied)
            self._compute.follow(run.copied)
            run.enqueue()
            self._compute.record(run.done)
        self._submitted.append(slot)

    def wait(self, slot: Slot) -> None:
        if not self._submitted or self._submitted[0] is not slot:
            raise ValueError("Wait for the slots in the order in which they were submitted.")
        run = self._runs[self._submitted.popleft()]
        with self._on_device:
            self._compute.wait(run.done)
            if run.shortlist is None:
                return
            if float(run.shortlist.logits[-1, SCORE_COLUMN]) <= slot.score_floor:
                slot.shortlist = run.shortlist
                return
            # Even the weakest row passes, so rows that were left out may pass too.
            self._copies.download(run.outputs)
            self._copies.record(run.copied)
            self._copies.wait(run.copied)

    def close(self) -> None:
        if self._on_device.unusable is not None:
            return
        with self._on_device:
            self._compute.synchronize()
            self._copies.synchronize()
            self._cleanup.close()
        self._on_device.unusable = "The GPU engine is closed."
