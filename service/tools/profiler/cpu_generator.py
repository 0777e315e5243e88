"""Memory traffic from CPU cores."""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from engines.core.tensors import Array

CHUNK_BYTES = 1 << 20  # a tenth of a millisecond: short against a model's run, long against the interpreter's share
TOTAL_BYTES = 256 << 20  # far more than any cache holds
MOST_THREADS = 16


class CpuGenerator:
    """Each thread copies for a share `level` of its time, and for the rest adds up numbers in its own cache.

    NumPy releases the GIL for both. One core stays free for the thread that drives the model's device.
    """

    def __init__(self, total_bytes: int = TOTAL_BYTES) -> None:
        self._cores = min(len(os.sched_getaffinity(0)), MOST_THREADS)
        self._threads = max(1, self._cores - 1)
        self._chunks = np.ones((max(total_bytes // CHUNK_BYTES, 2 * self._cores), CHUNK_BYTES), np.uint8)
        self._pool = ThreadPoolExecutor(self._cores, "generator")
        self._stopping = threading.Event()
        self._rates: list[Future[float]] = []
        self.description = f"{self._threads} CPU thread{'s' if self._threads > 1 else ''} copying memory"

    def start(self, level: float) -> None:
        self._start(level, self._threads)

    def stop(self) -> float:
        self._stopping.set()
        return sum(rate.result() for rate in self._rates)

    def peak_gbps(self, seconds: float) -> float:
        self._start(1.0, self._cores)
        try:
            time.sleep(seconds)
        finally:
            gbps = self.stop()
        return gbps

    def close(self) -> None:
        self._stopping.set()
        self._pool.shutdown()

    def _start(self, level: float, threads: int) -> None:
        self._stopping.clear()
        self._rates = [self._pool.submit(self._work, part, level) for part in np.array_split(self._chunks, threads)]

    def _work(self, chunks: Array, level: float) -> float:
        cached = np.broadcast_to(np.ones(2048), (64, 2048))
        half = len(chunks) // 2
        copies, copying_s = 0, 0.0
        began = now = time.perf_counter()
        while now == began or not self._stopping.is_set():
            if level and copying_s <= level * (now - began) + 1e-9:
                np.copyto(chunks[half + copies % half], chunks[copies % half])
                before, now = now, time.perf_counter()
                copies, copying_s = copies + 1, copying_s + now - before
            else:
                cached.sum()
                now = time.perf_counter()
        return 2 * copies * CHUNK_BYTES / (now - began) / 1e9  # read once and written once
