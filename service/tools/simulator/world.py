"""What a simulation is given: the hardware as it is, the scheduler's estimates of it, and the load."""

import heapq
import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from service.admission.interface import CostEstimates, ScheduledModel, SchedulerSettings, StageSpec

# The server's defaults, with the decoders that it gives each of three lanes on eight cores.
AS_THE_SERVER = SchedulerSettings(max_queue=256, prepare_workers=3, grant_ahead=True)


@dataclass(frozen=True)
class Arrivals:
    kind: Literal["periodic", "poisson", "bursts"]
    per_second: float  # for each stream
    streams: int = 1
    burst: int = 8  # requests that arrive together, where the kind is "bursts"
    # The rest is for periodic streams.
    phases: Literal["even", "random"] = "even"
    drift: float = 0.0  # the most by which a stream's rate differs from `per_second`, as a share of it
    jitter_ms: float = 0.0  # the most by which a request is delayed
    cameras: bool = False  # they are the server's own, so the scheduler knows each one and its period

    def times(self, chance: random.Random) -> Iterator[tuple[float, int]]:
        """Endless and ascending, each with the number of its periodic stream. Bursts come at random moments."""
        rate = self.per_second * self.streams
        if rate <= 0:
            return
        if self.kind == "periodic":
            first = chance.random()
            phases = [
                chance.random() if self.phases == "random" else (first + n) / self.streams for n in range(self.streams)
            ]
            yield from heapq.merge(
                *(zip(self._frames(phase, chance), itertools.repeat(n)) for n, phase in enumerate(phases))
            )
        together, at = self.burst if self.kind == "bursts" else 1, 0.0
        while True:
            at += chance.expovariate(rate / together)
            yield from itertools.repeat((at, 0), together)

    def _frames(self, phase: float, chance: random.Random) -> Iterator[float]:
        period_s = 1 / (self.per_second * (1 + chance.uniform(-self.drift, self.drift)))
        jitter_s = min(self.jitter_ms / 1e3, period_s)  # a stream's frames stay in order
        return ((phase + index) * period_s + chance.uniform(0, jitter_s) for index in itertools.count())


@dataclass(frozen=True)
class CropCounts:
    """How many crops a frame has, before the most is taken."""

    mean: float
    kind: Literal["fixed", "poisson", "crowds"] = "poisson"  # crowds: geometric, with many empty frames and a long tail

    def draw(self, chance: random.Random, most: int) -> int:
        if self.mean <= 0:
            return 0
        if self.kind == "fixed":
            return min(most, int(self.mean + chance.random()))
        if self.kind == "crowds":
            return min(most, int(chance.expovariate(math.log1p(1 / self.mean))))
        count, total = 0, chance.expovariate(1)
        while total < self.mean and count < most:
            count, total = count + 1, total + chance.expovariate(1)
        return count


@dataclass(frozen=True)
class Route:
    """What is called by one name: a model, a model in segments, or a pipeline."""

    name: str
    model: str  # of its first job
    deadline_s: float
    priority: int
    stages: tuple[StageSpec, ...] = ()
    counts: Mapping[int, CropCounts] = field(default_factory=dict)  # by stage


@dataclass(frozen=True)
class Change:
    """Something that happens to the hardware. The scheduler is not told."""

    at_s: float
    speed: Mapping[str, float] = field(default_factory=dict)  # by device; 1 is the speed at the start
    outside_gbps: float | None = None


@dataclass(frozen=True)
class World:
    models: Sequence[ScheduledModel]
    truth: CostEstimates
    estimates: CostEstimates
    arrivals: Mapping[str, Arrivals]
    seconds: float
    settings: SchedulerSettings = AS_THE_SERVER
    seed: int = 1
    noise: float = 0.01  # relative deviation of run times
    host_noise: float = 0.0  # the same, of preparing and finishing
    changes: Sequence[Change] = ()
    meter: bool = True  # the memory controller's load can be read
    staged: Sequence[Route] = ()  # each takes the place of a model of its name

    @property
    def routes(self) -> dict[str, Route]:
        """Those that requests arrive for."""
        routes = [Route(each.name, each.name, each.deadline_s, each.priority) for each in self.models]
        return {route.name: route for route in (*routes, *self.staged) if route.name in self.arrivals}
