"""What a simulation is given: the hardware as it is, the scheduler's estimates of it, and the load."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from service.admission.interface import CostEstimates, ScheduledModel, SchedulerSettings


@dataclass(frozen=True)
class Arrivals:
    kind: Literal["periodic", "poisson", "bursts"]
    per_second: float  # for each stream
    streams: int = 1
    burst: int = 8  # requests that arrive together, where the kind is "bursts"

    def times(self, chance: random.Random) -> Iterator[float]:
        """Endless and ascending. Periodic streams are evenly staggered; bursts come at random moments."""
        rate = self.per_second * self.streams
        if rate <= 0:
            return
        if self.kind == "periodic":
            phase = chance.random()
            yield from ((phase + index) / rate for index in itertools.count())
        together, at = self.burst if self.kind == "bursts" else 1, 0.0
        while True:
            at += chance.expovariate(rate / together)
            yield from itertools.repeat(at, together)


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
    settings: SchedulerSettings = field(default_factory=SchedulerSettings)
    seed: int = 1
    noise: float = 0.01  # relative deviation of run times
    host_noise: float = 0.0  # the same, of preparing and finishing
    changes: Sequence[Change] = ()
    meter: bool = True  # the memory controller's load can be read
