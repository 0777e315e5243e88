"""Tiny graphs with plans written out by hand, so that these tests do not depend on the planner."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engines.core.plan import DEVICE_GRAPH_FILE, ImageInput, Plan, TensorSpec, YoloHead, YoloLevel
from engines.cpu.session import open_session

FIELDS = 7  # two classes


def node(op, inputs, output, **attributes):
    return helper.make_node(op, inputs, [output], f"{output}/{op}", **attributes)


def weights(*shape):
    return np.random.default_rng(sum(shape)).normal(0, 0.3, shape).astype(np.float32)


def save_plan(folder, nodes, constants, inputs, outputs, *, opset=13, **fields):
    def declare(spec):
        dtype = "float32" if spec.layout != "linear" else spec.dtype
        return helper.make_tensor_value_info(spec.name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), spec.shape)

    initializers = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "test", list(map(declare, inputs)), list(map(declare, outputs)), initializers)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8),
        folder / DEVICE_GRAPH_FILE,
    )
    defaults = {"target": "gpu", "precision": "fp16", "task": "raw", "decoding": "raw", "image": None}
    return Plan(model_inputs=inputs, inputs=inputs, outputs=outputs, results=outputs, **defaults | fields)


def floats(name, *shape):
    return TensorSpec(name=name, shape=shape, dtype="float32")


def detector(folder, height=64, width=96, **fields):
    """Two levels with three and two anchors, the coarser one first among the outputs. 1344 rows at this size."""
    nodes = [
        node("Conv", ["images", "w4"], "fine", strides=[4, 4]),
        node("Conv", ["images", "w8"], "coarse", strides=[8, 8]),
    ]
    constants = {"w4": weights(3 * FIELDS, 3, 4, 4), "w8": weights(2 * FIELDS, 3, 8, 8) / 2}
    outputs = (
        floats("coarse", 1, 2 * FIELDS, height // 8, width // 8),
        floats("fine", 1, 3 * FIELDS, height // 4, width // 4),
    )
    levels = (
        YoloLevel(tensor="fine", stride=4, anchors=((4, 4), (6, 8), (8, 6))),
        YoloLevel(tensor="coarse", stride=8, anchors=((16, 12), (12, 16))),
    )
    image = ImageInput(height=height, width=width, fit="letterbox")
    fields = {"task": "detect", "decoding": "yolo_head", "image": image, "head": YoloHead(levels=levels)} | fields
    return save_plan(
        folder, nodes, constants, (floats("images", 1, 3, height, width),), outputs, class_count=2, **fields
    )


def head_rows(plan, heads):
    """Every row, counted over level, anchor, y and x."""
    levels = [heads[level.tensor].reshape(len(level.anchors), FIELDS, -1) for level in plan.head.levels]
    return np.concatenate([level.transpose(0, 2, 1).reshape(-1, FIELDS) for level in levels])


def random_pixels(plan, seed):
    return np.random.default_rng(seed).integers(0, 256, plan.inputs[0].shape, np.uint8)


def reference(plan, folder, pixels):
    """The plan's own graph on the CPU."""
    mean, std = (
        np.float32(values[: plan.image.channels])[:, None, None] for values in (plan.image.mean, plan.image.std)
    )
    feed = {plan.inputs[0].name: (pixels / np.float32(255) - mean) / std}
    names = [spec.name for spec in plan.outputs]
    return dict(zip(names, open_session(folder / DEVICE_GRAPH_FILE).run(names, feed), strict=True))
