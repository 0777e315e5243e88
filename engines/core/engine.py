"""What every device's engine offers."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import TracebackType
from typing import TypeVar

from engines.core.tensors import Array, TensorBuffer

AnyEngine = TypeVar("AnyEngine", bound="Engine")


@dataclass(frozen=True)
class Shortlist:
    """Rows of a YOLO head that the device picked: at least all whose objectness passes the slot's floor."""

    positions: Array  # K integers, counted over level, anchor, y, x in that order
    logits: Array  # K x (5 + classes)


@dataclass(eq=False)
class Slot:
    """The buffers of one job, by tensor name.

    Any thread may fill the inputs before `submit` and read the outputs after `wait`. An image input of type uint8
    takes the fitted RGB pixels as they are, since that engine normalises on the device.
    """

    inputs: dict[str, TensorBuffer]
    outputs: dict[str, TensorBuffer]
    objectness_floor: float = -math.inf  # a logit, set with the inputs: head rows at or under it will not be read
    shortlist: Shortlist | None = None  # where `wait` sets it, it replaces the outputs, which are then stale


class Engine(ABC):
    """One built model on one device. The thread that made it is the only one to call its methods."""

    slots: list[Slot]
    queue_depth: int  # how many slots may be submitted and not yet waited for

    @abstractmethod
    def submit(self, slot: Slot) -> None:
        """Queues a run. The device runs them one at a time, in this order."""

    @abstractmethod
    def wait(self, slot: Slot) -> None:
        """Blocks, without the GIL, until the oldest submitted slot has its outputs. Raises DeviceFault."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything, unless a fault has made that unsafe. The slots' memory is gone afterwards."""

    def run(self, slot: Slot) -> None:
        self.submit(slot)
        self.wait(slot)

    def __enter__(self: AnyEngine) -> AnyEngine:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
