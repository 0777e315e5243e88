"""The compiled kernels against the NumPy code, on seeded random cases."""

import itertools
import json
from dataclasses import replace
from unittest.mock import patch

import cv2
import numpy as np
import orjson
import pytest

from engines.core.engine import Shortlist
from engines.core.payloads import Options, RawFrame
from engines.core.plan import GridHead, GridLevel, ImageInput, TensorSpec, YoloHead, YoloLevel
from engines.core.tensors import TensorBuffer, row_bytes, size_bytes
from engines.images import kernels, scaling
from engines.images.compiled import CompiledWriter
from engines.images.fitting import FittedImage, Projection, fit_payload
from engines.images.inputs import InputWriter
from engines.tasks.processor import Processor
from engines.tasks.registry import TASKS
from engines.tasks.yolo.compiled_boxes import CompiledReply, detections_of
from engines.tasks.yolo.compiled_head import CompiledHead, Search
from engines.tasks.yolo.head_reader import HeadReader
from tests.boxes import box_rows, match_boxes
from tests.engines.images.samples import artifact, slot_for, store
from tests.numpy_processor import numpy_processor

HEAD_LAYOUTS = [("float16", "chw16"), ("float32", "linear"), ("float16", "dla_linear"), ("float16", "chw32")]


def input_of(height, width, scale=None, **settings):
    image = ImageInput(height=height, width=width, fit="letterbox", **settings)
    dtype, shape = "int8" if scale else "float16", (1, image.channels, height, width)
    return image, TensorSpec(name="images", shape=shape, dtype=dtype, layout="dla_hwc4", scale=scale)


def random_head(random, dtype="float16", layout="chw16", classes=3):
    height, width = random.integers(1, 60, 2).tolist()
    levels, outputs = [], []
    for stride in (8, 16, 32)[: random.integers(1, 4)]:
        anchors = random.uniform(1, 3, (random.integers(1, 5), 2)) * stride
        shape = (1, len(anchors) * (5 + classes), -(-height // stride), -(-width // stride))
        levels.append(YoloLevel(tensor=f"s{stride}", stride=stride, anchors=anchors))
        outputs.append(TensorSpec(name=f"s{stride}", shape=shape, dtype=dtype, layout=layout))
    image = ImageInput(height=height, width=width, fit="letterbox")
    return artifact(image, outputs, "yolo_head", head=YoloHead(levels=levels), class_count=classes)


@pytest.mark.parametrize("seed", range(4))
def test_inputs_have_the_same_bits_and_padding_is_left_alone(library, seed):
    random = np.random.default_rng(seed)
    for case in range(30):
        height, width = random.integers(1, 70, 2).tolist() if case > 1 else (1, 1)
        settings = {"mean": tuple(random.random(3)), "std": tuple(random.uniform(0.2, 1, 3))} if case % 3 == 0 else {}
        image, spec = input_of(height, width, random.uniform(0.005, 0.03) if case % 2 else None, **settings)
        rows, columns = random.integers(1, (height + 1, width + 1)).tolist() if case % 5 else (1, 1)
        top, left = random.integers(0, (height - rows + 1, width - columns + 1)).tolist()
        pixels = random.integers(0, 256, (rows, columns, 3), dtype=np.uint8)
        fitted = FittedImage(pixels[:, ::-1] if case % 7 == 0 else pixels, case % 4 > 1, top, left, columns, rows)
        pitch = row_bytes(spec, random.choice([1, 32, 64]).item())
        ours, expected = (TensorBuffer(spec, np.full(size_bytes(spec, pitch), 7, np.uint8), pitch, True) for _ in "ab")
        CompiledWriter.matching(library, image, spec).write(fitted, ours)
        InputWriter(image, spec).write(fitted, expected)
        np.testing.assert_array_equal(ours.memory, expected.memory)


def test_the_border_is_written_again_only_where_something_else_may_lie(library):
    image, spec = input_of(8, 8)
    other = input_of(8, 8, std=(0.5,) * 3)
    writer, buffer = CompiledWriter.matching(library, image, spec), TensorBuffer.allocate(spec)
    wide, tall = (FittedImage(np.full((rows, 8, 3), 9, np.uint8), False, 4 - rows // 2, 0, 8, rows) for rows in (2, 8))
    writer.write(wide, buffer)
    expected = buffer.memory.copy()
    for disturb in (
        lambda: writer.write(tall, buffer),
        lambda: buffer.write(np.ones(spec.shape)),
        lambda: InputWriter(image, spec).write(tall, buffer),
        lambda: CompiledWriter.matching(library, *other).write(wide, buffer),
    ):
        disturb()
        writer.write(wide, buffer)
        np.testing.assert_array_equal(buffer.memory, expected)
    buffer.memory[0] = 7
    writer.write(wide, buffer)
    assert buffer.memory[0] == 7


def test_the_gpus_bytes_are_the_same(library):
    random = np.random.default_rng(0)
    for case in range(60):
        height, width = random.integers(1, 70, 2).tolist()
        image = ImageInput(height=height, width=width, fit="letterbox")
        spec = TensorSpec(name="images", shape=(1, 3, height, width), dtype="uint8", layout="hwc")
        rows, columns = random.integers(1, (height + 1, width + 1)).tolist()
        top, left = random.integers(0, (height - rows + 1, width - columns + 1)).tolist()
        fitted = FittedImage(random.integers(0, 256, (rows, columns, 3), dtype=np.uint8), case % 2, top, left, 1, 1)
        ours, expected = (TensorBuffer(spec, np.full(size_bytes(spec) + 9, 7, np.uint8)) for _ in "ab")
        CompiledWriter.matching(library, image, spec).write(fitted, ours)
        InputWriter(image, spec).write(fitted, expected)
        np.testing.assert_array_equal(ours.memory, expected.memory)


def test_fp32_planes_are_the_same_to_the_last_bit_but_one(library):
    random = np.random.default_rng(0)
    for case in range(60):
        height, width = random.integers(1, 70, 2).tolist()
        image = ImageInput(height=height, width=width, fit="letterbox", std=(0.5 + case % 2 / 2,) * 3)
        spec = TensorSpec(name="images", shape=(1, 3, height, width), dtype="float32")
        rows, columns = random.integers(1, (height + 1, width + 1)).tolist()
        top, left = random.integers(0, (height - rows + 1, width - columns + 1)).tolist()
        pixels = random.integers(0, 256, (rows, columns, 3), dtype=np.uint8)
        fitted = FittedImage(pixels, case % 4 > 1, top, left, columns, rows)
        ours, expected = TensorBuffer.allocate(spec), TensorBuffer.allocate(spec)
        CompiledWriter.matching(library, image, spec).write(fitted, ours)
        InputWriter(image, spec).write(fitted, expected)
        np.testing.assert_array_max_ulp(ours.read(), expected.read(), 1)
    for settings in ({"mean": (0.5,) * 3}, {"std": (1, 1, 2)}):
        assert CompiledWriter.matching(library, image.model_copy(update=settings), spec) is None


@pytest.mark.parametrize("scale", [None, 1 / 127])
def test_grey_inputs_are_left_to_numpy(library, scale):
    assert CompiledWriter.matching(library, *input_of(4, 4, scale, channels=1)) is None


def fit_both_ways(frame, image):
    with patch.object(kernels, "library", lambda: None):
        expected = fit_payload(frame, image).pixels
    return fit_payload(frame, image).pixels, expected


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_crops_have_the_bits_of_pillow(library, interpolation):
    random = np.random.default_rng(list(interpolation.encode()))
    cases = [(*size, 32, 32, 37) for size in [(1, 1), (3001, 1), (2, 2999), (37, 37), (221, 221), (222, 223)]]
    cases += [(5, 5, 1, 1, 1), (9, 300, 1, 90, 1), (640, 360, 224, 224, 256)]
    cases += random.integers(1, (200, 200, 70, 70, 90), (100, 5)).tolist()
    cases += [(columns, rows, side, side, side + 9) for columns, rows, side in random.integers(1, 99, (50, 3)).tolist()]
    for case, (columns, rows, width, height, resize) in enumerate(cases):
        image = ImageInput(height=height, width=width, fit="crop", resize=resize, interpolation=interpolation)
        pixels = random.integers(0, 256, (rows, columns, 3), dtype=np.uint8)
        if case % 2:
            pixels = pixels // 128 * 255  # the filter overshoots
        ours, expected = fit_both_ways(RawFrame(memoryview(pixels.tobytes()), columns, rows, "rgb"), image)
        np.testing.assert_array_equal(ours, expected, str(cases[case]))


@pytest.mark.parametrize("step", range(1, 9))
def test_frames_that_shrink_by_a_whole_factor_equal_a_plain_bilinear_resize(library, step):
    random = np.random.default_rng(step)
    sizes = [(1, 1), (2, 2), (700, 2), (11000, 2), (2, 300), *random.integers(1, 50, (12, 2)).tolist()]
    for width, height in sizes:
        if step % 2:  # the sides of NV12 are even
            width, height = width + width % 2, height + height % 2
        image = ImageInput(height=height + 3, width=width, fit="letterbox")
        planes = random.integers(0, 256, (step * height * 3 // 2, step * width), dtype=np.uint8)
        rgb = cv2.cvtColor(planes, cv2.COLOR_YUV2RGB_NV12)
        for data, pixel_format in ((planes, "nv12"), (rgb, "rgb")):
            for pixels in fit_both_ways(RawFrame(data.tobytes(), step * width, step * height, pixel_format), image):
                np.testing.assert_array_equal(pixels, cv2.resize(rgb, (width, height)))


def test_pictures_that_do_not_fit_never_reach_c(library):
    pixels = np.zeros((12, 12, 3), np.uint8)
    for box in [(-1, 0, 4, 4), (0, 0, 13, 4), (0, 0, 4, 13), (0, 4, 4, 4), (0, 0, np.nan, 4)]:
        with pytest.raises(ValueError, match="cannot be scaled"):
            scaling.antialias(pixels, box, (4, 4), "bicubic")
    assert scaling.antialias(pixels, (0, 0, 12, 12), (3, 3), "bicubic") is not None
    assert scaling.antialias(pixels, (0, 0, 12, 12), (2, 2), "bicubic") is None
    for unpacked in (pixels[:, ::-1], pixels[..., :2], pixels.view(np.int8)):
        assert scaling.antialias(unpacked, (0, 0, 12, 12), (4, 4), "bicubic") is None
    planes = np.zeros((9, 6), np.uint8)
    for wrong, step in [(planes[:8], 3), (planes[:, :4], 3), (np.zeros((9, 5), np.uint8), 3), (planes, 0), (planes, 7)]:
        with pytest.raises(ValueError, match="no NV12 frame"):
            scaling.sample_nv12(wrong, step)


def plain_reply(result, labels):
    fields = {"image": {"width": result.width, "height": result.height}, **TASKS["detect"].reply(result, labels)}
    return orjson.dumps(fields, option=orjson.OPT_SERIALIZE_NUMPY)


def assert_replies_with(result, processor, prepared, slot, options):
    labels = [f"class {number}" for number in range(processor.plan.class_count)]
    assert json.loads(processor.replier(labels)(prepared, slot, options)) == json.loads(plain_reply(result, labels))


def test_replies_have_the_text_of_orjson(library):
    random, labels = np.random.default_rng(0), ["", 'a "b"\\\0\n', "größe %d" * 40]
    table = np.column_stack([10 ** random.uniform(-3, 6, (3000, 4)), random.uniform(0.001, 1, 3000), [0, 1, 2] * 1000])
    table[:2, :5] = [0, 0.005, 0.125, 1e6, 1], [0.1, 99.995, 100, 10.5, 0.25]
    table = table.astype(np.float32)

    def both(count):
        ours = CompiledReply(library, labels).write(table.tobytes(), count, 640, 480)
        return ours, plain_reply(detections_of(table, count, 640, 480), labels)

    for count in (0, 1, 3000):
        ours, expected = both(count)
        assert ours == expected
    table[:, 4] = [1e-45, *10 ** random.uniform(-45, -3, 2999)]  # which orjson writes with an exponent
    assert [np.float32(each["score"]) for each in json.loads(both(3000)[0])["detections"]] == list(table[:, 4])


def test_a_reply_owes_nothing_to_the_last(library):
    random = np.random.default_rng(0)
    model = random_head(random)
    processor, slot = Processor(model), slot_for(model.plan)
    reply, replies = processor.replier("abc"), set()
    picked = Shortlist(np.arange(4, dtype=np.int32), np.zeros((4, 8), np.float16))
    for side, options, slot.shortlist in itertools.product((50, 31), (Options(), Options(max_det=1)), (None, picked)):
        prepared = processor.prepare(RawFrame(bytes(side * side * 3), side, side, "rgb"))
        picked.logits[:] = random.normal(1, 1, (4, 8))
        for buffer in slot.outputs.values():
            store(buffer, random.normal(0, 1, buffer.spec.shape))
        replies.add(written := reply(prepared, slot, options))
        assert written == plain_reply(processor.finish(prepared, slot, options), "abc")
    assert len(replies) == 8


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("dtype", "layout"), HEAD_LAYOUTS)
def test_detections_are_the_same(library, dtype, layout, seed):
    random, boxes = np.random.default_rng([seed, *layout.encode()]), 0
    few = random.integers(1, 4, 20).tolist()  # so that boxes of one class overlap
    for case, classes in enumerate([1, 200, *random.integers(1, 201, 10).tolist(), *few]):
        model = random_head(random, dtype, layout, classes)
        slot, rows = slot_for(model.plan, uncached=random.random() < 0.5), []
        for buffer in slot.outputs.values():
            logits = random.normal(-1, 2, buffer.spec.shape)
            odd = random.random(logits.shape) < 0.1 / (5 + classes)
            logits[odd] = random.choice([np.nan, np.inf, -np.inf, 0, 1e-6], odd.sum())
            store(buffer, logits)
            by_anchor = buffer.read().reshape(-1, 5 + classes, logits[0, 0].size)
            rows.append(by_anchor.transpose(0, 2, 1).reshape(-1, 5 + classes))
        if case % 3 == 2:
            rows = np.concatenate(rows)
            positions = np.flatnonzero(random.random(len(rows)) < 0.7).astype(np.int32)
            slot.shortlist = Shortlist(positions, rows[positions].astype(dtype))
        options = Options(
            conf=random.choice([0, 0.001, 0.25, 0.25, 0.8, 1]).item(),
            iou=random.choice([0, 0.45, 0.45, 0.7, 1]).item(),
            max_det=random.choice([1, 20, 300]).item(),
            classes=tuple(random.integers(-1, classes + 2, classes).tolist()) if random.random() < 0.3 else None,
            multi_label=random.random() < 0.5,
            max_candidates=random.choice([1, 10, 600, 600]).item(),
        )
        width, height = random.integers(1, 90, 2).tolist() if case else (1, 1)
        ours, reference = Processor(model), numpy_processor(model)
        prepared = ours.prepare(RawFrame(bytes(width * height * 3), width, height, "rgb"))
        result, expected = (processor.finish(prepared, slot, options) for processor in (ours, reference))
        assert len(result.scores) == len(expected.scores)
        assert match_boxes(expected, result, pixels=0.002, score=1e-6).matched == len(expected.scores)
        assert (np.diff(result.scores) <= 0).all()
        assert (result.width, result.height, result.class_ids.dtype) == (width, height, expected.class_ids.dtype)
        assert_replies_with(result, ours, prepared, slot, options)
        boxes += len(result.scores)
    assert boxes > 0


def random_grid(random, dtype, layout):
    classes, bins = int(random.choice([1, 2, 16, 17, 80])), int(random.choice([0, 1, 5, 16]))
    height, width = 32 * random.integers(1, 8, 2)
    depths = {"boxes": 4 * max(bins, 1), "scores": classes} | ({"objectness": 1} if random.random() < 0.4 else {})
    levels = [GridLevel(stride=stride, **{role: f"{role}{stride}" for role in depths}) for stride in (16, 4, 32)]
    outputs = [
        TensorSpec(
            name=f"{role}{stride}", shape=(1, depth, height // stride, width // stride), dtype=dtype, layout=layout
        )
        for stride in (4, 16, 32)
        for role, depth in depths.items()
    ]
    grid = GridHead(levels=levels, formula="distances" if bins else "offsets", bins=range(bins * (bins > 1)))
    image = ImageInput(height=height, width=width, fit=random.choice(["letterbox", "stretch"]))
    return artifact(image, outputs, "grid_head", grid=grid, class_count=classes, nms=bool(random.random() < 0.7))


@pytest.mark.parametrize(("dtype", "layout"), HEAD_LAYOUTS)
def test_anchor_free_detections_are_the_same(library, dtype, layout):
    random, boxes = np.random.default_rng(list(layout.encode())), 0
    for _ in range(25):
        model = random_grid(random, dtype, layout)
        slot = slot_for(model.plan, uncached=random.random() < 0.5)
        for name, buffer in slot.outputs.items():
            shape = buffer.spec.shape
            logits = (
                random.uniform(0.2, 2, shape) if "boxes" in name else random.normal(random.choice([-6, -3]), 2, shape)
            )
            odd = random.random(shape) < 0.02 / shape[1]
            logits[odd] = random.choice([np.nan, np.inf], odd.sum())
            store(buffer, logits)
        options = Options(conf=random.choice([0, 0.01, 0.25, 0.7]), max_det=30_000, max_candidates=10**7, iou=0.6)
        options = replace(options, classes=(0, 1)) if options.conf < 0.1 else options
        prepared = Processor(model).prepare(RawFrame(bytes(50 * 70 * 3), 50, 70, "rgb"))
        ours, expected = (each.finish(prepared, slot, options) for each in (Processor(model), numpy_processor(model)))
        # Equal scores may come in another order, and a box at the very threshold may fall either way.
        assert abs(len(ours.scores) - len(expected.scores)) <= len(expected.scores) // 500
        best = box_rows(expected)[:60]
        assert match_boxes(best, ours, pixels=0.002, score=1e-6).matched == len(best)
        assert_replies_with(ours, Processor(model), prepared, slot, options)
        boxes += len(best)
    assert boxes > 500


def test_a_pipeline_calls_the_kernels_unless_told_not_to(library, monkeypatch):
    model, calls = random_head(np.random.default_rng(0)), []
    slot = slot_for(model.plan)
    slot.inputs["images"] = TensorBuffer.allocate(input_of(model.plan.image.height, model.plan.image.width)[1])
    for compiled in (False, True):
        processor = Processor(model) if compiled else numpy_processor(model)
        prepared = processor.prepare(RawFrame(bytes(3), 1, 1, "rgb"))
        processor.load(prepared, slot, Options())
        with monkeypatch.context() as patch:
            patch.setattr(CompiledWriter, "write", lambda *_: calls.append("in"))
            patch.setattr(Search, "boxes", lambda *_: (calls.append("out") or b"", 0))
            processor.load(prepared, slot, Options())
            processor.finish(prepared, slot, Options())
            patch.setattr(CompiledReply, "write", lambda *_: calls.append("json"))
            processor.replier("abc")(prepared, slot, Options())
        assert calls == ["in", "out", "out", "json", "out"] * compiled


def test_inputs_that_do_not_fit_never_reach_c(library):
    image, spec = input_of(4, 8)
    writer, buffer = CompiledWriter.matching(library, image, spec), TensorBuffer.allocate(spec)
    fitted = FittedImage(np.zeros((4, 8, 3), np.uint8), False, 0, 0, 8, 4)
    for wrong in ({"top": 1}, {"left": -1}, {"pixels": fitted.pixels[..., :2]}, {"pixels": np.zeros((4, 9, 3), "u1")}):
        with pytest.raises(ValueError, match="cannot be written"):
            writer.write(replace(fitted, **wrong), buffer)
    for wrong in (replace(buffer, row_pitch=32), replace(buffer, memory=np.zeros(257, np.uint8)[1:])):
        with pytest.raises(ValueError, match="too few or misaligned"):
            writer.write(fitted, wrong)
    assert not buffer.memory.any()


def test_heads_that_do_not_fit_never_reach_c(library):
    plan = random_head(np.random.default_rng(0)).plan
    reader = HeadReader(plan.head, 3, {spec.name: spec.shape for spec in plan.outputs})
    head = CompiledHead(library, plan.head, 3, reader)
    _, channels, height, width = plan.outputs[0].shape
    for shape, shortlist, words in [
        ((1, channels - 1, height, width), None, "does not hold"),
        ((1, channels, height + 1, width), None, "The outputs have"),
        (None, Shortlist(np.array([0, 1]), np.zeros((1, 8), "f4")), "cannot have"),
        (None, Shortlist(np.array([0]), np.zeros((1, 8), "f8")), "cannot have"),
        (None, Shortlist(np.array([-1]), np.zeros((1, 8), "f4")), "outside"),
        (None, Shortlist(np.array([reader.geometry.shape[1]]), np.zeros((1, 8), "f4")), "outside"),
    ]:
        slot = slot_for(plan)
        if shape:
            slot.outputs["s8"] = TensorBuffer.allocate(plan.outputs[0].model_copy(update={"shape": shape}))
        with pytest.raises(ValueError, match=words):
            head.bind(slot.outputs, shortlist).boxes(head.query((1, 1), Projection(1, 1, 0, 0), Options()))


def test_a_library_that_is_missing_stale_or_broken_is_explained_and_not_used(tmp_path, monkeypatch):
    monkeypatch.delenv("ABREAST_KERNELS", raising=False)
    monkeypatch.setattr(kernels, "SOURCES", tmp_path / "sources")
    monkeypatch.setattr(kernels, "_load", kernels._load.__wrapped__)
    kernels.SOURCES.mkdir()
    (kernels.SOURCES / "common.h").write_text("/* one version */")
    assert "were not built" in kernels.absence()
    kernels.library_path().write_bytes(b"no library")
    assert "do not load" in kernels.absence()
    (kernels.SOURCES / "common.h").write_text("/* the next */")
    assert "from another source" in kernels.absence()
    assert kernels.absence().endswith(kernels.REMEDY)
    assert kernels.library() is None
