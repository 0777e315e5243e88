import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from engines.images.kernels import library_path
from tests.scenes import PICTURE, assert_found_the_scene
from tests.servers import ROOT, serving


def install_wheel(folder, **variables):
    """Returns the wheel's name, and what the installed copy says of its kernels."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, env=os.environ | variables, check=True)
    path = next(folder.glob("*.whl"))
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(folder / "site")
    ask = [sys.executable, "-S", "-c", "from engines.images.kernels import absence; print(absence())"]
    return path.name, subprocess.check_output(ask, cwd=folder / "site", text=True).strip()


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_wheel_has_the_kernels_and_names_its_platform(tmp_path):
    name, absence = install_wheel(tmp_path)
    assert "-py3-none-linux_" in name
    assert [path.name for path in tmp_path.rglob("*.so")] == [library_path().name]
    assert absence == "None"


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_the_wheel_is_pure_and_says_so(tmp_path, compiler):
    name, absence = install_wheel(tmp_path, CC=compiler)
    assert name.endswith("-py3-none-any.whl")
    assert not list(tmp_path.rglob("*.so"))
    assert "were not built" in absence


def test_the_wheel_serves_two_models_offline_from_another_folder(tmp_path):
    install_wheel(tmp_path, CC="false")  # every other test of the server has the kernels
    assert {path.name.partition("-")[0] for path in (tmp_path / "site").iterdir()} == {"abreast", "engines", "service"}
    with serving(prefix=["env", f"PYTHONPATH={tmp_path / 'site'}"]) as server:
        assert f"@{tmp_path / 'site'}" in server.log, "it runs from the wheel's files, and points to their picture"
        assert "takes the place of yolov5n" in server.log
        for model, device in (("shapes-dla", "cpu:0"), ("shapes-gpu", "cpu:1")):
            reply = server.infer(model, PICTURE, deadline_ms=60_000)
            assert_found_the_scene(reply)
            assert reply.json()["device"] == device
        for page in ("/docs", "/"):
            assert server.http.get(page).status_code == 200
