"""Every layout against index arithmetic written out from TensorRT's description of its formats."""

import itertools
import math

import numpy as np
import pytest

from engines.core.plan import TensorSpec
from engines.core.tensors import TensorBuffer, row_bytes, size_bytes

FORMS = [
    *(("linear", dtype) for dtype in ("float32", "float16", "int8", "int64")),
    ("hwc", "uint8"),
    ("hwc", "float32"),
    *itertools.product(("dla_linear", "dla_hwc4"), ("float16", "int8")),
    ("chw16", "float16"),
    ("chw32", "int8"),
]


def place(layout, shape, item, alignment):
    """The extents of the equivalent C array, and the index in it of element (n, c, y, x)."""
    batch, channels, height, width = shape
    if layout == "linear":
        return shape, lambda n, c, y, x: (n, c, y, x)
    if layout == "hwc":
        return (batch, height, width, channels), lambda n, c, y, x: (n, y, x, c)
    if layout == "dla_linear":
        step = 64 // item
        return (batch, channels, height, math.ceil(width / step) * step), lambda n, c, y, x: (n, c, y, x)
    if layout == "dla_hwc4":
        pixel = 1 if channels == 1 else 4
        step = alignment // (pixel * item)
        return (batch, height, math.ceil(width / step) * step, pixel), lambda n, c, y, x: (n, y, x, c)
    vector = int(layout[3:])
    extents = (batch, math.ceil(channels / vector), height, width, vector)
    return extents, lambda n, c, y, x: (n, c // vector, y, x, c % vector)


@pytest.mark.parametrize("uncached", [False, True])
@pytest.mark.parametrize(("layout", "dtype"), FORMS)
def test_layouts_at_unaligned_sizes(layout, dtype, uncached):
    random = np.random.default_rng(0)
    for _ in range(40):
        channels = random.choice([1, 3, 4] if layout == "dla_hwc4" else [1, 2, 15, 16, 17, 31, 32, 33, 70])
        shape = tuple(int(side) for side in (random.integers(1, 3), channels, *random.integers(1, [5, 70])))
        scale = 0.125 if dtype == "int8" else None
        spec = TensorSpec(name="t", shape=shape, dtype=dtype, layout=layout, scale=scale)
        alignment = int(random.choice([32, 64]))
        extents, index = place(layout, shape, np.dtype(dtype).itemsize, alignment)
        stored = random.integers(0 if dtype == "uint8" else -128, 128, shape).astype(dtype)
        values = stored * np.float32(scale) if scale else stored
        expected, poisoned = np.zeros(extents, dtype), np.full(extents, 99, dtype)
        expected[index(*np.indices(shape))] = poisoned[index(*np.indices(shape))] = stored

        pitch = row_bytes(spec, alignment) if alignment == 32 else None
        assert size_bytes(spec, pitch) == expected.nbytes, shape
        buffer = TensorBuffer(spec, np.zeros(expected.nbytes, np.uint8), pitch, uncached)
        buffer.write(values)
        assert buffer.memory.tobytes() == expected.tobytes(), shape

        buffer.memory[:] = poisoned.ravel().view(np.uint8)
        result = buffer.read()
        assert np.array_equal(result, values), shape
        assert result.dtype == ("float32" if dtype in ("float16", "int8") else dtype)
        assert result.flags.c_contiguous and not np.shares_memory(result, buffer.memory)


def test_int8_rounds_to_nearest_and_saturates():
    buffer = TensorBuffer.allocate(TensorSpec(name="t", shape=(6,), dtype="int8", scale=0.5))
    buffer.write(np.array([0.2, 0.3, -0.3, 63.5, 1000, -1000], np.float32))
    assert buffer.memory.view(np.int8).tolist() == [0, 1, -1, 127, 127, -128]


@pytest.mark.parametrize("shape", [(), (7,), (2, 3), (1, 2, 3, 4, 5)])
def test_linear_takes_any_rank(shape):
    buffer = TensorBuffer.allocate(TensorSpec(name="t", shape=shape, dtype="float32"))
    values = np.arange(1, math.prod(shape) + 1, dtype=np.float32).reshape(shape)
    buffer.write(values)
    assert buffer.memory.tobytes() == values.tobytes()
    assert np.array_equal(buffer.read(), values)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout", "size"),
    [
        # Both were reported by a real board: https://github.com/NVIDIA/cuda-samples/issues/192
        ((1, 3, 512, 960), "int8", "dla_hwc4", 1_966_080),
        ((1, 64, 32, 60), "int8", "dla_linear", 131_072),
    ],
)
def test_sizes_that_a_board_gave(shape, dtype, layout, size):
    assert size_bytes(TensorSpec(name="t", shape=shape, dtype=dtype, layout=layout)) == size
