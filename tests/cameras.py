"""Clips, and cameras on loopback that send them."""

import itertools
import json
import os
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import av
import cv2

from tests.servers import ROOT, eventually
from training.clip import clip_scene

USER, PASSWORD = "gate", "p@ss#w!rd&1"  # with what a URL must escape
_QUIET = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none:bframes=0"},
}


@cache
def picture(number, size=(320, 180)):
    """In RGB."""
    return cv2.resize(clip_scene(3 * number).image, size, interpolation=cv2.INTER_AREA)


def write_clip(path, pictures, codec="libx264", fps=20, options=None, pix_fmt="yuv420p", colours=None):
    """`colours` are FFmpeg's numbers for the matrix and the range."""
    height, width, _ = pictures[0].shape
    with av.open(str(path), "w") as file:
        settings = {"g": "5", "bf": "0", "crf": "18", "sc_threshold": "0", **_QUIET.get(codec, {}), **(options or {})}
        stream = file.add_stream(codec, fps, settings, width=width, height=height, pix_fmt=pix_fmt)
        stream.codec_context.thread_count = 1  # so that a frame is one slice
        matrix, levels = colours or (None, None)
        if colours:
            stream.codec_context.colorspace, stream.codec_context.color_range = colours
        for pixels in pictures:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            file.mux(stream.encode(frame.reformat(format=pix_fmt, dst_colorspace=matrix, dst_color_range=levels)))
        file.mux(stream.encode(None))
    return path


def camera_table(name, url, **keys):
    """The long timeout keeps a loaded machine from finding a stall."""
    keys = {"url": str(url), "timeout_s": 20, **keys}
    return "\n".join([f"[cameras.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items()), ""])


def cameras_of(server):
    return {each["name"]: each for each in server.http.get("/v1/cameras").json()["cameras"]}


def events_of(server, camera):
    with server.http.stream("GET", f"/v1/cameras/{camera}/events") as reply:
        assert reply.status_code == 200, reply.read()
        yield from (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: "))


def gstreamer_stand_ins():
    """The environment in which GStreamer has them, or None where they cannot be built."""
    built = subprocess.run([ROOT / "tests" / "drivers" / "gstreamer" / "build"], capture_output=True, text=True)
    if built.returncode:
        return None
    return {"GST_PLUGIN_PATH": (folder := built.stdout.strip()), "GST_REGISTRY": f"{folder}/registry"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _free_udp_pair():
    for port in itertools.count(20000 + 2 * (os.getpid() % 5000), 2):
        with (
            suppress(OSError),
            socket.socket(type=socket.SOCK_DGRAM) as one,
            socket.socket(type=socket.SOCK_DGRAM) as two,
        ):
            one.bind(("127.0.0.1", port))
            two.bind(("127.0.0.1", port + 1))
            return port
    raise AssertionError


def accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@contextmanager
def rtsp_server(mediamtx, transports=("tcp", "udp")):
    """Yields its port. The path `locked` needs USER and PASSWORD, and those that begin with `open` need nothing."""
    port, udp = free_port(), _free_udp_pair()
    settings = {
        **dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False),
        "logLevel": "error",
        "rtspAddress": f"127.0.0.1:{port}",
        "rtpAddress": f"127.0.0.1:{udp}",
        "rtcpAddress": f"127.0.0.1:{udp + 1}",
        "rtspAuthMethods": ["digest"],  # as most cameras have it
        "rtspTransports": transports,
        "authInternalUsers": [
            {"user": "any", "permissions": [{"action": "publish"}, {"action": "read", "path": "~^open"}]},
            {"user": USER, "pass": PASSWORD, "permissions": [{"action": "read"}]},
        ],
        "paths": {"all_others": {}},
    }
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "mediamtx.yml").write_text(json.dumps(settings))
        with subprocess.Popen([mediamtx, "mediamtx.yml"], cwd=folder) as process:
            try:
                eventually(lambda: process.poll() is not None or accepts(port), what="mediamtx's start")
                assert process.poll() is None
                yield port
            finally:
                process.kill()


class Publisher:
    """Sends a clip with no B-frames to an RTSP server, again and again, at its own speed."""

    def __init__(self, clip, url):
        self.is_paused = False
        self.spoils = 0  # so many of the next frames that are no key frames lose their second half
        self.sent_at = []
        self._clip, self._url = str(clip), url
        self._stops = threading.Event()
        self._thread = threading.Thread(target=self._send, daemon=True)

    def __enter__(self):
        self._thread.start()
        eventually(lambda: self.sent_at, what="the first frame")
        return self

    def __exit__(self, *_):
        self._stops.set()
        self._thread.join()

    def _send(self):
        options = {"rtsp_transport": "tcp", "pkt_size": "1200"}  # mediamtx sends a slice twice at the first larger one
        with av.open(self._clip) as clip, av.open(self._url, "w", "rtsp", options) as server:
            source = clip.streams.video[0]
            stream, period = server.add_stream_from_template(source), 1 / source.guessed_rate
            frames = [(bytes(each), each.is_keyframe) for each in clip.demux(source) if each.size]
            server.start_encoding()
            began = time.monotonic()
            for number, (data, is_key) in enumerate(itertools.cycle(frames)):
                if self._stops.wait(max(0.0, began + float(number * period) - time.monotonic())):
                    return
                if self.spoils and not is_key:
                    self.spoils, data = self.spoils - 1, cut_short(data)
                if not self.is_paused:
                    packet = av.Packet(data)
                    packet.stream, packet.is_keyframe, packet.time_base = stream, is_key, period
                    packet.pts = packet.dts = number
                    self.sent_at.append(time.time())
                    server.mux(packet)


def cut_short(unit):
    """Of a frame that is one NAL unit behind its length."""
    kept = unit[4 : 4 + len(unit) // 2]
    return len(kept).to_bytes(4, "big") + kept


@contextmanager
def losing_a_frame(url, number):
    """Relays one RTSP connection, and drops that one of the H.264 frames that are one RTP packet and no key frame."""

    def ask(client, server):
        with suppress(OSError):
            while data := client.recv(4096):
                server.sendall(data)

    def answer():
        client, frames = listener.accept()[0], 0
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", int(url.split(":")[2]))) as server:
            threading.Thread(target=ask, args=(client, server), daemon=True).start()
            replies = server.makefile("rb")
            while start := replies.peek(1)[:1]:
                data = replies.read(4) if start == b"$" else replies.readline()
                if start == b"$":
                    data += replies.read(int.from_bytes(data[2:], "big"))
                    is_plain_frame = data[1] == 0 and data[16] & 31 == 1
                    frames += is_plain_frame
                    if is_plain_frame and frames == number:
                        continue
                client.sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        yield f"rtsp://127.0.0.1:{listener.getsockname()[1]}"


@contextmanager
def mjpeg_server(jpegs, login=None, tls=None, fps=20):
    """Yields its port. It serves the list as that is at the moment, at /stream. `login` is a Basic header's value."""
    stops = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if login and self.headers["authorization"] != f"Basic {login}":
                self.send_response(401)
                self.send_header("www-authenticate", 'Basic realm="camera"')
                return self.end_headers()
            self.send_response(200 if self.path.startswith(("/stream", "/page")) else 404)
            if not self.path.startswith("/stream"):
                self.end_headers()
                return self.wfile.write(b"<html>A camera's own page</html>\n")
            self.send_header("content-type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            with suppress(OSError):
                for number in itertools.takewhile(lambda _: not stops.wait(1 / fps), itertools.count()):
                    jpeg = jpegs[number % len(jpegs)]
                    head = b"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % len(jpeg)
                    self.wfile.write(head + jpeg + b"\r\n")
            return None

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            stops.set()
            server.shutdown()
