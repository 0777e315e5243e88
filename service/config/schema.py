"""The configuration's tables and keys."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from engines.core.devices import Device
from engines.core.plan import AnyCase as AnyCase
from engines.core.plan import BuildConfig, OutputForm, Positive, Precision, Preprocess, Record, Side, TaskName
from service.admission.interface import Policy
from service.config.cameras import CameraConfig, check_cameras
from service.config.fields import Count, DeadlineMs, DeviceName, OneOrMany, Priority, UserPath
from service.config.labels import count_labels
from service.config.mqtt import MqttConfig
from service.config.pipelines import PipelineConfig, check_pipelines
from service.config.validation import suggest

MEGABYTE = 1 << 20
MOST_BATCH = 256
_ROUTE_ENDING = re.compile(r"/(infer|ready|versions/[^/]+)$")  # KServe's routes would take it for their own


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
    unsupported_on: Annotated[Literal["cpu", "gpu"], AnyCase] = "cpu"
    max_dla_segments: Annotated[int, Field(ge=1, le=16)] | None = None
    max_batch: Annotated[int, Field(ge=1, le=MOST_BATCH)] | None = None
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
    pipelines: dict[str, PipelineConfig] = Field(default_factory=dict)
    cameras: dict[str, CameraConfig] = Field(default_factory=dict)
    mqtt: MqttConfig | None = None

    @field_validator("models", "pipelines")
    @classmethod
    def _names_fit_a_url(cls, tables: dict[str, Any]) -> dict[str, Any]:
        for name in tables:
            if name.strip(" ./") != name or not name or not name.isprintable() or _ROUTE_ENDING.search(name):
                raise ValueError(f"{name!r} cannot stand in a URL. Give it a name such as yolo")
        return tables

    @model_validator(mode="after")
    def _named_models_exist(self) -> "Config":
        """A file with no models is checked again once the command line or the defaults have added some."""
        if not self.models:
            return self
        check_pipelines(self.pipelines, self.models)
        served = [*self.models, *self.pipelines]
        if (name := self.deepstack.model) is not None and name not in served:
            raise ValueError(f"deepstack.model: no model is named {name!r}. {suggest(name, served)}")
        check_cameras(self.cameras, served)
        return self
