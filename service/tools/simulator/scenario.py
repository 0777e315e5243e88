"""A scenario file for `abreast simulate`."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator, model_validator

from engines.core.devices import Device
from engines.core.plan import Record
from service.config.fields import Count, DeadlineMs, DeviceName, OneOrMany, Priority
from service.config.schema import AdmissionConfig, AnyCase
from service.config.toml_files import read_toml
from service.config.validation import suggest
from service.tools.simulator.world import AS_THE_SERVER

MOST_REQUESTS = 5_000_000  # about ten minutes of simulating

Milliseconds = Annotated[float, Field(ge=0, le=3_600_000)]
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


class BelievedTable(Record):
    """What the scheduler is told, over the truth."""

    run: Factor = 1
    prepare: Factor = 1
    slowdown: Factor = 1
    profiled: bool = True  # False: it is told no slowdowns, like a server with no profile


class ModelTable(Record):
    device: Annotated[tuple[DeviceName, ...], OneOrMany] = ()
    profiled_as: str | None = None
    prepare_ms: Milliseconds = 0
    run_ms: Annotated[float, Field(ge=0.001, le=3_600_000)] | None = None
    finish_ms: Milliseconds = 0
    demand_gbps: Bandwidth = 0
    slowdown: dict[str, Slowdown] = Field(default_factory=dict)
    deadline_ms: DeadlineMs | None = None
    priority: Priority = 2
    max_slowdown: Slowdown | None = None
    min_rate: Annotated[float, Field(gt=0, le=1_000_000)] | None = None
    arrivals: ArrivalsTable
    believed: BelievedTable = BelievedTable()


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
    models: Annotated[dict[str, ModelTable], Field(min_length=1)]
    changes: tuple[ChangeTable, ...] = ()

    def unknown_co_runners(self) -> list[str]:
        return [
            f"models.{name}.slowdown: no model is named {other!r}. {suggest(other, self.models)}"
            for name, table in self.models.items()
            for other in table.slowdown
            if other not in self.models
        ]

    @model_validator(mode="after")
    def _is_consistent(self) -> "Scenario":
        # A model may be tried alone with its table unchanged. Among several, a wrong name would hide contention.
        if len(self.models) > 1 and (unknown := self.unknown_co_runners()):
            raise ValueError(unknown[0])
        requests = self.seconds * sum(each.arrivals.per_second * each.arrivals.streams for each in self.models.values())
        if requests > MOST_REQUESTS:
            raise ValueError(
                f"it has about {requests:,.0f} requests, and the most is {MOST_REQUESTS:,}. Lower seconds or the rates"
            )
        return self


def load_scenario(path: Path) -> Scenario:
    return read_toml(path, Scenario)
