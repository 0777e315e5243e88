"""What a device's name really stands for on this machine."""

from pathlib import Path
from typing import NamedTuple

from engines.core.devices import Device
from service.telemetry.board import Board

NVIDIA_DRIVER_FILES = ("dev/nvidiactl", "dev/dxg")  # the second under WSL


class Hardware(NamedTuple):
    name: str
    stand_in: bool


def describe_hardware(device: Device, board: Board, gpu_name: str | None = None, root: Path = Path("/")) -> Hardware:
    """Libraries that answer as a DLA or a GPU on a machine that has none are stand-ins, whatever they report."""
    if device.kind == "cpu":
        return Hardware(f"the CPU of {board.name}" if board.is_jetson else board.name, False)
    if device.kind == "dla" and board.is_jetson and board.dla_cores != 0:
        return Hardware(f"DLA core {device.index or 0} of {board.name}", False)
    if device.kind == "gpu" and board.is_jetson:
        return Hardware(f"the GPU of {board.name}", False)
    if device.kind == "gpu" and any((root / name).exists() for name in NVIDIA_DRIVER_FILES):
        return Hardware(gpu_name or "an NVIDIA GPU", False)
    return Hardware(f"a stand-in for a {device.kind.upper()} on {board.name}", True)
