"""as-arm itself, and the kernels' tests under it."""

import subprocess

import pytest

from tests.arm.emulation import AS_ARM, patient, run_on_arm
from tests.servers import AS_JETSON, ROOT

pytestmark = patient


def test_the_kernels_agree_with_numpy():
    (tests,) = ROOT.glob("tests/engines/**/test_kernels.py")
    run = run_on_arm("python", "-m", "pytest", "-q", "-p", "no:cacheprovider", "--timeout=0", tests, cwd=ROOT)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize(("mode", "cores"), [("maxn", 12), ("agx-30w", 8), ("nx-15w", 4)])
def test_python_and_its_children_are_those_of_an_orin(tmp_path, mode, cores):
    child = "import os, platform, sys; print(platform.machine(), sys.version_info[:2], os.cpu_count())"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    assert run_on_arm("python", "-c", parent, mode=mode, cwd=tmp_path).stdout == f"aarch64 (3, 10) {cores}\n"


def test_an_unknown_power_mode_is_refused():
    run = run_on_arm("true", mode="30w")
    assert run.returncode == 1 and "'30w'" in run.stderr and "agx-30w" in run.stderr


@pytest.mark.parametrize("drivers", [(AS_ARM, AS_JETSON), (AS_JETSON, AS_ARM)], ids=["arm first", "jetson first"])
def test_the_stand_ins_are_built_for_arm(drivers):
    subprocess.run([*drivers, "python", "-c", "import ctypes; ctypes.CDLL('libcudla.so.1')"], check=True)
