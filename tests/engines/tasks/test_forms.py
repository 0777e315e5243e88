"""Detectors in many forms: each gives its known answer, or names the setting with which it then does."""

import os
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pycocotools import mask as coco

from engines.core.errors import ModelError
from engines.core.payloads import Options, RawFrame, Tensors
from engines.core.plan import Artifact
from engines.cpu.engine import CpuEngine
from engines.tasks.processor import Processor
from tests import graphs
from tests.boxes import box_rows
from tests.engines.graph.plans import plan_for
from tests.engines.images.samples import slot_for, store
from tests.heads import Detector, Form, random_form

SEEDS = int(os.environ.get("ABREAST_TEST_FORMS", 60))
ONCE_MISREAD = (173, 211)


def result_of(plan, folder, payload):
    """For the DLA, its graph runs in FP32 between buffers of its own types and layouts."""
    artifact = Artifact(plan=plan, folder=folder)
    processor = Processor(artifact)
    if plan.target == "cpu":
        return processor.run(CpuEngine(artifact), payload, Options())
    slot, prepared = slot_for(plan, uncached=True), processor.prepare(payload)
    processor.load(prepared, slot, Options())
    feeds = {name: buffer.read() for name, buffer in slot.inputs.items()}
    for name, values in graphs.run(folder / "device.onnx", feeds).items():
        store(slot.outputs[name], values)
    return processor.finish(prepared, slot, Options())


def planned(detector):
    """The plan, its folder, and whether a question had to be answered first."""
    form = detector.form
    settings = form.settings | ({"task": "detect"} if form.takes == "batch" and not form.extras else {})
    try:
        plan, folder = plan_for(detector.path, "cpu", **settings)
        question = plan.question
    except ModelError as error:
        question = str(error)
    if question is None:
        return plan, folder, False
    if "set task." in question:
        settings["task"] = {"masks": "segment", "keypoints": "pose"}.get(form.extras, "detect")
    else:
        assert f'"{form.output}"' in question
    return *plan_for(detector.path, "cpu", **settings, output=form.output), True


def assert_right(detector, plan, result, pixels=0.01):
    form = detector.form
    assert (plan.task, plan.class_count) == (
        {"masks": "segment", "keypoints": "pose"}.get(form.extras, "detect"),
        form.classes,
    )
    (row,) = box_rows(result)
    assert (np.abs(row - detector.row) <= [pixels] * 4 + [pixels / 10, 0]).all(), (row, detector.row)
    if form.extras == "keypoints":
        np.testing.assert_allclose(result.keypoints[0], detector.keypoints, atol=pixels)
    if form.extras == "masks":
        mask = coco.decode({"size": [result.height, result.width], "counts": result.masks[0]}) > 0
        assert (mask & detector.mask).sum() >= 0.95 * (mask | detector.mask).sum() > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # pycocotools' own
@pytest.mark.slow
def test_no_head_in_a_random_form_is_misread(tmp_path):
    asked = Counter()
    for seed in (*range(SEEDS - 2), *ONCE_MISREAD):
        detector = Detector(random_form(seed), tmp_path / "m.onnx")
        try:
            plan, folder, was_asked = planned(detector)
            assert_right(detector, plan, result_of(plan, folder, detector.frame))
        except Exception as error:
            raise AssertionError(detector.form) from error
        asked[was_asked] += 1
    print(f"{asked[False]} of {SEEDS} were read without a question")
    assert asked[False] > 2 * asked[True] > 0


FAST = [
    Form("distributions", transposed=True),
    Form("distributions", classes=20, corners=True, unit=True, strides=(16, 8), takes="nhwc_uint8"),
    Form("distances", "top_k", classes=1, corners=True),
    Form("distributions", "nms", corners=True, takes="bytes"),
    Form("distributions", extras="masks", classes=17),
    Form("distributions", extras="keypoints", classes=1, takes="nhwc"),
    Form("yolox", "undecoded"),
    Form("yolox", takes="uint8"),
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("form", FAST, ids=lambda form: f"{form.family}-{form.ending}-{form.extras}-{form.takes}")
@pytest.mark.usefixtures("each_path")
def test_an_anchor_free_head_is_decoded_from_the_dlas_buffers_and_still_gives_its_own_outputs(tmp_path, form):
    strides = tuple(stride // 2 for stride in form.strides)  # the DLA has none above 8
    detector = Detector(replace(form, strides=strides), tmp_path / "m.onnx")
    plan, folder = plan_for(detector.path)
    assert (plan.decoding, plan.tail_inputs, plan.device_macs) == ("grid_head", (), plan.total_macs)
    assert_right(detector, plan, result_of(plan, folder, detector.frame), pixels=0.1)

    plan, folder = plan_for(detector.path, "cpu")
    (spec,) = plan.model_inputs
    values = np.random.default_rng(0).integers(0, 2, spec.shape) * 255
    feeds = {spec.name: (values if plan.image.scale == 1 else values / 255).astype(spec.dtype)}
    expected, found = graphs.run(detector.path, feeds), result_of(plan, folder, Tensors(feeds)).arrays
    assert list(found) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-4)


def test_the_gpu_keeps_a_models_own_decoding(tmp_path):
    plan, _ = plan_for(Detector(FAST[0], tmp_path / "m.onnx").path, "gpu")
    assert (plan.decoding, plan.grid, plan.own_outputs) == ("yolo_columns", None, ())


def test_a_head_that_only_looks_like_yolov8s_keeps_its_own_decoding(tmp_path):
    path = graphs.anchor_free_detector(tmp_path / "m.onnx", box_scale=1.001)
    assert plan_for(path, "cpu")[0].decoding == "yolo_columns"


@pytest.mark.parametrize("extras", ["masks", "keypoints"])
def test_boxes_alone_can_be_asked_of_a_model_that_gives_more(tmp_path, extras):
    detector = Detector(Form("distributions", extras=extras), tmp_path / "m.onnx")
    plan, folder = plan_for(detector.path, "cpu", task="detect")
    detector.form = replace(detector.form, extras=None)
    assert_right(detector, plan, result_of(plan, folder, detector.frame))


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        (Form("distributions"), {"output": "corners"}, "has centres and sizes"),
        (Form("distributions", corners=True), {"output": "corners"}, "no column of class numbers"),
        (Form("distributions", classes=1), {"output": "yolov5"}, "no objectness"),
        (Form("distributions", "class_number"), {"output": "yolov8"}, "has a column of class numbers"),
        (Form("distributions", names=True), {"output": "yolov5"}, "names 3 classes .* has 2"),
        (Form("distributions"), {"task": "pose"}, "not YOLO boxes with key points"),
        (Form("yolov5", one_layer=True), {"output": "yolov8"}, "decodes its boxes as YOLOv5 does"),
        (Form("yolox", "undecoded"), {"output": "yolov5"}, "not decoded"),
        (Form("yolov5", "joined", one_layer=True), {"output": "darknet"}, "Set anchors"),
    ],
)
def test_a_setting_that_the_graph_contradicts_is_refused(tmp_path, form, settings, message):
    with pytest.raises(ModelError, match=message):
        plan_for(Detector(form, tmp_path / "m.onnx").path, "cpu", **settings)


def test_the_count_of_labels_answers_a_question(tmp_path):
    path = Detector(Form("yolox", one_layer=True, classes_idle_high=False), tmp_path / "m.onnx").path
    assert plan_for(path, "cpu")[0].task == "raw"
    assert plan_for(path, "cpu", label_count=3)[0].table.objectness is not None


def decoded_parts(graph):
    """Boxes, an objectness and two classes for each cell, as columns."""
    x, (row, column) = graph.input("x", [1, 3, 64, 64]), np.indices((8, 8)).reshape(2, 1, 64) * 8.0 + 4
    parts = [graph.add("Sigmoid", graph.conv(x, 3, count, 8, 8, pads=[0] * 4)) for count in (4, 1, 2)]
    parts = [graph.add("Reshape", part, [1, -1, 64]) for part in parts]
    return graph.add("Add", parts[0], np.concatenate([column, row, column + 9, row + 9])), *parts[1:]


def test_classes_in_an_output_of_their_own_are_not_overlooked(tmp_path):
    graph = graphs.Graph()
    boxes, objectness, classes = decoded_parts(graph)
    path = graph.save(tmp_path / "m.onnx", [graph.add("Concat", boxes, objectness, axis=1), classes])
    assert plan_for(path, "cpu")[0].class_count == 2


def test_an_nms_for_each_class_is_not_read_as_that_of_the_first(tmp_path):
    graph = graphs.Graph()
    boxes, _, classes = decoded_parts(graph)
    boxes = graph.add("Transpose", boxes, perm=[0, 2, 1])
    scores = graph.add("Split", classes, [1, 1], axis=1, outputs=2)
    kept = graph.add("Concat", *(graph.add("NonMaxSuppression", boxes, each, [5]) for each in scores), axis=0)
    with pytest.raises(ModelError, match="depends on the data"):
        plan_for(graph.save(tmp_path / "m.onnx", [kept]), "cpu")


@pytest.mark.parametrize(
    ("numbered", "outputs"), [(True, ("corners", "centres")), (False, ("corners_scores", "yolov8"))]
)
def test_boxes_without_a_grid_are_asked_about(tmp_path, numbered, outputs):
    """As DETR gives them: a few rows, each a sigmoid."""
    graph = graphs.Graph()
    x = graph.add("Flatten", graph.add("GlobalAveragePool", graph.input("x", [1, 3, 64, 96])))
    boxes, scores = (
        graph.add(
            "Reshape",
            graph.add("Sigmoid", graph.add("Gemm", x, np.zeros((3, values.size)), values.ravel())),
            [1, 9, -1],
        )
        for values in (np.tile(np.log([1 / 3, 1 / 3, 1, 1]), (9, 1)), np.tile([-9.0, 2], (9, 1)))
    )
    best = [graph.add("ReduceMax", scores, axes=[2]), graph.add("Cast", graph.add("ArgMax", scores, axis=2), to=1)]
    path = graph.save(tmp_path / "m.onnx", [graph.add("Concat", boxes, *(best if numbered else [scores]), axis=2)])
    question = plan_for(path, "cpu")[0].question
    for output, box in zip(outputs, ([24, 16, 48, 32], [0, 0, 48, 32]), strict=True):
        assert f'output = "{output}"' in question
        found = result_of(*plan_for(path, "cpu", output=output), RawFrame(bytes(96 * 64 * 3), 96, 64, "rgb"))
        np.testing.assert_allclose(box_rows(found), [[*box, 0.881, 1]], atol=0.01)


def test_a_bare_head_with_no_sign_of_its_formula_stays_yolov5s_with_a_warning(tmp_path):
    detector = Detector(Form("yolov5", "convolutions", one_layer=True), tmp_path / "m.onnx")
    plan, folder = plan_for(detector.path, "cpu", **detector.form.settings)
    assert_right(detector, plan, result_of(plan, folder, detector.frame))
    assert 'output = "darknet"' in plan.warnings[0]
    assert plan_for(detector.path, "cpu", output="yolov5", **detector.form.settings)[0].warnings == ()
