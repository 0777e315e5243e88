"""What a self-test has seen."""

from dataclasses import dataclass, field
from typing import Any, Literal

from engines.core.devices import Device
from service.tools.doctor.selftest.cases import Case
from service.tools.doctor.selftest.running import CaseRun

CheckOutcome = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Check:
    name: str
    outcome: CheckOutcome
    text: str
    ran_on: str | None = None
    details: dict[str, Any] = field(default_factory=dict)  # for whoever reads the bug report


@dataclass(frozen=True)
class Attempt:
    case: Case
    device: Device
    run: CaseRun | None  # None where it did not come to an end
    failure: str | None


@dataclass
class Evidence:
    checks: list[Check] = field(default_factory=list)
    loadables: dict[str, Case] = field(default_factory=dict)
    unbuilt: dict[str, str] = field(default_factory=dict)  # why, by the case's name
    descriptors: dict[str, dict[str, list[dict[str, Any]]]] = field(default_factory=dict)  # by the case's name
    attempts: list[Attempt] = field(default_factory=list)
    measurements: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def dla_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.device.kind == "dla"]

    def passed_on(self, device: Device) -> list[Case]:
        return [attempt.case for attempt in self.attempts if attempt.device == device and attempt.failure is None]
