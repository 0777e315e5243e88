"""In a camera's process: a Jetson's decoder, scaler and CSI cameras, through NVIDIA's GStreamer elements."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NoReturn

import cv2
from av.bitstream import BitStreamFilterContext
from av.video.stream import VideoStream

from service.cameras.frame_writer import FrameBytes, FrameSink
from service.cameras.gstreamer import GstPipeline, GStreamerError, PassingBuffer, VideoCaps, has_element
from service.cameras.messages import FaultCode, FrameFormat, SourceFault, SourceSpec
from service.cameras.packets import Arrival

_CODECS = {  # by FFmpeg's name: the caps, and the parser
    "h264": ("video/x-h264,stream-format=byte-stream,alignment=au", "h264parse"),
    "hevc": ("video/x-h265,stream-format=byte-stream,alignment=au", "h265parse"),
    "mjpeg": ("image/jpeg", "jpegparse"),
}
_DECODING_ELEMENTS = ("appsrc", "nvv4l2decoder", "nvvidconv")
_PACKAGES = "gstreamer1.0-plugins-base, gstreamer1.0-plugins-bad and nvidia-l4t-gstreamer"
_OR_ON_THE_CPU = 'set decoder = "ffmpeg" to decode on the CPU'
_MOST_UNDECODED = 32  # packets. H.264 and H.265 hold at most 16 frames back
_STEP_NS = 40_000_000  # between packets that have no time of their own
_LAST_FRAMES_S = 2.0

cv2.setNumThreads(0)


def missing_parts(elements: Iterable[str] = (*_DECODING_ELEMENTS, "h264parse", "h265parse", "jpegparse")) -> list[str]:
    """The libraries or elements that this machine lacks. It loads GStreamer, so call it in a child."""
    try:
        return [name for name in elements if not has_element(name)]
    except OSError as error:
        return [str(error).partition(":")[0]]


def _require(elements: Iterable[str], otherwise: str) -> None:
    if missing := missing_parts(elements):
        raise SourceFault("decoder", f"GStreamer lacks {', '.join(missing)}. Install {_PACKAGES}, or {otherwise}.")


@contextmanager
def _as_fault(code: FaultCode, message: str) -> Iterator[None]:
    try:
        yield
    except GStreamerError as error:
        raise SourceFault(code, message, str(error)) from None


class _ScaledPipeline(GstPipeline):
    """Frames from `source` that the sink wants are scaled, converted and written. One thread takes each all the way."""

    def __init__(
        self,
        source: str,
        spec: SourceSpec,
        sink: FrameSink,
        arrival_of: Callable[[PassingBuffer], float | None],
        is_jpeg: bool = False,
    ) -> None:
        ending = "fakesink name=end sync=false async=false enable-last-sample=false"
        super().__init__(f"{source} ! nvvidconv name=scaler ! capsfilter name=wanted caps=video/x-raw ! {ending}")
        self._spec, self._sink, self._arrival_of, self._is_jpeg = spec, sink, arrival_of, is_jpeg
        self._pixel_format: FrameFormat = "nv12"
        self._arrived = 0.0
        self.on_caps("scaler", self._choose_output)
        self.on_buffer("scaler", self._is_wanted)
        self.on_buffer("end", self._pass_on)
        self.play()

    def _choose_output(self, caps: VideoCaps) -> None:
        width, height = self._spec.size_for(caps.width, caps.height)
        # The lanes read NV12 as BT.601 of limited range, which is range 2 and matrix 4.
        is_nv12 = (caps.colorimetry or "bt601").startswith(("bt601", "2:4:", "2:0:", "0:0:", "0:4:"))
        self._pixel_format = "nv12" if is_nv12 and not (self._is_jpeg or width % 2 or height % 2) else "bgr"
        form = "NV12" if self._pixel_format == "nv12" else "BGRx"  # the scaler gives no format of three bytes
        self.set("wanted", "caps", f"video/x-raw,format={form},width={width},height={height}")

    def _is_wanted(self, buffer: PassingBuffer) -> bool:
        if (arrived := self._arrival_of(buffer)) is None:
            return False
        self._arrived = arrived
        return self._sink.wants(arrived)

    def _pass_on(self, buffer: PassingBuffer) -> bool:
        with buffer.mapped() as (width, height, plane):

            def fill(into: FrameBytes) -> None:
                if self._pixel_format == "nv12":
                    rows = into.reshape(-1, width)
                    rows[:height], rows[height:] = plane(0, height, width), plane(1, height // 2, width)
                else:
                    pixels = plane(0, height, 4 * width).reshape(height, width, 4)
                    cv2.cvtColor(pixels, cv2.COLOR_BGRA2BGR, dst=into.reshape(height, width, 3))

            self._sink.write(width, height, self._pixel_format, self._arrived, fill)
        return True


class CsiCapture:
    name = "gstreamer (nvarguscamerasrc)"

    def __init__(self, spec: SourceSpec, sink: FrameSink) -> None:
        _require(("nvarguscamerasrc", "nvvidconv"), "use a Jetson")
        self._spec, self._sink = spec, sink

    def run(self) -> NoReturn:
        size = ",width={},height={}".format(*self._spec.capture_size) if self._spec.capture_size else ""
        source = f"nvarguscamerasrc sensor-id={int(self._spec.location)} ! video/x-raw(memory:NVMM),format=NV12{size}"
        remedy = "Check its number, its cable and capture_size, and that nvargus-daemon runs."
        with _as_fault("address", f"The sensor gives no frames. {remedy}"):
            pipeline = _ScaledPipeline(source, self._spec, self._sink, lambda _: time.monotonic())
            while not pipeline.has_ended(1.0):
                pass
            raise GStreamerError("")


class HardwareDecoder:
    def __init__(self, stream: VideoStream, spec: SourceSpec, sink: FrameSink) -> None:
        codec = stream.codec_context
        if codec.name not in _CODECS:
            remedy = f"Change the codec, or {_OR_ON_THE_CPU}"
            raise SourceFault("codec", f"It is {codec.name}, and the hardware takes H.264, H.265 and MJPEG. {remedy}.")
        _require((*_DECODING_ELEMENTS, _CODECS[codec.name][1]), _OR_ON_THE_CPU)
        self.name = f"gstreamer (nvv4l2decoder, {codec.name})"
        self._codec, self._spec, self._sink = codec.name, spec, sink
        # A file gives each unit's length where the decoder wants a start code. RTSP may name its parameters only once.
        extradata = codec.extradata or b""
        has_lengths = codec.name != "mjpeg" and extradata.startswith(b"\1")
        self._start_codes = BitStreamFilterContext(f"{codec.name}_mp4toannexb", stream) if has_lengths else None
        self._parameters = extradata if extradata.startswith(b"\0\0") and codec.name != "mjpeg" else b""
        self._lock = threading.Lock()
        self._undecoded: list[tuple[int, float]] = []  # the times that the packets were given, and their arrivals
        self._latest_ns = self._whole_from_ns = 0
        self._keys_ns: deque[int] = deque(maxlen=_MOST_UNDECODED + 1)
        self._offset_ns: int | None = None
        self._arrived = 0.0
        self._is_damaged = False
        self._start(reorders=codec.has_b_frames)

    @property
    def is_behind(self) -> bool:
        return len(self._undecoded) > _MOST_UNDECODED

    def decode(self, arrival: Arrival | None) -> bool:
        """None ends the stream. Returns false where it must begin again at a key frame."""
        with self._failing():
            if arrival is None:
                self._pipeline.push_end("packets")
                return self._pipeline.has_ended(_LAST_FRAMES_S)
            self._pipeline.has_ended()
        if (pts_ns := self._time_for(arrival)) < self._latest_ns and not self._reorders:
            self._pipeline.stop()
            self._start(reorders=True)
            self._sink.skip("damaged")
            return False
        self._latest_ns = max(self._latest_ns, pts_ns)
        with self._lock:
            if arrival.packet.is_keyframe:
                self._keys_ns.append(pts_ns)
            self._undecoded.append((pts_ns, arrival.at))
        parameters = self._parameters if arrival.packet.is_keyframe else b""
        packets = self._start_codes.filter(arrival.packet) if self._start_codes else [arrival.packet]
        self._pipeline.push("packets", b"".join([parameters, *map(bytes, packets)]), pts_ns)
        return True

    def forget(self) -> None:
        self._whole_from_ns = self._latest_ns + 1

    def _failing(self) -> AbstractContextManager[None]:
        return _as_fault("decoder", f"The hardware decoder failed. Run `abreast doctor`, or {_OR_ON_THE_CPU}.")

    def _start(self, *, reorders: bool) -> None:
        """Unless it is told that there are no B-frames, the decoder holds several frames back."""
        self._reorders, is_jpeg = reorders, self._codec == "mjpeg"
        caps, parser = _CODECS[self._codec]
        settings = "mjpeg=true" if is_jpeg else f"disable-dpb={str(not reorders).lower()}"
        source = f"appsrc name=packets is-live=true format=time caps={caps} ! {parser} ! nvv4l2decoder {settings}"
        with self._failing():
            self._pipeline = _ScaledPipeline(source, self._spec, self._sink, self._arrival_of, is_jpeg)

    def _time_for(self, arrival: Arrival) -> int:
        """In the order of display, and rising where a file begins again. The decoder keeps whole microseconds."""
        packet, next_ns = arrival.packet, self._latest_ns + _STEP_NS
        if packet.is_keyframe:
            self._offset_ns = None
        if packet.pts is None or packet.time_base is None:
            return next_ns
        own_ns = 1000 * round(1_000_000 * packet.pts * packet.time_base)
        if self._offset_ns is None:
            self._offset_ns = next_ns - own_ns
        return max(0, own_ns + self._offset_ns)

    def _arrival_of(self, buffer: PassingBuffer) -> float | None:
        """A frame has arrived once it and all that are shown before it have. None for one to skip."""
        with self._lock:
            shown = [at for pts_ns, at in self._undecoded if pts_ns <= buffer.pts_ns]
            self._undecoded = [each for each in self._undecoded if each[0] > buffer.pts_ns]
            is_key = buffer.pts_ns in self._keys_ns
        for _ in shown[1:]:  # the decoder gave nothing for them
            self._sink.skip("damaged")
        self._arrived = max([self._arrived, *shown])
        self._is_damaged = buffer.is_corrupt or (self._is_damaged and not is_key)
        if self._is_damaged or buffer.pts_ns < self._whole_from_ns:
            self._sink.skip("damaged")
            return None
        return self._arrived
