"""TensorRT's Python module, imported on demand, and its log."""

import logging
import re
from collections import deque
from dataclasses import dataclass
from functools import cache
from typing import Any

from engines.core.errors import BuildError, DeviceUnavailable
from engines.core.plan import Precision

OLDEST_VERSION = (8, 5)
FIRST_WITHOUT_PRECISION_FLAGS = (11, 0)

# By hand, since `tensorrt.nptype` of 8.5 fails on NumPy 1.24.
NUMPY_TYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}

log = logging.getLogger("abreast")


@dataclass(frozen=True)
class Message:
    text: str
    is_error: bool


_messages: deque[Message] = deque(maxlen=4096)


def import_tensorrt() -> Any:
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise DeviceUnavailable(_explain_import(error)) from error
    if _numbers(tensorrt.__version__) < OLDEST_VERSION:
        raise DeviceUnavailable(
            f"TensorRT {tensorrt.__version__} is too old. Install 8.5 or newer, which JetPack has from 5.1."
        )
    return tensorrt


def tensorrt_version() -> tuple[int, ...]:
    return _numbers(import_tensorrt().__version__)


def takes_int8_scales(version: str) -> bool:
    return _numbers(version) < FIRST_WITHOUT_PRECISION_FLAGS


def check_precision(precision: Precision) -> None:
    if precision == "int8" and not takes_int8_scales(version := import_tensorrt().__version__):
        raise BuildError(
            f"TensorRT {version} takes no INT8 scales from a calibration. "
            'Set precision to "fp16", or use TensorRT 10 or older, which JetPack 6 has.'
        )


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def _explain_import(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name == "tensorrt":
        return (
            "TensorRT is not installed for this Python. On a Jetson it comes with JetPack: "
            "create the virtual environment from the system's Python, with --system-site-packages."
        )
    if "libnvdla_compiler" in str(error):
        return (
            f"TensorRT cannot load the DLA compiler ({error}). Install nvidia-l4t-dla-compiler on the host, "
            "and start containers with --runtime nvidia."
        )
    return f"TensorRT cannot be loaded ({error}). Check its installation, and start containers with --runtime nvidia."


@cache
def tensorrt_logger() -> Any:
    """One for the process: TensorRT keeps the first logger that it is given and ignores the others."""
    trt = import_tensorrt()
    warning = int(trt.ILogger.Severity.WARNING)

    class Logger(trt.ILogger):  # type: ignore[misc, name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, msg: str) -> None:
            if int(severity) <= warning:
                _messages.append(Message(msg.strip(), is_error=int(severity) < warning))
                log.debug("TensorRT: %s", msg)

    return Logger()


def create_builder() -> Any:
    return _start(import_tensorrt().Builder)


def create_runtime() -> Any:
    return _start(import_tensorrt().Runtime)


def _start(constructor: Any) -> Any:
    take_messages()
    try:
        return constructor(tensorrt_logger())
    except TypeError as error:  # how the bindings report a constructor that failed
        raise DeviceUnavailable(
            f"TensorRT cannot start ({summarize(take_messages())}). Check the NVIDIA driver, that this user is in "
            "the group video, and that containers start with --runtime nvidia."
        ) from error


def take_messages() -> list[Message]:
    """TensorRT's warnings and errors since the last call."""
    return [_messages.popleft() for _ in range(len(_messages))]


def summarize(messages: list[Message]) -> str:
    """The first errors, which name the cause; the later ones only report that their callers failed."""
    errors = [message.text for message in messages if message.is_error] or [message.text for message in messages[-2:]]
    return " ".join(list(dict.fromkeys(errors))[:2]) or "it logged no reason"


def tensorrt_type(numpy_name: str) -> Any:
    name = next(name for name, numpy_type in NUMPY_TYPES.items() if numpy_type == numpy_name)
    return getattr(import_tensorrt().DataType, name)
