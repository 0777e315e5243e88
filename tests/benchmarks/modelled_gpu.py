"""A split GPU in virtual time, on which the benchmark's logic runs with no GPU."""

import random
from collections import deque

from benchmarks import gpu_contention
from service.telemetry.board import Board
from service.tools.profiler.executors import LoadedReplica


class Memory:
    """Each look at the clock takes `tick_s`, which stands for the host's work."""

    def __init__(self, tick_s):
        self.time, self.tick_s, self.works, self.chance = 0.0, tick_s, [], random.Random(0)

    def now(self):
        self.time += self.tick_s
        busy = [work for work in self.works if work.left]
        for work in busy:
            load = min(1.0, sum(other.level for other in busy if other is not work))
            work.advance(self.tick_s / (1 + work.sensitivity * load**2))
        return self.time


class ModelledWork:
    def __init__(self, memory, run_s, depth, level, sensitivity):
        self.memory, self.run_s, self.depth, self.level, self.sensitivity = memory, run_s, depth, level, sensitivity
        self.left, self.ended, self.bytes, self.runs = deque(), 0, 0.0, 1
        memory.works.append(self)

    def submit(self):
        assert len(self.left) + self.ended < self.depth
        self.left.append(self.runs * self.run_s * self.memory.chance.gauss(1, 0.01))

    def advance(self, seconds):
        self.bytes += seconds * self.level * 4e12
        self.left[0] -= seconds
        if self.left[0] <= 0:
            self.left.popleft()
            self.ended += 1

    def collect(self):
        self.memory.now()
        ended = self.ended > 0
        self.ended -= ended
        return ended

    def take_bytes(self):
        taken, self.bytes = self.bytes, 0.0
        return taken


def modelled_testbed(tick_s=5e-6):
    memory = Memory(tick_s)
    frames = LoadedReplica("frames", "gpu:small", "a model", "key", "fp16", 50, 0.001, 1e8)
    flood = LoadedReplica("flood", "gpu:large", "a model", "key", "fp32", 50, 0.0005, 2e9)
    work = {"frames": ModelledWork(memory, 0.001, 1, 0.1, 1.4), "flood": ModelledWork(memory, 0.00053, 2, 1.0, 1.0)}
    generator = ModelledWork(memory, 0.002, 2, 0.0, 0.0)
    return gpu_contention.Testbed(Board(name="a model"), frames, flood, work, generator, "a model", memory.now)
