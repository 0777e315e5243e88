"""What a simulation is given: the hardware as it is, the scheduler's estimates of it, and the load."""

import heapq
import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from service.admission.interface import CostEstimates, ScheduledModel, SchedulerSettings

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

    def times(self, chance: random.Random) -> Iterator[float]:
        """Endless and ascending. Bursts come at random moments."""
        rate = self.per_second * self.streams
        if rate <= 0:
            return
        if self.kind == "periodic":
            first = chance.random()
            phases = [
                chance.random() if self.phases == "random" else (first + n) / self.streams for n in range(self.streams)
            ]
            yield from heapq.merge(*(self._frames(phase, chance) for phase in phases))
        together, at = self.burst if self.kind == "bursts" else 1, 0.0
        while True:
            at += chance.expovariate(rate / together)
            yield from itertools.repeat(at, together)

    def _frames(self, phase: float, chance: random.Random) -> Iterator[float]:
        period_s = 1 / (self.per_second * (1 + chance.uniform(-self.drift, self.drift)))
        jitter_s = min(self.jitter_ms / 1e3, period_s)  # a stream's frames stay in order
        return ((phase + index) * period_s + chance.uniform(0, jitter_s) for index in itertools.count())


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
