"""The configuration's tables and keys."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from engines.core.devices import Device
from engines.core.plan import AnyCase as AnyCase
from engines.core.plan import BuildConfig, OutputForm, Positive, Precision, Preprocess, Record, Side, TaskName
from service.admission.interface import Policy
from service.config.labels import count_labels
from service.config.validation import suggest

MEGABYTE = 1 << 20
LOWEST_PRIORITY = 1000
_ROUTE_ENDING = re.compile(r"/(infer|ready|versions/[^/]+)$")  # KServe's routes would take it for their own


def _relative_to_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL character")
    return folder / (Path.home() / Path(*path.parts[1:]) if path.parts[:1] == ("~",) else path)


def _device(value: object) -> Device:
    return value if isinstance(value, Device) else Device.parse(str(value))


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


UserPath = Annotated[Path, AfterValidator(_relative_to_file)]
DeviceName = Annotated[Device, PlainValidator(_device)]
OneOrMany = BeforeValidator(_listed)
Count = Annotated[int, Field(gt=0)]
Priority = Annotated[int, Field(ge=1, le=LOWEST_PRIORITY)]
DeadlineMs = Annotated[float, Field(gt=0, le=3_600_000, allow_inf_nan=False)]


class ServerConfig(Record):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    api_key_file: UserPath | None = None
    log_format: Annotated[Literal["text", "json"], AnyCase] = "text"
    access_log: bool = False
    device_timeout_s: Positive | None = None


class LimitsConfig(Record):
    max_body_mb: Positive = 32
    max_megapixels: Positive = 64
    max_held_mb: Positive = 1024
    max_connections: Count = 512
    body_timeout_s: Positive = 30
    max_candidates: Count = 30_000


class AdmissionConfig(Record):
    policy: Annotated[Policy, AnyCase] = "contention"
    max_queue: Count = 256
    budget_gbps: Positive | None = None


class DeepStackConfig(Record):
    model: str | None = None
    max_predictions: Count = 20


class ModelConfig(Record):
    path: UserPath
    devices: Annotated[tuple[DeviceName, ...], OneOrMany] | None = None
    fallback: DeviceName | None = None
    precision: Annotated[Precision, AnyCase] = "fp16"
    calibration: UserPath | None = None
    fp16_layers: Annotated[tuple[str, ...], OneOrMany] = ()
    task: Annotated[TaskName | None, AnyCase] = None
    output: Annotated[OutputForm | None, AnyCase] = None
    labels: UserPath | None = None
    input_size: tuple[Side, Side] | None = None
    anchors: tuple[tuple[Positive, ...], ...] | None = None
    preprocess: Preprocess | None = None
    reduced_decode: bool = False
    deadline_ms: DeadlineMs | None = None
    priority: Priority = 2
    max_slowdown: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None
    min_rate: Positive | None = None

    @field_validator("path", "labels", "calibration")
    @classmethod
    def _exists(cls, path: Path | None) -> Path | None:
        if path is not None and not path.exists():
            raise ValueError(f"{path} does not exist. Correct the path")
        return path

    @field_validator("devices")
    @classmethod
    def _some_device(cls, devices: tuple[Device, ...] | None) -> tuple[Device, ...] | None:
        if devices == ():
            raise ValueError("the list is empty. Name a device, or leave the key out for the best one that exists")
        return devices

    @field_validator("input_size", mode="before")
    @classmethod
    def _square(cls, size: object) -> object:
        return (size, size) if isinstance(size, int) else size

    @field_validator("anchors", mode="before")
    @classmethod
    def _flatten_pairs(cls, levels: Any) -> Any:
        """Takes a level as [[w, h], ...] as well as YOLOv5's [w, h, ...]."""
        if not isinstance(levels, list) or not all(isinstance(level, list) for level in levels):
            return levels
        return [[side for item in level for side in (item if isinstance(item, list) else [item])] for level in levels]

    @property
    def label_count(self) -> int | None:
        return count_labels(self.labels) if self.labels else None

    def build_config(self) -> BuildConfig:
        return BuildConfig(**{key: getattr(self, key) for key in BuildConfig.model_fields})


class Config(Record):
    version: Literal[1] = 1
    server: ServerConfig = ServerConfig()
    limits: LimitsConfig = LimitsConfig()
    admission: AdmissionConfig = AdmissionConfig()
    deepstack: DeepStackConfig = DeepStackConfig()
    models: dict[str, ModelConfig] = Field(default_factory=dict)

    @field_validator("models")
    @classmethod
    def _names_fit_a_url(cls, models: dict[str, ModelConfig]) -> dict[str, ModelConfig]:
        for name in models:
            if name.strip(" ./") != name or not name or not name.isprintable() or _ROUTE_ENDING.search(name):
                raise ValueError(f"{name!r} cannot stand in a URL. Give the model a name such as yolo")
        return models

    @model_validator(mode="after")
    def _deepstack_model_exists(self) -> "Config":
        name = self.deepstack.model
        if name is not None and self.models and name not in self.models:
            raise ValueError(f"deepstack.model: no model is named {name!r}. {suggest(name, self.models)}")
        return self
