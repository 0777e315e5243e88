import numpy as np
import onnx
import pytest

from engines.core.errors import DoesNotFitDla, ModelError
from engines.core.plan import DEVICE_GRAPH_FILE, OWN_OUTPUTS_GRAPH_FILE, ImageInput, Preprocess
from tests import graphs
from tests.engines.graph.plans import assert_exact, decode, device_ops, noise, plan_for, run_plan

P6 = ((19, 27, 44, 40, 38, 94), (96, 68, 86, 152, 180, 137), (140, 301, 303, 264, 238, 542), (436, 615, 739, 380, 9, 7))


def assert_same_rows(original, plan, folder, order=None):
    feeds = noise(plan)
    rows = decode(plan, run_plan(plan, folder, feeds), order)
    np.testing.assert_allclose(rows, graphs.run(original, feeds)["rows_out"][0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"classes": 1},
        {"classes": 2, "size": (32, 96), "names": False},
        {"classes": 200},
        {"anchors": ((1.5, 2.25, 7, 3), (12, 40, 31.75, 9))},
        {"anchors": ((5, 6),) * 3},
        {"anchors": ((1, 2, 3, 4, 5, 6, 7, 8),)},
        {"anchors": P6, "order": (2, 0, 3, 1)},
        {"ending": "rows+levels", "external": True},
        {"focus": True},
        {"channels": 1},
    ],
    ids=lambda options: ",".join(options),
)
def test_a_yolo_head_is_read_from_the_file(tmp_path, options):
    path = graphs.detector(tmp_path / "m.onnx", **options)
    plan, folder = plan_for(path)
    anchors, classes = options.get("anchors", graphs.ANCHORS), options.get("classes", 3)
    assert (plan.task, plan.decoding, plan.class_count, plan.moved) == ("detect", "yolo_head", classes, ())
    assert plan.device_macs == plan.total_macs
    assert [level.stride for level in plan.head.levels] == [8, 16, 32, 64][: len(anchors)]
    assert tuple(sum(level.anchors, ()) for level in plan.head.levels) == anchors
    assert plan.labels == (tuple(f"thing {n}" for n in range(classes)) if options.get("names", True) else None)
    assert (plan.image.fit, plan.image.height, plan.image.width) == ("letterbox", *options.get("size", (64, 64)))
    assert_same_rows(path, plan, folder, options.get("order"))


@pytest.mark.parametrize(("target", "precision"), [("cpu", "fp32"), ("gpu", "fp16")])
def test_the_head_is_cut_on_the_other_devices_too(tmp_path, target, precision):
    path = graphs.detector(tmp_path / "m.onnx", focus=True)
    plan, folder = plan_for(path, target)
    assert (plan.decoding, plan.precision, plan.rewrites) == ("yolo_head", precision, ())
    assert {(spec.layout, spec.dtype) for spec in plan.inputs + plan.outputs} == {("linear", "float32")}
    assert_same_rows(path, plan, folder)


def test_a_head_that_only_looks_like_yolov5_runs_as_the_tail(tmp_path):
    # At zero logits this head gives the same boxes, so only the probes can tell.
    path = graphs.detector(tmp_path / "m.onnx", size_power=2.01)
    plan, folder = plan_for(path)
    assert (plan.decoding, plan.head, plan.class_count) == ("yolo_rows", None, 3)
    assert_exact(path, plan, folder)


@pytest.mark.parametrize(("obstacle", "rejected"), [("Erf", {}), (None, {"head1": "too large"})])
def test_a_head_that_is_partly_on_the_cpu_is_decoded_from_the_tail(tmp_path, obstacle, rejected):
    path = graphs.detector(tmp_path / "m.onnx", obstacle=obstacle)
    plan, folder = plan_for(path, rejected=rejected)
    assert plan.decoding == "yolo_head" and plan.tail_inputs
    assert_same_rows(path, plan, folder)


@pytest.mark.parametrize("ending", ["convolutions", "levels", "sigmoids"])
def test_an_export_without_its_head_takes_anchors(tmp_path, ending):
    path = graphs.detector(tmp_path / "m.onnx", ending=ending, order=(1, 2, 0))
    with pytest.raises(ModelError, match=r"Set anchors .* 3 lists"):
        plan_for(path)
    plan, folder = plan_for(path, anchors=graphs.ANCHORS)
    assert_same_rows(graphs.detector(tmp_path / "whole.onnx", order=(1, 2, 0)), plan, folder, (1, 2, 0))


@pytest.mark.parametrize(
    ("ending", "anchors", "message"),
    [
        ("convolutions", graphs.ANCHORS[:2], "3 levels, but anchors has 2"),
        ("convolutions", ((1, 2, 3),) * 3, "width, height pairs"),
        ("convolutions", ((1, 2) * 5,) * 3, "24 channels do not fit 5 anchors"),
        ("convolutions", ((1, 2) * 2,) * 3, "names 3 classes .* has 7"),
        ("levels", ((1, 2) * 2,) * 3, "do not fit 2 anchors"),
        ("rows", ((1, 2) * 3,) * 3, "has its own anchors"),
    ],
)
def test_wrong_anchors_are_refused(tmp_path, ending, anchors, message):
    with pytest.raises(ModelError, match=message):
        plan_for(graphs.detector(tmp_path / "m.onnx", ending=ending), anchors=anchors)


@pytest.mark.parametrize(
    "options", [{}, {"classes": 1, "names": False}, {"classes": 200}, {"transposed": True}], ids=str
)
def test_an_anchor_free_head_is_wholly_on_the_dla(tmp_path, options):
    path = graphs.anchor_free_detector(tmp_path / "m.onnx", **options)
    plan, folder = plan_for(path)
    assert (plan.decoding, plan.class_count, plan.moved) == ("grid_head", options.get("classes", 3), ())
    feeds = noise(plan)
    own = graphs.run(folder / OWN_OUTPUTS_GRAPH_FILE, run_plan(plan, folder, feeds))
    for name, values in graphs.run(path, feeds).items():
        np.testing.assert_allclose(own[name], values, atol=1e-4)


@pytest.mark.parametrize(
    ("columns", "form"),
    [
        (lambda x, y: (x, y, 0 * x + 90, 0 * y + 90), "centres"),
        (lambda x, y: (x, y, x + 20, y + 20), "corners"),
        (lambda x, y: (y, x, y + 20, x + 20), None),
        (lambda x, y: (x - 10, y - 10, 0 * x + 20, 0 * y + 20), None),
        (lambda x, y: (x / 8, y / 8, 0 * x + 2, 0 * y + 2), None),
    ],
    ids=["centres", "corners", "y first", "top left and size", "in cells"],
)
def test_the_grid_tells_the_form_of_boxes_and_others_are_not_served_as_boxes(tmp_path, columns, form):
    graph, (y, x) = graphs.Graph(), np.indices((8, 8)) * 8.0 + 3.5
    values = graph.add("Sigmoid", graph.conv(graph.input("x", [1, 3, 64, 64]), 3, 7, 8, 8, pads=[0] * 4))
    values = graph.add("Add", values, np.concatenate([columns(x, y), np.zeros((3, 8, 8))]))
    plan, _ = plan_for(graph.save(tmp_path / "m.onnx", [graph.add("Reshape", values, [1, 7, 64])]), "cpu")
    assert (plan.task, plan.table and plan.table.form) == ("detect" if form else "features", form)


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ("['a', 'b']", ("a", "b")),
        ('{"1": "Größe", "0": "it\'s"}', ("it's", "Größe")),
        ("{0: 7, 1: 8}", ("7", "8")),
        ("print('x')", None),
        ("{0: 'a', 5: 'b'}", None),
    ],
)
def test_class_names_come_from_the_metadata(tmp_path, names, labels):
    model = onnx.load(path := graphs.classifier(tmp_path / "m.onnx", classes=2))
    onnx.helper.set_model_props(model, {"names": names})
    onnx.save(model, path)
    assert plan_for(path, "cpu")[0].labels == labels


@pytest.mark.parametrize(
    ("softmax", "target", "decoding"),
    [(False, "cpu", "logits"), (True, "gpu", "probabilities"), (True, "dla", "logits")],
)
def test_a_classifier_needs_no_tail(tmp_path, softmax, target, decoding):
    plan, folder = plan_for(graphs.classifier(tmp_path / "m.onnx", softmax=softmax), target)
    assert (plan.task, plan.decoding, plan.class_count, plan.tail_inputs) == ("classify", decoding, 10, ())
    feeds = noise(plan)
    (expected,) = graphs.run(graphs.classifier(tmp_path / "r.onnx", softmax=decoding != "logits"), feeds).values()
    np.testing.assert_allclose(run_plan(plan, folder, feeds)[plan.results[0].name].ravel(), expected[0], atol=1e-5)


def test_a_classifiers_preprocessing(tmp_path):
    path = graphs.classifier(tmp_path / "m.onnx", size=224)
    usual = ImageInput(
        height=224, width=224, fit="crop", resize=256, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    )
    assert plan_for(path, "cpu")[0].image == usual
    own = {"resize": 235, "interpolation": "bicubic", "mean": (0.0, 0.0, 0.0)}
    assert plan_for(path, "cpu", preprocess=Preprocess(crop=224, **own))[0].image == usual.model_copy(update=own)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (graphs.classifier, {"preprocess": Preprocess(crop=64)}, "crop is 64, but the model takes 32x32"),
        (graphs.classifier, {"preprocess": Preprocess(resize=30)}, "Set it to 32 or more"),
        (graphs.classifier, {"task": "detect"}, 'not YOLO boxes.*task = "raw"'),
        (graphs.classifier, {"task": "classify", "anchors": ((1, 2),)}, "anchors is for detectors"),
        (graphs.detector, {"task": "classify"}, 'not one score a class.*task = "raw"'),
        (graphs.detector, {"preprocess": Preprocess(resize=80)}, 'resize is for fit = "crop"'),
        (graphs.raw_model, {"preprocess": Preprocess(scale=1)}, "preprocess is for models that take images"),
        (graphs.raw_model, {"task": "detect"}, 'float32 1x5x6x7.*task = "raw"'),
    ],
)
def test_settings_that_contradict_the_model_are_refused(tmp_path, model, settings, message):
    with pytest.raises(ModelError, match=message):
        plan_for(model(tmp_path / "m.onnx"), "cpu", **settings)


def test_the_task_raw_keeps_a_detectors_own_outputs(tmp_path):
    path = graphs.detector(tmp_path / "m.onnx", ending="rows+levels")
    plan, folder = plan_for(path, task="raw")
    assert (plan.image, len(plan.results)) == (None, 4)
    assert_exact(path, plan, folder)


@pytest.mark.parametrize("export", ["", "-384x640", "-dynamic", "-dynamo-opset18", "-release-fp16", "-v6.0-export"])
@pytest.mark.slow
def test_every_yolov5_export_is_wholly_on_the_dla(shared_data, tmp_path, export):
    path = shared_data / "models" / f"yolov5n{export}.onnx"
    size = (96, 160) if export == "-dynamic" else None
    plan, folder = plan_for(path, folder=tmp_path, input_size=size)
    assert (device_ops(folder).count("Conv"), plan.moved, plan.class_count) == (60, (), 80)
    assert tuple(sum(level.anchors, ()) for level in plan.head.levels) == graphs.ANCHORS
    assert plan.labels is None if "v6.0" in export else plan.labels[79] == "toothbrush"
    model = onnx.load(folder / DEVICE_GRAPH_FILE)
    assert model.opset_import[0].version <= 17 and model.ir_version <= 8

    half = "fp16" in export
    feeds = {"images": noise(plan)["images"].astype(np.float16 if half else np.float32)}
    expected = next(iter(graphs.run(path, feeds).values()))[0]
    rows = decode(plan, run_plan(plan, folder, {"images": feeds["images"].astype(np.float32)}))
    np.testing.assert_allclose(rows, expected, **{"rtol": 0.05, "atol": 0.05} if half else {"rtol": 1e-4, "atol": 1e-3})


def test_a_dynamically_quantised_yolov8_is_refused_for_the_dla_and_runs_elsewhere(shared_data, tmp_path):
    path = shared_data / "models" / "yolov8n_int8.onnx"
    with pytest.raises(DoesNotFitDla, match=r"no DynamicQuantizeLinear layer.*unquantised"):
        plan_for(path, folder=tmp_path)
    plan, _ = plan_for(path, "cpu", folder=tmp_path)
    assert (plan.decoding, plan.class_count, plan.labels[0]) == ("yolo_columns", 80, "person")
