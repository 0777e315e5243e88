import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from engines.images.kernels import library_path
from service.common import compilation
from tests.compiled import assert_decides_as_its_source, copy_packages
from tests.scenes import PICTURE, assert_found_the_scene
from tests.servers import ROOT, serving


def install_wheel(folder, **variables):
    """Returns the wheel's name, and what the installed copy says of its compiled code."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, env=os.environ | variables, check=True)
    path = next(folder.glob("*.whl"))
    with zipfile.ZipFile(path) as wheel:
        wheel.extractall(folder / "site")
    ask = (
        "from engines.images import kernels; from service.common import compilation\n"
        "print(kernels.absence()); print(compilation.absence())"
    )
    return path.name, subprocess.check_output([sys.executable, "-S", "-c", ask], cwd=folder / "site", text=True)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_wheel_has_the_compiled_code_and_names_its_platform(tmp_path):
    name, absences = install_wheel(tmp_path)
    assert f"-cp3{sys.version_info.minor}-linux_" in name
    assert [path.name for path in tmp_path.glob("site/engines/**/*.so")] == [library_path().name]
    assert {path.relative_to(tmp_path).parts[2] for path in tmp_path.glob("site/service/**/*.so")} == {
        compilation.folder().name
    }
    assert absences.split() == ["None", "None"]


def test_a_compiled_scheduler_is_not_used_once_its_source_has_changed(tmp_path):
    copy_packages(tmp_path)
    with (tmp_path / "service" / "admission" / "rates.py").open("a") as source:
        source.write("EDITED = True\n")
    subprocess.run([sys.executable, "-S", "-c", "from service.admission.rates import EDITED"], cwd=tmp_path, check=True)


@pytest.mark.skipif(not compilation.is_compiled(), reason="the scheduler has not been compiled")
@pytest.mark.slow
def test_the_compiled_scheduler_decides_as_its_source_does():
    assert_decides_as_its_source(sys.executable)


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_the_wheel_is_pure_and_says_so(tmp_path, compiler):
    name, absences = install_wheel(tmp_path, CC=compiler)
    assert name.endswith("-py3-none-any.whl")
    assert not list(tmp_path.rglob("*.so"))
    assert "kernels were not built" in absences
    assert "request path were not compiled" in absences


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
