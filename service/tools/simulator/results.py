"""What a simulation counts."""

from collections import Counter
from dataclasses import dataclass, field

from service.admission.interface import Snapshot
from service.common.percentiles import nearest_rank


@dataclass(frozen=True)
class CropsResult:
    """Of the replies that were on time."""

    found: int
    left_out: int
    partial: int  # replies with crops left out


@dataclass(frozen=True)
class ModelResult:
    offered: int
    refused: int
    on_time: int
    late: int  # with the dropped
    dropped: int
    goodput_per_s: float
    p99_ms: float | None  # of the answered requests; None if there were none
    refusals: dict[str, int]  # by reason
    served: float  # the replies on time, each counted as the share of its crops that it has
    crops: CropsResult

    @property
    def on_time_share(self) -> float:
        """Of the offered requests. A reply that lacks crops counts in part."""
        return self.served / self.offered if self.offered else 1.0

    @property
    def kept_share(self) -> float:
        """Of the admitted requests, those on time."""
        return self.on_time / (self.on_time + self.late) if self.on_time + self.late else 1.0


@dataclass(frozen=True)
class SimulationResult:
    models: dict[str, ModelResult]
    busy: dict[str, float]  # each device's share of the time
    snapshot: Snapshot  # the scheduler's view at the end


@dataclass
class Tally:
    offered: int = 0
    on_time: int = 0
    dropped: int = 0
    refusals: Counter[str] = field(default_factory=Counter)
    latencies: list[float] = field(default_factory=list)
    served: float = 0.0
    crops_found: int = 0
    crops_left_out: int = 0
    partial: int = 0

    def count_on_time(self, found: int, left_out: int) -> None:
        self.on_time += 1
        self.served += 1 - left_out / found if found else 1
        self.crops_found += found
        self.crops_left_out += left_out
        self.partial += left_out > 0

    def outcome(self, seconds: float) -> ModelResult:
        ordered = sorted(self.latencies)
        return ModelResult(
            offered=self.offered,
            refused=self.refusals.total(),
            on_time=self.on_time,
            late=len(ordered) - self.on_time + self.dropped,
            dropped=self.dropped,
            goodput_per_s=self.served / seconds,
            p99_ms=1e3 * nearest_rank(ordered, 99) if ordered else None,
            refusals=dict(self.refusals),
            served=self.served,
            crops=CropsResult(self.crops_found, self.crops_left_out, self.partial),
        )
