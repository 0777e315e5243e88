"""In a camera's process: a source's compressed frames, through FFmpeg, each with the time of its arrival."""

import errno
import itertools
import logging
import queue
import random
import ssl
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import av
import av.logging
from av.container import InputContainer
from av.video.stream import VideoStream

from service.cameras.messages import LONGEST_FILE_GAP_S, SourceFault, SourceSpec

_MOST_START_DELAY_S = 1.0
# FFmpeg would otherwise read for seconds to learn what the first key frame tells anyway.
_NO_PROBING = {"probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}
_TRANSPORT_OPTIONS = {
    "tcp": {"reorder_queue_size": "2"},  # without a queue, it overlooks the packets that a server left out
    "udp": {"buffer_size": str(4 << 20), "max_delay": "50000"},  # a key frame's burst; microseconds of reordering
}
_SIGNS_OF_LOSS = ("missed", "bad cseq")  # in FFmpeg's log, which alone tells of lost RTP packets
_SYSTEM_CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"
_MOST_WAITING = 256  # packets. Only a decoder that is stuck has as many, and the front soon ends that

_Log = list[tuple[int, str, str]]


class Arrival(NamedTuple):
    packet: "av.Packet[Any]"
    at: float
    follows_loss: bool = False


class PacketSource:
    """Raises SourceFault, when it is made or while it is read. Only a file ends without one."""

    def __init__(self, spec: SourceSpec) -> None:
        av.logging.set_level(av.logging.WARNING)
        av.logging.set_skip_repeated(False)
        logging.getLogger("libav").setLevel(
            logging.CRITICAL
        )  # what matters in FFmpeg's log is captured where it arises
        self._spec = spec
        self._container = _open(spec)
        self.stream: VideoStream = self._container.streams.video[0]

    def __iter__(self) -> Iterator[Arrival]:
        """A thread does the reading, or a slow decoder would leave packets to grow old in the socket, unseen."""
        arrivals: queue.Queue[Arrival | Exception | None] = queue.Queue(_MOST_WAITING)

        def read() -> None:
            try:
                for arrival in self._played() if self._spec.kind == "file" else self._received():
                    arrivals.put(arrival)
                arrivals.put(None)
            except av.FFmpegError as error:
                arrivals.put(SourceFault("disconnected", "The stream broke off.", str(error.strerror)))
            except Exception as error:
                arrivals.put(error)

        threading.Thread(target=read, daemon=True).start()
        while (arrival := arrivals.get()) is not None:
            if isinstance(arrival, Exception):
                raise arrival
            yield arrival

    def _received(self) -> Iterator[Arrival]:
        with av.logging.Capture() as log:
            for packet in self._container.demux(self.stream):
                if packet.size:
                    has_lost = any(sign in line for *_, line in log for sign in _SIGNS_OF_LOSS)
                    yield Arrival(packet, time.monotonic(), has_lost)
                log.clear()
        raise SourceFault("disconnected", "The camera ended its stream.")

    def _played(self) -> Iterator[Arrival]:
        """At the file's own speed, from a random phase: files that start together would else send as one burst."""
        usual_s = float(1 / (self.stream.guessed_rate or 25))
        due = time.monotonic() + random.random() * min(usual_s, _MOST_START_DELAY_S)
        for playing in itertools.count() if self._spec.loop else [0]:
            container, last_s, began = _open(self._spec) if playing else self._container, None, due
            for packet in container.demux(container.streams.video[0]):
                if packet.size:
                    at_s = None if packet.dts is None or not packet.time_base else float(packet.dts * packet.time_base)
                    gap_s = usual_s if at_s is None or last_s is None else at_s - last_s
                    due, last_s = due + (gap_s if 0 < gap_s < LONGEST_FILE_GAP_S else usual_s), at_s
                    time.sleep(max(0.0, due - time.monotonic()))
                    yield Arrival(packet, due)
            if due == began:
                raise SourceFault("codec", "The file holds no frame. Check that it is whole.")
            if playing:
                container.close()


def _open(spec: SourceSpec) -> InputContainer:
    began = time.monotonic()
    with av.logging.Capture() as log:
        try:
            container = _open_usb(spec) if spec.kind == "usb" else _open_stream(spec)
        except (av.FFmpegError, OSError) as error:
            if spec.kind in ("rtsp", "http") and time.monotonic() - began >= spec.timeout_s:  # any error may say so
                remedy = "Check the address and the network, or raise timeout_s."
                raise SourceFault("address", f"No answer came in {spec.timeout_s:g} s. {remedy}") from None
            raise _explained(error, spec, log) from None
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise SourceFault("codec", "It has no video of a known codec. Set the camera to H.264, H.265 or MJPEG.")
    return container


def _open_stream(spec: SourceSpec) -> InputContainer:
    if spec.kind == "file":
        return av.open(f"file:{spec.location}", "r", container_options={"protocol_whitelist": "file"})
    options = dict(_NO_PROBING)
    if spec.kind == "rtsp":
        options |= {"rtsp_transport": spec.transport, "allowed_media_types": "video"}
        options |= _TRANSPORT_OPTIONS[spec.transport]
    else:
        options["tls_verify"] = str(int(spec.verify_tls))
        if spec.verify_tls and Path(trusted := ssl.get_default_verify_paths().cafile or _SYSTEM_CERTIFICATES).exists():
            options["ca_file"] = trusted
    # Once it is open, the front's watchdog notices a silence.
    timeouts = spec.timeout_s, None
    form = "rtsp" if spec.kind == "rtsp" else "mpjpeg"
    return av.open(spec.location, "r", form, container_options=options, timeout=timeouts)


def _open_usb(spec: SourceSpec) -> InputContainer:
    size = {"video_size": "{}x{}".format(*spec.capture_size)} if spec.capture_size else {}
    try:
        return av.open(spec.location, "r", "v4l2", container_options={**size, "input_format": "mjpeg"})
    except av.FFmpegError:  # uncompressed comes second, since USB 2 carries only a few large frames a second
        return av.open(spec.location, "r", "v4l2", container_options=size)


def _explained(error: av.FFmpegError | OSError, spec: SourceSpec, log: _Log) -> SourceFault:
    said = " ".join(line.strip() for *_, line in log[-3:]) or str(error.strerror)
    if isinstance(error, av.HTTPUnauthorizedError | av.HTTPForbiddenError):
        if urlsplit(spec.location).username is None:
            return SourceFault("password", "The camera asks for a login. Give user and password.")
        return SourceFault("password", "The camera refuses the user or the password. Correct them.")
    if isinstance(error, av.HTTPNotFoundError):
        return SourceFault("address", "The host has no stream at this path. Check the path in the camera's manual.")
    if isinstance(error, FileNotFoundError):
        return SourceFault("address", "There is no such file or device. Check the path.")
    if isinstance(error, PermissionError) and spec.kind in ("file", "usb"):
        remedy = "Add the server's user to the group video." if spec.kind == "usb" else "Check its permissions."
        return SourceFault("address", f"The server may not read it. {remedy}")
    if spec.kind == "file":
        return SourceFault("codec", "It is no video that FFmpeg reads. Check that the file is whole.", said)
    if spec.kind == "usb":
        remedy = "Check that it is a camera, and that no other program has it."
        return SourceFault("address", f"It cannot be opened for capture. {remedy}", said)
    return _explained_by_network(error, spec, said)


def _explained_by_network(error: av.FFmpegError | OSError, spec: SourceSpec, said: str) -> SourceFault:
    if isinstance(error, ConnectionRefusedError):
        return SourceFault("address", "The connection is refused. Check the port, and that the camera is on.")
    if error.errno in (errno.EHOSTUNREACH, errno.ENETUNREACH):
        return SourceFault("address", "The host cannot be reached. Check the address, and that the camera is on.")
    if "Failed to resolve hostname" in said:
        return SourceFault("address", "The host's name is unknown. Check its spelling, or give its IP address.")
    if "failed: 461" in said:
        other = "udp" if spec.transport == "tcp" else "tcp"
        return SourceFault("address", f'The camera refuses {spec.transport.upper()}. Set transport = "{other}".')
    if "certificate" in said.lower():
        remedy = "Name its authority's file in SSL_CERT_FILE, or set verify_tls = false."
        return SourceFault("address", f"Its certificate is not trusted. {remedy}", said)
    protocol = "RTSP" if spec.kind == "rtsp" else "MJPEG"
    return SourceFault("address", f"It gives no {protocol} stream. Check the address, the port and the path.", said)
