"""The one file that a self-test leaves for a bug report."""

import json
import os
import platform
import re
from collections import Counter
from dataclasses import asdict
from datetime import datetime, timezone
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from engines.core.errors import AbreastError
from service.common.writing import check_output, write_whole
from service.tools.doctor.examination import Examination
from service.tools.doctor.selftest.assumptions import judge_assumptions
from service.tools.doctor.selftest.evidence import Evidence

FORMAT = "abreast-selftest"
VERSION = 1
PACKAGES = (
    "abreast",
    "av",
    "numpy",
    "onnx",
    "onnxruntime",
    "onnxslim",
    "opencv-python-headless",
    "pycuda",
    "cuda-bindings",
)
STAND_IN = "This ran on stand-ins: it proves nothing of a Jetson, and its timings are not a DLA's."
SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL|PROXY", re.IGNORECASE)
SHORTEST_SECRET = 8


def make_report(examination: Examination, evidence: Evidence) -> dict[str, Any]:
    machine = examination.machine
    assumptions = judge_assumptions(machine, evidence)
    outcomes = Counter(check.outcome for check in evidence.checks)
    verdicts = Counter(assumption.verdict for assumption in assumptions)
    passed = not outcomes["failed"] and not examination.failures
    stand_in = any(machine.hardware(attempt.device.kind).stand_in for attempt in evidence.attempts)
    summary = (
        f"The self-test {'passed' if passed else 'failed'}. "
        f"Checks: {outcomes['passed']} passed, {outcomes['failed']} failed, {outcomes['skipped']} skipped. "
        f"Assumptions: {verdicts['confirmed']} confirmed, {verdicts['refuted']} refuted, "
        f"{verdicts['unsettled']} unsettled."
    )
    report = {
        "format": FORMAT,
        "version": VERSION,
        "written": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "passed": passed,
        "stand_in": stand_in,
        "summary": f"{summary} {STAND_IN}" if stand_in else summary,
        "software": _software(),
        "doctor": examination.as_data(),
        "libraries": asdict(machine.probes),
        "checks": [asdict(check) for check in evidence.checks],
        "assumptions": [asdict(assumption) for assumption in assumptions],
        "measurements": evidence.measurements,
        "dla_driver": next((attempt.run.driver for attempt in evidence.dla_attempts if attempt.run), None),
        "loadables": {
            name: {
                "plan": case.artifact.plan.model_dump(mode="json", include={"inputs", "outputs", "moved", "segments"}),
                "descriptors": evidence.descriptors.get(name),
            }
            for name, case in evidence.loadables.items()
        },
    }
    cleaned: dict[str, Any] = _without_secrets(report, _secrets())
    return cleaned


def check_destination(path: Path) -> None:
    """Before the minutes of building. Only an earlier report may be overwritten."""
    check_output(path, "selftest.json")
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(100)
        if start and f'"{FORMAT}"'.encode() not in start:
            raise AbreastError(f"{path} exists and is no self-test's report. Give -o another name.")


def save_report(report: dict[str, Any], path: Path) -> None:
    write_whole(path, json.dumps(report, indent=1, allow_nan=False).encode() + b"\n")


def _software() -> dict[str, str | None]:
    software: dict[str, str | None] = {"python": platform.python_version(), "system": platform.platform()}
    for package in PACKAGES:
        try:
            software[package] = version(package)
        except PackageNotFoundError:
            software[package] = None
    return software


def _secrets() -> list[tuple[re.Pattern[str], str]]:
    """The report collects none, but it quotes paths and what libraries print."""
    values = [value for name, value in os.environ.items() if SECRET_NAME.search(name) and len(value) >= SHORTEST_SECRET]
    secrets = [(re.compile(re.escape(value)), "[removed]") for value in sorted(values, key=len, reverse=True)]
    if home := os.environ.get("HOME", "").rstrip("/"):
        secrets.append((re.compile(rf"(?<![\w/]){re.escape(home)}(?![\w-])"), "~"))
    return [*secrets, (re.compile(r"(?<![\w/])/home/[\w.-]+"), "~")]


def _without_secrets(value: Any, secrets: list[tuple[re.Pattern[str], str]]) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_secrets(item, secrets) for item in value]
    if isinstance(value, str):
        for pattern, replacement in secrets:
            value = pattern.sub(replacement, value)
    return value
