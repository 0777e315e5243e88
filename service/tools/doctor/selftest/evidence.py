"""What a self-test has seen."""

from dataclasses import dataclass, field
from typing import Any, Literal

from engines.core.devices import Device
from service.tools.doctor.selftest.cases import Case
from service.tools.doctor.selftest.running import Run

Outcome = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Outcome
    text: str
    ran_on: str | None = None
    details: dict[str, Any] = field(default_factory=dict)  # for whoever reads the bug report


@dataclass(frozen=True)
class Trial:
    case: Case
    device: Device
    run: Run | None  # None where it did not come to an end
    failure: str | None


@dataclass
class Evidence:
    checks: list[Check] = field(default_factory=list)
    loadables: dict[str, Case] = field(default_factory=dict)
    unbuilt: dict[str, str] = field(default_factory=dict)  # why, by the case's name
    descriptors: dict[str, dict[str, list[dict[str, Any]]]] = field(default_factory=dict)  # by the case's name
    trials: list[Trial] = field(default_factory=list)
    measurements: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def dla_trials(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.device.kind == "dla"]

    def passed_on(self, device: Device) -> list[Case]:
        return [trial.case for trial in self.trials if trial.device == device and trial.failure is None]
