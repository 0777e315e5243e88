"""The self-test's judgements, on evidence as a board might give it."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from engines.core.devices import Device
from engines.core.errors import AbreastError
from engines.core.payloads import Detections, Tensors
from engines.core.plan import TensorSpec
from engines.cpu.session import open_session
from service.telemetry.board import read_board
from service.telemetry.memory_load import BandwidthReading
from service.tools.doctor.examination import Examination
from service.tools.doctor.findings import Finding
from service.tools.doctor.machine import Machine
from service.tools.doctor.selftest import measuring
from service.tools.doctor.selftest.assumptions import judge_assumptions
from service.tools.doctor.selftest.cases import IN_SEGMENTS, VALUE_TOLERANCE, WITH_CONSTANTS, WITH_SILU, Case, distance
from service.tools.doctor.selftest.context import CudaState
from service.tools.doctor.selftest.evidence import Attempt, Check, Evidence
from service.tools.doctor.selftest.graphs import SILU_INPUT, SILU_RANGE, convolution_graph
from service.tools.doctor.selftest.report import check_destination, make_report, save_report
from service.tools.doctor.selftest.running import CaseRun
from tests.service.tools.doctor.machines import WORKING, write_board

NAME = "fp16 dla_hwc4 1x3x7x21 to chw16"
RUN = CaseRun(tasks=6, driver={"task_timeout_set": True})


@pytest.fixture
def orin(tmp_path):
    return Machine(tmp_path, read_board(write_board(tmp_path)), WORKING)


@pytest.fixture
def evidence():
    image = TensorSpec(name="input", shape=(1, 3, 7, 21), dtype="float16", layout="dla_hwc4")
    features = TensorSpec(name="output", shape=(1, 19, 7, 21), dtype="float16", layout="chw16")
    plan = SimpleNamespace(task="raw", inputs=(image,), outputs=(features,), moved=())
    case = Case(NAME, SimpleNamespace(plan=plan), (), ())
    on_gpu = Attempt(case, Device("gpu"), CaseRun(cuda=CudaState(True, "there is one")), None)
    return Evidence(
        checks=[Check("dla:0 fences in a loop", "passed", "All right.")],
        loadables={NAME: case},
        descriptors={
            NAME: {
                "inputs": [{"name": "input'", "data_format": 2, "size": 1344, "strides": (2, 192, 0)}],
                "outputs": [{"name": "output'", "data_format": 3, "size": 9408, "strides": (2, 672, 4704)}],
            }
        },
        attempts=[*(Attempt(case, Device("dla", core), RUN, None) for core in (0, 1)), on_gpu],
        measurements={
            "memory": {"bytes_per_lone_read": 400},
            "counter": {"idle_gbps": 2, "loaded_gbps": 32, "copied_gbps": 25, "source": "sysfs", "reason": None},
        },
    )


def having(verdict, machine, evidence):
    return {each.name for each in judge_assumptions(machine, evidence) if each.verdict == verdict}


def test_a_board_confirms_only_what_it_showed(orin, evidence):
    assert having("refuted", orin, evidence) == set()
    unseen = {"dla_linear descriptors", "chw32 descriptors", "layer rules", "constants", "SiLU scales", "container"}
    assert having("unsettled", orin, evidence) | {"container"} == unseen | {"shared buffers"}
    assert having("confirmed", orin, Evidence()) == {"NvSci versions", "core count"}


def test_shared_buffers_are_judged_by_the_models_of_two_segments(orin, evidence):
    plan = SimpleNamespace(task="raw", device_segments=lambda: {0: None, 2: None})
    case = evidence.loadables[IN_SEGMENTS[0].name] = Case(IN_SEGMENTS[0].name, SimpleNamespace(plan=plan), (), ())
    assert having("refuted", orin, evidence) == {"shared buffers"}
    evidence.attempts += [Attempt(case, Device("dla", core), RUN, None) for core in (0, 1)]
    assert "shared buffers" in having("confirmed", orin, evidence)


def fail(evidence, failure, cores=(0, 1)):
    for core in cores:
        evidence.attempts[core] = replace(evidence.attempts[core], run=None, failure=failure)


def output(evidence):
    return evidence.descriptors[NAME]["outputs"][0]


@pytest.mark.parametrize(
    ("refuted", "change"),
    [
        ("NvSci constants", lambda seen: fail(seen, "NvSciBufAttrListSetAttrs returned NvSciError_BadParameter")),
        ("CPU waiter", lambda seen: fail(seen, "cudlaImportExternalSemaphore returned cudlaErrorInvalidParam")),
        ("cuDLA structs", lambda seen: fail(seen, "cudlaSubmitTask returned cudlaErrorInvalidParam")),
        ("coherence", lambda seen: fail(seen, "Task 3 gave the result of another input: its output is stale.")),
        ("either core", lambda seen: fail(seen, "cudlaModuleLoadFromMemory returned cudlaErrorUmd", [1])),
        ("fence reuse", lambda seen: seen.checks.append(Check("dla:1 fences in a loop", "failed", "It hung."))),
        (
            "task timeout",
            lambda seen: seen.attempts.append(replace(seen.attempts[0], run=CaseRun(driver={"task_timeout_set": 0}))),
        ),
        ("context check", lambda seen: setattr(seen.attempts[2].run, "cuda", CudaState(False, "not mapped"))),
        ("tensor names", lambda seen: output(seen).update(name="output")),
        ("chw16 descriptors", lambda seen: output(seen).update(data_format=1)),
        ("chw16 descriptors", lambda seen: output(seen).update(strides=(2, 704, 4704))),
        ("chw16 descriptors", lambda seen: output(seen).update(strides=(2, 672, 0))),
        ("FP16 images", lambda seen: seen.unbuilt.update({"fp16 dla_hwc4 1x1x7x37 to dla_linear": "No format."})),
        ("layer rules", lambda seen: seen.unbuilt.update({"int8 detector": "TensorRT could not build it."})),
        ("constants", lambda seen: seen.unbuilt.update({WITH_CONSTANTS.name: "It has a Constant layer."})),
        ("SiLU scales", lambda seen: seen.loadables.update({WITH_SILU.name: seen.loadables[NAME]})),  # right nowhere
        ("lone reads", lambda seen: seen.measurements["memory"].update(bytes_per_lone_read=20)),
        ("memory counter", lambda seen: seen.measurements["counter"].update(loaded_gbps=2.3)),
        ("memory counter", lambda seen: seen.measurements["counter"].update(loaded_gbps=180)),
        ("memory counter", lambda seen: seen.measurements["counter"].update(loaded_gbps=None, reason="it is stuck")),
    ],
)
def test_a_surprise_refutes_its_own_assumption_and_no_other(orin, evidence, refuted, change):
    change(evidence)
    assert having("refuted", orin, evidence) == {refuted}


def test_a_dla_that_rounded_a_silus_sigmoid_would_fail_its_case():
    random, step = np.random.default_rng(0), SILU_RANGE / 127
    model = convolution_graph(WITH_SILU, random)
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(SILU_INPUT))
    feed = {"input": random.uniform(-1, 1, WITH_SILU.input_shape).astype(np.float32)}
    exact, sums = open_session(model.SerializeToString()).run(None, feed)
    rounded = sums * np.rint(1 / (1 + np.exp(-sums)) / step) * step
    assert distance(Tensors({"output": rounded}), Tensors({"output": exact})) > 4 * VALUE_TOLERANCE["int8"]


def test_a_counter_that_needs_root_settles_nothing(orin, evidence):
    evidence.measurements["counter"].update(loaded_gbps=None, reason="mc_all in sysfs is missing or needs root")
    assert "memory counter" in having("unsettled", orin, evidence)


def test_the_counter_is_read_at_rest_and_under_load(orin, monkeypatch):
    events = []
    generator = SimpleNamespace(start=events.append, stop=lambda: 20.0, close=lambda: events.append("closed"))
    monkeypatch.setattr(measuring, "CpuGenerator", lambda: generator)
    monkeypatch.setattr(measuring.MemoryLoad, "read", lambda self: BandwidthReading(27.0 if events else 3.0, "sysfs"))
    monkeypatch.setattr(measuring, "SETTLING_S", 0)
    monkeypatch.setattr(measuring, "SAMPLING_S", 0)
    figures = measuring.measure_counter(orin.board, orin.root)
    assert [figures[f"{name}_gbps"] for name in ("idle", "loaded", "copied")] == [3, 27, 20]
    assert events == [1.0, "closed"]


def boxes(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(100, 100, table[:, :4], table[:, 4], table[:, 5].astype(int))


BOX = (10, 10, 50, 50, 0.9, 1)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (boxes((11, 10, 50, 51, 0.8, 1), (60, 60, 70, 70, 0.3, 0)), 0.1),
        (boxes(), 1),
        (boxes((10, 10, 50, 50, 0.9, 2)), 1),
        (boxes((30, 10, 70, 50, 0.9, 1)), 1),
        (boxes(BOX, (60, 60, 70, 70, 0.6, 0)), 1),
    ],
)
def test_boxes_that_are_lost_moved_or_invented_have_no_likeness(found, expected):
    assert distance(found, boxes(BOX)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("value", "expected"), [(1.2, 0.1), (np.nan, 1), (np.inf, 1)])
def test_one_wrong_value_shows(value, expected):
    true, found = (Tensors({"output": np.array([second, -2.0])}) for second in (1.0, value))
    assert distance(found, true) == pytest.approx(expected)


def test_the_report_holds_no_secret_and_no_users_name(orin, tmp_path, monkeypatch):
    monkeypatch.setenv("ABREAST_API_KEY", "made-up-key-1")
    monkeypatch.setenv("HOME", "/data/someone")
    printed = "made-up-key-1 in /data/someone/.cache and /home/another/venv"
    examination = Examination(orin, (Finding("store", "ok", printed),))
    report = make_report(examination, Evidence([Check("build", "failed", printed, details={"output": printed})]))
    save_report(report, tmp_path / "report.json")
    text = (tmp_path / "report.json").read_text()
    assert json.loads(text)["checks"][0]["details"]["output"] == "[removed] in ~/.cache and ~/venv"
    assert not any(word in text for word in ("made-up-key", "someone", "another"))
    check_destination(tmp_path / "report.json")


def test_one_failed_check_or_finding_fails_the_selftest(orin):
    for outcome, passed in (("passed", True), ("failed", False)):
        assert make_report(Examination(orin, ()), Evidence([Check("a check", outcome, "")]))["passed"] is passed
    assert not make_report(Examination(orin, (Finding("GPU", "failure", "Gone.", "Mend it."),)), Evidence())["passed"]


@pytest.mark.parametrize(
    ("name", "words"),
    [(".", "is a folder"), ("model.onnx", "is no self-test's"), ("model.onnx/a.json", "Cannot write")],
)
def test_a_bad_destination_is_refused_before_the_work(tmp_path, name, words):
    (tmp_path / "model.onnx").write_text("weights")
    with pytest.raises(AbreastError, match=words):
        check_destination(tmp_path / name)
    assert (tmp_path / "model.onnx").read_text() == "weights"
