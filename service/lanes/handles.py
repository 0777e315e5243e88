"""A job as it crosses to a lane: where its payload lies in shared memory, how to read it, and its options."""

import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from engines.core.payloads import Bytes, EncodedImage, Options, Payload, RawFrame, Tensors
from service.processes.shared_memory import Region
from service.processes.shared_reader import SharedReader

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


def payload_of(handle: Handle, memory: SharedReader) -> Payload:
    """It is valid until the lane tells the front that it has done with the job."""
    kind, where, *rest = handle
    if kind == "image":
        return EncodedImage(memory.view(where))
    if kind == "frame":
        return RawFrame(memory.view(where), *rest)
    return Tensors(
        {
            name: np.require(np.frombuffer(memory.view(region), dtype).reshape(shape), requirements="A")
            for name, region, dtype, shape in where
        }
    )
