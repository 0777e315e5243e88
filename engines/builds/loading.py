"""Opens a built model on a device, importing only that device's libraries."""

from engines.core.devices import Device
from engines.core.engine import Engine
from engines.core.plan import Artifact


def open_engine(
    artifact: Artifact, device: Device, *, slots: int = 1, timeout_s: float = 2.0, cpu_threads: int = 1
) -> Engine:
    if device.kind == "dla":
        from engines.dla.engine import DlaEngine

        return DlaEngine(artifact, core=device.index or 0, slots=slots, timeout_s=timeout_s)
    if device.kind == "gpu":
        from engines.gpu.engine import GpuEngine

        return GpuEngine(artifact, slots=slots)
    from engines.cpu.engine import CpuEngine

    return CpuEngine(artifact, slots=slots, threads=cpu_threads)
