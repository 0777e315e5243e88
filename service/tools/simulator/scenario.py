"""A scenario file for `abreast simulate`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from engines.core.devices import Device
from engines.core.plan import Record
from service.config.fields import Count, DeadlineMs, DeviceName, OneOrMany, Priority
from service.config.pipelines import MOST_CROPS, CropConfig
from service.config.schema import MOST_BATCH, AdmissionConfig, AnyCase
from service.config.toml_files import read_toml
from service.config.validation import suggest
from service.tools.simulator.routes import owner_of
from service.tools.simulator.world import AS_THE_SERVER

MOST_REQUESTS = 5_000_000  # about ten minutes of simulating
_MOST_SEGMENTS = 32

Milliseconds = Annotated[float, Field(ge=0, le=3_600_000)]
RunMs = Annotated[float, Field(ge=0.001, le=3_600_000)]
Bandwidth = Annotated[float, Field(ge=0, le=100_000)]
Factor = Annotated[float, Field(ge=0.01, le=100)]
Noise = Annotated[float, Field(ge=0, le=1)]
Slowdown = Annotated[float, Field(ge=1, le=1000)]


class ArrivalsTable(Record):
    kind: Annotated[Literal["periodic", "poisson", "bursts"], AnyCase] = "periodic"
    per_second: Annotated[float, Field(ge=0, le=1_000_000)]
    streams: Annotated[int, Field(ge=0, le=100_000)] = 1
    burst: Annotated[int, Field(ge=1, le=100_000)] = 8
    phases: Annotated[Literal["even", "random"], AnyCase] = "even"
    drift: Annotated[float, Field(ge=0, le=0.5)] = 0
    jitter_ms: Milliseconds = 0
    cameras: bool = False

    @model_validator(mode="after")
    def _cameras_are_periodic(self) -> "ArrivalsTable":
        if self.cameras and self.kind != "periodic":
            raise ValueError(f'cameras have a period, but the kind is {self.kind!r}. Make it "periodic"')
        return self


class BelievedTable(Record):
    """What the scheduler is told, over the truth."""

    run: Factor = 1
    prepare: Factor = 1
    slowdown: Factor = 1
    profiled: bool = True  # False: it is told no slowdowns, like a server with no profile


class SegmentTable(Record):
    """One after the first."""

    device: Annotated[Literal["dla", "gpu"], AnyCase] = "dla"
    cpu_ms: Milliseconds = 0  # before it
    run_ms: RunMs


class ModelTable(Record):
    device: Annotated[tuple[DeviceName, ...], OneOrMany] = ()
    profiled_as: str | None = None
    prepare_ms: Milliseconds = 0
    run_ms: RunMs | None = None
    finish_ms: Milliseconds = 0
    demand_gbps: Bandwidth = 0
    slowdown: dict[str, Slowdown] = Field(default_factory=dict)
    deadline_ms: DeadlineMs | None = None
    priority: Priority = 2
    max_slowdown: Slowdown | None = None
    min_rate: Annotated[float, Field(gt=0, le=1_000_000)] | None = None
    crop_ms: Milliseconds | None = None
    max_batch: Annotated[int, Field(ge=1, le=MOST_BATCH)] = 1
    batch_ms: RunMs | None = None  # of a full batch
    batch_gbps: Bandwidth | None = None
    segments: Annotated[tuple[SegmentTable, ...], Field(max_length=_MOST_SEGMENTS)] = ()
    arrivals: ArrivalsTable | None = None  # a model may serve pipelines alone
    believed: BelievedTable = BelievedTable()

    @model_validator(mode="after")
    def _is_consistent(self) -> "ModelTable":
        kinds = {device.kind for device in self.device}
        if (self.max_batch > 1) != (self.batch_ms is not None) or (self.batch_gbps and self.max_batch == 1):
            raise ValueError("batches need both max_batch, above 1, and batch_ms, the time of a full one")
        if self.batch_ms is not None and self.batch_ms < (self.run_ms or 0):
            raise ValueError("batch_ms is less than run_ms. Give the time of the whole batch, not that of each input")
        if self.max_batch > 1 and kinds and "gpu" not in kinds:
            raise ValueError("only the GPU runs batches. Leave max_batch and batch_ms out")
        if self.segments and kinds - {"dla"}:
            raise ValueError("only a model on the DLA has segments. Give its other devices a table of their own")
        return self


class CropsTable(Record):
    model: str
    mean: Annotated[float, Field(ge=0, le=10_000)]  # of a frame, before max_count
    kind: Annotated[Literal["fixed", "poisson", "crowds"], AnyCase] = "poisson"
    max_count: Annotated[int, Field(ge=1, le=MOST_CROPS)] = CropConfig.model_fields["max_count"].default


class PipelineTable(Record):
    """Without a detector or crops, it takes those of the profile's pipeline of its name."""

    detector: str | None = None
    crops: Annotated[tuple[CropsTable, ...], OneOrMany] = ()
    deadline_ms: DeadlineMs | None = None
    priority: Priority | None = None
    arrivals: ArrivalsTable

    @property
    def models(self) -> list[str]:
        return [*([] if self.detector is None else [self.detector]), *(each.model for each in self.crops)]


class AdmissionTable(AdmissionConfig):
    prepare_workers: Count | None = AS_THE_SERVER.prepare_workers
    grant_ahead: bool = AS_THE_SERVER.grant_ahead


class ChangeTable(Record):
    at_s: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    speed: dict[str, Factor] = Field(default_factory=dict)
    outside_gbps: Bandwidth | None = None

    @field_validator("speed")
    @classmethod
    def _devices(cls, speed: dict[str, float]) -> dict[str, float]:
        return {str(Device.parse(device)): factor for device, factor in speed.items()}


class Scenario(Record):
    version: Literal[1] = 1
    seconds: Annotated[float, Field(ge=0.001, le=86_400)] = 60
    seed: int = 1
    noise: Noise = 0.01
    host_noise: Noise = 0
    peak_gbps: Annotated[float, Field(ge=0.1, le=100_000)] = 150
    meter: bool = True
    admission: AdmissionTable = AdmissionTable()
    models: dict[str, ModelTable] = Field(default_factory=dict)
    pipelines: dict[str, PipelineTable] = Field(default_factory=dict)
    changes: tuple[ChangeTable, ...] = ()

    @property
    def arrivals(self) -> dict[str, ArrivalsTable]:
        """By model or pipeline."""
        tables: dict[str, ModelTable | PipelineTable] = {**self.models, **self.pipelines}
        return {name: table.arrivals for name, table in tables.items() if table.arrivals is not None}

    def unknown_co_runners(self) -> list[str]:
        return [
            f"models.{name}.slowdown: no model is named {other!r}. {suggest(other, self.models)}"
            for name, table in self.models.items()
            for other in table.slowdown
            if other not in self.models
        ]

    @model_validator(mode="after")
    def _is_consistent(self) -> "Scenario":
        if not self.models and not self.pipelines:
            raise ValueError("models is missing. Add a table such as [models.camera]")
        if twice := self.models.keys() & self.pipelines.keys():
            raise ValueError(f"pipelines.{min(twice)}: a model has that name too. Rename one of them")
        if segment := next((name for name in self.models if owner_of(name) != name), None):
            raise ValueError(f"models.{segment}: that is the name of a segment. Rename it, or use the key segments")
        # A model may be tried alone with its table unchanged. Among several, a wrong name would hide contention.
        if len(self.models) > 1 and (unknown := self.unknown_co_runners()):
            raise ValueError(unknown[0])
        requests = self.seconds * sum(each.per_second * each.streams for each in self.arrivals.values())
        if requests > MOST_REQUESTS:
            raise ValueError(
                f"it has about {requests:,.0f} requests, and the most is {MOST_REQUESTS:,}. Lower seconds or the rates"
            )
        return self


def load_scenario(path: Path) -> Scenario:
    return read_toml(path, Scenario)
