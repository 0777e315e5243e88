import pytest

from tests.cameras import gstreamer_stand_ins, picture, rtsp_server, write_clip
from tests.programs import lacking, required


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Ten frames each, with a key frame every five."""
    folder, pictures = tmp_path_factory.mktemp("clips"), [picture(number) for number in range(10)]
    return {codec: write_clip(folder / f"{codec}.mp4", pictures, f"libx{codec[1:]}") for codec in ("h264", "h265")}


@pytest.fixture(scope="session")
def rtsp():
    with rtsp_server(required("mediamtx")) as port:
        yield f"rtsp://127.0.0.1:{port}"


@pytest.fixture(scope="session")
def gstreamer():
    """The environment, which this process has too."""
    env = gstreamer_stand_ins() or lacking("GStreamer with its headers: see .ci/run")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        from service.cameras.hardware_decoder import missing_parts

        if missing := missing_parts(("appsrc", "h264parse", "avdec_h264", "jpegdec")):
            lacking(f"GStreamer's {', '.join(missing)}")
        yield env
