"""Adds to a plan's graph the work that the GPU takes off the host, so that it needs no CUDA compiler.

Before the network, bytes become normalised floats. After a YOLO head, the rows with the highest objectness are picked.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from engines.core.plan import ImageInput, Plan, TensorSpec, YoloHead
from engines.core.tensors import Array
from engines.gpu.manifest import SCORE_COLUMN, Binding

SHORTLIST_ROWS = 512
# These keep their float input, since programs also send them tensors that no 8-bit image gives.
_FLOAT_TASKS = ("segment", "pose", "features")


@dataclass(frozen=True)
class WrappedGraph:
    model: onnx.ModelProto
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    shortlist: tuple[Binding, ...]


class _Editor:
    """Adds nodes under names of its own. The graph's tensors keep theirs, which the INT8 scales refer to."""

    def __init__(self, model: onnx.ModelProto, is_batched: bool) -> None:
        self.graph = model.graph
        self.opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
        self.is_batched = is_batched
        self._count = 0

    def name(self, hint: str) -> str:
        self._count += 1
        return f"abreast.gpu/{hint}_{self._count}"

    def node(self, op: str, *inputs: str | Array, outputs: tuple[str, ...] = (), **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        outputs = outputs or (self.name(f"{op}_output"),)
        self.graph.node.append(helper.make_node(op, names, outputs, self.name(op), **attributes))
        return outputs[0]

    def declare(self, name: str, dtype: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
        sides = (None, *shape[1:]) if self.is_batched else shape
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), sides)

    def _constant(self, value: Array) -> str:
        self.graph.initializer.append(numpy_helper.from_array(value, self.name("constant")))
        return str(self.graph.initializer[-1].name)


def wrap_graph(model: onnx.ModelProto, plan: Plan, *, is_batched: bool = False) -> WrappedGraph:
    """Changes `model` in place. The bindings are those of one input, also where the graph takes batches."""
    model.ir_version = max(model.ir_version, 4)  # before it, every constant is also an input
    editor = _Editor(model, is_batched)
    inputs = tuple(Binding(tensor=spec.name, spec=spec) for spec in plan.inputs)
    outputs = tuple(Binding(tensor=spec.name, spec=spec) for spec in plan.outputs)
    shortlist: tuple[Binding, ...] = ()
    if plan.image is not None and plan.task not in _FLOAT_TASKS:
        inputs = (_take_pixels(editor, plan.inputs[0], plan.image), *inputs[1:])
    if plan.head is not None:
        if plan.precision != "fp32":
            outputs = tuple(_as_half(editor, spec) for spec in plan.outputs)
        shortlist = _pick_rows(editor, plan.head, {binding.spec.name: binding for binding in outputs})
        del model.graph.output[:]
        model.graph.output.extend(
            editor.declare(item.tensor, item.spec.dtype, item.spec.shape) for item in outputs + shortlist
        )
    return WrappedGraph(model, inputs, outputs, shortlist)


def _take_pixels(editor: _Editor, spec: TensorSpec, image: ImageInput) -> Binding:
    graph = editor.graph
    network = list(graph.node)
    del graph.node[:]
    batch, channels, height, width = spec.shape
    pixels = editor.name("pixels")
    declared = next(value for value in graph.input if value.name == spec.name)
    declared.CopyFrom(editor.declare(pixels, "uint8", (batch, height, width, channels)))

    mean, std = (np.array(values[:channels], np.float32).reshape(1, -1, 1, 1) for values in (image.mean, image.std))
    floats = editor.node("Cast", pixels, to=TensorProto.FLOAT)  # TensorRT lets nothing else read a uint8 tensor
    planes = editor.node("Transpose", floats, perm=(0, 3, 1, 2))
    if mean.any():
        planes = editor.node("Sub", planes, mean * np.float32(1 / image.scale))
    editor.node("Mul", planes, np.float32(image.scale) / std, outputs=(spec.name,))
    graph.node.extend(network)
    return Binding(tensor=pixels, spec=TensorSpec(name=spec.name, shape=spec.shape, dtype="uint8", layout="hwc"))


def _as_half(editor: _Editor, spec: TensorSpec) -> Binding:
    tensor = editor.node("Cast", spec.name, to=TensorProto.FLOAT16)
    return Binding(tensor=tensor, spec=TensorSpec(name=spec.name, shape=spec.shape, dtype="float16"))


def _pick_rows(editor: _Editor, head: YoloHead, outputs: dict[str, Binding]) -> tuple[Binding, ...]:
    """Gathers from the heads as they lie, [anchor][field][y][x], to spare the device a transposition of them all."""
    levels = [outputs[level.tensor] for level in head.levels]
    fields = levels[0].spec.shape[1] // len(head.levels[0].anchors)
    starts, steps = _row_addresses([level.spec.shape for level in levels], fields)
    if len(starts) <= SHORTLIST_ROWS:
        return ()  # the whole heads are no larger

    sides = [(-1, math.prod(level.spec.shape)) if editor.is_batched else (1, -1) for level in levels]
    flat = [editor.node("Reshape", level.tensor, _shape(*each)) for level, each in zip(levels, sides, strict=True)]
    values = editor.node("Concat", *flat, axis=1) if len(flat) > 1 else flat[0]
    objectness = editor.node("Gather", values, starts + SCORE_COLUMN * steps, axis=1)
    best = (editor.name("objectness"), editor.name("rows"))
    if editor.opset < 10:
        editor.node("TopK", objectness, outputs=best, axis=1, k=SHORTLIST_ROWS)
    else:
        editor.node("TopK", objectness, _shape(SHORTLIST_ROWS), outputs=best, axis=1)
    positions = editor.node("Reshape", editor.node("Cast", best[1], to=TensorProto.INT32), _shape(-1))
    start = editor.node("Gather", starts[:, None], positions, axis=0)
    step = editor.node("Gather", steps[:, None], positions, axis=0)
    addresses = editor.node("Add", start, editor.node("Mul", step, np.arange(fields, dtype=np.int32)[None]))
    if editor.is_batched:  # each input has addresses of its own
        addresses = editor.node("Reshape", addresses, _shape(-1, SHORTLIST_ROWS * fields))
    picked = editor.node("GatherElements" if editor.is_batched else "Gather", values, addresses, axis=1)
    logits = editor.node("Reshape", picked, _shape(-1, fields))
    return (
        Binding(tensor=positions, spec=TensorSpec(name="positions", shape=(SHORTLIST_ROWS,), dtype="int32")),
        Binding(
            tensor=logits, spec=TensorSpec(name="logits", shape=(SHORTLIST_ROWS, fields), dtype=levels[0].spec.dtype)
        ),
    )


def _row_addresses(shapes: list[tuple[int, ...]], fields: int) -> tuple[Array, Array]:
    """For each row: where its first field lies in the heads laid end to end, and how far apart its fields lie."""
    starts, steps, offset = [], [], 0
    for shape in shapes:
        anchors, cells = shape[1] // fields, shape[2] * shape[3]
        starts.append((offset + np.arange(anchors)[:, None] * fields * cells + np.arange(cells)).ravel())
        steps.append(np.full(anchors * cells, cells))
        offset += math.prod(shape)
    return np.concatenate(starts).astype(np.int32), np.concatenate(steps).astype(np.int32)


def _shape(*sides: int) -> Array:
    return np.array(sides, np.int64)
