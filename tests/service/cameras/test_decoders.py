"""Sources and decoders in this process: FFmpeg's, and GStreamer's with software in the place of NVIDIA's elements."""

import base64
import socket
import ssl
import struct
import subprocess
import time
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest

from service.cameras.decoder_check import DecodedClip, bgr_of
from service.cameras.decoding import decode_all
from service.cameras.feed import source_spec
from service.cameras.messages import SourceFault
from service.cameras.packets import Arrival, PacketSource
from service.cameras.snapshots import encode_jpeg
from service.config.cameras import CameraConfig
from service.tools.doctor.selftest.decoding import try_decoder
from tests.cameras import (
    PASSWORD,
    USER,
    Publisher,
    cut_short,
    free_port,
    losing_a_frame,
    mjpeg_server,
    picture,
    rtsp_server,
    write_clip,
)
from tests.programs import required
from tests.scenes import encoded

PICTURES = [picture(number) for number in range(10)]
JPEGS = [encoded(each, "JPEG", quality=95) for each in PICTURES]


@pytest.fixture(params=["ffmpeg", "gstreamer"])
def decoder(request):
    if request.param == "gstreamer":
        request.getfixturevalue("gstreamer")
    return request.param


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    monkeypatch.setattr("service.cameras.decoding._MOST_LAG_S", 30.0)


def spec_of(url, **keys):
    return source_spec(CameraConfig(url=str(url), **{"timeout_s": 20, **keys}), is_jetson=False)


def shown(clip):
    """The number of the picture that each frame shows. A smeared one, or one in wrong colours, fails."""
    numbers = []
    for frame in clip.frames:
        pixels = bgr_of(frame)[..., ::-1]
        errors = [cv2.absdiff(cv2.resize(each, pixels.shape[1::-1]), pixels) for each in PICTURES]
        numbers.append(int(np.argmin([each.mean() for each in errors])))
        truth, error = cv2.resize(PICTURES[numbers[-1]], pixels.shape[1::-1]), errors[numbers[-1]]
        within_shapes = cv2.erode((np.ptp(truth, axis=2) > 80).astype(np.uint8), np.ones((9, 9), np.uint8)) > 0
        assert cv2.blur(error, (15, 15)).max() < 25 and error[within_shapes].mean() < 3
    return numbers


def fault_of(url, **keys):
    with pytest.raises(SourceFault) as raised:
        DecodedClip(spec_of(url, **keys), 1)
    return raised.value.code, raised.value.message


@pytest.mark.parametrize(
    ("name", "keys", "pixel_format"),
    [
        ("plain.mp4", {}, "nv12"),
        ("h265.mkv", {"codec": "libx265"}, "nv12"),
        ("b_frames.mp4", {"options": {"bf": "2", "x264-params": "b-adapt=0"}}, "nv12"),
        ("no_container.h264", {}, "nv12"),
        ("bt709.ts", {"colours": (1, 1)}, "bgr"),
        ("full_range.mp4", {"colours": (5, 2)}, "bgr"),
        ("mjpeg.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p", "options": {"qmax": "2"}}, "bgr"),
    ],
)
def test_a_file_gives_every_frame_in_order_and_in_its_own_colours(decoder, tmp_path, name, keys, pixel_format):
    clip = DecodedClip(spec_of(write_clip(tmp_path / name, PICTURES, fps=100, **keys), decoder=decoder))
    assert (shown(clip), clip.skipped) == (list(range(10)), {})
    assert clip.decoder.startswith(decoder)
    assert {each.pixel_format for each in clip.frames} == {pixel_format}


def test_a_file_plays_at_its_own_speed_and_loops(decoder, tmp_path):
    path, began = write_clip(tmp_path / "clip.mp4", PICTURES, fps=100), time.monotonic()
    assert shown(DecodedClip(spec_of(path, loop=True, decoder=decoder), 25)) == [each % 10 for each in range(25)]
    assert time.monotonic() - began > 0.24


def test_files_that_start_together_send_at_different_phases(tmp_path, monkeypatch):
    monkeypatch.setattr("service.cameras.packets.time", SimpleNamespace(monotonic=lambda: 0.0, sleep=lambda _: None))
    spec = spec_of(write_clip(tmp_path / "clip.mp4", PICTURES[:2], fps=10))
    firsts = [next(iter(PacketSource(spec))).at for _ in range(30)]
    assert 0.05 < max(firsts) - min(firsts) < 0.1


def test_frames_follow_a_change_of_size_and_are_scaled_down_to_max_width(decoder, tmp_path):
    for name, size in (("small.h264", (200, 114)), ("large.h264", (642, 362))):
        write_clip(tmp_path / name, [picture(number, size) for number in range(3)], fps=100)
    (both := tmp_path / "both.h264").write_bytes(
        b"".join((tmp_path / each).read_bytes() for each in ("small.h264", "large.h264"))
    )
    clip = DecodedClip(spec_of(both, max_width=321, decoder=decoder))
    assert [(each.width, each.height) for each in clip.frames] == [(200, 114)] * 3 + [(320, 180)] * 3
    assert shown(clip) == [0, 1, 2] * 2


def with_third_frame(clip, path, change):
    with av.open(str(clip)) as whole, av.open(str(path), "w") as changed:
        stream = changed.add_stream_from_template(whole.streams.video[0])
        for number, packet in enumerate(each for each in whole.demux() if each.size):
            copy = av.Packet(change(bytes(packet)) if number == 2 else bytes(packet))
            copy.pts, copy.dts, copy.time_base = packet.pts, packet.dts, packet.time_base
            copy.stream, copy.is_keyframe, copy.duration = stream, packet.is_keyframe, packet.duration
            changed.mux(copy)
    return path


@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_after_a_damaged_frame_all_are_skipped_up_to_a_key_frame(decoder, codec, clips, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_CORRUPT_FRAME", "2")
    clip = DecodedClip(spec_of(with_third_frame(clips[codec], tmp_path / "damaged.mp4", cut_short), decoder=decoder))
    assert (shown(clip), clip.skipped) == ([0, 1, 5, 6, 7, 8, 9], {"damaged": 3})


@pytest.mark.parametrize(("codec", "header"), [("h264", b"\x06"), ("h265", b"\x4e\x01")])
def test_faulty_metadata_costs_no_frame(codec, header, clips, tmp_path):
    sei = header + b"\x05\xf0shorter than it says\x80"
    path = with_third_frame(clips[codec], tmp_path / "clip.mp4", lambda unit: len(sei).to_bytes(4, "big") + sei + unit)
    assert shown(DecodedClip(spec_of(path))) == list(range(10))


def test_a_phones_video_is_turned_upright(tmp_path):
    path = write_clip(tmp_path / "clip.mp4", [np.rot90(PICTURES[3]).copy()])
    stored, one = path.read_bytes(), 1 << 16
    upright, clockwise = (
        struct.pack(">9i", *each, 0, 0, 0, 1 << 30) for each in ((one, 0, 0, 0, one), (0, one, 0, -one, 0))
    )
    path.write_bytes(clockwise.join(stored.rsplit(upright, 1)))  # the track's matrix
    clip = DecodedClip(spec_of(path, max_width=240))
    assert (shown(clip), clip.frames[0].width, clip.frames[0].height) == ([3], 240, 136)


def test_uncompressed_frames_as_from_usb_need_no_hardware(tmp_path):
    path = write_clip(tmp_path / "clip.nut", PICTURES[:2], "rawvideo", pix_fmt="yuyv422")
    clip = DecodedClip(spec_of(path, decoder="gstreamer"))
    assert (shown(clip), clip.decoder, clip.frames[0].pixel_format) == ([0, 1], "ffmpeg (rawvideo)", "nv12")


@pytest.mark.parametrize(("codec", "transport"), [("h264", "tcp"), ("h265", "udp")])
def test_rtsp_begins_at_a_key_frame(decoder, rtsp, clips, codec, transport):
    with Publisher(clips[codec], url := f"{rtsp}/locked"):
        clip = DecodedClip(spec_of(url, user=USER, password=PASSWORD, transport=transport, decoder=decoder), 10)
    numbers = shown(clip)
    assert numbers[0] % 5 == 0 and numbers == [(numbers[0] + step) % 10 for step in range(len(numbers))]
    assert len(numbers) + clip.skipped["joining"] == 10


def test_mjpeg_with_a_login_and_an_odd_size(decoder):
    jpegs = [encoded(picture(number, (321, 181)), "JPEG", quality=95) for number in range(3)]
    with mjpeg_server(jpegs, base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()) as port:
        clip = DecodedClip(spec_of(f"http://127.0.0.1:{port}/stream", user=USER, password=PASSWORD, decoder=decoder), 3)
    assert shown(clip) == [0, 1, 2]
    assert (clip.frames[0].width, clip.frames[0].height) == (321, 181)


def test_half_a_jpeg_is_skipped():
    with mjpeg_server([JPEGS[0], JPEGS[1][: len(JPEGS[1]) // 2], JPEGS[2]]) as port:
        clip = DecodedClip(spec_of(f"http://127.0.0.1:{port}/stream"), 3)
    assert (shown(clip), clip.skipped) == ([0, 2], {"damaged": 1})


def test_a_certificate_is_checked(tmp_path, monkeypatch):
    files = tmp_path / "certificate", tmp_path / "key"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
    subprocess.run([required("openssl"), *request.split(), "-out", files[0], "-keyout", files[1]], capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(*files)
    with mjpeg_server(JPEGS, tls=tls) as port:
        url = f"https://localhost:{port}/stream"
        assert "verify_tls = false" in fault_of(url)[1]
        assert shown(DecodedClip(spec_of(url, verify_tls=False), 1)) == [0]
        monkeypatch.setenv("SSL_CERT_FILE", str(files[0]))
        assert shown(DecodedClip(spec_of(url), 1)) == [0]


def test_what_is_wrong_with_an_address_or_a_login_is_named(rtsp, tmp_path):
    (tmp_path / "notes.mp4").write_text("no video")
    with (
        mjpeg_server(JPEGS) as port,
        mjpeg_server(JPEGS, "another") as locked_port,
        socket.create_server(("127.0.0.1", 0)) as silent,
    ):
        for url, keys, code, words in (
            (f"{rtsp}/locked", {}, "password", "asks for a login"),
            (f"http://127.0.0.1:{locked_port}/stream", {"user": USER, "password": "x"}, "password", "refuses the user"),
            (f"{rtsp}/open-but-absent", {}, "address", "no stream at this path"),
            (f"rtsp://127.0.0.1:{free_port()}/", {}, "address", "refused"),
            (f"rtsp://127.0.0.1:{silent.getsockname()[1]}/", {"timeout_s": 0.5}, "address", "No answer came in 0.5 s"),
            (f"http://127.0.0.1:{port}/absent", {}, "address", "no stream at this path"),
            (f"http://127.0.0.1:{port}/page", {}, "address", "no MJPEG stream"),
            (tmp_path / "absent.mp4", {}, "address", "no such file"),
            (tmp_path / "notes.mp4", {}, "codec", "no video"),
            ("/dev/video99", {}, "address", "no such file or device"),
            ("/dev/null", {}, "address", "cannot be opened for capture"),
        ):
            found, message = fault_of(url, **keys)
            assert found == code and words in message, url


def test_a_refused_transport_is_named(clips):
    with (
        rtsp_server(required("mediamtx"), ["tcp"]) as port,
        Publisher(clips["h264"], url := f"rtsp://127.0.0.1:{port}/open"),
    ):
        assert fault_of(url, transport="udp") == ("address", 'The camera refuses UDP. Set transport = "tcp".')


def test_a_jetson_never_falls_back_to_the_cpu(gstreamer, clips, tmp_path, monkeypatch):
    assert source_spec(CameraConfig(url="clip.mp4"), is_jetson=True).hardware
    assert not source_spec(CameraConfig(url="clip.mp4", decoder="ffmpeg"), is_jetson=True).hardware
    code, message = fault_of(write_clip(tmp_path / "old.avi", PICTURES[:1], "mpeg4"), decoder="gstreamer")
    assert code == "codec" and "mpeg4" in message and 'decoder = "ffmpeg"' in message
    monkeypatch.setattr("service.cameras.hardware_decoder.has_element", lambda name: name != "nvv4l2decoder")
    code, message = fault_of(clips["h264"], decoder="gstreamer")
    assert code == "decoder" and "lacks nvv4l2decoder" in message


def test_the_self_test_holds_the_hardware_to_ffmpegs_frames(gstreamer, tmp_path, monkeypatch):
    clip = write_clip(tmp_path / "clip.mp4", PICTURES * 2, fps=200)
    monkeypatch.setattr("service.tools.doctor.selftest.decoding.SHAPES_CLIP", clip)
    outcome, text = try_decoder(hardware=True)
    assert outcome == "passed" and "(nvv4l2decoder, h264) gave 20 of 20 frames, within 0.00 levels" in text
    monkeypatch.setenv("STANDIN_CORRUPT_FRAME", "2")
    outcome, text = try_decoder(hardware=True)
    assert outcome == "failed" and "17 of 20" in text


def test_packets_that_are_stale_or_follow_a_loss_are_skipped_up_to_a_key_frame(clips):
    class Notes(list):
        is_behind, skip = False, list.append

        def decode(self, arrival):
            self.append("decoded" if arrival else "end")
            return True

        def forget(self):
            pass

    with av.open(str(clips["h264"])) as file:
        packets = [each for each in file.demux() if each.size] * 2
    arrivals = [
        Arrival(each, time.monotonic() - 60 * (number == 6), number == 13) for number, each in enumerate(packets)
    ]
    decode_all(arrivals[3:17], notes := Notes(), notes)
    expected = ["joining"] * 2 + ["decoded"] + ["decoder"] * 4 + ["decoded"] * 3 + ["damaged"] * 2 + ["decoded"] * 2
    assert notes == [*expected, "end"]


def test_a_frame_that_the_network_lost_whole_is_noticed(decoder, rtsp, clips):
    """The decoder finds nothing wrong with those that follow."""
    with Publisher(clips["h264"], f"{rtsp}/open-lossy"), losing_a_frame(rtsp, 5) as relay:
        clip = DecodedClip(spec_of(f"{relay}/open-lossy", decoder=decoder), 15)
    assert 0 < clip.skipped["damaged"] < 5 and len(shown(clip)) >= 5


@pytest.mark.parametrize("colours", [None, (1, 1)])
def test_a_snapshot_shows_its_frame(tmp_path, colours):
    clip = DecodedClip(spec_of(write_clip(tmp_path / "clip.mp4", [picture(0, (322, 182))], colours=colours)))
    for max_width, step in ((None, 1), (110, 3)):
        jpeg = cv2.imdecode(np.frombuffer(encode_jpeg(clip.frames[0], max_width), np.uint8), cv2.IMREAD_COLOR)
        assert cv2.absdiff(jpeg, bgr_of(clip.frames[0])[::step, ::step]).mean() < 2 * step
