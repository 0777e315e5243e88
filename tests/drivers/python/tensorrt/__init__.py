"""Stands in for TensorRT. It has only the names that are needed, and each only in the versions that have it.

STANDIN_TENSORRT_VERSION   8.5, 8.6, 10.3 (the default), 10.13, 11.4 or 11.4.1
STANDIN_DLA_CORES          0, 1 or 2 (the default)
STANDIN_DLA_REJECT         node names or operator types, separated by commas, that the DLA builder refuses
STANDIN_DLA_BUILD_FAULT    FAULT or FAULT:NODE: builds with this node fail, though each layer is accepted; see _dla.py
STANDIN_GPU_REPLAY_MS      a run takes this long, and an input that was seen before gets its recorded outputs.
                           Each further input of a batch adds a quarter of it
"""

from ._builder import Builder, IBuilderConfig, IOptimizationProfile, ITimingCache
from ._common import (
    FULL_VERSION,
    VERSION,
    BuilderFlag,
    DataType,
    DeviceType,
    EngineCapability,
    ExecutionContextAllocationStrategy,
    ILogger,
    IProgressMonitor,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    PreviewFeature,
    TacticSource,
    TensorFormat,
)
from ._network import ILayer, INetworkDefinition, ITensor, OnnxParser, ParserError
from ._runtime import ICudaEngine, IExecutionContext, Runtime

__version__ = FULL_VERSION
__all__ = [
    "Builder",
    "BuilderFlag",
    "DataType",
    "DeviceType",
    "EngineCapability",
    "ExecutionContextAllocationStrategy",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "ILayer",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IProgressMonitor",
    "ITensor",
    "ITimingCache",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "ParserError",
    "PreviewFeature",
    "Runtime",
    "TacticSource",
    "TensorFormat",
]

if VERSION < (10, 0):
    for _name in ("ExecutionContextAllocationStrategy", "IProgressMonitor"):
        del globals()[_name]
        __all__.remove(_name)
del FULL_VERSION, VERSION
