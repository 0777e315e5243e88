"""The calls into kernels.c that write a model's input. C trusts its arguments, so every size is checked here."""

import ctypes
from ctypes import c_float, c_int64, c_void_p

import numpy as np

from engines.core.plan import ImageInput, TensorSpec
from engines.core.tensors import Array, TensorBuffer
from engines.images.fitting import FittedImage
from engines.images.inputs import InputWriter, rounding_gain, value_tables


class CompiledWriter:
    """Does InputWriter's work for dla_hwc4, bit for bit: by a factor, which vectorises, or else from its tables."""

    def __init__(self, library: ctypes.CDLL, gain: float = 0, tables: Array | None = None) -> None:
        self._call = library["write_hwc4"]
        self._call.argtypes = (c_void_p, *[c_int64] * 5, c_void_p, *[c_int64] * 4, c_float, c_void_p)
        self._call.restype = c_int64
        self._gain, self._words = gain, None
        if tables is not None:
            shifts = 8 * tables.itemsize * np.arange(3, dtype=np.uint64)[:, None]
            self._words = (tables.view(f"u{tables.itemsize}").astype(np.uint64) << shifts).ctypes

    @classmethod
    def matching(cls, library: ctypes.CDLL, image: ImageInput, spec: TensorSpec) -> "CompiledWriter | None":
        if spec.layout != "dla_hwc4" or spec.dtype not in ("float16", "int8") or image.channels != 3:
            return None
        tables = value_tables(image, spec)
        unsaturated, factor = tables[0, : np.count_nonzero(tables[0] < 127) + 1], image.scale / image.std[0]
        gain = rounding_gain(unsaturated) if spec.dtype == "int8" and len(unsaturated) > 1 else factor
        if 0 < gain < 256:
            ramp = np.arange(256, dtype=np.uint8).repeat(3).reshape(1, 256, 3)
            trial = TensorBuffer.allocate(spec.model_copy(update={"shape": (1, 3, 1, 256)}))
            writer = cls(library, gain)
            writer.write(FittedImage(ramp, False, 0, 0, 256, 1), trial)
            if trial.blocks[0, 0, 0, :, :3].T.tobytes() == tables.tobytes():
                return writer
        return cls(library, tables=tables)

    def write(self, fitted: FittedImage, buffer: TensorBuffer) -> None:
        address, _, height, width, lanes, pitch, item = kernel_layout(buffer)
        pixels = _pixels_for(fitted, buffer, lanes == 4)
        source = (pixels.ctypes.data, *pixels.shape[:2], fitted.bgr, fitted.top, fitted.left)
        checked_count(self._call(*source, address, height, width, pitch, item == 2, self._gain, self._words))


class CompiledPlaneWriter:
    """The same for the CPU's FP32 planes. Values may differ from InputWriter's in the last bit."""

    def __init__(self, library: ctypes.CDLL, gain: float) -> None:
        self._call = library["write_planes"]
        self._call.argtypes = (c_void_p, *[c_int64] * 5, c_void_p, c_int64, c_int64, c_float)
        self._call.restype = c_int64
        self._gain = gain

    @classmethod
    def matching(cls, library: ctypes.CDLL, image: ImageInput, spec: TensorSpec) -> "CompiledPlaneWriter | None":
        has_one_factor = image.channels == 3 and not any(image.mean) and len(set(image.std)) == 1
        is_planar = spec.layout == "linear" and spec.dtype == "float32"
        return cls(library, image.scale / image.std[0]) if has_one_factor and is_planar else None

    def write(self, fitted: FittedImage, buffer: TensorBuffer) -> None:
        address, planes, height, width, _, pitch, item = kernel_layout(buffer)
        pixels = _pixels_for(fitted, buffer, (planes, item, pitch) == (3, 4, 4 * width))
        source = (pixels.ctypes.data, *pixels.shape[:2], fitted.bgr, fitted.top, fitted.left)
        checked_count(self._call(*source, address, height, width, self._gain))


class CompiledPixelWriter:
    """The same for the GPU's bytes. NumPy is as fast, but gives up the GIL for each side of the border."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._call = library["write_pixels"]
        self._call.argtypes = (c_void_p, *[c_int64] * 5, c_void_p, c_int64, c_int64)
        self._call.restype = None

    def write(self, fitted: FittedImage, buffer: TensorBuffer) -> None:
        address, _, height, width, lanes, pitch, item = kernel_layout(buffer)
        pixels = _pixels_for(fitted, buffer, (lanes, item, pitch) == (3, 1, 3 * width))
        self._call(pixels.ctypes.data, *pixels.shape[:2], fitted.bgr, fitted.top, fitted.left, address, height, width)


def _pixels_for(fitted: FittedImage, buffer: TensorBuffer, layout_suits: bool) -> Array:
    pixels, top, left = np.ascontiguousarray(fitted.pixels), fitted.top, fitted.left
    (rows, columns, channels), (height, width) = pixels.shape, buffer.spec.shape[2:]
    fits = 0 <= top <= height - rows and 0 <= left <= width - columns
    if not (fits and channels == 3 and pixels.dtype == np.uint8 and layout_suits and buffer.memory.flags.writeable):
        raise ValueError(f"Pixels of {pixels.shape} at ({top}, {left}) cannot be written to {buffer.spec}.")
    return pixels


def choose_writer(
    library: ctypes.CDLL | None, image: ImageInput, spec: TensorSpec
) -> CompiledWriter | CompiledPlaneWriter | CompiledPixelWriter | InputWriter:
    if library is None:
        return InputWriter(image, spec)
    if (spec.layout, spec.dtype, image.channels) == ("hwc", "uint8", 3):
        return CompiledPixelWriter(library)
    compiled = CompiledWriter.matching(library, image, spec) or CompiledPlaneWriter.matching(library, image, spec)
    return compiled or InputWriter(image, spec)


def kernel_layout(buffer: TensorBuffer) -> tuple[int, ...]:
    """The address, blocks, height, width, lanes, pitch and item size of the first image."""
    view = buffer.blocks
    batch, blocks, height, width, lanes = view.shape
    pitch, item = view.strides[2], view.itemsize
    address = buffer.address
    whole_rows = batch > 0 and 0 < width * lanes * item <= pitch and blocks * height * pitch <= buffer.memory.size
    if not whole_rows or (address | pitch) % item:
        raise ValueError(f"{buffer.memory.size} bytes in rows of {pitch} are too few or misaligned for {buffer.spec}.")
    return address, blocks, height, width, lanes, pitch, item


def checked_count(result: int) -> int:
    if result < 0:
        raise MemoryError("The image kernels could not allocate their scratch memory.")
    return result
