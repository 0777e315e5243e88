"""What the profiler needs of devices and of a source of outside load. A benchmark can supply its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from engines.core.plan import Precision


class RunSpan(NamedTuple):
    """One engine call, on `time.monotonic`, which all processes share."""

    started: float
    ended: float


@dataclass(frozen=True)
class LoadedReplica:
    """A model that an executor has loaded and warmed up."""

    model: str
    device: str
    hardware: str
    engine_key: str
    precision: Precision
    deadline_ms: float
    run_s: float  # from the warm-up; only sizes the trials
    traffic_bytes: float  # of one run, estimated; used where no counter can be read
    stand_in: bool = False
    priority: int = 2
    prepare_s: float = 0.0
    finish_s: float = 0.0
    megapixels: float = 0.0
    host_bytes: float = 0.0
    crop_s: float | None = None
    frame_s: tuple[tuple[float, float], ...] = ()  # preparing a camera's frame, by megapixels
    batch_s: tuple[tuple[int, float], ...] = ()  # each size of run above one, with its time in the warm-up
    weight_bytes: float = 0.0  # the part of the traffic that a batch has only once
    segment_of: str | None = None  # the model, for a later segment

    @property
    def label(self) -> str:
        return f"{self.model}@{self.device}"


class Executor(Protocol):
    """One device."""

    @property
    def replicas(self) -> Sequence[LoadedReplica]: ...

    def start(self, model: str, period_s: float, inputs: int = 1) -> None:
        """Runs the model over and over in the background, with no host work between; back to back at period 0."""

    def stop(self) -> Sequence[RunSpan]:
        """Waits for the run in progress and gives all since `start`."""


class Generator(Protocol):
    """Memory traffic from cores that are equally busy at every level, so that only the traffic differs."""

    @property
    def description(self) -> str: ...

    def start(self, level: float) -> None:
        """1 is the most traffic that it makes beside a model. 0 only computes, and is the control."""

    def stop(self) -> float:
        """The GB/s that it moved since `start`."""

    def peak_gbps(self, seconds: float) -> float:
        """The most that it can move with the machine to itself."""
