"""As much of GStreamer 1.x as a decoder needs, through ctypes, so that it works in any Python environment.

Nothing here is freed but what is made for each frame: a pipeline ends with its process.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_ulong, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LIBRARIES = ("libgstreamer-1.0.so.0", "libgstapp-1.0.so.0", "libgstvideo-1.0.so.0")

_STATE_NULL, _STATE_PLAYING = 1, 4
_MESSAGE_EOS, _MESSAGE_ERROR = 1, 2
_PROBE_BUFFER, _PROBE_EVENT_DOWNSTREAM = 1 << 4, 1 << 6
_EVENT_CAPS = 50 << 8 | 14
_BUFFER_CORRUPTED = 1 << 8
_MAP_READ = _PARSE_FATAL_ERRORS = 1


class _MiniObject(Structure):
    _fields_ = (("type", c_size_t), ("counts", c_int * 2), ("flags", c_uint), ("private", c_void_p * 5))


class _GstBuffer(Structure):
    _fields_ = (("head", _MiniObject), ("pool", c_void_p), ("pts", c_uint64))


class _EventOrMessage(Structure):
    _fields_ = (("head", _MiniObject), ("type", c_uint))


class _GError(Structure):
    _fields_ = (("domain", c_uint), ("code", c_int), ("message", c_char_p))


class _VideoInfo(Structure):
    _fields_ = (
        *(("format", c_void_p), ("modes", c_int * 2), ("width", c_int), ("height", c_int), ("size", c_size_t)),
        *(("description", c_int * 10), ("offset", c_size_t * 4), ("stride", c_int * 4), ("reserved", c_void_p * 4)),
    )


class _VideoFrame(Structure):
    _fields_ = (
        *(("info", _VideoInfo), ("flags", c_int), ("buffer", c_void_p), ("meta", c_void_p), ("id", c_int)),
        *(("data", c_void_p * 4), ("maps_and_reserved", c_void_p * (4 * 13 + 4))),
    )


_Probe = CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p)
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the arguments
    "init": (None, c_void_p, c_void_p),
    "element_factory_find": (c_void_p, c_char_p),
    "parse_launch_full": (c_void_p, c_char_p, c_void_p, c_int, c_void_p),
    "bin_get_by_name": (c_void_p, c_void_p, c_char_p),
    "util_set_object_arg": (None, c_void_p, c_char_p, c_char_p),
    "element_set_state": (c_int, c_void_p, c_int),
    "element_get_bus": (c_void_p, c_void_p),
    "element_get_static_pad": (c_void_p, c_void_p, c_char_p),
    "bus_timed_pop_filtered": (POINTER(_EventOrMessage), c_void_p, c_uint64, c_int),
    "message_parse_error": (None, c_void_p, c_void_p, c_void_p),
    "pad_add_probe": (c_ulong, c_void_p, c_int, _Probe, c_void_p, c_void_p),
    "pad_get_current_caps": (c_void_p, c_void_p),
    "pad_probe_info_get_buffer": (POINTER(_GstBuffer), c_void_p),
    "pad_probe_info_get_event": (POINTER(_EventOrMessage), c_void_p),
    "event_parse_caps": (None, c_void_p, c_void_p),
    "caps_get_structure": (c_void_p, c_void_p, c_uint),
    "structure_get_int": (c_int, c_void_p, c_char_p, c_void_p),
    "structure_get_string": (c_char_p, c_void_p, c_char_p),
    "mini_object_unref": (None, c_void_p),
    "buffer_new_allocate": (POINTER(_GstBuffer), c_void_p, c_size_t, c_void_p),
    "buffer_fill": (c_size_t, c_void_p, c_size_t, c_char_p, c_size_t),
    "app_src_push_buffer": (c_int, c_void_p, c_void_p),
    "app_src_end_of_stream": (c_int, c_void_p),
    "video_info_from_caps": (c_int, c_void_p, c_void_p),
    "video_frame_map": (c_int, c_void_p, c_void_p, c_void_p, c_int),
    "video_frame_unmap": (None, c_void_p),
}


class GStreamerError(Exception):
    pass


class VideoCaps(NamedTuple):
    width: int
    height: int
    colorimetry: str | None


@cache
def _gst() -> SimpleNamespace:
    """Raises OSError where a library is absent."""
    libraries, functions = [ctypes.CDLL(name) for name in LIBRARIES], {}
    for name, (result, *arguments) in _SIGNATURES.items():
        library = libraries[{"app": 1, "video": 2}.get(name.partition("_")[0], 0)]
        functions[name] = CFUNCTYPE(result, *arguments)((f"gst_{name}", library))
    functions["init"](None, None)
    return SimpleNamespace(**functions)


def has_element(name: str) -> bool:
    """Raises OSError where GStreamer itself is absent."""
    return bool(_gst().element_factory_find(name.encode()))


class PassingBuffer:
    """Valid only within the call that is given it."""

    def __init__(self, pad: int, buffer: Any) -> None:
        self._pad, self._buffer = pad, buffer
        self.pts_ns: int = buffer.contents.pts
        self.is_corrupt = bool(buffer.contents.head.flags & _BUFFER_CORRUPTED)

    @contextmanager
    def mapped(self) -> Iterator[tuple[int, int, Callable[[int, int, int], NDArray[np.uint8]]]]:
        """Its width and height, and a function from a plane's number, rows and bytes a row to those bytes."""
        gst, info, frame = _gst(), _VideoInfo(), _VideoFrame()
        is_video = gst.video_info_from_caps(byref(info), caps := gst.pad_get_current_caps(self._pad))
        gst.mini_object_unref(caps)
        if not is_video or not gst.video_frame_map(byref(frame), byref(info), self._buffer, _MAP_READ):
            raise GStreamerError("A frame cannot be read.")

        def plane(number: int, rows: int, row_bytes: int) -> NDArray[np.uint8]:
            stride = frame.info.stride[number]
            memory = (ctypes.c_ubyte * (stride * (rows - 1) + row_bytes)).from_address(frame.data[number])
            return np.ndarray((rows, row_bytes), np.uint8, memory, strides=(stride, 1))

        try:
            yield frame.info.width, frame.info.height, plane
        finally:
            gst.video_frame_unmap(byref(frame))


class GstPipeline:
    """Elements are called by the names that the description gives them. Methods raise GStreamerError."""

    def __init__(self, description: str) -> None:
        self._gst, error = _gst(), POINTER(_GError)()
        self._pipeline = self._gst.parse_launch_full(description.encode(), None, _PARSE_FATAL_ERRORS, byref(error))
        if not self._pipeline:
            raise GStreamerError(error.contents.message.decode(errors="replace") if error else description)
        self._bus = self._gst.element_get_bus(self._pipeline)
        self._elements: dict[str, int] = {}
        self._probes: list[object] = []
        self._raised: Exception | None = None  # by a probe, on one of GStreamer's threads

    def set(self, element: str, key: str, value: str) -> None:
        self._gst.util_set_object_arg(self._element(element), key.encode(), value.encode())

    def on_buffer(self, element: str, lets_pass: Callable[[PassingBuffer], bool]) -> None:
        """For each buffer that is about to enter the element."""
        buffer_of = self._gst.pad_probe_info_get_buffer
        self._probe(element, _PROBE_BUFFER, lambda pad, info: lets_pass(PassingBuffer(pad, buffer_of(info))))

    def on_caps(self, element: str, notice: Callable[[VideoCaps], None]) -> None:
        """Before the element learns of them."""
        gst = self._gst

        def look(_: int, info: int) -> bool:
            if (event := gst.pad_probe_info_get_event(info)).contents.type == _EVENT_CAPS:
                caps, width, height = c_void_p(), c_int(), c_int()
                gst.event_parse_caps(event, byref(caps))
                fields = gst.caps_get_structure(caps, 0)
                gst.structure_get_int(fields, b"width", byref(width))
                gst.structure_get_int(fields, b"height", byref(height))
                colorimetry = gst.structure_get_string(fields, b"colorimetry")
                notice(VideoCaps(width.value, height.value, colorimetry and colorimetry.decode()))
            return True

        self._probe(element, _PROBE_EVENT_DOWNSTREAM, look)

    def play(self) -> None:
        if not self._gst.element_set_state(self._pipeline, _STATE_PLAYING):
            self.has_ended()
            raise GStreamerError("The pipeline does not start.")

    def stop(self) -> None:
        self._gst.element_set_state(self._pipeline, _STATE_NULL)

    def push(self, element: str, data: bytes, pts_ns: int) -> None:
        buffer = self._gst.buffer_new_allocate(None, len(data), None)
        self._gst.buffer_fill(buffer, 0, data, len(data))
        buffer.contents.pts = pts_ns
        self._gst.app_src_push_buffer(self._element(element), buffer)  # which takes it over

    def push_end(self, element: str) -> None:
        self._gst.app_src_end_of_stream(self._element(element))

    def has_ended(self, wait_s: float = 0.0) -> bool:
        """Call it now and then: it empties the bus, and raises what has gone wrong."""
        message = self._gst.bus_timed_pop_filtered(self._bus, int(1e9 * wait_s), _MESSAGE_EOS | _MESSAGE_ERROR)
        if self._raised is not None:
            raise self._raised
        if message and message.contents.type == _MESSAGE_ERROR:
            error, detail = POINTER(_GError)(), c_char_p()
            self._gst.message_parse_error(message, byref(error), byref(detail))
            words = error.contents.message, (detail.value or b"").rpartition(b"\n")[2]
            raise GStreamerError(b" ".join(words).decode(errors="replace"))
        return bool(message)

    def _element(self, name: str) -> int:
        if name not in self._elements:
            self._elements[name] = self._gst.bin_get_by_name(self._pipeline, name.encode())
        return self._elements[name]

    def _probe(self, element: str, kind: int, lets_pass: Callable[[int, int], bool]) -> None:
        def call(pad: int, info: int, _: object) -> int:
            try:
                return int(lets_pass(pad, info))  # GST_PAD_PROBE_DROP is 0, and GST_PAD_PROBE_OK 1
            except Exception as error:
                self._raised = error
                return 0

        self._probes.append(probe := _Probe(call))
        pad = self._gst.element_get_static_pad(self._element(element), b"sink")
        self._gst.pad_add_probe(pad, kind, probe, None, None)
