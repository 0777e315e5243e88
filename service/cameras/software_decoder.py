"""In a camera's process: FFmpeg's decoders, on the CPU."""

from contextlib import suppress
from functools import partial
from typing import cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from engines.core.payloads import PixelFormat
from engines.core.tensors import Array
from service.cameras.frame_writer import FrameSink
from service.cameras.messages import SourceSpec
from service.cameras.packets import Arrival

_BT601 = (2, 5, 6)  # of AVColorSpace: unspecified, BT470BG and SMPTE170M
_FULL_RANGE = 2  # of AVColorRange


class SoftwareDecoder:
    is_behind = False  # it has done with each packet when `decode` returns

    def __init__(self, stream: VideoStream, spec: SourceSpec, sink: FrameSink) -> None:
        self._spec, self._sink = spec, sink
        self._codec = codec = stream.codec_context
        self._reformatter = VideoReformatter()
        self._arrived = 0.0
        codec.thread_count = 1  # each further thread would hold a frame back
        codec.options = {"err_detect": "explode"}
        self.name = f"ffmpeg ({codec.name})"

    def decode(self, arrival: Arrival | None) -> bool:
        """None ends the stream. Returns false at a damaged frame."""
        self._arrived = arrival.at if arrival else self._arrived
        try:
            frames = self._codec.decode(arrival.packet if arrival else None)
        except av.FFmpegError:
            self._sink.skip("damaged")
            return False
        is_whole = True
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
        width, height = self._spec.size_for(frame.width, frame.height)
        # The lanes read NV12 as BT.601 of limited range. Any other colours are converted here, and not again there.
        is_nv12 = frame.format.name in ("yuv420p", "nv12", "yuyv422") and not (width % 2 or height % 2)
        is_nv12 &= frame.colorspace in _BT601 and frame.color_range != _FULL_RANGE
        pixel_format: PixelFormat = "nv12" if is_nv12 else "bgr"
        converted = self._reformatter.reformat(frame, width, height, "nv12" if is_nv12 else "bgr24", threads=1)
        self._sink.write(width, height, pixel_format, self._arrived, partial(_copy, converted))


def _copy(frame: av.VideoFrame, into: Array) -> None:
    rows = into.reshape(-1, frame.width * (1 if len(frame.planes) == 2 else 3))
    for plane, part in zip(frame.planes, (rows[: frame.height], rows[frame.height :]), strict=False):
        part[:] = np.ndarray(part.shape, np.uint8, cast(bytes, plane), strides=(plane.line_size, 1))
