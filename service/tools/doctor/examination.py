"""All the findings on a machine, and what they come to."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from service.telemetry.board import read_board
from service.tools.doctor.findings import Finding
from service.tools.doctor.libraries import library_findings
from service.tools.doctor.machine import Machine
from service.tools.doctor.probes import Probes, run_probes
from service.tools.doctor.system import system_findings
from service.tools.doctor.tuning import tuning_findings
from service.tools.doctor.video import video_findings


@dataclass(frozen=True)
class Examination:
    machine: Machine
    findings: tuple[Finding, ...]

    @property
    def failures(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "failure"]

    @property
    def devices(self) -> list[str]:
        """On which models can be built and run. Planning and decoding need the CPU's libraries for any of them."""
        machine, probes = self.machine, self.machine.probes
        if not (probes.onnxruntime.works and probes.opencv.works):
            return []
        cores = [f"dla:{core}" for core in range(machine.dla_cores)] if machine.dla_works else []
        return [*cores, *(["gpu"] if probes.gpu.works else []), "cpu"]

    @property
    def summary(self) -> str:
        if not self.devices:
            usable = "No model can run."
        elif self.devices == ["cpu"]:
            usable = "Models will run on the CPU."
        else:
            usable = f"Models can run on {', '.join(self.devices[:-1])} and cpu."
        if count := len(self.failures):
            advice = "Mend the first and look again, since it may cause the others. " if count > 1 else ""
            return f"{count} failure{'s' * (count > 1)}. {advice}{usable}"
        if self.machine.dla_works:
            return f"{usable} `abreast doctor --selftest` proves it."
        return usable

    def as_data(self) -> dict[str, Any]:
        return {
            "ok": not self.failures,
            "summary": self.summary,
            "devices": self.devices,
            "board": self.machine.board.model_dump(mode="json"),
            "findings": [asdict(finding) for finding in self.findings],
        }


def examine(root: Path = Path("/"), probes: Probes | None = None) -> Examination:
    """Findings come in the order in which one fault causes the next."""
    board = read_board(root)
    machine = Machine(root, board, probes or run_probes(board.is_jetson))
    parts = (system_findings, library_findings, video_findings, tuning_findings)
    return Examination(machine, tuple(finding for part in parts for finding in part(machine)))
