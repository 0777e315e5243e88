"""Tries each library in a child. The imports are inside the functions, so that only the child makes them."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from engines.core.errors import DeviceUnavailable
from service.models.defaults.embedded import SHAPES_CLIP, SHAPES_MODEL, SHAPES_PICTURE
from service.processes.calls import CallFailed, Child


@dataclass(frozen=True)
class Probe:
    facts: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    crashed: bool = False  # the error is an abort, a hang or a library's exception, and names no remedy
    output: str = ""

    @property
    def works(self) -> bool:
        return self.error is None


@dataclass(frozen=True)
class Probes:
    onnxruntime: Probe
    opencv: Probe
    cudla: Probe
    tensorrt: Probe
    dla_builder: Probe
    gpu: Probe
    cuda_bindings: Probe
    video: Probe
    hardware_decoder: Probe


def run_probes(is_jetson: bool) -> Probes:
    # cuDLA has a process to itself, as it has in the server.
    with Child() as child, Child() as dla_child:
        tensorrt = _try(child, _tensorrt)
        return Probes(
            onnxruntime=_try(child, _onnxruntime),
            opencv=_try(child, _opencv),
            cudla=_try(dla_child, _cudla),
            tensorrt=tensorrt,
            dla_builder=_try(child, _dla_builder) if tensorrt.works else tensorrt,
            gpu=_try(child, _gpu) if tensorrt.works else tensorrt,
            cuda_bindings=_try(child, _cuda_bindings),
            video=_try(child, _video),
            hardware_decoder=_try(child, _hardware_decoder) if is_jetson else Probe(error="This is no Jetson."),
        )


def _try(child: Child, probe: Callable[[], dict[str, Any]]) -> Probe:
    try:
        return Probe(child.call(probe))
    except CallFailed as failure:
        return Probe(error=str(failure), crashed=not failure.explained, output=failure.output)


def _onnxruntime() -> dict[str, Any]:
    import numpy as np
    import onnxruntime

    from engines.cpu.offline_cores import cores_shown
    from engines.cpu.session import open_session

    session = open_session(SHAPES_MODEL)
    session.run(None, {tensor.name: np.zeros(tensor.shape, np.float32) for tensor in session.get_inputs()})
    return {"version": onnxruntime.__version__, "cores_shown": cores_shown()}


def _opencv() -> dict[str, Any]:
    import cv2
    import numpy as np

    if cv2.imdecode(np.frombuffer(SHAPES_PICTURE.read_bytes(), np.uint8), cv2.IMREAD_COLOR) is None:
        raise RuntimeError("it cannot decode a JPEG")
    return {"version": cv2.__version__, "numpy": np.__version__}


def _cudla() -> dict[str, Any]:
    """Also opens each core and NvSci, since counting the cores may need no access to them."""
    from ctypes import c_void_p

    from engines.dla import cudla, nvsci
    from engines.dla.library import DriverError
    from engines.dla.probe import core_count, library_versions
    from engines.dla.remedies import explain

    cores = core_count()
    try:
        with ExitStack() as owner:
            for core in range(cores):
                device = c_void_p()
                cudla.load().cudlaCreateDevice(core, device, cudla.CUDLA_STANDALONE)
                owner.callback(cudla.load().cudlaDestroyDevice, device)
            nvsci.open_buffer_module(owner)
            nvsci.acquire(owner, nvsci.load_sync().NvSciSyncModuleOpen, nvsci.load_sync().NvSciSyncModuleClose)
    except DriverError as error:
        raise DeviceUnavailable(explain(error)) from error
    maps = Path("/proc/self/maps").read_text(errors="replace")
    files = sorted(set(re.findall(r" (/.*/lib(?:cudla|cuda\.|nv)[^/\n]*)$", maps, re.MULTILINE)))
    return {"cores": cores, **library_versions(), "files": files}


def _tensorrt() -> dict[str, Any]:
    from engines.tensorrt.library import import_tensorrt

    return {"version": import_tensorrt().__version__}


def _dla_builder() -> dict[str, Any]:
    from engines.dla.builder import builder_identity

    return builder_identity()


def _gpu() -> dict[str, Any]:
    from engines.gpu.probe import gpu_identity

    return gpu_identity()


def _cuda_bindings() -> dict[str, Any]:
    from engines.gpu.driver import import_bindings

    import_bindings()
    return {}


def _video() -> dict[str, Any]:
    """Also loads what tracks and publishes."""
    import av

    for module in ("tracking", "mqtt"):
        import_module(f"service.cameras.{module}")
    with av.open(SHAPES_CLIP) as clip:
        next(clip.decode(video=0))
    return {"version": av.__version__}


def _hardware_decoder() -> dict[str, Any]:
    from service.cameras.hardware_decoder import missing_parts

    return {"missing": missing_parts()}
