import json

import pytest

from service.telemetry.board import read_board
from tests.servers import run_abreast

pytestmark = pytest.mark.skipif(read_board().is_jetson, reason="these hold for a machine that is no Jetson")


def test_without_accelerators_it_exits_with_0():
    done = run_abreast("doctor")
    assert done.returncode == 0 and not done.stderr
    assert "There is no DLA." in done.stdout and "failure" not in done.stdout


def test_a_library_that_aborts_is_a_finding_and_the_others_are_still_tried(tmp_path):
    (tmp_path / "onnxruntime.py").write_text(
        "import os, resource\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "os.write(2, b'Assertion failed')\nos.abort()"
    )
    (tmp_path / "cv2.py").write_text("raise ImportError('numpy.core.multiarray failed to import')")
    environment = {"PYTHONPATH": tmp_path, "STANDIN_TENSORRT_VERSION": "10.13"}
    done = run_abreast("doctor", "--selftest", "--json", jetson=True, env=environment, cwd=tmp_path)
    doctor = json.loads(done.stdout)["doctor"]
    found = {finding["topic"]: finding for finding in doctor["findings"]}
    assert done.returncode == 1 and not doctor["ok"] and doctor["devices"] == []
    assert "signal 6" in found["ONNX Runtime"]["text"] and "Assertion failed" in found["ONNX Runtime"]["text"]
    assert "multiarray" in found["OpenCV"]["text"]
    assert "opens 2 cores" in found["DLA"]["text"] and "stand-ins" in found["DLA"]["text"]
    assert "need TensorRT 10.7 or older" in found["TensorRT"]["text"]
    assert run_abreast("doctor", env=environment).returncode == 1


def test_the_selftest_fails_where_there_is_no_dla_and_still_writes_its_file(tmp_path):
    boardless = {"STANDIN_DLA_CORES": 0, "STANDIN_NO_GPU": 1}
    done = run_abreast("doctor", "--selftest", jetson=True, env=boardless, cwd=tmp_path)
    report = json.loads((tmp_path / "abreast-selftest.json").read_text())
    assert done.returncode == 1 and "This machine has no DLA" in done.stdout and not report["passed"]
    passed = [check["name"] for check in report["checks"] if check["outcome"] == "passed"]
    assert passed == ["camera decoder"]  # which needs no accelerator
    assert {assumption["verdict"] for assumption in report["assumptions"]} == {"unsettled"}


def test_out_needs_the_selftest(tmp_path):
    done = run_abreast("doctor", "-o", "report.json", cwd=tmp_path)
    assert done.returncode == 1 and "Add --selftest" in done.stderr and not any(tmp_path.iterdir())
