import numpy as np
import onnx
import pytest
from PIL import Image

from engines.core.errors import ModelError
from engines.core.payloads import EncodedImage, RawFrame
from engines.core.plan import ImageInput, Preprocess
from engines.images.fitting import fit_payload, points_in_source, projection_of
from engines.images.inputs import float_input
from engines.tasks.classify import IMAGENET_MEAN, IMAGENET_STD
from tests import graphs
from tests.engines.graph.plans import plan_for
from tests.engines.images.samples import encode
from tests.engines.tasks.test_forms import assert_right, result_of
from tests.heads import Detector, Form

PLAIN = (0, 0, 0), (1, 1, 1)
BY_CHANNEL = np.reshape([0.4, 0.5, 0.6], (1, 3, 1, 1))


def values_for(path, **given):
    image = plan_for(path, "cpu", preprocess=Preprocess(**given))[0].image
    return round(255 * image.scale), image.mean, image.std


@pytest.mark.parametrize(
    ("steps", "given", "expected"),
    [
        ([], {}, (1, IMAGENET_MEAN, IMAGENET_STD)),
        ([], {"scale": "1/255"}, (1, IMAGENET_MEAN, IMAGENET_STD)),
        ([], {"scale": 1}, (255, *PLAIN)),
        ([], {"mean": (0, 0, 0)}, (1, (0, 0, 0), IMAGENET_STD)),
        ([("Div", 255.0)], {}, (255, *PLAIN)),
        ([("Mul", 1 / 127.5), ("Sub", 1.0)], {}, (255, *PLAIN)),
        ([("Sub", 255 * BY_CHANNEL)], {}, (255, *PLAIN)),
        ([("Sub", BY_CHANNEL), ("Div", 0.22)], {}, (1, *PLAIN)),
        ([("Mul", 255.0)], {}, (1, *PLAIN)),
        ([("Div", 255.0)], {"mean": (0, 0, 0), "std": (1 / 255,) * 3}, (1, (0, 0, 0), (1 / 255,) * 3)),
    ],
)
def test_a_graph_that_scales_its_input_is_not_given_it_scaled(tmp_path, steps, given, expected):
    graph = graphs.Graph()
    x = graph.input("x", [1, 3, 8, 8])
    for op, operand in steps:
        x = graph.add(op, x, operand)
    path = graph.save(tmp_path / "m.onnx", [graph.add("Flatten", graph.conv(x, 3, 5, 8, pads=[0] * 4))])
    assert values_for(path, **given) == expected


def test_first_weights_that_are_small_enough_for_bytes_get_bytes_and_a_warning(shared_data, tmp_path):
    model = onnx.load(shared_data / "zoo" / "yolo11n.onnx")
    first = next(node for node in model.graph.node if node.op_type == "Conv").input[1]
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == first)
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights) / 255, first))
    onnx.save(model, tmp_path / "m.onnx")
    plan, _ = plan_for(tmp_path / "m.onnx", "cpu")
    assert plan.image.scale == 1 and "scale = 1" in plan.warnings[0]


@pytest.mark.parametrize(
    ("takes", "given", "words"),
    [
        ("plain", {"scale": 255}, 'did you mean "1/255"'),
        ("plain", {"mean": (123, 116, 103), "std": (58, 57, 57)}, "add scale = 1"),
        ("bytes", {"scale": "1 / 255"}, "divides its input itself"),
    ],
)
def test_a_likely_slip_in_preprocess_is_warned_of(tmp_path, takes, given, words):
    path = Detector(Form("distances", takes=takes), tmp_path / "m.onnx").path
    (warning,) = plan_for(path, "cpu", preprocess=Preprocess(**given))[0].warnings
    assert words in warning


def test_bytes_cannot_be_normalised(tmp_path):
    with pytest.raises(ModelError, match="takes uint8 pixels"):
        values_for(Detector(Form("distances", takes="uint8"), tmp_path / "m.onnx").path, mean=(0.5,) * 3)


@pytest.mark.parametrize("fit", ["letterbox", "top_left", "stretch", "crop"])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("size", [(200, 90), (30, 70)])
def test_each_fit_is_undone_and_its_channels_are_in_the_models_order(fit, antialias, size):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    left, top = size[0] // 2 - 8, size[1] // 2 - 3
    pixels[top : top + 12, left : left + 14] = 255, 200, 0
    values = {"bgr": True, "scale": 1, "mean": (5, 0, 0), "std": (1, 2, 1), "antialias": antialias and fit == "stretch"}
    image = ImageInput(height=96, width=128, fit=fit, resize=128 if fit == "crop" else None, **values)
    for payload in (EncodedImage(encode(Image.fromarray(pixels), "PNG")), RawFrame(pixels.tobytes(), *size, "rgb")):
        fitted = fit_payload(payload, image)
        tensor = float_input(fitted, image)[0]
        ys, xs = np.nonzero(tensor[2] > 127)
        assert tensor[:, int(ys.mean()), int(xs.mean())] == pytest.approx([-5, 100, 255], abs=0.01)
        box = np.array([[xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]], float)
        found = points_in_source(box, fitted, projection_of(fitted, image))
        assert found[0] == pytest.approx([left, top, left + 14, top + 12], abs=1.1)


@pytest.mark.parametrize("extras", ["masks", "keypoints"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.usefixtures("each_path")
def test_results_are_stretched_back(tmp_path, extras):
    detector = Detector(Form("distributions", extras=extras), tmp_path / "m.onnx")
    frame = detector.frame
    wide = np.frombuffer(frame.data, np.uint8).reshape(frame.height, frame.width, 3).repeat(2, axis=1)
    detector.row, detector.mask = np.multiply(detector.row, [2, 1, 2, 1, 1, 1]), detector.mask.repeat(2, axis=1)
    detector.keypoints[:, 0] *= 2
    plan, folder = plan_for(detector.path, "cpu", preprocess=Preprocess(fit="stretch"))
    assert_right(
        detector, plan, result_of(plan, folder, RawFrame(wide.tobytes(), 2 * frame.width, frame.height, "rgb"))
    )


@pytest.mark.parametrize(
    ("ending", "settings", "task"),
    [
        ("pooled", {}, "features"),
        ("pooled", {"label_count": 8}, "classify"),
        ("pooled", {"task": "classify"}, "classify"),
        ("normalised", {}, "features"),
        ("linear", {}, "classify"),
        ("linear", {"task": "features"}, "features"),
        ("squeezenet", {}, "classify"),
    ],
)
def test_an_embedding_is_told_from_class_scores(tmp_path, ending, settings, task):
    assert plan_for(graphs.backbone(tmp_path / "m.onnx", ending), "cpu", **settings)[0].task == task


@pytest.mark.parametrize("kind", ["masks", "keypoints", "features"])
def test_every_task_is_calibrated_from_a_folder(tmp_path, kind):
    path = tmp_path / "m.onnx"
    graphs.backbone(path, "two") if kind == "features" else graphs.anchor_free_detector(path, extras=kind)
    plan, _ = plan_for(path, precision="int8", calibration=graphs.pictures(tmp_path / "images", 2))
    assert plan.task == {"masks": "segment", "keypoints": "pose"}.get(kind, kind)
    assert plan.inputs[0].dtype == "int8" and len(plan.scales) > 2
