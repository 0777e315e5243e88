"""What Abreast assumes of NVIDIA's drivers without a source that says so, and what this board shows of each.

A refuted assumption fails no check by itself: where the code cannot live with it, a run has failed too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from engines.core.devices import DeviceKind
from engines.core.plan import TensorSpec
from engines.core.tensors import block_count, row_bytes, size_bytes
from engines.dla.descriptors import DATA_FORMATS
from engines.tasks.yolo.head_reader import BYTES_PER_LONE_READ
from service.tools.doctor.machine import Machine
from service.tools.doctor.selftest.cases import CONVOLUTIONS, IN_SEGMENTS, WITH_CONSTANTS, WITH_SILU
from service.tools.doctor.selftest.evidence import Attempt, Evidence

Verdict = Literal["confirmed", "refuted", "unsettled"]
Judgement = tuple[bool | None, str]  # whether it holds, and what shows that

LONE_READ_FACTOR = 4  # the figure only chooses between two ways of reading, whose costs cross slowly
# A copy's writes may be counted as reads too, and the counter counts busy cycles rather than bytes.
PLAUSIBLE_RISE = (0.5, 2.5)
NOT_OF_THE_DLA: dict[str, DeviceKind] = {"context check": "gpu", "memory counter": "cpu"}
NO_RUN: Judgement = (None, "No run that would show it came to an end.")


@dataclass(frozen=True)
class Assumption:
    name: str
    claim: str
    verdict: Verdict
    evidence: str


def judge_assumptions(machine: Machine, evidence: Evidence) -> list[Assumption]:
    assumptions = []
    for name, claim, judge in _ASSUMPTIONS:
        holds, shown = judge(machine, evidence)
        if holds is not None and machine.hardware(NOT_OF_THE_DLA.get(name, "dla")).stand_in:
            holds, shown = None, f"Only a board can settle it. On the stand-ins: {shown}"
        verdict: Verdict = "unsettled" if holds is None else "confirmed" if holds else "refuted"
        assumptions.append(Assumption(name, claim, verdict, shown))
    return assumptions


def _right(attempts: Sequence[Attempt]) -> list[Attempt]:
    return [attempt for attempt in attempts if attempt.failure is None]


def _bindings(calls: tuple[str, ...], machine: Machine, evidence: Evidence) -> Judgement:
    """One right result needs every struct and constant; a call that always fails points at its own."""
    if right := _right(evidence.dla_attempts):
        return True, f"{len(right)} runs gave right results."
    for attempt in evidence.dla_attempts:
        if any(call in (attempt.failure or "") for call in calls):
            return False, str(attempt.failure)
    return None, "No run gave right results, and none failed in these calls."


def _nvsci_versions(machine: Machine, evidence: Evidence) -> Judgement:
    if not machine.probes.cudla.works:
        return None, "The libraries could not be used."
    versions = [machine.probes.cudla.facts[name] for name in ("nvscibuf", "nvscisync")]
    return all(version.startswith("2.") for version in versions), "NvSciBuf {}, NvSciSync {}.".format(*versions)


def _task_timeout(machine: Machine, evidence: Evidence) -> Judgement:
    answers = [attempt.run.driver["task_timeout_set"] for attempt in evidence.dla_attempts if attempt.run]
    if not answers:
        return NO_RUN
    return (True, "The call succeeded.") if all(answers) else (False, "It is missing or fails; the limit stays 30 s.")


def _loop(machine: Machine, evidence: Evidence) -> Judgement:
    loops = [check for check in evidence.checks if check.name.endswith("in a loop") and check.outcome != "skipped"]
    if not loops:
        return NO_RUN
    worst = max(loops, key=lambda check: check.outcome == "failed")
    return worst.outcome == "passed", worst.text


def _coherence(machine: Machine, evidence: Evidence) -> Judgement:
    if stale := [attempt for attempt in evidence.dla_attempts if "is stale" in (attempt.failure or "")]:
        return False, f"{stale[0].device}: {stale[0].failure}"
    tasks = sum(attempt.run.tasks for attempt in _right(evidence.dla_attempts) if attempt.run)
    return (True, f"None of {tasks} tasks saw old data.") if tasks else NO_RUN


def _either_core(machine: Machine, evidence: Evidence) -> Judgement:
    on_first, on_second = (
        {attempt.case.name for attempt in _right(evidence.dla_attempts) if attempt.device.index == core}
        for core in (0, 1)
    )
    if machine.dla_cores < 2 or not on_first:
        return None, "It needs two cores, and a loadable that is right on core 0."
    return on_first <= on_second, f"{len(on_first & on_second)} of the {len(on_first)} that are right on 0 are on 1."


def _core_count(machine: Machine, evidence: Evidence) -> Judgement:
    board = machine.board
    if not (board.module and machine.dla_cores):
        return None, "It needs a known module whose DLA opens."
    return machine.dla_cores == board.dla_cores, f"cuDLA counts {machine.dla_cores} on {board.module}."


def _described(evidence: Evidence) -> Iterator[tuple[TensorSpec, dict[str, Any]]]:
    """Only the convolutions': with one tensor a side, the pairs rest on no assumption."""
    for name, sides in evidence.descriptors.items():
        plan = evidence.loadables[name].artifact.plan
        for specs, descriptors in ((plan.inputs, sides["inputs"]), (plan.outputs, sides["outputs"])):
            if plan.task == "raw" and len(specs) == len(descriptors) == 1:
                yield specs[0], descriptors[0]


def _names(machine: Machine, evidence: Evidence) -> Judgement:
    names = {(spec.name, descriptor["name"]) for spec, descriptor in _described(evidence)}
    if not names:
        return None, "No descriptor was read."
    shown = ", ".join(f"{ours} is named {theirs}" for ours, theirs in sorted(names))
    return all(theirs == f"{ours}'" for ours, theirs in names), f"{shown}."


def _descriptors(layout: str, machine: Machine, evidence: Evidence) -> Judgement:
    pairs = [pair for pair in _described(evidence) if pair[0].layout == layout]
    for spec, descriptor in pairs:
        pitch = row_bytes(spec, 32 if machine.board.soc == "tegra194" else 64)
        expected = {"format": DATA_FORMATS[layout], "size": size_bytes(spec, pitch), "stride[1]": pitch}
        if block_count(spec) > 1:
            expected["stride[2]"] = pitch * spec.shape[2]
        given = {"format": descriptor["data_format"], "size": descriptor["size"]}
        given |= {f"stride[{index}]": stride for index, stride in enumerate(descriptor["strides"])}
        if wrong := [f"{key} {given[key]}, not {value}" for key, value in expected.items() if given[key] != value]:
            return False, f"{spec.dtype} {spec.shape} has {'; '.join(wrong)}."
    return (True, f"All {len(pairs)} descriptors are as computed.") if pairs else (None, "No descriptor was read.")


def _fp16_images(machine: Machine, evidence: Evidence) -> Judgement:
    names = [each.name for each in CONVOLUTIONS if each.name.startswith("fp16 dla_hwc4") and not each.then]
    if unbuilt := [f"{name}: {why}" for name, why in evidence.unbuilt.items() if name in names]:
        return (False if evidence.loadables else None), unbuilt[0]
    right = {attempt.case.name for attempt in _right(evidence.dla_attempts)}
    if wrong := [name for name in evidence.loadables if name in names and name not in right]:
        return (False, f"{wrong[0]} is right on no core.") if right else NO_RUN
    return (True, "Inputs of 1, 3 and 4 channels gave right results.") if right else NO_RUN


def _layer_rules(machine: Machine, evidence: Evidence) -> Judgement:
    if unbuilt := [f"{name}: {why}" for name, why in evidence.unbuilt.items() if name.endswith("detector")]:
        return (False if evidence.loadables else None), unbuilt[0]
    detectors = [case for case in evidence.loadables.values() if case.is_detector]
    for case in detectors:
        if case.artifact.plan.tail_inputs:
            return False, f"{case.name}: {case.artifact.plan.moved[0].name} and more had to move to the CPU."
        if case.artifact.plan.precision == "int8" and case.artifact.plan.warnings:
            return False, f"{case.name}: {case.artifact.plan.warnings[0]}"
    precisions = " and ".join(case.artifact.plan.precision.upper() for case in detectors)
    return (True, f"The detector was built whole in {precisions}.") if detectors else (None, "Nothing was built.")


def _whole_and_right(name: str, machine: Machine, evidence: Evidence) -> Judgement:
    if name in evidence.unbuilt:
        return (False if evidence.loadables else None), evidence.unbuilt[name]
    if name not in evidence.loadables:
        return None, "It was not built."
    if moved := evidence.loadables[name].artifact.plan.moved:
        return False, f"{moved[0].name} had to move to the CPU: {moved[0].reason}"
    right = {attempt.case.name for attempt in _right(evidence.dla_attempts)}
    if not right:
        return NO_RUN
    return name in right, f"{name} is right on {'a' if name in right else 'no'} core."


def _shared_buffers(machine: Machine, evidence: Evidence) -> Judgement:
    built = [evidence.loadables[each.name] for each in IN_SEGMENTS if each.name in evidence.loadables]
    names = [case.name for case in built if len(case.artifact.plan.device_segments()) == 2]
    if not names:
        return None, "No model of two DLA segments was built."
    right = {attempt.case.name for attempt in _right(evidence.dla_attempts)}
    if not right:
        return NO_RUN
    if wrong := [name for name in names if name not in right]:
        return False, f"{wrong[0]} is right on no core. Set max_dla_segments = 1 for every model."
    return True, f"Right results came from {' and '.join(names)}."


def _context_shows(machine: Machine, evidence: Evidence) -> Judgement:
    states = [attempt.run.cuda for attempt in evidence.attempts if attempt.device.kind == "gpu" and attempt.run]
    if not states or states[0] is None:
        return NO_RUN
    return bool(states[0].has_context), f"In the GPU's process, {states[0].evidence}."


def _container(machine: Machine, evidence: Evidence) -> Judgement:
    if not machine.in_container:
        return None, "This is no container."
    if _right(evidence.dla_attempts):
        return True, "The DLA gave right results in this container."
    return None, "The DLA did not work here. The self-test on the host shows whether the container is the cause."


def _lone_reads(machine: Machine, evidence: Evidence) -> Judgement:
    if "memory" not in evidence.measurements:
        return None, "It was not measured."
    measured = evidence.measurements["memory"]["bytes_per_lone_read"]
    close = 1 / LONE_READ_FACTOR <= measured / BYTES_PER_LONE_READ <= LONE_READ_FACTOR
    return close, f"It takes as long as {measured:.0f} bytes."


def _counter(machine: Machine, evidence: Evidence) -> Judgement:
    figures = evidence.measurements.get("counter")
    if figures is None:
        return None, "No counter was read."
    if figures["loaded_gbps"] is None:
        stuck = any(sign in (figures["reason"] or "") for sign in ("stuck", "more than the memory can do"))
        return (False if stuck else None), f"Under load: {figures['reason']}"
    rise, copied = figures["loaded_gbps"] - (figures["idle_gbps"] or 0), figures["copied_gbps"]
    low, high = PLAUSIBLE_RISE
    shown = f"From {figures['source']}, it rose by {rise:.1f} GB/s while the CPU moved {copied:.1f}."
    return low * copied <= rise <= high * copied, shown


_ASSUMPTIONS: tuple[tuple[str, str, Callable[[Machine, Evidence], Judgement]], ...] = (
    (
        "cuDLA structs",
        "JetPack's cuDLA lays out its structs as cudla.h 1.5 does.",
        partial(_bindings, ("cudlaModuleGetAttributes", "cudlaImportExternalMemory", "cudlaSubmitTask")),
    ),
    (
        "NvSci constants",
        "NvSci's keys and values are those of the published 2.x headers.",
        partial(_bindings, ("NvSciBufAttr", "NvSciBufObj", "NvSciSyncAttr", "NvSciSyncObj")),
    ),
    ("NvSci versions", "CheckVersionCompatibility accepts a version 2.x.", _nvsci_versions),
    (
        "CPU waiter",
        "With only the CPU waiting, NvSci picks a kind of fence that cuDLA imports.",
        partial(_bindings, ("cudlaImportExternalSemaphore",)),
    ),
    ("fence reuse", "One sync object serves a loop with two tasks queued.", _loop),
    ("task timeout", "cuDLA exports cudlaSetTaskTimeoutInMs.", _task_timeout),
    ("coherence", "The uncached mapping needs no flush.", _coherence),
    ("either core", "A loadable that was built for core 0 runs on core 1.", _either_core),
    ("core count", "The module has as many DLA cores as Abreast's table says.", _core_count),
    ("tensor names", "A descriptor's name is the tensor's with an apostrophe.", _names),
    *(
        (
            f"{layout} descriptors",
            f"They have format {number}, the row pitch in stride[1] and the plane pitch in stride[2].",
            partial(_descriptors, layout),
        )
        for layout, number in DATA_FORMATS.items()
    ),
    ("FP16 images", "The DLA takes DLA_HWC4 in FP16.", _fp16_images),
    ("layer rules", "The DLA compiler takes YOLOv5's layers and the planner's INT8 scales.", _layer_rules),
    (
        "constants",
        "A loadable takes constants as batch normalisation, and slices with INT32 bounds.",
        partial(_whole_and_right, WITH_CONSTANTS.name),
    ),
    (
        "SiLU scales",
        "With one INT8 scale for a SiLU's three tensors, the DLA does not round the sigmoid to it.",
        partial(_whole_and_right, WITH_SILU.name),
    ),
    (
        "shared buffers",
        "Two handles of a core can import one buffer, and one loadable reads it as the other wrote it.",
        _shared_buffers,
    ),
    ("context check", "The check for a CUDA context sees one where there is one.", _context_shows),
    ("container", "The image and the NVIDIA runtime bring every library and device node.", _container),
    ("lone reads", f"A lone uncached read takes about as long as {BYTES_PER_LONE_READ} bytes in bulk.", _lone_reads),
    ("memory counter", "The counter's unit and the bus width give the true GB/s.", _counter),
)
