"""Whether there is a usable GPU, and which."""

from engines.gpu.driver import import_pycuda
from engines.tensorrt.library import import_tensorrt


def gpu_identity() -> dict[str, str]:
    """What an engine depends on besides its plan. Creates no context. Raises DeviceUnavailable."""
    version = import_tensorrt().__version__
    device = import_pycuda().Device(0)
    major, minor = device.compute_capability()
    return {"name": device.name(), "compute_capability": f"{major}.{minor}", "tensorrt": version}
