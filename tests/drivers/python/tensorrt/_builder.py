"""The builder, for GPU engines and DLA loadables."""

import json
import weakref

from cuda import _gpu

from . import _dla
from ._common import (
    FULL_VERSION,
    IS_8,
    IS_11,
    LIBRARY_TACTICS,
    BuilderFlag,
    DataType,
    DeviceType,
    EngineCapability,
    MemoryPoolType,
    PreviewFeature,
    Strict,
    TacticSource,
    dla_cores,
    log_error,
    log_warning,
    numpy_name,
    start,
)
from ._network import INetworkDefinition
from ._runtime import serialize_engine


class ITimingCache(Strict):
    """Holds the names of the layers that builds have seen."""

    def __init__(self, version=FULL_VERSION, layers=()):
        self._version, self._layers = version, set(layers)

    def serialize(self):
        return memoryview(json.dumps({"version": self._version, "layers": sorted(self._layers)}).encode())

    def combine(self, input_cache, ignore_mismatch):
        if input_cache._version == self._version:
            self._layers |= input_cache._layers
        return input_cache._version == self._version


class IOptimizationProfile(Strict):
    def __init__(self):
        self._shapes = {}

    def set_shape(self, input, min, opt, max):
        if not all(0 <= least <= best <= most for least, best, most in zip(min, opt, max, strict=True)):
            raise RuntimeError("Shape provided for opt or max is inconsistent with other shapes.")
        self._shapes[input] = (tuple(min), tuple(max))


class IBuilderConfig(Strict):
    default_device_type = DeviceType.GPU
    engine_capability = EngineCapability.STANDARD
    DLA_core = -1
    if not IS_8:
        progress_monitor = None

    def __init__(self):
        self._flags, self._cache, self._pools = {BuilderFlag.TF32}, None, {}
        self._profiles, self._shares_profiles = [], not IS_8
        # From version 10 the libraries are off unless asked for.
        self._tactic_sources = {source for source in TacticSource if IS_8 or source.name not in LIBRARY_TACTICS}

    def set_flag(self, flag):
        if not isinstance(flag, BuilderFlag):
            raise TypeError("flag must be a BuilderFlag")
        self._flags.add(flag)
        if sum(flag.name.endswith("PRECISION_CONSTRAINTS") for flag in self._flags) > 1:
            raise _gpu.Misuse("Precision constraints cannot be both preferred and obeyed")

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def get_tactic_sources(self):
        return sum(1 << int(source) for source in self._tactic_sources)

    def set_tactic_sources(self, tactic_sources):
        self._tactic_sources = {source for source in TacticSource if tactic_sources >> int(source) & 1}
        return True

    def set_memory_pool_limit(self, pool, pool_size):
        self._pools[MemoryPoolType(pool).name] = pool_size

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._shapes)
        return len(self._profiles) - 1

    def set_preview_feature(self, feature, enable):
        if PreviewFeature(feature).name == "PROFILE_SHARING_0806" and IS_8:  # later it is always on
            self._shares_profiles = enable

    def create_timing_cache(self, serialized_timing_cache):
        try:
            return ITimingCache(**json.loads(bytes(serialized_timing_cache) or b"{}"))
        except (ValueError, TypeError):
            log_error("The timing cache will not be used!")
            return ITimingCache() if IS_8 else None

    def set_timing_cache(self, cache, ignore_mismatch):
        if self._cache is not None:
            return False  # as 8.5 does
        if cache._version != FULL_VERSION:
            log_error("The timing cache is from another version of TensorRT.")
            return False
        self._cache = weakref.ref(cache)
        return True

    def get_timing_cache(self):
        if self._cache is not None and self._cache() is None:
            raise _gpu.Misuse("The timing cache was freed while a configuration still used it")
        return self._cache and self._cache()

    def can_run_on_DLA(self, layer):
        if layer._node is None:
            return False
        if reason := _dla.refusal(layer, layer._network()):
            log_warning(f"{layer.name}: {reason}")
        return reason is None


class Builder(Strict):
    num_DLA_cores = property(lambda self: dla_cores())

    def __init__(self, logger):
        start(logger)

    def create_network(self, flags=0):
        return INetworkDefinition(flags)

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if network._parser is None or network._parser() is None:
            raise _gpu.Misuse("The parser, which owns the weights, was freed before the build")
        try:
            _check_profiles(network, config)
            is_loadable = config.engine_capability is EngineCapability.DLA_STANDALONE
            built = _build_loadable(network, config) if is_loadable else _build_engine(network, config)
        except ValueError as error:
            log_error(str(error))
            return None
        if (monitor := getattr(config, "progress_monitor", None)) is not None:
            monitor.phase_start("Computing profile costs", None, network.num_layers)
            if not all(monitor.step_complete("Computing profile costs", step) for step in range(network.num_layers)):
                return None
            monitor.phase_finish("Computing profile costs")
        return memoryview(built)


def _check_profiles(network, config):
    for tensor in (tensor for tensor in network._inputs if -1 in tensor.shape):
        if not config._profiles:
            raise ValueError("Network has dynamic or shape inputs, but no optimization profile has been defined.")
        for profile in config._profiles:
            if tensor.name not in profile:
                raise ValueError(f"{tensor.name}: dynamic input is missing dimensions in profile.")
            for shape in profile[tensor.name]:
                if any(side not in (-1, given) for side, given in zip(tensor.shape, shape, strict=True)):
                    raise ValueError(f"{tensor.name}: the profile does not match the network's static dimensions.")


def _build_loadable(network, config):
    """As the real one, stops at the first layer that it cannot take. It folds no constant away."""
    _dla.check_settings(config)
    for layer in network._layers:
        if not config.can_run_on_DLA(layer):
            raise ValueError(_dla.refusal_message(layer))
    return _dla.compile_loadable(network, config)


def _build_engine(network, config):
    tactic_sources = sorted(source.name for source in config._tactic_sources)
    if set(tactic_sources) & set(LIBRARY_TACTICS):
        raise _gpu.Misuse("cuDNN and cuBLAS are not there: turn their tactic sources off")
    if not _gpu.is_present():
        raise ValueError("Cuda Runtime (no CUDA-capable device is detected)")
    flags = sorted(flag.name for flag in config._flags)
    scales = {name: tensor._scale for name, tensor in network._tensors.items() if tensor._scale}
    if "INT8" in flags and not scales:
        raise ValueError("Calibration failure occurred with no scaling factors detected.")
    if not IS_11 and "FP16" not in flags and any(item.dtype is DataType.HALF for item in network._tensors.values()):
        raise ValueError("fp16 precision has been set for a layer or layer output, but fp16 is not configured.")
    if cache := config.get_timing_cache():
        cache._layers.update(layer.name for layer in network._layers)
    inputs, outputs = (
        {tensor.name: (tensor.shape, numpy_name(tensor.dtype)) for tensor in tensors}
        for tensors in (network._inputs, network._outputs)
    )
    fp16_layers = [layer.name for layer in network._layers if getattr(layer, "precision", None) is DataType.HALF]
    settings = {"inputs": inputs, "outputs": outputs, "flags": flags, "scales": scales, "fp16_layers": fp16_layers}
    settings |= {"tactic_sources": tactic_sources, "pools": config._pools}
    if config._profiles:
        settings |= {"profiles": config._profiles, "shares_profiles": config._shares_profiles}
    return serialize_engine(settings, network._model.SerializeToString())
