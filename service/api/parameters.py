"""A request's settings, as every protocol spells them."""

from collections.abc import Mapping
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from engines.core.payloads import Options, PixelFormat
from engines.core.plan import Record
from service.config.fields import DeadlineMs, Priority
from service.config.schema import AnyCase, LimitsConfig
from service.config.validation import describe_validation_error
from service.models.served import Served
from service.runtime.errors import RequestError

Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
FrameSide = Annotated[int, Field(ge=1, le=1_000_000)]
Checked = TypeVar("Checked", bound=BaseModel)

_MOST_CLASS_CHARACTERS = 64 << 10  # as many as a URL can hold


def checked(kind: type[Checked], values: Mapping[str, object], code: str = "bad_parameter") -> Checked:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise RequestError(code, describe_validation_error(error, kind)) from None


class ResultParameters(Record):
    conf: Share = Field(Options.conf, description="The least score of a detection or, if given, of a class.")
    iou: Share = Field(Options.iou, description="Boxes of one class that overlap by more are merged.")
    max_det: int = Field(Options.max_det, ge=1, le=30_000, description="The most detections.")
    classes: tuple[str, ...] = Field((), description="Only these: class numbers or labels, with commas between.")
    top_k: int = Field(Options.top_k, ge=1, le=100_000, description="How many classes a classifier gives.")

    @field_validator("classes", mode="before")
    @classmethod
    def _as_texts(cls, value: object) -> object:
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str | int | float) for item in items):
            raise ValueError("give class numbers or labels, in one flat list")
        texts = list(dict.fromkeys(map(str, items)))
        if sum(map(len, texts)) > _MOST_CLASS_CHARACTERS:
            raise ValueError(f"the list has over {_MOST_CLASS_CHARACTERS} characters. Leave it out for all classes")
        return texts

    def options(self, model: Served, limits: LimitsConfig) -> Options:
        class_ids = {number for text in self.classes for number in _class_ids(text, model)}
        return Options(
            self.conf,
            self.iou,
            self.max_det,
            tuple(sorted(class_ids)) or None,
            self.top_k,
            max_candidates=limits.max_candidates,
            class_conf=self.conf if "conf" in self.model_fields_set else 0.0,
        )


class InferParameters(ResultParameters):
    deadline_ms: DeadlineMs | None = Field(
        None, description="From the body's arrival to the reply. Default: the model's."
    )
    priority: Priority | None = Field(None, description="1 is highest. Default: the model's.")
    format: Annotated[PixelFormat | None, AnyCase] = Field(None, description="The image is a raw frame of this format.")
    width: FrameSide | None = Field(None, description="Of a raw frame.")
    height: FrameSide | None = Field(None, description="Of a raw frame.")

    @model_validator(mode="after")
    def _frame_is_whole(self) -> "InferParameters":
        if (self.format, self.width, self.height).count(None) not in (0, 3):
            raise ValueError("A raw frame needs all of format (rgb, bgr or nv12), width and height")
        return self


def _class_ids(text: str, model: Served) -> list[int]:
    numbers = model.class_numbers
    if not text.isdecimal() and text in numbers:  # a label may have commas of its own
        return numbers[text]
    found = []
    for item in filter(None, map(str.strip, text.split(","))):
        if item.isdecimal() and len(item) < 10 and int(item) < len(model.labels):
            found.append(int(item))
        elif item in numbers:
            found += numbers[item]
        else:
            raise RequestError(
                "bad_parameter",
                f"classes: {model.name} has no class {item[:100]!r}. "
                f"Give numbers under {len(model.labels)}, or labels as /v1/models lists them.",
            )
    return found
