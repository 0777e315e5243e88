"""Engines and their runs. ONNX Runtime computes the graph in the graph's own types, whatever the builder's flags."""

import json
import math
import os
import weakref
import zlib

import numpy as np
from cuda import _gpu

from ._common import (
    FULL_VERSION,
    IS_8,
    IS_11,
    ExecutionContextAllocationStrategy,
    Strict,
    data_type,
    dla_cores,
    log_error,
    start,
)

MAGIC = b"stand-in engine"
SCRATCH_BYTES = 4096
MOST_RECORDINGS = 128
FURTHER_INPUT_SHARE = 0.25  # of a replayed run's time. It is no measurement


def serialize_engine(settings, graph):
    header = {**settings, "version": FULL_VERSION, "checksum": zlib.crc32(graph)}
    return b"\n".join((MAGIC, json.dumps(header).encode(), graph))


def read_engine(data):
    """The builder's settings and the ONNX graph."""
    magic, header, graph = bytes(data).split(b"\n", 2)
    settings = json.loads(header)
    if magic != MAGIC or settings["checksum"] != zlib.crc32(graph):
        raise ValueError("damaged")
    return settings, graph


class Weights(_gpu.Resource):
    def __init__(self, settings, graph):
        import onnxruntime

        super().__init__()
        self.inputs, self.outputs = settings["inputs"], settings["outputs"]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._onnx_types = {
            value.name: value.type[7:-1].replace("double", "float64") for value in self._session.get_inputs()
        }
        self._recordings = {}
        self.profiles, self.shares_profiles = settings.get("profiles", []), settings.get("shares_profiles", True)
        self.profile_users = weakref.WeakValueDictionary()
        self._output_shapes = {}

    def shapes(self, given):
        """Of all tensors, with these shapes for the inputs that vary."""
        shapes = {name: given.get(name, tuple(shape)) for name, (shape, _) in (self.inputs | self.outputs).items()}
        if not given or any(-1 in shapes[name] for name in self.inputs):
            return shapes
        return shapes | {name: (rows * self._rows(given), *rest) for name, (rows, *rest) in self._unit_shapes().items()}

    def _rows(self, given):
        """Only batches are modelled: the first sides vary together, and a profile's least batch is two."""
        name, shape = next(iter(given.items()))
        return shape[0] // self._unit(name)

    def _unit(self, name):
        return self.profiles[0][name][0][0] // 2

    def _unit_shapes(self):
        if not self._output_shapes:
            least = {name: np.zeros(self.profiles[0][name][0], dtype) for name, (_, dtype) in self.inputs.items()}
            for name, values in zip(self.outputs, self._compute(least), strict=True):
                self._output_shapes[name] = (len(values) // 2, *values.shape[1:])
        return self._output_shapes

    def run(self, spans, given):
        self.require_alive()
        _gpu.count_run()
        shapes, tensors = self.shapes(given), self.inputs | self.outputs
        arrays = {name: spans[name]().view(dtype).reshape(shapes[name]) for name, (_, dtype) in tensors.items()}
        count = self._rows(given) if given else 1
        parts = {name: np.split(values, count) if given else [values] for name, values in arrays.items()}
        rows = [{name: parts[name][index] for name in arrays} for index in range(count)]
        replay_ms = os.environ.get("STANDIN_GPU_REPLAY_MS")
        # A warm-up fills its batches with one input, which is not worth computing many times.
        if replay_ms or (
            given and all(np.array_equal(row[name], rows[0][name]) for row in rows for name in self.inputs)
        ):
            for row in rows:
                self._store(row, self._recorded(row))
        else:
            self._store(arrays, self._compute(arrays))
        return float(replay_ms) / 1000 * (1 + FURTHER_INPUT_SHARE * (count - 1)) if replay_ms else None

    def _store(self, arrays, results):
        for name, result in zip(self.outputs, results, strict=True):
            arrays[name][...] = result

    def _recorded(self, arrays):
        key = tuple(zlib.crc32(arrays[name]) for name in self.inputs)
        results = self._recordings[key] = self._recordings.get(key) or [each.copy() for each in self._compute(arrays)]
        if len(self._recordings) > MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        return results

    def _compute(self, arrays):
        feed = {
            name: arrays[name].astype("float32" if dtype == "float" else dtype, copy=False)
            for name, dtype in self._onnx_types.items()
        }
        return self._session.run(list(self.outputs), feed)


class Activations(_gpu.Resource):
    pass


class IExecutionContext(Strict, _gpu.Owner):
    device_memory = 0

    def __init__(self, weights, has_scratch):
        self._resource, self._weights, self._has_scratch = Activations(), weights, has_scratch
        self._addresses, self._has_run, self._is_recorded = {}, False, False
        self._shapes, self._profile = {}, None
        self._take_profile(0)  # which a context starts with, if it is free

    def _take_profile(self, index):
        users = self._weights.profile_users
        if not self._weights.shares_profiles and users.setdefault(index, self) is not self:
            return False
        if self._profile not in (None, index):
            users.pop(self._profile, None)
        self._profile, self._shapes = index, {}
        return True

    def _change(self):
        if self._is_recorded:
            raise _gpu.Misuse("A context was changed after a CUDA graph was recorded from it")

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._change()
        _gpu.Stream.find(stream_handle)
        if profile_index >= max(len(self._weights.profiles), 1) or not self._take_profile(profile_index):
            log_error(f"Profile {profile_index} does not exist, or has been chosen by another IExecutionContext.")
            return False
        return True

    def set_input_shape(self, name, shape):
        self._change()
        bounds = None if self._profile is None else self._weights.profiles[self._profile].get(name)
        if bounds is None or not all(low <= side <= high for side, low, high in zip(shape, *bounds, strict=True)):
            log_error(f"setInputShape: {name} does not satisfy the context's optimization profile.")
            return False
        self._shapes[name], self._has_run = tuple(shape), False
        return True

    def get_tensor_shape(self, name):
        return self._weights.shapes(self._shapes)[name]

    def set_tensor_address(self, name, memory):
        self._change()
        if name not in self._weights.inputs | self._weights.outputs or memory % 256:
            log_error(f"setTensorAddress: {name} is no tensor of the engine, or its address is not aligned.")
            return False
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        try:
            self._enqueue(_gpu.Stream.find(stream_handle))
        except _gpu.DriverError as error:
            log_error(f"Cuda Runtime ({error})")
            return False
        return True

    def _enqueue(self, stream):
        activations, weights = self._resource.use(), self._weights.use()
        if stream.recording is not None:
            self._is_recorded = True
            stream.recording_is_spoilt |= not self._has_run
            if stream.recording_is_spoilt:
                raise _gpu.DriverError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        given = dict(self._shapes)
        shapes = weights.shapes(given)
        if any(-1 in shapes[name] for name in weights.inputs):
            raise _gpu.Misuse("A context was run before it had a profile and the shapes of its inputs")
        spans = {
            name: _gpu.DeviceMemory.span(
                self._addresses.get(name, 0), math.prod(shapes[name]) * np.dtype(dtype).itemsize
            )
            for name, (_, dtype) in (weights.inputs | weights.outputs).items()
        }
        scratch = None if self._has_scratch else _gpu.DeviceMemory.span(self.device_memory, SCRATCH_BYTES)
        self._has_run = True

        def work():
            activations.require_alive()
            if scratch is not None:
                scratch()
            return weights.run(spans, given)

        stream.enqueue(work)


class ICudaEngine(Strict, _gpu.Owner):
    num_io_tensors = property(lambda self: len(self._tensors))
    num_optimization_profiles = property(lambda self: max(len(self._resource.profiles), 1))
    if not IS_11:
        device_memory_size = SCRATCH_BYTES
    if not IS_8:
        device_memory_size_v2 = SCRATCH_BYTES

    def __init__(self, settings, graph, runtime):
        self._resource, self._runtime = Weights(settings, graph), weakref.ref(runtime)
        self._tensors = settings["outputs"] | settings["inputs"]  # in no order that a caller could rely on

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_shape(self, name):
        return tuple(self._tensors[name][0])

    def get_tensor_dtype(self, name):
        return data_type(self._tensors[name][1])

    def _create_context(self, has_scratch):
        if self._runtime() is None:
            raise _gpu.Misuse("The runtime was freed before its engine")
        return IExecutionContext(self._resource.use(), has_scratch)

    if IS_8:

        def create_execution_context(self):
            return self._create_context(True)
    else:

        def create_execution_context(self, strategy=ExecutionContextAllocationStrategy.STATIC):
            return self._create_context(strategy is ExecutionContextAllocationStrategy.STATIC)

    if not IS_11:

        def create_execution_context_without_device_memory(self):
            return self._create_context(False)


class Runtime(Strict):
    num_DLA_cores = property(lambda self: dla_cores())

    def __init__(self, logger):
        start(logger)

    def deserialize_cuda_engine(self, serialized_engine):
        try:
            settings, graph = read_engine(serialized_engine)
        except ValueError:
            log_error("Serialization assertion failed. Magic tag or size does not match.")
            return None
        if settings["version"] != FULL_VERSION:
            log_error("The engine plan file is not compatible with this version of TensorRT.")
            return None
        return ICudaEngine(settings, graph, self)
