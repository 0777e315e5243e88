"""The call into the kernels that writes a model's input. C trusts its arguments, so every size is checked here."""

import ctypes
import struct
from ctypes import c_float, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from engines.core.plan import ImageInput, TensorSpec
from engines.core.tensors import Array, TensorBuffer
from engines.images.fitting import FittedImage
from engines.images.inputs import InputWriter, rounding_gain, value_tables

# By layout and type, in the order of inputs.c.
_ENCODINGS = [("hwc", "uint8"), ("linear", "float32"), ("dla_hwc4", "int8"), ("dla_hwc4", "float16")]
_PICTURE = struct.Struct("P5q")  # ctypes passes one packed argument several times as fast as it converts six


class _Input(ctypes.Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("memory", "tables")),
        *((name, c_int64) for name in ("encoding", "height", "width", "pitch", "picture_top", "picture_bottom")),
        ("gain", c_float),
    )


class _Target(NamedTuple):
    writer: "CompiledWriter"
    height: int
    width: int
    input: Any  # a reference to the _Input, in which C notes the rows that it leaves as border


class CompiledWriter:
    """Does InputWriter's work, bit for bit but for the last of an FP32: by a factor, which vectorises, or by tables.

    It skips the rows of the border that its last picture left in a buffer.
    """

    def __init__(self, library: ctypes.CDLL, gain: float = 0, tables: Array | None = None) -> None:
        self._call = library["write_input"]
        self._gain, self._words = gain, None
        if tables is not None:
            shifts = 8 * tables.itemsize * np.arange(3, dtype=np.uint64)[:, None]
            self._words = tables.view(f"u{tables.itemsize}").astype(np.uint64) << shifts

    @classmethod
    def matching(cls, library: ctypes.CDLL, image: ImageInput, spec: TensorSpec) -> "CompiledWriter | None":
        if (spec.layout, spec.dtype) not in _ENCODINGS or image.channels != 3:
            return None
        factor = image.scale / image.std[0]
        if spec.layout != "dla_hwc4":
            has_one_factor = not any(image.mean) and len(set(image.std)) == 1
            return cls(library, factor) if spec.dtype == "uint8" or has_one_factor else None
        tables = value_tables(image, spec)
        unsaturated = tables[0, : np.count_nonzero(tables[0] < 127) + 1]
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
        target = buffer.writers_note
        if target is None or target.writer is not self:
            target = buffer.writers_note = self._target(buffer)
        pixels, top, left = np.ascontiguousarray(fitted.pixels), fitted.top, fitted.left
        rows, columns, channels = pixels.shape
        fits = 0 <= top <= target.height - rows and 0 <= left <= target.width - columns
        if not (fits and channels == 3 and pixels.dtype.char == "B"):
            raise ValueError(f"Pixels of {pixels.shape} at ({top}, {left}) cannot be written to {buffer.spec}.")
        if self._call(target.input, _PICTURE.pack(pixels.ctypes.data, rows, columns, fitted.bgr, top, left)):
            raise out_of_scratch()

    def _target(self, buffer: TensorBuffer) -> _Target:
        spec, tables = buffer.spec, None if self._words is None else self._words.ctypes.data
        address, _, height, width, _, pitch, _ = kernel_layout(buffer)
        if spec.shape[1] != 3 or not buffer.memory.flags.writeable:
            raise ValueError(f"Pixels cannot be written to {spec}.")
        encoding = _ENCODINGS.index((spec.layout, spec.dtype))
        described = _Input(address, tables, encoding, height, width, pitch, 0, height, self._gain)
        return _Target(self, height, width, ctypes.byref(described))


def choose_writer(library: ctypes.CDLL | None, image: ImageInput, spec: TensorSpec) -> CompiledWriter | InputWriter:
    return (library and CompiledWriter.matching(library, image, spec)) or InputWriter(image, spec)


def kernel_layout(buffer: TensorBuffer) -> tuple[int, ...]:
    """The address, blocks, height, width, lanes, pitch and item size of the first image."""
    view = buffer.blocks
    batch, blocks, height, width, lanes = view.shape
    pitch, item = view.strides[2], view.itemsize
    address = buffer.memory.ctypes.data
    whole_rows = batch > 0 and 0 < width * lanes * item <= pitch and blocks * height * pitch <= buffer.memory.size
    if not whole_rows or (address | pitch) % item:
        raise ValueError(f"{buffer.memory.size} bytes in rows of {pitch} are too few or misaligned for {buffer.spec}.")
    return address, blocks, height, width, lanes, pitch, item


def out_of_scratch() -> MemoryError:
    return MemoryError("The image kernels could not allocate their scratch memory.")
