"""The self-test's stages in order. Whatever fails, the stages that do not depend on it still run."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from engines.core.devices import Device
from engines.dla.remedies import REPORT
from engines.tensorrt.library import takes_int8_scales
from service.processes.calls import CallFailed, Child
from service.telemetry.counters_file import counters_path
from service.tools.doctor.examination import Examination
from service.tools.doctor.selftest.building import build_convolution, build_detector, detector_name
from service.tools.doctor.selftest.cases import CONVOLUTIONS, Case
from service.tools.doctor.selftest.decoding import try_decoder
from service.tools.doctor.selftest.evidence import Attempt, Check, CheckOutcome, Evidence
from service.tools.doctor.selftest.measuring import measure_counter, measure_memory, measure_waking
from service.tools.doctor.selftest.running import FEW_TASKS, CaseRun, raw_descriptors, run_case, run_case_on_cue

BUILD_PATIENCE_S = 1800.0
REPORT_NOW = "Attach the self-test's file to a bug report."  # in place of the advice to run what is running
MANY_TASKS = 300  # far more than the 32 that a queue of the kernel's driver holds
TOGETHER_S = 1.0
GPU = Device("gpu")


def run_stages(examination: Examination, on_check: Callable[[Check], None]) -> Evidence:
    with ExitStack() as owner:
        folder = Path(owner.enter_context(tempfile.TemporaryDirectory(prefix="abreast-selftest-")))
        devices = [Device.parse(name) for name in examination.devices if name != "cpu"]
        children = {device: owner.enter_context(Child()) for device in devices}
        return _Stages(examination, folder, children, on_check).run()


class _Stages:
    def __init__(
        self, examination: Examination, folder: Path, children: dict[Device, Child], on_check: Callable[[Check], None]
    ) -> None:
        self._machine = examination.machine
        self._folder, self._children, self._on_check = folder, children, on_check
        self._cores = [device for device in children if device.kind == "dla"]
        self._evidence = Evidence()

    def run(self) -> Evidence:
        self._require_devices()
        with Child() as builder:
            if self._cores:
                self._build_loadables(builder)
            for_gpu = None
            if GPU in self._children:
                for_gpu = self._build(builder, GPU, detector_name("fp16"), build_detector, "gpu", "fp16")
        if self._evidence.loadables:
            self._read_descriptors()
            for core in self._cores:
                self._try_core(core)
        if for_gpu:
            self._try(for_gpu, GPU)
        self._run_together()
        self._check_contexts()
        self._decode()
        self._measure()
        return self._evidence

    def _note(self, name: str, outcome: CheckOutcome, text: str, *devices: Device, **details: Any) -> None:
        hardware = dict.fromkeys(self._machine.hardware(device.kind, device.index).name for device in devices)
        ran_on = " and ".join(hardware) or None
        text = text.replace(REPORT, REPORT_NOW)
        check = Check(name, outcome, text, ran_on, {key: value for key, value in details.items() if value})
        self._evidence.checks.append(check)
        self._on_check(check)

    def _require_devices(self) -> None:
        if not self._machine.has_dla:
            self._note("dla", "failed", "This machine has no DLA. The self-test needs an AGX Orin or an Orin NX.")
        elif not self._cores:
            self._note("dla", "failed", "The DLA cannot be used. The findings say why.")
        if GPU not in self._children:
            self._note("gpu", "failed", "No GPU can be used. The findings say why.")

    def _build_loadables(self, builder: Child) -> None:
        builds: list[tuple[Any, ...]] = [(each.precision, each.name, build_convolution, each) for each in CONVOLUTIONS]
        builds += [(each, detector_name(each), build_detector, "dla", each) for each in ("fp16", "int8")]
        facts = self._machine.probes.tensorrt.facts
        for precision, name, *call in builds:
            if precision == "int8" and not takes_int8_scales(facts["version"]):
                self._note(f"build dla {name}", "skipped", f"TensorRT {facts['version']} takes no INT8 scales.")
            elif case := self._build(builder, Device("dla"), name, *call):
                self._evidence.loadables[case.name] = case

    def _build(
        self, builder: Child, device: Device, name: str, function: Callable[..., Case], *arguments: object
    ) -> Case | None:
        try:
            case = builder.call(function, *arguments, self._folder, seconds=BUILD_PATIENCE_S)
        except CallFailed as failure:
            if device.kind == "dla":
                self._evidence.unbuilt[name] = str(failure)
            self._note(f"build {device} {name}", "failed", str(failure), output=failure.output)
            return None
        self._note(f"build {device} {name}", "passed", "Built.")
        return case

    def _read_descriptors(self) -> None:
        core, evidence, failures = self._cores[0], self._evidence, {}
        for name, case in evidence.loadables.items():
            try:
                evidence.descriptors[name] = self._children[core].call(raw_descriptors, case.artifact)
            except CallFailed as failure:
                failures[name] = str(failure)
        text = f"Read those of {len(evidence.descriptors)} of {len(evidence.loadables)} loadables."
        text = " ".join([text, *list(failures.values())[:1]])
        self._note("descriptors", "failed" if failures else "passed", text, core, failures=failures)

    def _try_core(self, core: Device) -> None:
        for case in self._evidence.loadables.values():
            self._try(case, core)
        if passed := self._evidence.passed_on(core):
            self._try(passed[0], core, MANY_TASKS, "fences in a loop")
        else:
            self._note(f"{core} fences in a loop", "skipped", "No loadable gave right results on this core.")

    def _try(self, case: Case, device: Device, tasks: int = FEW_TASKS, name: str | None = None) -> None:
        name = f"{device} {name or case.name}"
        try:
            run = self._children[device].call(run_case, case, device, tasks)
        except CallFailed as failure:
            self._evidence.attempts.append(Attempt(case, device, None, str(failure)))
            self._note(name, "failed", str(failure), device, output=failure.output)
            return
        self._evidence.attempts.append(Attempt(case, device, run, run.failure))
        text = run.failure or f"{run.tasks} tasks within {run.error:.4f} of the CPU ({case.tolerance} allowed)."
        self._note(name, "failed" if run.failure else "passed", text, device, wrong_outputs=run.wrong_outputs)

    def _detectors(self) -> dict[Device, Case]:
        """For each device, the last detector that it got right."""
        passed = self._evidence.passed_on
        return {device: case for device in self._children for case in passed(device) if case.is_detector}

    def _run_together(self) -> None:
        name, cases = "dla and gpu together", self._detectors()
        if GPU not in cases or len(cases) < 2:
            self._note(name, "skipped", "It needs a DLA core and the GPU that each pass alone.")
            return
        try:
            for device, case in cases.items():
                self._children[device].begin(run_case_on_cue, case, device, TOGETHER_S)
            runs = self._resume(list(cases))
        except CallFailed as failure:
            for child in self._children.values():  # some may still hold an engine
                child.stop()
            self._note(name, "failed", str(failure), output=failure.output)
            return
        self._evidence.attempts += [Attempt(cases[device], device, run, run.failure) for device, run in runs.items()]
        overlap_s = min(run.ended for run in runs.values()) - max(run.began for run in runs.values())
        if failures := [f"{device}: {run.failure}" for device, run in runs.items() if run.failure]:
            self._note(name, "failed", " ".join(failures), *runs)
        elif overlap_s <= 0:
            self._note(name, "failed", "The runs did not overlap. Try again while the machine is less busy.")
        else:
            counts = ", ".join(f"{run.tasks} on {device}" for device, run in runs.items())
            self._note(name, "passed", f"All tasks were right over {overlap_s:.1f} s together: {counts}.", *runs)

    def _resume(self, devices: list[Device]) -> dict[Device, CaseRun]:
        with ThreadPoolExecutor(len(devices)) as pool:
            futures = {device: pool.submit(self._children[device].resume) for device in devices}
        return {device: future.result() for device, future in futures.items()}

    def _check_contexts(self) -> None:
        for core in self._cores:
            name = f"{core} has no CUDA context"
            attempts = [attempt for attempt in self._evidence.attempts if attempt.device == core]
            states = [attempt.run.cuda for attempt in attempts if attempt.run and attempt.run.cuda]
            if not states:
                self._note(name, "skipped", "No run on this core came to an end.")
            elif doubts := [state for state in states if state.has_context is not False]:
                worst = max(doubts, key=lambda state: bool(state.has_context))
                verdict = "It has one" if worst.has_context else "That cannot be shown"
                self._note(name, "failed", f"{verdict}: {worst.evidence}.", core)
            else:
                self._note(name, "passed", f"With a loadable open, {states[-1].evidence}.", core)

    def _decode(self) -> None:
        try:
            with Child() as child:
                self._note("camera decoder", *child.call(try_decoder, self._machine.board.is_jetson))
        except CallFailed as failure:
            self._note("camera decoder", "failed", str(failure), output=failure.output)

    def _measure(self) -> None:
        detectors, machine = self._detectors(), self._machine
        if core := next((core for core in self._cores if core in detectors), None):
            for name, function in (("memory", measure_memory), ("waking", measure_waking)):
                self._take(name, self._children[core], core, function, detectors[core].artifact, core.index)
        if machine.board.is_jetson or counters_path():
            with Child() as child:
                self._take("counter", child, Device("cpu"), measure_counter, machine.board, machine.root)

    def _take(
        self, name: str, child: Child, device: Device, function: Callable[..., dict[str, Any]], *arguments: object
    ) -> None:
        try:
            figures = child.call(function, *arguments)
        except CallFailed as failure:
            self._note(f"measure {name}", "failed", str(failure), device, output=failure.output)
        else:
            ran_on = self._machine.hardware(device.kind, device.index).name
            self._evidence.measurements[name] = {"ran_on": ran_on, **figures}
