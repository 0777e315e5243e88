"""Plays a clip as a camera's process does, to try a decoder. It loads their libraries, so call it in a child."""

import itertools
import statistics
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from engines.core.errors import AbreastError
from engines.core.payloads import RawFrame
from engines.core.tensors import Array
from service.cameras.decoding import decode_all, open_decoder
from service.cameras.frame_writer import Fill, frame_bytes
from service.cameras.messages import FrameFormat, SkipReason, SourceFault, SourceSpec
from service.cameras.packets import PacketSource


class DecodedClip:
    """The first frames of a source. Raises SourceFault."""

    def __init__(self, spec: SourceSpec, packets: int | None = None) -> None:
        self.frames: list[RawFrame] = []
        self.delays_s: list[float] = []
        self.skipped: Counter[SkipReason] = Counter()
        source = PacketSource(spec)
        decoder = open_decoder(source, spec, self)
        self.decoder = decoder.name
        decode_all(itertools.islice(source, packets), decoder, self)

    def wants(self, arrived: float) -> bool:
        return True

    def write(self, width: int, height: int, pixel_format: FrameFormat, arrived: float, fill: Fill) -> None:
        fill(stored := np.empty(frame_bytes(width, height, pixel_format), np.uint8))
        self.frames.append(RawFrame(stored.data, width, height, pixel_format))
        self.delays_s.append(time.monotonic() - arrived)

    def skip(self, reason: SkipReason) -> None:
        self.skipped[reason] += 1


class DecoderCheck(NamedTuple):
    decoder: str
    frames: int  # that it gave
    expected_frames: int
    difference: float | None  # from FFmpeg's pixels in levels of 255, the mean of the worst frame; None if not alike
    delay_ms: float | None  # from a frame's arrival to its pixels, the median


def check_decoder(clip: Path, hardware: bool, frames: int = 20) -> DecoderCheck:
    """It takes twice as long as the frames play."""
    try:
        tried = DecodedClip(SourceSpec("file", str(clip), hardware), frames)
        reference = DecodedClip(SourceSpec("file", str(clip)), frames)
    except SourceFault as fault:
        raise AbreastError(f"{fault.message} {fault.detail}".strip()) from None
    difference = None
    if [(each.width, each.height) for each in tried.frames] == [(each.width, each.height) for each in reference.frames]:
        pairs = zip(map(bgr_of, tried.frames), map(bgr_of, reference.frames), strict=True)
        difference = max((float(cv2.absdiff(*pair).mean()) for pair in pairs), default=None)
    delay_ms = 1000 * statistics.median(tried.delays_s) if tried.delays_s else None
    return DecoderCheck(tried.decoder, len(tried.frames), frames, difference, delay_ms)


def bgr_of(frame: RawFrame) -> Array:
    stored = np.frombuffer(frame.data, np.uint8)
    if frame.pixel_format == "nv12":
        return cv2.cvtColor(stored.reshape(-1, frame.width), cv2.COLOR_YUV2BGR_NV12)
    return stored.reshape(frame.height, frame.width, 3)
