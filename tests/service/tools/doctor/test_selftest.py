import base64
import itertools
import json
from types import SimpleNamespace

import pytest

from service.telemetry.board import read_board
from tests.engines.dla.jetson import Board
from tests.servers import run_abreast
from tests.service.tools.doctor.libcuda import build_libcuda

pytestmark = pytest.mark.skipif(read_board().is_jetson, reason="on a Jetson, run the self-test itself")


def run_selftest(folder, *faults, **environment):
    board, out, scratch = Board(folder), folder / "my reports" / "é.json", folder / "scratch é"
    for fault in faults:
        board.inject(fault)
    scratch.mkdir()
    environment |= {**board.environment, "TMPDIR": scratch, "ABREAST_HOME": folder / "home"}
    environment |= {"STANDIN_DLA_REPLAY_MS": 3, "STANDIN_GPU_REPLAY_MS": 10}  # each input is computed only once
    done = run_abreast("doctor", "--selftest", "-o", out, jetson=True, env=environment, cwd=folder)
    assert "Traceback" not in done.stderr
    assert not (folder / "home").exists() and not list(scratch.glob("abreast-*")), "it leaves only its report"
    report = json.loads(out.read_text())
    checks = {check["name"]: check for check in report["checks"]}
    return SimpleNamespace(done=done, report=report, checks=checks, complaints=board.take_report())


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    return run_selftest(tmp_path_factory.mktemp("healthy"))


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    """Core 0 is wrong throughout. On core 1, each of the first four loadables meets one fault. CUDA is open."""
    faults = ["0 layout always", "1 abort once", "1 hang once", "1 stale once", "1 stale once after=3"]
    folder = tmp_path_factory.mktemp("faulty")
    return run_selftest(folder, *faults, LD_PRELOAD=build_libcuda(folder / "cuda", primary_active=True))


def runs_on(selftest, device):
    return [check for name, check in selftest.checks.items() if name.startswith((f"{device} fp16", f"{device} int8"))]


def test_it_passes_on_the_stand_ins_and_uses_them_properly(healthy):
    assert healthy.done.returncode == 0, healthy.done.stdout
    assert {check["outcome"] for check in healthy.checks.values()} == {"passed"}
    assert [len(runs_on(healthy, device)) for device in ("dla:0", "dla:1", "gpu")] == [18, 18, 1]
    assert {"dla and gpu together", "dla:1 has no CUDA context", "dla:1 fences in a loop"} <= healthy.checks.keys()
    assert "ffmpeg (h264) gave 20 of 20 frames" in healthy.checks["camera decoder"]["text"]
    assert (healthy.report["format"], healthy.report["version"]) == ("abreast-selftest", 1)
    assert healthy.complaints == []


def test_stand_ins_settle_nothing_and_their_timings_say_so(healthy):
    assert {assumption["verdict"] for assumption in healthy.report["assumptions"]} == {"unsettled"}
    assert healthy.report["stand_in"] and "timings are not a DLA's" in healthy.done.stdout
    measurements = healthy.report["measurements"]
    assert measurements.keys() == {"memory", "waking"}
    assert all("stand-in" in figures["ran_on"] for figures in measurements.values())


def test_every_layout_that_the_planner_chooses_is_run_and_dumped(healthy):
    inputs, outputs = set(), set()
    for name, loadable in healthy.report["loadables"].items():
        plan, descriptors = loadable["plan"], loadable["descriptors"]
        written = [spec["name"] for graph in plan["segments"][::2] or [plan] for spec in graph["outputs"]]
        assert {each["name"] for each in descriptors["outputs"]} == {f"{name}'" for name in written}
        if "detector" not in name and not plan["segments"]:
            (entering,), (leaving,) = plan["inputs"], plan["outputs"]
            assert f" {entering['layout']} " in name and name.endswith(leaving["layout"])
            inputs.add((entering["dtype"], entering["layout"]))
            outputs.add((name.split()[0], leaving["dtype"], leaving["layout"]))
    either = set(itertools.product(("float16", "int8"), ("dla_hwc4", "dla_linear")))
    assert inputs == {*either, ("float16", "chw16"), ("int8", "chw32")}
    assert outputs == set(itertools.product(("fp16", "int8"), ("float16",), ("chw16", "dla_linear")))


def test_constants_and_a_silu_are_tried_whole_on_the_dla(healthy):
    loadables = healthy.report["loadables"]
    assert [loadables[name]["plan"]["moved"] for name in loadables if "constants" in name or "SiLU" in name] == [[], []]


def test_a_padded_tensor_passes_between_two_dla_segments_in_each_precision(healthy):
    plans = [each["plan"] for name, each in healthy.report["loadables"].items() if "two segments" in name]
    assert [[segment["device"] for segment in plan["segments"]] for plan in plans] == [["dla", "cpu", "dla"]] * 2
    passing = [spec for plan in plans for spec in plan["segments"][2]["inputs"] if spec not in plan["inputs"]]
    assert [(spec["shape"][1], spec["layout"]) for spec in passing] == [(45, "chw16"), (45, "chw32")]


@pytest.mark.slow
def test_jetpack_7_skips_int8_and_passes_the_rest(tmp_path):
    selftest = run_selftest(tmp_path, STANDIN_TENSORRT_VERSION="11.4.1", STANDIN_DLA_CORES=1)
    assert selftest.done.returncode == 0, selftest.done.stdout
    skipped = [name for name, check in selftest.checks.items() if check["outcome"] != "passed"]
    assert len(skipped) == 9 and all(name.startswith("build dla int8") for name in skipped)
    assert len(runs_on(selftest, "dla:0")) == 9


@pytest.mark.slow
def test_a_wrong_layout_is_caught_wherever_it_moves_a_value(faulty):
    assert faulty.done.returncode == 1 and not faulty.report["passed"]
    runs = runs_on(faulty, "dla:0")
    # With one pixel, planes and interleaved channels are the same bytes.
    assert all((check["outcome"] == "passed") == ("x1x1 " in check["name"]) for check in runs)
    assert "layout" in runs[0]["text"]
    assert len(base64.b64decode(runs[0]["details"]["wrong_outputs"]["output"])) == 2 * 7 * 21 * 32


def test_an_abort_a_hang_and_stale_output_each_fail_one_check_and_the_rest_go_on(faulty):
    aborted, hung, unwritten, stale, *rest = runs_on(faulty, "dla:1")
    assert "signal 6" in aborted["text"]
    assert "did not end within" in hung["text"]
    assert "wrote nothing" in unwritten["text"]
    assert "result of another input" in stale["text"]
    assert {check["outcome"] for check in (aborted, hung, unwritten, stale)} == {"failed"}
    assert {check["outcome"] for check in (*rest, faulty.checks["dla and gpu together"])} == {"passed"}


def test_a_cuda_context_in_the_dlas_process_is_caught(faulty):
    check = faulty.checks["dla:1 has no CUDA context"]
    assert check["outcome"] == "failed" and "active primary context" in check["text"]
