"""ONNX Runtime's locked wheel, while a power mode has cores offline."""

import json
import signal
from pathlib import Path

import pytest

from service.models.defaults.embedded import SHAPES_MODEL
from tests import graphs
from tests.arm.emulation import long_form, patient, run_on_arm
from tests.scenes import PICTURE
from tests.servers import AS_JETSON

pytestmark = patient

GUARD = "from engines.cpu.offline_cores import *; guard_onnxruntime()"


@pytest.mark.parametrize("mode", ["agx-30w", "nx-15w"])
def test_a_bare_import_aborts(tmp_path, mode):
    run = run_on_arm("python", "-c", "import onnxruntime", mode=mode, cwd=tmp_path)
    assert run.returncode == -signal.SIGABRT and "__n < this->size()" in run.stderr, run.stderr


@pytest.mark.parametrize(("mode", "shown"), [("maxn", None), ("nx-15w", "0-3")])
def test_it_loads_from_any_path_and_nothing_reaches_other_programs(tmp_path, mode, shown):
    find = "import importlib.util; print(importlib.util.find_spec('onnxruntime').origin)"
    folder = tmp_path / "a space: a colon"
    folder.symlink_to(Path(run_on_arm("python", "-c", find).stdout.strip()).parents[1])
    script = f"""
import subprocess, sys
def inherited():
    return subprocess.check_output("env; ls /proc/self/fd", shell=True, close_fds=False)
before = inherited()
sys.path.insert(0, {str(folder)!r})
{GUARD}
from engines.cpu.session import open_session
open_session({str(SHAPES_MODEL)!r})
print(cores_shown(), inherited() == before, sys.modules[EXTENSION].__file__.startswith(sys.path[0]))
"""
    run = run_on_arm("python", "-c", script, mode=mode)
    assert run.stdout == f"{shown} True True\n", run.stderr
    assert "provider bridge" not in run.stderr


def test_where_the_copy_cannot_be_made_the_error_names_the_remedy():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))"
    run = run_on_arm("python", "-c", f"{limit}; {GUARD}; import onnxruntime")
    assert run.returncode == 1
    for words in ("cores are offline", "File too large", "nvpmodel -m 0"):
        assert words in run.stderr.splitlines()[-1]


def test_the_doctor_reports_the_case():
    run = run_on_arm("abreast", "doctor", "--json")
    assert run.returncode == 0, run.stdout + run.stderr
    found = {finding["topic"]: finding for finding in json.loads(run.stdout)["findings"]}
    assert (found["ONNX Runtime"]["level"], found["image kernels"]["level"]) == ("ok", "ok")
    assert "8-11 are offline" in found["offline cores"]["text"]


def test_a_command_that_plans_in_its_own_process_works(tmp_path):
    run = run_on_arm("abreast", "inspect", graphs.classifier(tmp_path / "model.onnx"), "--json", mode="nx-15w")
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)["dla_share"] > 0.5


@long_form
@pytest.mark.parametrize(
    "arguments",
    [
        ("build", "--model", "m=model.onnx@dla"),
        ("eval", "model.onnx", "--images", "images", "--device", "dla"),
        ("profile", "--model", "m=model.onnx@cpu", "--seconds", "10", "--repeats", "2", "--rate", "m=1"),
    ],
    ids=lambda arguments: arguments[0],
)
def test_the_other_commands_work(tmp_path, arguments):
    graphs.classifier(tmp_path / "model.onnx")
    (tmp_path / "images").mkdir()
    (tmp_path / "images" / "0.jpg").write_bytes(PICTURE)
    run = run_on_arm(AS_JETSON, "abreast", *arguments, "--json", mode="nx-15w", cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout)
