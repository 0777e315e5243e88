"""Executors, a generator, a counter and a clock for the profiler, with slowdowns that a test knows exactly."""

import itertools
import random

from service.telemetry.board import Board
from service.telemetry.heat import Heat
from service.tools.profiler.executors import LoadedReplica, RunSpan
from service.tools.profiler.measurement import Method, measure_profile

ORIN = Board(name="Orin", is_jetson=True, peak_gbps=200.0, power_mode="MAXN")
IDLE_GBPS = 2.0
IDLE_W = 7.0


class Machine:
    """A run slows by 1% for each GB/s of others' traffic, and by `core_sharing` beside the generator at any level."""

    description = "a modelled generator"

    def __init__(self, models, *, noise=0.0, core_sharing=1.0, capacity_gbps=1000.0, seed=0, watts=None, batches=()):
        self.batches = batches  # sizes, on the GPU. Each further input adds half a run's time, and 2 GB/s
        self.watts = watts  # by label, above the idle power; None is a machine with no sensors
        self.throttles = lambda: False  # asked whenever a model starts; runs then take half as long again
        self.throttled = False
        self.models = models  # label: (run_s, GB/s)
        self.noise, self.core_sharing, self.capacity_gbps = noise, core_sharing, capacity_gbps
        self.chance = random.Random(seed)
        self.now, self.level, self.running = 0.0, None, {}
        devices = dict.fromkeys(label.split("@")[1] for label in models)
        self.executors = [Lane(self, device) for device in devices]

    def profile(self, board=ORIN, counter=None, progress=lambda *_: None, **method):
        method = Method(**{"seconds": 20, **method})
        return measure_profile(
            self.executors, self, board, method, counter=counter, read_heat=self.heat, progress=progress, timer=self
        )

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        for label, lane in self.running.items():
            slowdown = (1 + (self._traffic() - self._demand(label)) / 100) * (1.5 if self.throttled else 1)
            run_s = self.models[label][0] * (1 + lane.inputs) / 2
            lane.run_until(self.now, run_s * slowdown * (1 if self.level is None else self.core_sharing))

    def heat(self):
        if self.watts is None:
            return Heat()
        watts = IDLE_W + sum(self.watts[label] for label in self.running)
        return Heat(
            temperatures_c={"tj": 99 if self.throttled else 60}, throttled={"gpu": self.throttled}, module_w=watts
        )

    def counter(self):
        return min(self.capacity_gbps, IDLE_GBPS + self._traffic())

    def start(self, level):
        self.level = level

    def stop(self):
        gbps, self.level = 40 * self.level, None
        return gbps

    def peak_gbps(self, seconds):
        self.sleep(seconds)
        return 50.0

    def _traffic(self):
        return 40 * (self.level or 0) + sum(map(self._demand, self.running))

    def _demand(self, label):
        return self.models[label][1] + 2 * (self.running[label].inputs - 1)


class Lane:
    def __init__(self, machine, device):
        self.machine, self.device = machine, device
        self.replicas = [
            LoadedReplica(
                *(label.split("@")[0], device, "modelled", "key", "fp16", 50, run_s, 8e7),
                prepare_s=0.002,
                batch_s=tuple((size, run_s * (1 + size) / 2) for size in machine.batches if device == "gpu"),
                weight_bytes=6e7,
            )
            for label, (run_s, _) in machine.models.items()
            if label.endswith(f"@{device}")
        ]

    def start(self, model, period_s, inputs):
        assert self not in self.machine.running.values(), "two models on one device"
        self.label, self.period_s, self.free_at, self.runs = f"{model}@{self.device}", period_s, self.machine.now, []
        self.inputs = inputs
        self.luck = self.machine.chance.lognormvariate(0, self.machine.noise)
        self.machine.running[self.label] = self
        self.machine.throttled = self.machine.throttles()

    def run_until(self, now, run_s):
        while self.free_at < now:
            self.runs.append(RunSpan(self.free_at, self.free_at + run_s * self.luck))
            self.free_at += max(run_s * self.luck, self.period_s)

    def stop(self):
        del self.machine.running[self.label]
        return self.runs


def overheating(demand_gbps, hot_repeats):
    """A DLA and a GPU that are throttled whenever both run, in the first repeats."""
    machine = Machine(
        {"a@dla:0": (0.004, demand_gbps), "b@gpu": (0.002, demand_gbps)}, watts={"a@dla:0": 3, "b@gpu": 20}
    )
    both = itertools.count()
    machine.throttles = lambda: len(machine.running) == 2 and next(both) < hot_repeats
    return machine
