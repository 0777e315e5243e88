"""Stands in for `pycuda.driver`."""

import functools
import math

import numpy as np
from cuda import _gpu

_initialized = False


class Error(Exception):
    pass


class LogicError(Error):
    pass


class event_flags:
    DEFAULT, BLOCKING_SYNC, DISABLE_TIMING = 0, 1, 2


def _reports_errors(function):
    @functools.wraps(function)
    def checked(*arguments, **keywords):
        try:
            return function(*arguments, **keywords)
        except _gpu.DriverError as error:
            raise LogicError(f"{function.__qualname__} failed: {error}") from None

    return checked


def init(flags=0):
    global _initialized
    if not _gpu.is_present():
        raise Error("cuInit failed: no CUDA-capable device is detected")
    _initialized = True


class Device:
    def __init__(self, number):
        if not _initialized or number != 0:
            raise LogicError("cuDeviceGet failed: invalid device ordinal" if _initialized else "not initialized")

    def name(self):
        return "Stand-in GPU"

    def compute_capability(self):
        return 8, 7

    def retain_primary_context(self):
        return Context()


class Context:
    def push(self):
        _gpu.thread.contexts += 1

    @staticmethod
    def pop():
        if not _gpu.thread.contexts:
            raise _gpu.Misuse("No context to pop")
        _gpu.thread.contexts -= 1


class DeviceAllocation(_gpu.Owner):
    def __int__(self):
        return self._resource.handle

    @_reports_errors
    def free(self):
        self._resource.free()


class PagelockedHostAllocation(_gpu.Owner):
    @_reports_errors
    def free(self):
        self._resource.free()


@_reports_errors
def mem_alloc(size):
    allocation = DeviceAllocation()
    allocation._resource = _gpu.DeviceMemory(size)
    return allocation


@_reports_errors
def mem_get_info():
    _gpu.require_context()
    taken = sum(each.bytes.size for each in list(_gpu.resources.values()) if isinstance(each, _gpu.DeviceMemory))
    return (8 << 30) - taken, 8 << 30


@_reports_errors
def pagelocked_empty(shape, dtype):
    shape, dtype = tuple(np.atleast_1d(shape).tolist()), np.dtype(dtype)
    allocation = PagelockedHostAllocation()
    allocation._resource = _gpu.PinnedMemory(math.prod(shape) * dtype.itemsize)
    allocation.__array_interface__ = allocation._resource.bytes.view(dtype).reshape(shape).__array_interface__
    return np.asarray(allocation)


def pagelocked_zeros(shape, dtype):
    array = pagelocked_empty(shape, dtype)
    array.fill(0)
    return array


class Stream(_gpu.Owner):
    @_reports_errors
    def __init__(self, flags=0):
        self._resource = _gpu.Stream()

    @property
    def handle(self):
        return self._resource.handle

    @_reports_errors
    def synchronize(self):
        self._resource.use().synchronize()

    @_reports_errors
    def wait_for_event(self, event):
        self._resource.use().follow(event._resource.use())


class Event(_gpu.Owner):
    @_reports_errors
    def __init__(self, flags=0):
        self._resource = _gpu.Event()

    @_reports_errors
    def record(self, stream):
        self._resource.use().record(stream._resource.use())
        return self

    @_reports_errors
    def query(self):
        return self._resource.use().query()

    @_reports_errors
    def synchronize(self):
        self._resource.use().synchronize()
        return self


@_reports_errors
def memcpy_htod_async(dest, src, stream):
    _copy("to_device", src, dest, stream)


@_reports_errors
def memcpy_dtoh_async(dest, src, stream):
    _copy("to_host", dest, src, stream)


def _copy(direction, array, device_address, stream):
    if not array.flags.c_contiguous:
        raise ValueError("ndarray is not contiguous")
    stream._resource.use().copy(direction, array.ctypes.data, int(device_address), array.nbytes)
