"""The scheduler and the request path, compiled for Arm as an install on a board compiles them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.arm.emulation import AS_ARM, detections, long_form, patient, run_on_arm, serving_on_arm
from tests.compiled import assert_decides_as_its_source, copy_packages
from tests.scenes import PICTURE, assert_error, assert_shows_the_scene, shapes_table
from tests.servers import ROOT

pytestmark = [patient, long_form]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    copy_packages(folder := tmp_path_factory.mktemp("compiled"))
    (folder / "tests").symlink_to(ROOT / "tests")
    run = run_on_arm("python", "-c", "from service.common.compilation import *; compile_into(folder())", cwd=folder)
    assert run.returncode == 0, run.stdout + run.stderr
    return folder


def test_it_decides_as_its_source_does(packages):
    assert_decides_as_its_source(AS_ARM, "python", cwd=packages)


def test_it_answers_and_refuses_requests(packages):
    with serving_on_arm(shapes_table("shapes", "dla:0"), jetson=True, packages=packages) as server:
        for pid in (server.process.pid, server.lanes()["dla:0"]["pid"]):
            assert "compiled__mypyc.cpython-310-aarch64" in Path(f"/proc/{pid}/maps").read_text()
        with ThreadPoolExecutor(6) as clients:
            for found in clients.map(lambda _: detections(server, "shapes", PICTURE, "dla:0"), range(6)):
                assert_shows_the_scene(found)
        assert_error(server.infer("shapes", PICTURE[:2000], deadline_ms=600_000), 400, "damaged_image")
        assert server.infer("shapes", PICTURE, deadline_ms=0.01).status_code == 429
        assert server.stop() == 0
