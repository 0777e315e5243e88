"""A job as it crosses to a lane: where its payload lies in shared memory, how to read it, and its options."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from engines.core.payloads import Bytes, EncodedImage, Options, Payload, PixelBox, RawFrame, Tensors
from engines.core.plan import TensorSpec
from engines.core.tensors import size_bytes
from service.processes.shared_memory import Region
from service.processes.shared_reader import SharedReader, SharedWriter

Handle = tuple[Any, ...]  # plain values, which pickle several times as fast as objects; the first names the kind

# A client sends the same options with every frame.
pack_options: Callable[[Options], bytes] = lru_cache(maxsize=64)(pickle.dumps)
unpack_options: Callable[[bytes], Options] = lru_cache(maxsize=64)(pickle.loads)


def handle_of(payload: Payload, share: Callable[[Bytes], Region]) -> Handle:
    if isinstance(payload, EncodedImage):
        return "image", share(payload.data)
    if isinstance(payload, RawFrame):
        return "frame", share(payload.data), payload.width, payload.height, payload.pixel_format
    arrays = payload.arrays.items()
    return "tensors", [(name, share(each.ravel().view(np.uint8).data), each.dtype, each.shape) for name, each in arrays]


def keeping_pixels(image: Handle, pixels: Region) -> Handle:
    """The lane decodes it into that region."""
    return "image", image[1], pixels


def kept_frame(pixels: Region, width: int, height: int) -> Handle:
    return "frame", (pixels[0], 3 * width * height), width, height, "rgb"


def crops_of(frame: Handle, boxes: Sequence[PixelBox]) -> Handle:
    return "crops", boxes, *frame[1:]


def input_count(handle: Handle) -> int:
    return len(handle[1]) if handle[:1] == ("crops",) else 1


def room_for(specs: Iterable[TensorSpec], reserve: Callable[[int], Region]) -> Handle:
    """Tensors that one lane writes and another reads."""
    return "tensors", [(spec.name, reserve(size_bytes(spec)), spec.dtype, spec.shape) for spec in specs]


class SharedPayloads:
    """A lane's side. What it gives is valid until the lane tells the front that it has done with the job."""

    def __init__(self, fd: int) -> None:
        self._reader, self._writer = SharedReader(fd), SharedWriter(fd)

    def read(self, handle: Handle) -> list[Payload]:
        """One for each input."""
        kind, view = handle[0], self._reader.view
        if kind == "image":
            return [EncodedImage(view(handle[1]), self._writer.view(handle[2]) if len(handle) > 2 else None)]
        if kind == "frame":
            return [RawFrame(view(handle[1]), *handle[2:])]
        if kind == "crops":
            _, boxes, where, width, height, pixel_format = handle
            data = view(where)
            return [RawFrame(data, width, height, pixel_format, box) for box in boxes]
        return [self.read_tensors(handle)]

    def read_tensors(self, handle: Handle) -> Tensors:
        return Tensors(
            {
                name: np.require(np.frombuffer(self._reader.view(region), dtype).reshape(shape), requirements="A")
                for name, region, dtype, shape in handle[1]
            }
        )

    def write_tensors(self, handle: Handle, tensors: Tensors) -> None:
        for name, region, dtype, shape in handle[1]:
            np.frombuffer(self._writer.view(region), dtype).reshape(shape)[...] = tensors.arrays[name]
