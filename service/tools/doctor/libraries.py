"""Findings on what the libraries answered."""

from collections.abc import Iterator

from engines.cpu.offline_cores import ALL_CORES_ON
from service.telemetry.hardware import NVIDIA_DRIVER_FILES
from service.tools.doctor.findings import Finding, Level, from_message
from service.tools.doctor.machine import Machine
from service.tools.doctor.probes import Probe

CORE_OFF = "A power mode may have switched a core off. Try `sudo nvpmodel -m 0`, and look in `sudo dmesg`."
REINSTALL_JETPACK = "Look in `sudo dmesg`, and install all of NVIDIA's libraries from one release."
OLDEST_OPENCV = (4, 11)


def library_findings(machine: Machine) -> Iterator[Finding]:
    yield _onnxruntime(machine)
    yield from _offline_cores(machine)
    yield _opencv(machine.probes.opencv)
    yield from _dla(machine)
    yield from _tensorrt_and_gpu(machine)


def _failed(topic: str, level: Level, probe: Probe, remedy_for_a_crash: str) -> Finding:
    assert probe.error is not None
    if probe.crashed:
        return Finding(topic, level, f"The library failed when it was tried. {probe.error}", remedy_for_a_crash)
    return from_message(topic, level, probe.error)


def _onnxruntime(machine: Machine) -> Finding:
    probe = machine.probes.onnxruntime
    if probe.works:
        return Finding("ONNX Runtime", "ok", f"Version {probe.facts['version']} runs a model on the CPU.")
    remedy = "pip install --force-reinstall onnxruntime"
    if machine.offline_cores and machine.board.is_jetson:
        remedy = f"Its Arm wheels can abort while CPU cores are offline, as {machine.offline_cores} are. {ALL_CORES_ON}"
    return _failed("ONNX Runtime", "failure", probe, remedy)


def _offline_cores(machine: Machine) -> Iterator[Finding]:
    if shown := machine.probes.onnxruntime.facts.get("cores_shown"):
        text = (
            f"CPU cores {machine.offline_cores} are offline, which makes this ONNX Runtime abort. "
            f"Abreast avoids that by showing it only cores {shown}."
        )
        yield Finding("offline cores", "note", text, f"Other programs that import it still abort. {ALL_CORES_ON}")


def _opencv(probe: Probe) -> Finding:
    remedy = "JetPack's own OpenCV may be hiding ours. pip install --ignore-installed 'opencv-python-headless>=4.11'"
    if not probe.works:
        return _failed("OpenCV", "failure", probe, remedy)
    version = probe.facts["version"]
    if tuple(map(int, version.split(".")[:2])) < OLDEST_OPENCV:
        return Finding(
            "OpenCV", "warning", f"Version {version} takes a JPEG that is cut short for a whole one.", remedy
        )
    return Finding("OpenCV", "ok", f"Version {version} decodes a JPEG, with NumPy {probe.facts['numpy']}.")


def _dla(machine: Machine) -> Iterator[Finding]:
    board, probe = machine.board, machine.probes.cudla
    if not machine.has_dla:
        if board.is_jetson:
            text = f"{board.module or board.name} has no DLA."
            if board.dla_cores is None:
                text = "The kernel shows no DLA, as is so of an Orin Nano."
            yield Finding("DLA", "note", text, 'Use the device "gpu". AGX Orin and Orin NX have a DLA.')
        else:
            yield Finding("DLA", "note", "There is no DLA.")
        return
    if (probe.error or "").startswith("This board has no DLA"):
        yield Finding(
            "DLA", "failure", f"cuDLA counts no core, though {board.module or board.name} has a DLA.", CORE_OFF
        )
        return
    if not probe.works:
        yield _failed("DLA", "failure", probe, REINSTALL_JETPACK)
        return
    cores = f"{machine.dla_cores} core{'s' * (machine.dla_cores > 1)}"
    text = "cuDLA {cudla} opens {count}, with NvSciBuf {nvscibuf} and NvSciSync {nvscisync}.".format(
        count=cores, **probe.facts
    )
    if machine.hardware("dla").stand_in:
        yield Finding("DLA", "note", f"{text} These are stand-ins.")
    elif "not 2.x" in probe.facts.values():
        remedy = "Abreast's bindings are for NvSci 2.x. `abreast doctor --selftest` shows whether they fit."
        yield Finding("DLA", "warning", text, remedy)
    elif machine.dla_cores < (board.dla_cores or 0):
        yield Finding("DLA", "warning", f"{text} {board.module} has {board.dla_cores}.", CORE_OFF)
    else:
        yield Finding("DLA", "ok", text)


def _tensorrt_and_gpu(machine: Machine) -> Iterator[Finding]:
    probes = machine.probes
    level: Level = "failure"
    if not (machine.board.is_jetson or machine.has_dla):
        level = "warning" if probes.tensorrt.crashed or probes.gpu.crashed else "note"
        if level == "note" and not probes.tensorrt.works:
            if machine.present(*NVIDIA_DRIVER_FILES):
                text = "There is an NVIDIA GPU, but no TensorRT that this Python can use."
                yield Finding("GPU", "note", text, 'To use it, install TensorRT and "abreast[gpu]".')
            else:
                yield Finding("GPU", "note", "There is no NVIDIA GPU.")
            return
    if not probes.tensorrt.works:
        yield _failed("TensorRT", level, probes.tensorrt, REINSTALL_JETPACK)
        return
    version = f"Version {probes.tensorrt.facts['version']}"
    if not machine.has_dla:
        yield Finding("TensorRT", "ok", f"{version}.")
    elif probes.dla_builder.works:
        yield Finding("TensorRT", "ok", f"{version} can build for the DLA.")
    else:
        yield _failed("TensorRT", level, probes.dla_builder, REINSTALL_JETPACK)

    if not probes.gpu.works:
        yield _failed("GPU", level, probes.gpu, REINSTALL_JETPACK)
        return
    text = "{name}, of compute capability {compute_capability}.".format(**probes.gpu.facts)
    if machine.hardware("gpu").stand_in:
        yield Finding("GPU", "note", f"{text} This is a stand-in.")
    else:
        yield Finding("GPU", "ok", text)
    if not probes.cuda_bindings.works:
        text = "cuda-bindings cannot be loaded, so the GPU runs without CUDA graphs, at more CPU time a request."
        yield Finding("CUDA graphs", "warning", text, 'pip install "abreast[gpu]"')
