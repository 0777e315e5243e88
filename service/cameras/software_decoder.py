"""In a camera's process: FFmpeg's decoders, on the CPU."""

import re
from contextlib import suppress
from functools import partial
from typing import cast

import av
import av.logging
import numpy as np
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from service.cameras.frame_writer import FrameBytes, FrameSink
from service.cameras.messages import SourceSpec
from service.cameras.packets import Arrival

_BT601 = (2, 5, 6)  # of AVColorSpace: unspecified, BT470BG and SMPTE170M
_SLICE_LOST = re.compile(r"undecodable NALU: ([12]?\d|3[01])\b")  # H.265's decoder marks no frame for it
_FULL_RANGE = 2  # of AVColorRange


class SoftwareDecoder:
    is_behind = False  # it has done with each packet when `decode` returns

    def __init__(self, stream: VideoStream, spec: SourceSpec, sink: FrameSink) -> None:
        self._spec, self._sink = spec, sink
        self._codec = codec = stream.codec_context
        self._reformatter = VideoReformatter()
        self._arrived = 0.0
        codec.thread_count = 1  # each further thread would hold a frame back
        if codec.name == "mjpeg":  # others would also fail at the faulty metadata that many cameras send
            codec.options = {"err_detect": "explode"}
        self.name = f"ffmpeg ({codec.name})"

    def decode(self, arrival: Arrival | None) -> bool:
        """None ends the stream. Returns false at a damaged frame."""
        self._arrived = arrival.at if arrival else self._arrived
        try:
            with av.logging.Capture() as log:
                frames = self._codec.decode(arrival.packet if arrival else None)
        except av.FFmpegError:
            self._sink.skip("damaged")
            return False
        is_whole = not any(_SLICE_LOST.search(line) for *_, line in log)
        for frame in frames:
            is_whole &= not frame.is_corrupt
            if not is_whole:
                self._sink.skip("damaged")
            elif self._sink.wants(self._arrived):
                self._pass_on(frame)
        return is_whole

    def forget(self) -> None:
        """Before a key frame that follows a gap. Frames that it held back are stale, or built on damaged ones."""
        with suppress(av.FFmpegError):
            for _ in self._codec.decode(None):
                self._sink.skip("damaged")
        self._codec.flush_buffers()

    def _pass_on(self, frame: av.VideoFrame) -> None:
        turns = round(frame.rotation / 90) % 4  # anticlockwise, as a phone's video asks
        upright = (frame.height, frame.width) if turns % 2 else (frame.width, frame.height)
        width, height = self._spec.size_for(*upright)
        # The lanes read NV12 as BT.601 of limited range. Any other colours are converted here, and not again there.
        is_nv12 = frame.format.name in ("yuv420p", "nv12", "yuyv422") and not (width % 2 or height % 2 or turns)
        is_nv12 &= frame.colorspace in _BT601 and frame.color_range != _FULL_RANGE
        stored, form = (height, width) if turns % 2 else (width, height), "nv12" if is_nv12 else "bgr24"
        converted = self._reformatter.reformat(frame, *stored, form, threads=1)
        fill = partial(_copy_nv12, converted) if is_nv12 else partial(_copy_bgr, converted, turns)
        self._sink.write(width, height, "nv12" if is_nv12 else "bgr", self._arrived, fill)


def _copy_nv12(frame: av.VideoFrame, into: FrameBytes) -> None:
    rows = into.reshape(-1, frame.width)
    for plane, part in zip(frame.planes, (rows[: frame.height], rows[frame.height :]), strict=True):
        part[:] = np.ndarray(part.shape, np.uint8, cast(bytes, plane), strides=(plane.line_size, 1))


def _copy_bgr(frame: av.VideoFrame, turns: int, into: FrameBytes) -> None:
    pixels = np.rot90(frame.to_ndarray(), turns)
    into.reshape(pixels.shape)[:] = pixels
