"""What a task provides. The front imports every task, so a task imports ONNX and OpenCV only where it uses them."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pydantic import BaseModel, Field

from engines.core.payloads import Options, Result
from engines.core.plan import BuildConfig, Decoding, ImageInput, Plan, TaskName, TensorSpec, YoloHead
from engines.core.tensors import Array

if TYPE_CHECKING:
    from engines.graph.calibration import Objective
    from engines.graph.network import Network
    from engines.graph.partition import Cut
    from engines.tasks.outputs import ModelOutputs

USE_RAW = 'Set task = "raw" to send and receive its tensors as they are.'


@dataclass(frozen=True)
class Interpretation:
    """How an image enters a network, and how its outputs are read."""

    task: TaskName
    decoding: Decoding
    image: ImageInput | None = None
    head: YoloHead | None = None
    class_count: int = 0
    labels: tuple[str, ...] | None = None


class ScoredClass(BaseModel):
    class_id: int = Field(examples=[0])
    label: str = Field(examples=["person"])
    score: float = Field(examples=[0.91])


class Postprocessor(ABC):
    """Keeps no state between calls: any threads may use it at once."""

    def score_floor(self, options: Options) -> float:
        """See `Slot.score_floor`."""
        return -math.inf

    @abstractmethod
    def finish(self, outputs: "ModelOutputs", options: Options) -> Result:
        """The result must share no memory with the slot."""


class Task(ABC):
    name: ClassVar[TaskName]
    noun: ClassVar[str]  # a model of this task, as in "a detector"
    expected_outputs: ClassVar[str] = ""  # for the error where a model that was said to be one is not
    own_settings: ClassVar[tuple[str, ...]] = ()  # keys of a model's table that mean nothing to other tasks
    reply_schema: ClassVar[type[BaseModel] | None] = None  # what `reply` gives; None where it takes no image

    # In the builder's process.

    @abstractmethod
    def recognise(
        self, network: "Network", build_config: BuildConfig, names: tuple[str, ...] | None, asked: bool
    ) -> Interpretation | None:
        """None if the network is not of this task. If it is, ends it at the tensors that the task reads.

        `names` are the classes in its metadata, and `asked` says that the user named this task.
        """

    def cut_for_dla(
        self, network: "Network", interpretation: Interpretation, cut: Callable[["Network"], "Cut"]
    ) -> tuple["Cut", Interpretation]:
        """May change the network, where its post-processing can take over layers or has to give some back."""
        return cut(network), interpretation

    def calibration_objective(self, network: "Network", interpretation: Interpretation) -> "Objective":
        """What INT8 must disturb least."""
        from engines.graph.calibration import Objective

        return Objective(network, interpretation.image)

    # In a lane.

    @abstractmethod
    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor: ...

    def reply(self, result: Result, labels: Sequence[str]) -> dict[str, object]:
        """Its keys in the native JSON reply."""
        return {}

    # In the front.

    @abstractmethod
    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        """Its outputs over KServe. A side of -1 has any length."""

    def output_arrays(self, result: Result) -> dict[str, Array]:
        """Their values, by name. By default they are the result's fields of those names."""
        return vars(result)


def scored_classes(class_ids: Array, scores: Array, labels: Sequence[str]) -> list[dict[str, object]]:
    # NumPy's own FP32 values: orjson writes them in their shortest form, with no pass to round them.
    return [
        {"class_id": class_id, "label": labels[class_id], "score": score}
        for class_id, score in zip(class_ids.tolist(), scores, strict=True)
    ]
