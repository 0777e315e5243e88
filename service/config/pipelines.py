"""A pipeline's table: a detector, and the models that look at what it finds."""

from collections.abc import Collection, Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field, StrictInt, field_validator

from engines.core.plan import Record
from service.config.fields import DeadlineMs, Priority
from service.config.validation import suggest

MOST_CROPS = 300  # a detector's usual `max_det`


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple | None) else [value]


class CropConfig(Record):
    model: str
    classes: Annotated[tuple[StrictInt | str, ...] | None, BeforeValidator(_listed)] = None  # labels or their numbers
    min_size: Annotated[int, Field(ge=0)] = 0  # pixels, of the crop's shorter side
    max_count: Annotated[int, Field(ge=1, le=MOST_CROPS)] = 16

    @field_validator("classes")
    @classmethod
    def _some_class(cls, classes: tuple[int | str, ...] | None) -> tuple[int | str, ...] | None:
        if classes == ():
            raise ValueError("the list is empty. Name a class, or leave the key out for all of them")
        return classes


class PipelineConfig(Record):
    detector: str
    crops: Annotated[tuple[CropConfig, ...], BeforeValidator(_listed)]
    deadline_ms: DeadlineMs | None = None
    priority: Priority | None = None  # by default the detector's

    @field_validator("crops")
    @classmethod
    def _each_model_once(cls, crops: tuple[CropConfig, ...]) -> tuple[CropConfig, ...]:
        names = [each.model for each in crops]
        if not names:
            raise ValueError('the list is empty. Add a model for the crops, as in [{ model = "resnet" }]')
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"{twice!r} is there twice. Give it one entry, with all of its classes")
        return crops

    @property
    def models(self) -> list[str]:
        return [self.detector, *(each.model for each in self.crops)]


def check_pipelines(pipelines: Mapping[str, PipelineConfig], models: Collection[str]) -> None:
    for name, pipeline in pipelines.items():
        if name in models:
            raise ValueError(f"pipelines.{name}: a model has that name too. Rename one of them")
        for model in pipeline.models:
            if model not in models:
                raise ValueError(f"pipelines.{name}: no model is named {model!r}. {suggest(model, models)}")
