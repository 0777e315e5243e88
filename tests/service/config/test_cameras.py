from urllib.parse import quote

import pytest

from engines.core.errors import AbreastError
from service.cameras.feed import source_spec
from service.cli.camera_flags import cameras_of
from service.config.credentials import masked, strike
from service.config.loading import read_config
from service.models.selection import load_config
from tests.scenes import shapes_table

SECRET = "hunter2"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "abreast.toml").write_text(text + "\n" + shapes_table("shapes", "cpu"))
        return load_config(tmp_path / "abreast.toml")

    return load


@pytest.mark.parametrize(
    ("url", "address", "shown"),
    [
        ("RTSP://192.0.2.7/main", ("rtsp", "rtsp://192.0.2.7/main", None, None), "rtsp://192.0.2.7/main"),
        ("rtsp://me:a@b#c@[::1]:8554/x", ("rtsp", "rtsp://[::1]:8554/x", "me", "a@b#c"), "rtsp://[::1]:8554/x"),
        ("https://me:a%2Fb@cam/v", ("http", "https://cam/v", "me", "a/b"), "https://cam/v"),
        (
            "http://cam/v?usr=me&pwd=x&n=1",
            ("http", "http://cam/v?usr=me&pwd=x&n=1", None, None),
            "http://cam/v?usr=me&pwd=***&n=1",
        ),
        ("rtsp://cam/user=me_password=x_channel=1", None, "rtsp://cam/user=me_password=***_channel=1"),
        ("/dev/v4l/by-id/usb-cam", ("usb", "/dev/v4l/by-id/usb-cam", None, None), "/dev/v4l/by-id/usb-cam"),
        ("file:///clips/a b.mp4", ("file", "/clips/a b.mp4", None, None), "/clips/a b.mp4"),
        (" csi://1 ", ("csi", "1", None, None), "csi://1"),
    ],
)
def test_addresses(load, url, address, shown):
    found = load(f'[cameras.gate]\nurl = "{url}"').cameras["gate"].address
    assert (tuple(found), repr(found)) == (address or tuple(found), shown)


def test_files_lie_beside_the_configuration_and_a_new_password_makes_another_camera(load, tmp_path):
    text = '[cameras.a]\nurl = "clip.mp4"\n[cameras.b]\nurl = "rtsp://cam/x"\nuser = "m e"\npassword_file = "secret"'
    (tmp_path / "secret").write_text(" p@ss:/#\r\n")
    before = load(text).cameras
    assert before["a"].address.location == str(tmp_path / "clip.mp4")
    assert source_spec(before["b"], False).location == "rtsp://m%20e:%20p%40ss%3A%2F%23@cam/x"
    assert load(text).cameras == before
    (tmp_path / "secret").write_text(SECRET)
    assert load(text).cameras["b"] != before["b"]


def test_a_table_shows_no_password(load):
    config = load(
        f'[cameras.a]\nurl = "rtsp://me:{SECRET}@cam/"\n[cameras.b]\nurl = "rtsp://me@cam/"\npassword = "{SECRET}"'
    )
    camera = config.cameras["a"]
    assert SECRET not in f"{config!r} {camera.model_dump_json()} {camera.address} {config.cameras['b'].model_dump()}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f'[cameras.a]\nurl = "rtps://me:{SECRET}@cam/"', "no source that Abreast reads"),
        (f'[cameras.a]\nurl = "rtsp:/me:{SECRET}@cam/"', "no source that Abreast reads"),
        (f'[cameras.a]\nurl = "me:{SECRET}@cam/main"', "no source that Abreast reads"),
        (f'[cameras.a]\nurl = "rtsp://me:{SECRET}/x@cam/"', "unclear whether its @"),
        (f'[cameras.a]\nurl = "rtsp://me:{SECRET}"', "host or port"),
        (f'[cameras.a]\nurl = ["rtsp://me:{SECRET}@cam/"]', "in quotes"),
        ('[cameras.a]\nurl = "rtsp://me@cam/"\npassword = 22222', "in quotes"),
        (f'[cameras.a]\nurl = "rtsp://cam/"\npassword = "{SECRET}"', "Add user"),
        (f'[cameras.a]\nurl = "rtsp://me:{SECRET}@cam/"\npassword = "{SECRET}"', "more than one password"),
        (f'[cameras.a]\nurl = "rtsp://me@cam/"\npasword = "{SECRET}"', "Did you mean password?"),
        ('[cameras.a]\nurl = "rtsp://me@cam/"\npassword_file = "absent"', "Cannot read"),
        (f'[cameras]\na = "rtsp://me:{SECRET}@cam/"', "cameras.a is of the wrong kind"),
        (f'[[cameras]]\nurl = "rtsp://cam/"\npassword = "{SECRET}"', "cameras is of the wrong kind"),
        (f'[cameras.a]\nurl = "rtsp://me:{SECRET}@cam/"\nloop = true', "loop is only for file sources"),
        ('[cameras.a]\nurl = "csi://front"', "csi://0"),
        ('[cameras.a]\nurl = "csi://0"\ndecoder = "ffmpeg"', "only GStreamer"),
        ('[cameras.a]\nurl = "a.mp4"\nfps = 0', "cameras.a.fps is 0"),
        ('[cameras.a]\nurl = "a.mp4"\nmodel = "shape"', "Did you mean shapes?"),
        ('[cameras."a/b"]\nurl = "a.mp4"', "a name may have"),
    ],
)
def test_a_faulty_table_is_explained_without_its_password(load, text, words):
    with pytest.raises(AbreastError) as raised:
        load(text)
    assert words in str(raised.value)
    assert SECRET not in str(raised.value) and "22222" not in str(raised.value)


@pytest.mark.parametrize("flag", [f"rtsp://me:{SECRET}@cam/?a=b", f"gate=rtps://me:{SECRET}@cam/", "gate="])
def test_a_faulty_flag_is_explained_without_its_password(flag, caplog):
    with pytest.raises(AbreastError, match="rtsp://") as raised:
        cameras_of([flag])
    assert SECRET not in str(raised.value) + caplog.text


def test_a_flag_tracks_and_loops_a_file_and_its_name_is_no_password(caplog):
    cameras = cameras_of(["bypass=clip.mp4", "gate=rtsp://me@cam/"])
    assert [(each.track, each.loop) for each in cameras.values()] == [(True, True), (True, False)]
    assert not caplog.text


def test_a_url_in_the_place_of_the_configuration_is_not_quoted(tmp_path):
    with pytest.raises(
        AbreastError, match=r"^The configuration is a file, not a URL. Give a camera as --camera NAME=URL.$"
    ):
        read_config(type(tmp_path)(f"rtsp://me:{SECRET}@cam/"))


def test_a_password_is_struck_in_every_spelling():
    password = "p@ss w/rd"
    spellings = [
        password,
        quote(password),
        quote(password, safe="").lower(),
        "p%40ss+w%2Frd",
        "bWU6cEBzcyB3L3Jk",
        "t0ken",
    ]
    assert strike(" | ".join(spellings), "http://cam/?token=t0ken", "me", password) == " | ".join(["***"] * 6)
    assert strike("rtsp://me:p%40s@cam/?pwd=1 failed", "rtsp://cam/", "me", password) == "rtsp://***@cam/?pwd=***"
    assert masked("gate=rtsp://me:p@ß@cam/?pwd=12") == "gate=rtsp://me:****@cam/?pwd=**"
