from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

from engines.core.engine import Shortlist
from engines.core.errors import InputError
from engines.core.payloads import EncodedImage, Options, RawFrame, Tensors
from engines.core.plan import DEVICE_GRAPH_FILE, TAIL_GRAPH_FILE, ImageInput, TensorSpec, YoloHead, YoloLevel
from engines.core.tensors import TensorBuffer
from engines.cpu.engine import CpuEngine
from engines.tasks.processor import Processor
from engines.tasks.warm_up import sample_payload
from tests.boxes import Agreement, box_rows, match_boxes
from tests.engines.images.samples import artifact, slot_for, store

IMAGE = ImageInput(height=64, width=96, fit="letterbox")
FRAME = RawFrame(bytes(192 * 100 * 3), 192, 100, "rgb")  # halved, with a border of 7 above and below
OUTPUT_TYPES = [
    ("float32", "linear", None),
    ("float16", "linear", None),
    ("float16", "chw16", None),
    ("float16", "dla_linear", None),
    ("int8", "chw32", 0.11),
    ("int8", "dla_linear", 0.11),
]


def head_model(classes=7, anchors=3, dtype="float32", layout="linear", scale=None, uncached=False):
    """A pipeline, and a slot that holds random logits."""
    random = np.random.default_rng(classes)
    levels = [
        YoloLevel(tensor=f"s{stride}", stride=stride, anchors=random.uniform(1, 3, (anchors, 2)) * stride)
        for stride in (8, 16, 32)
    ]
    outputs = [
        TensorSpec(
            name=f"s{stride}",
            shape=(1, anchors * (5 + classes), 64 // stride, 96 // stride),
            dtype=dtype,
            layout=layout,
            scale=scale,
        )
        for stride in (16, 32, 8)
    ]
    processor = Processor(artifact(IMAGE, outputs, "yolo_head", head=YoloHead(levels=levels), class_count=classes))
    slot = slot_for(processor.plan, uncached=uncached)
    for buffer in slot.outputs.values():
        store(buffer, random.normal(-1, 1.5, buffer.spec.shape))
    return processor, slot


def head_logits(plan, slot):
    """[anchor][y][x][field] for each level."""
    for level in plan.head.levels:
        tensor = slot.outputs[level.tensor].read()
        yield tensor.reshape(len(level.anchors), -1, *tensor.shape[2:]).transpose(0, 2, 3, 1)


def plain_rows(plan, slot):
    rows = []
    for level, logits in zip(plan.head.levels, head_logits(plan, slot), strict=True):
        values = 1 / (1 + np.exp(-logits.astype(np.float64)))
        anchor, y, x = np.indices(values.shape[:3])
        values[..., :2] = (2 * values[..., :2] - 0.5 + np.stack([x, y], -1)) * level.stride
        values[..., 2:4] = (2 * values[..., 2:4]) ** 2 * np.array(level.anchors)[anchor]
        rows.append(values.reshape(-1, values.shape[-1]))
    return np.concatenate(rows)


def plain_detections(rows, options):
    """Every step done the slow and obvious way, for FRAME."""
    scored = [
        (row[4] * row[5 + label], label, np.concatenate([row[:2] - row[2:4] / 2, row[:2] + row[2:4] / 2]))
        for row in rows
        for label in (range(len(row) - 5) if options.multi_label else [row[5:].argmax()])
        if row[4] * row[5 + label] > options.conf and (options.classes is None or label in options.classes)
    ]
    kept = np.empty((0, 6))
    for score, label, box in sorted(scored, key=lambda entry: -entry[0])[: options.max_candidates]:
        rivals = kept[kept[:, 5] == label, :4]
        shared = (np.minimum(rivals[:, 2:], box[2:]) - np.maximum(rivals[:, :2], box[:2])).clip(0).prod(1)
        union = (rivals[:, 2:] - rivals[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
        if len(kept) < options.max_det and not (shared / union > options.iou).any():
            kept = np.vstack([kept, [*box, score, label]])
    kept[:, :4] = ((kept[:, :4] - [0, 7, 0, 7]) * 2).clip(0, [192, 100] * 2)
    return kept[(kept[:, 2:4] > kept[:, :2]).all(1)]


def finish(processor, slot, options=None, frame=FRAME):
    options, prepared = options or Options(), processor.prepare(frame)
    processor.load(prepared, slot, options)
    return processor.finish(prepared, slot, options)


def assert_same(expected, result):
    agreement = match_boxes(expected, result, pixels=0.01, score=1e-5)
    assert (agreement.found, agreement.extra) == (1, 0)
    assert (np.diff(result.scores) <= 0).all()
    assert result.boxes.dtype == result.scores.dtype == np.float32


def save_graph(path, text):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> {text}'), path)


def spec(name, *shape, dtype="float32", **fields):
    return TensorSpec(name=name, shape=shape, dtype=dtype, **fields)


@pytest.mark.parametrize(("dtype", "layout", "scale"), OUTPUT_TYPES)
@pytest.mark.parametrize(("classes", "anchors"), [(1, 3), (2, 4), (80, 3), (91, 1)])
@pytest.mark.parametrize(("conf", "uncached"), [(0.3, True), (0.55, False), (0.55, True)])
@pytest.mark.usefixtures("each_path")
def test_heads_decode_from_every_layout(dtype, layout, scale, classes, anchors, conf, uncached):
    processor, slot = head_model(classes, anchors, dtype, layout, scale, uncached)
    options = Options(conf=conf)
    assert_same(plain_detections(plain_rows(processor.plan, slot), options), finish(processor, slot, options))


@pytest.mark.parametrize(
    "options",
    [
        Options(conf=0, iou=0.2, multi_label=True, max_det=1000),
        Options(conf=0.001, iou=0.1, multi_label=True, max_det=150),
        Options(conf=0.001, multi_label=True, max_candidates=40),
        Options(conf=0.01, iou=0),
        Options(iou=1),
        Options(max_det=1),
        Options(conf=0.1, classes=(1, 4, 99, -1)),
    ],
)
@pytest.mark.usefixtures("each_path")
def test_options(options):
    processor, slot = head_model()
    assert_same(plain_detections(plain_rows(processor.plan, slot), options), finish(processor, slot, options))


@pytest.mark.usefixtures("each_path")
def test_suppressed_boxes_count_as_candidates():
    processor, slot = head_model()
    rows = plain_rows(processor.plan, slot)
    for options in (Options(iou=0, max_candidates=count) for count in range(1, 25)):
        assert_same(plain_detections(rows, options), finish(processor, slot, options))


@pytest.mark.parametrize(("dtype", "layout", "scale"), OUTPUT_TYPES)
@pytest.mark.parametrize("options", [Options(conf=1), Options(classes=()), Options(conf=0.9999, multi_label=True)])
@pytest.mark.usefixtures("each_path")
def test_nothing_found(dtype, layout, scale, options):
    result = finish(*head_model(dtype=dtype, layout=layout, scale=scale), options)
    assert (result.width, result.height, result.boxes.shape, len(result.scores)) == (192, 100, (0, 4), 0)


@pytest.mark.usefixtures("each_path")
def test_a_shortlist_replaces_the_outputs():
    processor, slot = head_model()
    expected = finish(processor, slot)
    assert np.log(0.25 / 0.75) - 0.01 < slot.score_floor < np.log(0.25 / 0.75)
    logits = np.concatenate([level.reshape(-1, 12) for level in head_logits(processor.plan, slot)])
    positions = np.random.default_rng(0).permutation(np.flatnonzero(logits[:, 4] > slot.score_floor - 1))
    slot.shortlist = Shortlist(positions.astype(np.int32), logits[positions])
    for buffer in slot.outputs.values():
        buffer.memory.fill(0)
    assert_same(expected, finish(processor, slot))
    slot.shortlist = Shortlist(positions[:0], logits[:0])
    assert len(finish(processor, slot).boxes) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -60000])
@pytest.mark.parametrize("field", [0, 2, 4, 6])
@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.usefixtures("each_path")
def test_values_that_are_not_finite_never_reach_a_result(value, field, multi_label):
    processor, slot = head_model(dtype="float16", layout="chw16")
    tensor = slot.outputs["s8"].read()
    tensor[:, field] = value
    store(slot.outputs["s8"], tensor)
    rows = box_rows(finish(processor, slot, Options(multi_label=multi_label)))
    assert len(rows) > 5
    assert np.isfinite(rows).all()


@pytest.mark.parametrize("decoding", ["yolo_rows", "yolo_columns"])
@pytest.mark.parametrize("options", [Options(), Options(conf=0.1, multi_label=True)])
def test_decoded_tables(decoding, options):
    processor, slot = head_model()
    rows = plain_rows(processor.plan, slot)
    expected = plain_detections(rows, options)
    rows = np.vstack([rows, [np.nan, 9, 9, 9, *[1] * 8], [9, 9, np.inf, 9, *[1] * 8], [9, 9, 9, 9, 1, *[np.inf] * 7]])
    table = rows if decoding == "yolo_rows" else np.hstack([rows[:, :4], rows[:, 5:] * rows[:, 4:5]]).T
    processor = Processor(artifact(IMAGE, [spec("out", 1, *table.shape)], decoding, class_count=7))
    slot = slot_for(processor.plan)
    store(slot.outputs["out"], table[None])
    result = finish(processor, slot, options)
    slot.outputs["out"].memory.fill(0)
    assert_same(expected, result)


@pytest.mark.parametrize(
    ("decoding", "values"),
    [("logits", np.log([0.1, 0.6, np.nan, 0.3]) + 100), ("probabilities", np.array([0.1, 0.6, np.inf, 0.3]))],
)
@pytest.mark.parametrize("output", [spec("out", 1, 4), spec("out", 1, 4, 1, 1, dtype="float16", layout="chw16")])
def test_classes(decoding, values, output):
    processor = Processor(artifact(ImageInput(height=8, width=8, fit="crop", resize=9), [output], decoding))
    slot = slot_for(processor.plan)
    store(slot.outputs["out"], values.reshape(output.shape))
    assert finish(processor, slot, Options(top_k=9)).class_ids.tolist() == [1, 3, 0]
    assert finish(processor, slot, Options(classes=(0, 3))).class_ids.tolist() == [3, 0]
    result = finish(processor, slot, Options(top_k=2))
    slot.outputs["out"].memory.fill(0)
    assert (result.width, result.height) == (192, 100)
    assert result.scores == pytest.approx([0.6, 0.3], abs=0.02)


def test_a_tail_reads_device_outputs_and_the_image(tmp_path):
    save_graph(
        tmp_path / TAIL_GRAPH_FILE,
        """tail (float[1,3,8,8] images, float[1,3,1,1] cut) => (float[1,3,1,1] out)
        { mean = GlobalAveragePool(images) out = Mul(mean, cut) }""",
    )
    model = artifact(
        ImageInput(height=8, width=8, fit="crop", resize=8),
        [spec("cut", 1, 3, 1, 1, dtype="int8", layout="chw32", scale=0.25)],
        "probabilities",
        folder=tmp_path,
        inputs=[spec("images", 1, 3, 8, 8, dtype="float16", layout="dla_hwc4")],
        tail_inputs=("cut", "images"),
        results=[spec("out", 1, 3, 1, 1)],
    )
    slot = slot_for(model.plan, uncached=True)
    store(slot.outputs["cut"], np.reshape([0.5, 1, 0.25], (1, 3, 1, 1)))
    result = finish(Processor(model), slot, frame=RawFrame(bytes([255, 51, 0]) * 100, 10, 10, "rgb"))
    assert result.class_ids.tolist() == [0, 1, 2]
    assert result.scores == pytest.approx([0.5, 0.2, 0], abs=1e-5)


@pytest.fixture
def raw_model(tmp_path):
    save_graph(tmp_path / DEVICE_GRAPH_FILE, "device (float[2,3] x) => (float[2,3] cut) { cut = Neg(x) }")
    save_graph(
        tmp_path / TAIL_GRAPH_FILE,
        "tail (float[2,3] cut, int64[1] row) => (float[1,3] out) { out = Gather(cut, row) }",
    )
    return artifact(
        None,
        [spec("cut", 2, 3)],
        "raw",
        folder=tmp_path,
        model_inputs=[spec("x", 2, 3), spec("row", 1, dtype="int64")],
        inputs=[spec("x", 2, 3)],
        tail_inputs=("cut", "row"),
        results=[spec("out", 1, 3)],
    )


def test_raw_tensors(raw_model):
    processor, x = Processor(raw_model), np.arange(6, dtype=np.float32).reshape(2, 3)
    with CpuEngine(raw_model) as engine:
        result = processor.run(engine, Tensors({"x": x, "row": np.array([1])}), Options())
        sample = processor.run(engine, sample_payload(raw_model.plan), Options())
        with pytest.raises(InputError, match="rejects these values"):
            processor.run(engine, Tensors({"x": x, "row": np.array([7])}), Options())
    assert result.arrays["out"].tolist() == [[-3, -4, -5]]
    assert sample.arrays["out"].tolist() == [[-1, -1, -1]]


@pytest.mark.parametrize(
    ("payload", "words"),
    [
        (Tensors({"x": np.ones((2, 3), "f4")}), r"has 'x'. Send 'x' as float32 \[2, 3\] and 'row' as int64 \[1\]"),
        (Tensors({"x": np.ones((3, 2), "f4"), "row": np.ones(1, "i8")}), r"'x' is float32 \[3, 2\]"),
        (Tensors({"x": np.ones((2, 3), "f4"), "row": np.ones(1, "i4")}), "'row' is int32"),
        (EncodedImage(b"\xff\xd8"), "takes tensors"),
    ],
)
def test_wrong_tensors_are_refused(raw_model, payload, words):
    with pytest.raises(InputError, match=words) as caught:
        Processor(raw_model).prepare(payload)
    assert caught.value.code == "bad_tensor"


@pytest.mark.parametrize(
    ("payload", "words", "code"),
    [
        (RawFrame(bytes(47), 4, 4, "bgr"), "has 48 bytes, but 47", "bad_frame"),
        (RawFrame(bytes(48), 4, 4, "nv12"), "has 24 bytes, but 48", "bad_frame"),
        (RawFrame(bytes(18), 3, 4, "nv12"), "even sides", "bad_frame"),
        (RawFrame(bytes(12), -2, -2, "rgb"), "cannot be -2x-2", "bad_frame"),
        (Tensors({}), "has no input. Send 'images'", "bad_tensor"),
    ],
)
def test_wrong_frames_are_refused(payload, words, code):
    with pytest.raises(InputError, match=words) as caught:
        head_model()[0].prepare(payload)
    assert caught.value.code == code


def test_a_slot_may_take_bytes_whatever_the_plan_says():
    processor, slot = head_model()
    slot.inputs["images"] = TensorBuffer.allocate(spec("images", 1, 3, 64, 96, dtype="uint8", layout="hwc"))
    finish(processor, slot, frame=RawFrame(bytes([1, 2, 3]) * 96 * 62, 96, 62, "bgr"))
    border = bytes([114]) * 96 * 3
    assert slot.inputs["images"].memory.tobytes() == border + bytes([3, 2, 1]) * 96 * 62 + border


def test_only_the_fitted_image_is_kept():
    processor, _ = head_model()
    pixels = processor.prepare(sample_payload(processor.plan)).pixels
    assert pixels.shape == (64, 85, 3)
    assert pixels.base is None


def test_threads_share_a_pipeline_and_its_scratch_buffers():
    image = ImageInput(height=448, width=448, fit="letterbox")
    inputs = [spec("images", 1, 3, 448, 448)]
    processor = Processor(artifact(image, [spec("out", 1, 1, 6)], "yolo_rows", inputs=inputs))

    def loaded_values(level):
        slot = slot_for(processor.plan)
        slot.inputs["images"].uncached = True
        processor.load(processor.prepare(RawFrame(bytes([level]) * 300 * 300 * 3, 300, 300, "rgb")), slot, Options())
        values = slot.inputs["images"].read() * 255
        return round(values.min()), round(values.max())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(loaded_values, range(40))) == [(level, level) for level in range(40)]


def test_the_matcher_pairs_each_box_once_and_within_the_tolerances():
    box = [10, 10, 20, 20, 0.5, 1]
    others = [[10, 10, 21.5, 20, 0.5, 1], [10, 10, 20, 20, 0.52, 1], [10, 10, 20, 20, 0.5, 2]]
    assert match_boxes([box, box], [[10.9, 10, 20, 20, 0.505, 1], *others]) == Agreement(2, 4, 1)
