"""The version, the enumerations and the logger."""

import os
from enum import Enum

from cuda import _gpu

FULL_VERSIONS = {
    "8.5": "8.5.2.2",
    "8.6": "8.6.2",
    "10.3": "10.3.0",
    "10.13": "10.13.3.9",
    "11.4": "11.4.0.106",
    "11.4.1": "11.4.1",
}
_wanted = os.environ.get("STANDIN_TENSORRT_VERSION") or "10.3"
if _wanted not in FULL_VERSIONS:
    raise _gpu.Misuse(f"STANDIN_TENSORRT_VERSION must be one of {', '.join(FULL_VERSIONS)}")
FULL_VERSION = FULL_VERSIONS[_wanted]
VERSION = tuple(int(part) for part in _wanted.split("."))
IS_8, IS_11 = VERSION[0] == 8, VERSION[0] == 11


class Enumeration(Enum):
    """As pybind11's: it converts to an integer, and is none."""

    def __int__(self):
        return self.value


def _enumeration(name, **values):
    return Enumeration(name, {key: value for key, value in values.items() if value is not None})


DataType = _enumeration("DataType", FLOAT=0, HALF=1, INT8=2, INT32=3, BOOL=4, UINT8=5, INT64=None if IS_8 else 8)
TensorFormat = _enumeration("TensorFormat", LINEAR=0, CHW16=4, CHW32=5, DLA_LINEAR=9, DLA_HWC4=10)
DeviceType = _enumeration("DeviceType", GPU=0, DLA=1)
EngineCapability = _enumeration("EngineCapability", STANDARD=0, DLA_STANDALONE=2)
ExecutionContextAllocationStrategy = _enumeration("ExecutionContextAllocationStrategy", STATIC=0, USER_MANAGED=2)
NetworkDefinitionCreationFlag = _enumeration(
    "NetworkDefinitionCreationFlag",
    EXPLICIT_BATCH=None if IS_11 else 0,
    STRONGLY_TYPED=None if IS_8 else 0 if IS_11 else 1,
)
BuilderFlag = _enumeration(
    "BuilderFlag",
    FP16=None if IS_11 else 0,
    INT8=None if IS_11 else 1,
    GPU_FALLBACK=3,
    TF32=7 if IS_8 else 6,
    OBEY_PRECISION_CONSTRAINTS=None if IS_11 else 10 if IS_8 else 9,
    PREFER_PRECISION_CONSTRAINTS=None if IS_11 else 11 if IS_8 else 10,
    DIRECT_IO=12 if IS_8 else 11,
)
MemoryPoolType = _enumeration("MemoryPoolType", WORKSPACE=0)
PreviewFeature = _enumeration(
    "PreviewFeature", PROFILE_SHARING_0806=None if IS_11 or VERSION < (8, 6) else 2 if IS_8 else 0
)
LIBRARY_TACTICS = () if IS_11 else ("CUBLAS", "CUBLAS_LT", "CUDNN")
TacticSource = Enumeration("TacticSource", (*LIBRARY_TACTICS, "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS"), start=0)
Severity = _enumeration("Severity", INTERNAL_ERROR=0, ERROR=1, WARNING=2, INFO=3, VERBOSE=4)

NUMPY_NAMES = {"FLOAT": "float32", "HALF": "float16"}


def numpy_name(dtype):
    return NUMPY_NAMES.get(dtype.name, dtype.name.lower())


def data_type(name):
    return next((dtype for dtype in DataType if numpy_name(dtype) == name), None)


class Strict:
    """Takes no attribute that its class does not declare, and no value of another type than the declared one."""

    def __setattr__(self, name, value):
        if not name.startswith("_"):
            declared = getattr(type(self), name)
            if isinstance(declared, Enumeration | int) and not isinstance(value, type(declared)):
                raise TypeError(f"{name} takes a {type(declared).__name__}")
        super().__setattr__(name, value)


class ILogger:
    Severity = Severity

    def __init__(self):
        self._is_initialized = True

    def log(self, severity, msg):
        raise NotImplementedError


class IProgressMonitor:
    def __init__(self):
        self._is_initialized = True

    def phase_start(self, phase_name, parent_phase, num_steps):
        raise NotImplementedError

    def step_complete(self, phase_name, step):
        raise NotImplementedError

    def phase_finish(self, phase_name):
        raise NotImplementedError


_loggers = []


def start(logger):
    """As the real one, keeps the first logger for the whole process."""
    if not getattr(logger, "_is_initialized", False):
        raise _gpu.Misuse("A logger must derive from ILogger and call its constructor")
    if not _loggers:
        _loggers.append(logger)
    if not _gpu.is_present() and not dla_cores():
        log_error("CUDA initialization failure with error: 100.")
        raise TypeError("pybind11::init(): factory function returned nullptr")


def log_error(text):
    _loggers[0].log(Severity.ERROR, text)


def log_warning(text):
    _loggers[0].log(Severity.WARNING, text)


def dla_cores():
    return int(os.environ.get("STANDIN_DLA_CORES", "2")) if VERSION <= (10, 7) or VERSION == (11, 4, 1) else 0
