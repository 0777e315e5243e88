"""Findings on what lies below the libraries: the board, its release, the container and the device nodes."""

import grp
import json
import os
from collections.abc import Iterator
from pathlib import Path

from engines.dla.library import JETPACK_FOLDERS
from service.telemetry.sysfs import read_value
from service.tools.doctor.findings import Finding, Level
from service.tools.doctor.machine import Machine

DRIVER_NODES = ("dev/nvmap", "dev/nvidiactl", "dev/nvhost-*")
USED_NODES = (
    "dev/nvmap",
    "dev/nvhost-ctrl",
    "dev/nvhost-ctrl-nvdla*",
    "dev/nvhost-nvdla*",
    "dev/nvhost-gpu",
    "dev/nvhost-ctrl-gpu",
    "dev/nvgpu/igpu0/ctrl",
    "dev/nvidiactl",
    "dev/host1x-fence",
    "dev/dri/renderD*",
)
COMPILER = "libnvdla_compiler.so"


def system_findings(machine: Machine) -> Iterator[Finding]:
    board = machine.board
    if not board.is_jetson:
        yield Finding("board", "note", f"This machine ({board.name}) is no Jetson.")
        return
    if board.module:
        yield Finding("board", "ok", f"{board.name}; the module is {board.module}.")
    else:
        yield Finding("board", "ok", f"{board.name}; the SoC is {board.soc}, and the module is unknown.")
    yield _release(machine)
    yield from _runtime(machine)
    if machine.present(*DRIVER_NODES) or not machine.in_container:  # or the runtime's finding has said it all
        yield _device_nodes(machine)
        yield from _compiler(machine)


def _suspect(machine: Machine) -> Level:
    """The libraries are the judge of what they need. A file only explains why they fail."""
    return "warning" if machine.accelerators_work else "failure"


def _release(machine: Machine) -> Finding:
    board, major = machine.board, machine.l4t_major
    if major is None:
        remedy = "Reinstall nvidia-l4t-core."
        if machine.in_container:
            remedy = "Mount it from the host: -v /etc/nv_tegra_release:/etc/nv_tegra_release:ro"
        text = "/etc/nv_tegra_release is missing, so engines are not rebuilt when the board's release changes."
        return Finding("JetPack", "warning", text, remedy)
    name = f"JetPack {board.jetpack} (L4T {board.l4t})" if board.jetpack else f"L4T {board.l4t}"
    if major < 35:
        text = f"{name} has no cuDLA, and its TensorRT is older than 8.5."
        return Finding("JetPack", "failure", text, "Flash JetPack 6, which needs an Orin.")
    if major == 35 and not machine.probes.tensorrt.works:
        text = f"{name} has TensorRT only for Python 3.8, and Abreast needs 3.10 or newer."
        remedy = "Flash JetPack 6." if board.soc == "tegra234" else "Build TensorRT's Python bindings for this Python."
        return Finding("JetPack", "failure", text, remedy)
    return Finding("JetPack", "ok", f"{name}.")


def _runtime(machine: Machine) -> Iterator[Finding]:
    if machine.in_container and machine.present(*DRIVER_NODES):
        yield Finding("container", "ok", "This container has NVIDIA's devices.")
    elif machine.in_container:
        yield Finding(
            "container",
            _suspect(machine),
            "This container has none of NVIDIA's devices, so it was not started with the NVIDIA runtime.",
            "Start it with --runtime nvidia and NVIDIA_VISIBLE_DEVICES=all, or use deploy/up.sh. "
            "In Kubernetes, set runtimeClassName: nvidia.",
        )
    elif machine.present("usr/bin/dockerd", "usr/sbin/dockerd"):
        if _docker_knows_nvidia(machine):
            yield Finding("container", "ok", "Docker has the NVIDIA runtime.")
        else:
            text = "/etc/docker/daemon.json names no NVIDIA runtime. That matters only for serving in Docker."
            remedy = "sudo nvidia-ctk runtime configure && sudo systemctl restart docker"
            yield Finding("container", "warning", text, remedy)


def _docker_knows_nvidia(machine: Machine) -> bool:
    try:
        return "nvidia" in json.loads(read_value(machine.root, "etc/docker/daemon.json") or "")["runtimes"]
    except (ValueError, KeyError, TypeError):
        return False


def _device_nodes(machine: Machine) -> Finding:
    nodes = machine.present(*USED_NODES)
    if closed := [node for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        text = f"This user may not open {', '.join(map(machine.shown, closed))}."
        return Finding("devices", _suspect(machine), text, access_remedy(machine, closed))
    if not nodes or (machine.has_dla and not machine.present("dev/nvhost-ctrl-nvdla*")):
        text = f"There is no {'/dev/nvhost-ctrl-nvdla0' if nodes else 'NVIDIA device in /dev'}."
        remedy = "The kernel's driver has not started it. See `sudo dmesg`, and try the power mode MAXN."
        if machine.in_container:
            remedy = (
                "If the host has it, add it to the NVIDIA runtime's list in "
                "/etc/nvidia-container-runtime/host-files-for-container.d/, or pass it with --device."
            )
        return Finding("devices", _suspect(machine), text, remedy)
    return Finding("devices", "ok", f"This user may open the {len(nodes)} device nodes of the accelerators.")


def access_remedy(machine: Machine, closed: list[Path]) -> str:
    groups = sorted({node.stat().st_gid for node in closed} - {0})
    if not groups:
        return "They belong to root alone. On the host, give them to the group video, with mode 660."
    if machine.in_container:
        return f"Start the container with {' '.join(f'--group-add {group}' for group in groups)}"
    return f"Run `sudo usermod -aG {','.join(map(_group_name, groups))} $USER`, and log in again."


def _group_name(number: int) -> str:
    try:
        return grp.getgrgid(number).gr_name
    except KeyError:
        return str(number)


def _compiler(machine: Machine) -> Iterator[Finding]:
    """TensorRT links it, so a board with no DLA needs it too. JetPack 7 has none."""
    copies = machine.present(*(f"{folder.lstrip('/')}/{COMPILER}" for folder in JETPACK_FOLDERS))
    remedy = "On the host, run `sudo apt install --reinstall nvidia-l4t-dla-compiler`"
    if machine.l4t_major == 35:
        remedy = "On the host, run `sudo apt install --reinstall nvidia-l4t-core`"
    remedy += ", and make the container anew." if machine.in_container else "."
    if empty := [copy for copy in copies if not copy.stat().st_size]:
        text = f"{machine.shown(empty[0])} is empty, and TensorRT cannot be imported without it."
        yield Finding("DLA compiler", _suspect(machine), text, remedy)
    elif copies:
        yield Finding("DLA compiler", "ok", f"{machine.shown(copies[0])}.")
    elif machine.l4t_major in (35, 36) and not machine.probes.tensorrt.works:
        yield Finding(
            "DLA compiler", "failure", f"There is no {COMPILER}, and TensorRT cannot be imported without it.", remedy
        )
