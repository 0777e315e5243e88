"""What a task provides. The front imports every task, so a task imports ONNX and OpenCV only where it uses them."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from pydantic import BaseModel, Field

from engines.core.devices import DeviceKind
from engines.core.engine import Slot
from engines.core.payloads import Options, Result
from engines.core.plan import (
    BoxTable,
    BuildConfig,
    Decoding,
    GridHead,
    ImageInput,
    Plan,
    Preprocess,
    TaskName,
    TensorSpec,
    YoloHead,
)
from engines.core.tensors import Array
from engines.tasks.metadata import ExportMetadata

if TYPE_CHECKING:
    from engines.graph.calibration import Objective
    from engines.graph.image_input import ImagePlanes
    from engines.graph.network import Network
    from engines.graph.partition import Cut
    from engines.images.fitting import FittedImage
    from engines.tasks.outputs import ModelOutputs

USE_RAW = 'Set task = "raw" to send and receive its tensors as they are.'

ReplyShortcut = Callable[["FittedImage", Slot, Options], bytes | None]  # None for outputs that it does not cover


@dataclass(frozen=True)
class ModelFile:
    """All that is known of an image model before its task is."""

    planes: "ImagePlanes"
    own_input: TensorSpec
    metadata: ExportMetadata
    settings: BuildConfig


@dataclass(frozen=True)
class Convention:
    """How the models of some family take their images."""

    name: str  # as in "YOLOX's custom"
    preprocess: Preprocess
    stated: bool = False  # the metadata says that the model is of this family
    may_crop: bool = False  # a given `resize` or `crop` is enough to ask for that fit
    crops_a_margin: bool = False
    antialiases: bool = False
    folds_normalisation: bool = False  # so that the first layer's weights show how large its pixels are


@dataclass
class Evidence:
    """Sentences for the user on how a model is read."""

    reading: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def found(self, sentence: str) -> None:
        self.reading.append(sentence)

    def assume(self, sentence: str) -> None:
        self.assumed.append(sentence)

    def warn(self, sentence: str) -> None:
        """For an assumption that is doubtful enough to be repeated at every start."""
        self.assumed.append(sentence)
        self.warnings.append(sentence)

    def extend(self, other: "Evidence") -> None:
        for name, sentences in vars(other).items():
            getattr(self, name).extend(sentences)


@dataclass(frozen=True)
class Interpretation:
    """How an image enters a network, and how its outputs are read. Most fields are the plan's of the same name."""

    task: TaskName
    decoding: Decoding
    image: ImageInput | None = None
    head: YoloHead | None = None
    class_count: int = 0
    labels: tuple[str, ...] | None = None
    table: BoxTable | None = None
    grid: GridHead | None = None
    nms: bool = True
    prototypes: str | None = None
    keypoint_shape: tuple[int, int] | None = None
    question: str | None = None
    model: ModelFile | None = None
    evidence: Evidence = field(default_factory=Evidence)


class ScoredClass(BaseModel):
    class_id: int = Field(examples=[0])
    label: str = Field(examples=["person"])
    score: float = Field(examples=[0.91])


class Postprocessor(ABC):
    """Any threads may use it at once, each with a slot of its own."""

    def score_floor(self, options: Options) -> float:
        """See `Slot.score_floor`."""
        return -math.inf

    @abstractmethod
    def finish(self, outputs: "ModelOutputs", options: Options) -> Result:
        """The result must share no memory with the slot."""

    def reply_shortcut(self, labels: Sequence[str]) -> ReplyShortcut | None:
        """From a slot straight to the native reply's JSON, where that is faster than `finish` and `Task.reply`."""
        return None


class Task(ABC):
    name: ClassVar[TaskName]
    noun: ClassVar[str]  # a model of this task, as in "a detector"
    expected_outputs: ClassVar[str] = ""  # for the error where a model that was said to be one is not
    own_settings: ClassVar[tuple[str, ...]] = ()  # keys of a model's table that mean nothing to other tasks
    reply_schema: ClassVar[type[BaseModel] | None] = None  # what `reply` gives; None where it takes no image
    # Whether KServe's metadata lists `image`. If not it lists the model's own tensors, for programs that send those.
    describes_image_input: ClassVar[bool] = False

    # In the builder's process.

    @abstractmethod
    def recognise(self, network: "Network", model: ModelFile, evidence: Evidence) -> Interpretation | None:
        """None if the network is not of this task. If it is, ends it at the tensors that the task reads.

        Raises Unsettled where it may be, and only a setting can tell.
        """

    def end_for(self, network: "Network", interpretation: Interpretation, target: DeviceKind) -> Interpretation:
        """May end the network earlier, where post-processing does its last layers' work faster than this device."""
        return interpretation

    def cut_for_dla(
        self, network: "Network", interpretation: Interpretation, cut: Callable[["Network"], "Cut"]
    ) -> tuple["Cut", Interpretation]:
        """May change the network, where its post-processing can take over layers."""
        return cut(network), interpretation

    def calibration_objective(self, network: "Network", interpretation: Interpretation) -> "Objective":
        """What INT8 must disturb least."""
        from engines.graph.calibration import Objective
        from engines.graph.outputs import joined

        return Objective(joined(network), interpretation.image)

    # In a lane.

    @abstractmethod
    def postprocessor(self, plan: Plan, kernels: ctypes.CDLL | None) -> Postprocessor: ...

    def reply(self, result: Result, labels: Sequence[str]) -> dict[str, object]:
        """Its keys in the native JSON reply."""
        return {}

    # In the front.

    @abstractmethod
    def output_specs(self, plan: Plan) -> Sequence[TensorSpec]:
        """Its outputs over KServe, for an image. A side of -1 has any length."""

    def output_arrays(self, result: Result) -> dict[str, Array]:
        """Their values, by name. By default they are the result's fields of those names."""
        return vars(result)


def own_output_specs(plan: Plan) -> Sequence[TensorSpec]:
    """What a model gives for its own tensors. What a device holds in FP16 or in scaled INT8 is read as FP32."""
    return [
        spec.model_copy(update={"dtype": "float32"}) if spec.dtype == "float16" or spec.scale else spec
        for spec in plan.own_outputs or plan.results
    ]


def scored_classes(class_ids: Array, scores: Array, labels: Sequence[str]) -> list[dict[str, object]]:
    # NumPy's own FP32 values: orjson writes them in their shortest form, with no pass to round them.
    return [
        {"class_id": class_id, "label": labels[class_id], "score": score}
        for class_id, score in zip(class_ids.tolist(), scores, strict=True)
    ]
