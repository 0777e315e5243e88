"""What every device's engine offers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from types import TracebackType
from typing import TypeVar

from engines.core.tensors import Array, TensorBuffer

AnyEngine = TypeVar("AnyEngine", bound="Engine")


@dataclass(frozen=True, eq=False)
class Shortlist:
    """The rows of the outputs that the device ranks highest: at least all whose score passes the slot's floor."""

    positions: Array  # K integers, counted as the task counts its rows
    logits: Array  # K rows


@dataclass(eq=False)
class Slot:
    """The buffers of one job, by tensor name.

    Any thread may fill the inputs before `submit` and read the outputs after `wait`. An image input of type uint8
    takes the fitted RGB pixels as they are, since that engine normalises on the device.
    """

    inputs: dict[str, TensorBuffer]
    outputs: dict[str, TensorBuffer]
    score_floor: float = -math.inf  # set with the inputs: rows that score no more than this will not be read
    segment: int = 0  # which of the plan's segments `submit` runs
    shortlist: Shortlist | None = None  # where `wait` sets it, it replaces the outputs, which are then stale


class Engine(ABC):
    """One built model on one device. One thread at a time calls its methods: for the GPU, the one that made it."""

    slots: list[Slot]
    queue_depth: int  # how many runs may be submitted and not yet waited for
    max_batch: int = 1  # how many slots one run may have

    @property
    def driver_queue(self) -> object:
        """Engines that have the same one also run each other's submissions in order."""
        return self

    @abstractmethod
    def submit(self, slot: Slot) -> None:
        """Queues a run. The device runs them one at a time, in this order."""

    @abstractmethod
    def wait(self, slot: Slot) -> None:
        """Blocks, without the GIL, until the oldest submitted slot has its outputs. Raises DeviceFault."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything, unless a fault has made that unsafe. The slots' memory is gone afterwards."""

    def submit_batch(self, slots: Sequence[Slot]) -> None:
        """Queues one run of up to `max_batch` slots. A `wait` for the first of them gives all their outputs."""
        (slot,) = slots
        self.submit(slot)

    def run(self, slot: Slot) -> None:
        self.submit(slot)
        self.wait(slot)

    def __enter__(self: AnyEngine) -> AnyEngine:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
