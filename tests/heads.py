"""Detectors in the forms that exporters write, whose weights are set so that the right answer is known.

Each finds the one red square of its picture. The answer is worked out here from each family's published formula.
"""

import math
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from engines.core.payloads import RawFrame
from tests.graphs import Graph

HEIGHT, WIDTH = 64, 96
ANCHORS = ((12, 14, 20, 9, 7, 22), (30, 41, 44, 25, 50, 50))
ANCHORED = ("yolov5", "darknet", "yolov5_face")
FAMILIES = (*ANCHORED, "distributions", "distances", "yolox")
BARE_ENDINGS = ("convolutions", "by_anchor", "joined")
TABLE_ENDINGS = ("table", "pair", "levels", "class_number", "top_k", "nms", "nms_plugin")
INPUTS = ("plain", "bytes", "normalised", "uint8", "nhwc", "nhwc_uint8", "batch")
BINS, POINTS, PROTOTYPES = 4, 3, 4
LOGIT = 1.5  # of what is found. Pixels of another scale or order would move it


@dataclass(frozen=True)
class Form:
    family: str
    ending: str = "table"  # or "undecoded" for YOLOX
    takes: str = "plain"
    classes: int = 3
    strides: tuple[int, ...] = (8, 16)
    corners: bool = False
    unit: bool = False
    transposed: bool = False
    extras: str | None = None  # "masks", "keypoints" or "angle"
    names: bool = False
    one_layer: bool = False  # gives all of a level's fields
    classes_idle_high: bool = True  # as they do after training beside an objectness
    seed: int = 0

    @property
    def objectness(self):
        return self.family in (*ANCHORED, "yolox")

    @property
    def settings(self):
        """What only the user can know."""
        return {"anchors": ANCHORS} if self.ending in BARE_ENDINGS else {}

    @property
    def output(self):
        """The answer to a question about it."""
        if self.ending in BARE_ENDINGS or self.ending == "undecoded":
            return self.family
        numbered = "corners" if self.corners else "centres"
        return numbered if self.ending == "class_number" else "yolov5" if self.objectness else "yolov8"


def random_form(seed):
    random = np.random.default_rng(seed)

    def one_of(*options):
        return options[random.integers(len(options))]

    family = one_of(*FAMILIES)
    own = BARE_ENDINGS if family in ANCHORED else ("undecoded",) * 2 if family == "yolox" else ()
    ending = one_of(*own, "table", *(("table",) if family == "yolov5_face" else TABLE_ENDINGS))
    if (family, ending) == ("darknet", "by_anchor"):  # only YOLOv5 and its forks export that
        ending = "convolutions"
    decoded, takes = ending in TABLE_ENDINGS, one_of("plain", *INPUTS)
    strides = one_of((8, 16), (16, 32), (16, 8))
    if ending in BARE_ENDINGS:
        strides = (16, 32) if family == "darknet" else tuple(sorted(strides))  # as YOLOv3-tiny and its heirs have
    return Form(
        family,
        ending,
        "plain" if takes == "batch" and ending.startswith("nms") else takes,
        1 if family == "yolov5_face" else one_of(1, 2, 3, 11, 80),
        strides,
        corners=decoded and (ending.startswith("nms") or one_of(False, True)),
        unit=decoded and one_of(False, False, True),
        transposed=ending in ("table", "pair", "undecoded") and one_of(False, True),
        extras=one_of(None, "masks", "keypoints", "angle") if ending == "table" and family != "yolov5_face" else None,
        names=one_of(False, True),
        one_layer=family in ANCHORED or one_of(False, False, True),
        classes_idle_high=one_of(True, True, False),
        seed=seed,
    )


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


class Detector:
    """`frame` is its picture, `row` what it must find there, and `keypoints` and `mask` the rest of that."""

    def __init__(self, form, path):
        self.form, self._graph = form, Graph(form.seed)
        random, stride = self._graph.random, min(form.strides)
        self._anchors = 3 if form.family in ANCHORED else 1
        self._batch = 2 if form.takes == "batch" else 1
        self._cell = np.array([random.integers(2, 4) * 16 // stride, 32 // stride])
        self._anchor, self._class = random.integers(self._anchors), random.integers(form.classes)
        sizes = {"distributions": 4 * BINS}.get(form.family, 4)
        self._box = random.uniform(0.6, 1.2, sizes) if form.family == "distances" else random.uniform(-0.4, 0.6, sizes)
        self._points = random.uniform(-0.5, 0.5, (POINTS, 3))

        pixels = np.full((HEIGHT, WIDTH, 3), 114, np.uint8)
        (left, top), (right, bottom) = self._cell * stride, (self._cell + 1) * stride
        pixels[top:bottom, left:right] = 255, 0, 0
        self.frame = RawFrame(pixels.repeat(2, 0).repeat(2, 1).tobytes(), 2 * WIDTH, 2 * HEIGHT, "rgb")
        score = _sigmoid(LOGIT) * (_sigmoid(3) if form.objectness else 1)
        self.row = [*np.clip(2 * self._true_box(stride), 0, [2 * WIDTH, 2 * HEIGHT] * 2), score, self._class]
        places = 2 * (2 * self._points[:, :2] + self._cell) * stride
        self.keypoints = np.column_stack([places, _sigmoid(self._points[:, 2])])
        x, y = np.meshgrid(np.arange(2 * WIDTH), np.arange(2 * HEIGHT))
        inside = (x >= self.row[0]) & (x < self.row[2]) & (y >= self.row[1]) & (y < self.row[3])
        self.mask = inside & (pixels[..., 0] == 255).repeat(2, 0).repeat(2, 1)

        self._x = self._input()
        metadata = {"names": str([f"thing {number}" for number in range(form.classes)])} if form.names else None
        self.path = self._graph.save(path, self._outputs(), metadata)

    def _true_box(self, stride):
        family, values, anchor = self.form.family, self._box, np.reshape(ANCHORS[0], (3, 2))[self._anchor]
        if family in ("distributions", "distances"):
            if family == "distributions":
                weights = np.exp(values.reshape(4, BINS))
                values = weights @ np.arange(BINS) / weights.sum(1)
            return np.concatenate([self._cell + 0.5 - values[:2], self._cell + 0.5 + values[2:]]) * stride
        if family == "yolox":
            centre, size = values[:2] + self._cell, np.exp(values[2:]) * stride
        elif family == "darknet":
            centre, size = _sigmoid(values[:2]) + self._cell, np.exp(values[2:]) * anchor
        else:
            centre, size = 2 * _sigmoid(values[:2]) - 0.5 + self._cell, (2 * _sigmoid(values[2:])) ** 2 * anchor
        return np.concatenate([centre * stride - size / 2, centre * stride + size / 2])

    def _input(self):
        """Leaves in `_redness` the weights that give 1 for red and 0 for grey."""
        graph, takes = self._graph, self.form.takes
        self._redness = np.array([1.0, 0, -1])
        shape = [self._batch, HEIGHT, WIDTH, 3] if "nhwc" in takes else [self._batch, 3, HEIGHT, WIDTH]
        x = graph.input("images", shape, np.uint8 if "uint8" in takes else np.float32)
        if "uint8" in takes:
            x = graph.add("Cast", x, to=1)
        if "uint8" in takes or takes == "bytes":
            x = graph.add("Div", x, 255.0)
        elif takes == "normalised":
            x = graph.add("Div", graph.add("Sub", x, np.full((1, 3, 1, 1), 0.5)), 0.25)
            self._redness /= 4
        elif self.form.ending == "undecoded":
            self._redness /= 255
        if self.form.ending == "undecoded":
            self._redness = self._redness[::-1]
        return graph.add("Transpose", x, perm=[0, 3, 1, 2]) if "nhwc" in takes else x

    def _conv(self, stride, bias, gain):
        weight = np.multiply.outer(gain, self._redness)[..., None, None] * np.ones((stride, stride)) / stride**2
        return self._graph.add("Conv", self._x, weight, bias, kernel_shape=[stride] * 2, strides=[stride] * 2)

    def _fields(self, finds):
        """The bias, and the gain for redness, of each field of one anchor."""
        form, own = self.form, np.arange(self.form.classes) == self._class
        found = (-12.0, (12 + LOGIT) * finds)
        fields = {"boxes": (self._box, 0)}
        if form.objectness:
            fields["objectness"] = np.array([found[0]]), found[1]
            found = (3.0, 0) if form.classes_idle_high else (-12.0, 15.0 * finds)
        if form.family == "yolov5_face":
            fields["landmarks"] = np.linspace(-1, 1.5, 10), 0
        fields["scores"] = np.where(own, found[0], -12.0), own * found[1]
        extras = {"masks": [0, 3.0, 0, 0], "keypoints": self._points.ravel(), "angle": [0.3]}
        if form.extras:
            fields["extras"] = np.array(extras[form.extras]), 0
        return {name: (bias, np.broadcast_to(gain, bias.shape)) for name, (bias, gain) in fields.items()}

    def _level(self, stride):
        """Its convolution if it has only one, the same as N x anchors x H x W x values, and each field like that."""
        graph, is_finest = self._graph, stride == min(self.form.strides)
        anchors = [self._fields(is_finest and anchor == self._anchor) for anchor in range(self._anchors)]

        def layer(names):
            bias, gain = (np.concatenate([each[name][part] for each in anchors for name in names]) for part in (0, 1))
            x = self._conv(stride, bias, gain)
            shape = [self._batch, self._anchors, -1, HEIGHT // stride, WIDTH // stride]
            return x, graph.add("Transpose", graph.add("Reshape", x, shape), perm=[0, 1, 3, 4, 2])

        if not self.form.one_layer:
            return None, None, {name: layer([name])[1] for name in anchors[0]}
        x, by_anchor = layer(list(anchors[0]))
        sizes = [len(bias) for bias, _ in anchors[0].values()]
        return (
            x,
            by_anchor,
            dict(zip(anchors[0], graph.add("Split", by_anchor, sizes, axis=4, outputs=len(sizes)), strict=True)),
        )

    def _decoded(self, fields, stride):
        graph, form = self._graph, self.form
        add, cells = graph.add, np.stack(np.meshgrid(np.arange(WIDTH // stride), np.arange(HEIGHT // stride)), -1) * 1.0
        unit = np.array([WIDTH, HEIGHT] if form.unit else [1.0, 1.0], float)
        boxes, anchors = fields["boxes"], np.reshape(ANCHORS[stride != min(form.strides)], (3, 1, 1, 2)) * 1.0
        if form.family == "distributions":
            bins = add("Softmax", add("Reshape", boxes, [self._batch, 1, *cells.shape[:2], 4, BINS]), axis=-1)
            boxes = add("MatMul", bins, np.arange(BINS) * 1.0)
        first, second = add("Split", boxes, [2, 2], axis=4, outputs=2)
        if form.family in ("distributions", "distances"):
            centre = add("Add", add("Mul", add("Sub", second, first), 0.5), cells + 0.5)
            size = add("Mul", add("Add", first, second), float(stride))
        elif form.family == "yolox":
            centre, size = add("Add", first, cells), add("Mul", add("Exp", second), float(stride))
        elif form.family == "darknet":
            centre, size = add("Add", add("Sigmoid", first), cells), add("Mul", add("Exp", second), anchors)
        else:
            centre = add("Add", add("Mul", add("Sigmoid", first), 2.0), cells - 0.5)
            size = add("Mul", add("Pow", add("Mul", add("Sigmoid", second), 2.0), 2.0), anchors)
        parts = [add("Mul", centre, stride / unit), add("Div", size, unit)]
        if form.corners:
            parts = [add(op, parts[0], add("Mul", parts[1], 0.5)) for op in ("Sub", "Add")]
        parts = [fields["boxes"]] if form.ending == "undecoded" else parts
        for name, x in list(fields.items())[1:]:
            if name in ("objectness", "scores"):
                parts.append(add("Sigmoid", x))
            elif name == "extras" and form.extras == "keypoints":
                pieces = add("Split", x, [2, 1] * POINTS, axis=4, outputs=2 * POINTS)
                for place, score in zip(pieces[::2], pieces[1::2], strict=True):
                    parts += [
                        add("Mul", add("Add", add("Mul", place, 2.0), cells), stride / unit),
                        add("Sigmoid", score),
                    ]
            elif name == "extras" and form.extras == "angle":
                parts.append(add("Mul", add("Sub", add("Sigmoid", x), 0.25), math.pi))
            else:
                parts.append(x)
        return add("Concat", *parts, axis=4)

    def _rows(self, x, stride):
        return self._graph.add("Reshape", x, [self._batch, self._anchors * HEIGHT * WIDTH // stride**2, -1])

    def _outputs(self):
        add, form = self._graph.add, self.form
        levels = {stride: self._level(stride) for stride in form.strides}
        if form.ending in ("convolutions", "by_anchor"):
            return [level[form.ending == "by_anchor"] for level in levels.values()]
        if form.ending == "joined":
            rows = [self._rows(level[1], stride) for stride, level in levels.items()]
            return [
                add("Sigmoid", add("Concat", *rows, axis=1))
                if form.family == "yolov5"
                else add("Concat", *rows, axis=1)
            ]
        rows = [self._rows(self._decoded(level[2], stride), stride) for stride, level in levels.items()]
        if form.ending == "levels":
            return rows
        table = add("Concat", *rows, axis=1)
        outputs = [table] if form.ending in ("table", "undecoded") else self._selected(table)
        outputs = [add("Transpose", x, perm=[0, 2, 1]) if form.transposed else x for x in outputs]
        if form.extras == "masks":
            outputs.append(self._conv(1, np.array([9, -0.5, 9, 9]), np.array([0, 1.0, 0, 0])))
        return outputs

    def _selected(self, table):
        add, form = self._graph.add, self.form
        boxes, *scores = add(
            "Split", table, [4, *[1] * form.objectness, form.classes], axis=2, outputs=2 + form.objectness
        )
        scores = add("Mul", *scores) if form.objectness else scores[0]
        if form.ending == "pair":
            return [scores, boxes]
        if form.ending == "nms_plugin":
            names = add("EfficientNMS_TRT", boxes, scores, outputs=4, domain="TRT")
            kinds = (TensorProto.INT32, [1, 1]), (1, [1, 9, 4]), (1, [1, 9]), (TensorProto.INT32, [1, 9])
            for name, kind in zip(names, kinds, strict=True):
                self._graph.declared[name] = helper.make_tensor_value_info(name, *kind)
            return names
        best = add("ReduceMax", scores, axes=[2])
        rows = add("Concat", boxes, best, add("Cast", add("ArgMax", scores, axis=2), to=1), axis=2)
        if form.ending == "top_k":
            return [
                add(
                    "GatherElements", rows, add("Tile", add("TopK", best, [9], axis=1, outputs=2)[1], [1, 1, 6]), axis=1
                )
            ]
        if form.ending == "nms":
            kept = add("NonMaxSuppression", boxes, add("Transpose", best, perm=[0, 2, 1]), [9], [0.5], [0.3])
            return [add("Gather", add("Reshape", rows, [-1, 6]), add("Gather", kept, np.int64(2), axis=1))]
        return [rows]
