"""What a request can name: a model, or a pipeline of models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from engines.core.errors import AbreastError
from engines.core.plan import Plan
from engines.tasks.detect import Detect
from engines.tasks.registry import TASKS
from engines.tasks.task import Task
from service.admission.interface import ScheduledModel, StageSpec
from service.config.labels import class_ids
from service.config.pipelines import CropConfig, PipelineConfig
from service.config.schema import Config, ModelConfig
from service.models.placement import Placement
from service.models.stages import LaterSegment, later_segments, with_segments


@dataclass(frozen=True, eq=False)
class ServedModel:
    name: str
    placements: tuple[Placement, ...]
    labels: tuple[str, ...]
    deadline_s: float
    crops: tuple["CropStage", ...] = ()  # only a pipeline has any

    @property
    def first(self) -> "ServedModel":
        """That a request's first job is for."""
        return self

    @property
    def models(self) -> Sequence["ServedModel"]:
        return (self,)

    @cached_property
    def key(self) -> str:
        return self.placements[0].key

    @cached_property
    def config(self) -> ModelConfig:
        return self.placements[0].config

    @cached_property
    def plan(self) -> Plan:
        """The first replica's. They all agree on the task, the inputs and the results."""
        return self.placements[0].artifact.plan

    @cached_property
    def priority(self) -> int:
        return self.config.priority

    @property
    def task(self) -> Task:
        return TASKS[self.plan.task]

    @cached_property
    def devices(self) -> tuple[str, ...]:
        return tuple(str(placement.device) for placement in self.placements)

    @cached_property
    def replicas(self) -> list[Placement]:
        """With those of its later segments."""
        return with_segments(self.placements)

    @cached_property
    def lanes(self) -> set[str]:
        return {str(each.device) for each in self.replicas}

    @cached_property
    def segments(self) -> tuple[LaterSegment, ...]:
        return later_segments(self.placements)

    @cached_property
    def segmented_on(self) -> tuple[str, ...]:
        """The lanes on which it has those."""
        return tuple(str(each.device) for each in self.placements if later_segments([each]))

    @cached_property
    def stages(self) -> tuple[StageSpec, ...]:
        """Of a request, after its first job."""
        return self.stages_from(0)

    @cached_property
    def class_numbers(self) -> dict[str, list[int]]:
        """By label, which two classes may share."""
        numbers: dict[str, list[int]] = {}
        for number, label in enumerate(self.labels):
            numbers.setdefault(label, []).append(number)
        return numbers

    def stages_from(self, first: int) -> tuple[StageSpec, ...]:
        """Its later segments, where its first is that stage of a request."""
        return tuple(
            StageSpec(each.key, after, None if each.on_gpu else first, segment_of=first, only_on=self.segmented_on)
            for after, each in enumerate(self.segments, first)
        )

    def scheduled(self) -> list[ScheduledModel]:
        devices: dict[str, tuple[str, ...]] = {}
        for each in self.replicas:
            devices[each.key] = (*devices.get(each.key, ()), str(each.device))
        config = self.config
        return [
            ScheduledModel(
                key,
                lanes,
                self.deadline_s,
                config.priority,
                config.max_slowdown,
                config.min_rate if key == self.key else None,
            )
            for key, lanes in devices.items()
        ]


class CropStage(NamedTuple):
    model: ServedModel
    config: CropConfig
    class_ids: frozenset[int] | None  # of the detector
    stage: int


class ServedPipeline:
    """It takes and gives what its detector does, and adds the crops' results."""

    def __init__(self, name: str, config: PipelineConfig, models: Mapping[str, ServedModel]) -> None:
        self.name, self.config = name, config
        self.models: Sequence[ServedModel] = [models[each] for each in config.models]
        self.first = detector = self.models[0]
        self.plan, self.task, self.labels = detector.plan, detector.task, detector.labels
        self.class_numbers = detector.class_numbers
        self.priority = config.priority or detector.priority
        self.deadline_s = detector.deadline_s + max(each.deadline_s for each in self.models[1:])
        if config.deadline_ms is not None:
            self.deadline_s = config.deadline_ms / 1000
        self.stages = detector.stages
        self.crops: tuple[CropStage, ...] = ()
        for model, crop in zip(self.models[1:], config.crops, strict=True):
            stage = 1 + len(self.stages)
            self.crops += (CropStage(model, crop, _class_ids(name, config.detector, crop, self.labels), stage),)
            self.stages += (StageSpec(model.key, len(detector.stages), None, crop.max_count), *model.stages_from(stage))


Served = ServedModel | ServedPipeline


def check_fit(config: Config, plans: Mapping[str, Plan], labels: Mapping[str, Sequence[str]]) -> None:
    """Raises unless each pipeline's models can do their parts, which shows only once they are built."""
    for name, pipeline in config.pipelines.items():
        plan = plans[pipeline.detector]
        if not isinstance(TASKS[plan.task], Detect):
            remedy = plan.question or "Name a model that finds boxes."
            raise AbreastError(f"pipelines.{name}.detector: {pipeline.detector} is no detector. {remedy}")
        for crop in pipeline.crops:
            if plans[crop.model].image is None:
                remedy = plans[crop.model].question or "Name an image model."
                raise AbreastError(f"pipelines.{name}.crops: {crop.model} takes tensors, not an image. {remedy}")
            _class_ids(name, pipeline.detector, crop, labels[pipeline.detector])


def _class_ids(pipeline: str, detector: str, crop: CropConfig, labels: Sequence[str]) -> frozenset[int] | None:
    return None if crop.classes is None else class_ids(crop.classes, labels, f"pipelines.{pipeline}.crops: {detector}")
