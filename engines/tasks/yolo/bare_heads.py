"""Exports that end at the head of an anchor-based YOLO, so that neither its anchors nor its formula is in the file."""

from collections.abc import Sequence

import numpy as np

from engines.core.errors import ModelError, Unsettled
from engines.core.plan import YoloHead
from engines.graph.network import RESHAPES, Network, Runner
from engines.tasks.task import USE_RAW, Evidence, ModelFile
from engines.tasks.yolo.head_search import BOX_FIELDS, head_with_anchors, last_convolutions
from engines.tasks.yolo.table_search import FACE_LANDMARK_FIELDS

_DECODING_NOTHING = {*RESHAPES, "Transpose", "Concat", "Split", "Slice", "Sigmoid"}
_FORMS = ("yolov5", "darknet", "yolov5_face")


def read_bare_head(network: Network, model: ModelFile, evidence: Evidence) -> YoloHead | None:
    levels, settings = last_convolutions(network, network.outputs), model.settings
    if not levels:
        return None
    tail = network.between(levels, network.outputs)
    ops = {node.op for node in tail.nodes}
    broken = not ops <= _DECODING_NOTHING
    if broken and not (settings.anchors and "Exp" in ops) and _runs(tail):  # Darknet's decoding is ours to repeat
        return None
    if not settings.anchors:
        _ask_for_anchors(network, levels, model, broken)
        return None
    if settings.output not in (None, *_FORMS):
        raise ModelError(f'output = "{settings.output}" has no anchors. Remove one or the other.')
    head = head_with_anchors(network, levels, settings.anchors)
    form = settings.output or _form(network, head, ops, model, evidence)
    if form == "yolov5_face" and _fields(network, head) <= BOX_FIELDS + FACE_LANDMARK_FIELDS:
        raise ModelError(f'The head of {settings.path} has no room for landmarks. Remove output = "yolov5_face".')
    evidence.found(f'Its head is decoded with the given anchors, as output = "{form}".')
    formula = "darknet" if form == "darknet" else "yolov5"
    return head.model_copy(update={"formula": formula, "skipped": FACE_LANDMARK_FIELDS * (form == "yolov5_face")})


def _runs(tail: Network) -> bool:
    try:
        Runner(tail)({name: np.zeros(tail.shapes[name], np.float32) for name in tail.inputs})
    except ModelError:
        return False
    return True


def _fields(network: Network, head: YoloHead) -> int:
    return network.shapes[head.levels[0].tensor][1] // len(head.levels[0].anchors)


def _ask_for_anchors(network: Network, levels: Sequence[str], model: ModelFile, broken: bool) -> None:
    """Unless it does not look like such a head."""
    settings, depth = model.settings, network.shapes[levels[0]][1]
    shapes = [network.shapes.get(name, ()) for name in network.outputs]
    in_rows = all(
        len(shape) in (3, 5) and BOX_FIELDS < shape[-1] < depth and depth % shape[-1] == 0 for shape in shapes
    )
    as_maps = {shape[1:] for shape in shapes} == {network.shapes[name][1:] for name in levels}
    by_anchor = any(len(shape) == 5 for shape in shapes)
    is_pyramid = len(levels) > 1 and depth % 3 == 0 and depth > 3 * BOX_FIELDS
    asked = settings.task is not None or settings.output in _FORMS
    if depth <= BOX_FIELDS or not (in_rows or by_anchor or ((as_maps or broken) and (asked or is_pyramid))):
        return
    found = "whose own decoding does not run" if broken else "that ends at its head, so its anchors are not in the file"
    raise (Unsettled if in_rows and not by_anchor and not broken else ModelError)(
        f"{settings.path} looks like a YOLO export {found}. Set anchors to those it was trained with: {len(levels)} "
        f'lists of width, height, ... in pixels, finest level first. If it is no detector, set task = "features". '
        f"Or: {USE_RAW}"
    )


def _form(network: Network, head: YoloHead, tail_ops: set[str], model: ModelFile, evidence: Evidence) -> str:
    path, fields = model.settings.path, _fields(network, head)
    class_count = len(model.metadata.names or ()) or model.settings.label_count
    if "Exp" in tail_ops:
        return "darknet"
    if fields == BOX_FIELDS + FACE_LANDMARK_FIELDS + 1:
        if class_count == 1:
            return "yolov5_face"
        if class_count is None and not _start_as_classes(network, head):
            raise Unsettled(
                f"The head of {path} has {fields} values a box, which may be {fields - BOX_FIELDS} classes, or five "
                'landmarks and one class. Set output = "yolov5" for the first, or output = "yolov5_face".'
            )
    ops = {node.op for node in network.nodes}
    has_mish = "Mish" in ops or {"Softplus", "Tanh"} <= ops
    if not has_mish and (model.metadata.from_yolo_tools or "Sigmoid" in tail_ops or _has_yolov5_layers(network)):
        return "yolov5"
    sizes = [network.size(name) for name in network.outputs]
    by_anchor = all(len(network.shapes[name]) == 5 for name in network.outputs)  # as YOLOv5 and its forks export
    signs = {
        "Mish activations": has_mish and not model.metadata.from_yolo_tools,
        "no level finer than stride 16": head.levels[0].stride >= 16 and not by_anchor,
        "its coarsest level first": sizes[0] < sizes[-1] and not by_anchor,
    }
    if found := [sign for sign, present in signs.items() if present]:
        raise Unsettled(
            f"{path} ends at its head, and YOLOv5 and Darknet decode the same values differently. It has "
            f'{" and ".join(found)}, as Darknet\'s models do. Set output = "darknet" for YOLOv3, YOLOv4 and their kin, '
            'or output = "yolov5" for YOLOv5 and YOLOv7.'
        )
    evidence.warn(
        "Its head is decoded as YOLOv5's, which the file does not confirm. "
        'Set output = "yolov5" to confirm it, or output = "darknet" for YOLOv3, YOLOv4 and their kin.'
    )
    return "yolov5"


def _start_as_classes(network: Network, head: YoloHead) -> bool:
    """A class starts training as unlikely, with a bias far below zero. A landmark starts at its cell's corner."""
    bias = network.operand(network.producers()[head.levels[0].tensor], 2)
    rows = None if bias is None else bias.reshape(len(head.levels[0].anchors), -1)
    return rows is not None and bool(np.median(rows[:, BOX_FIELDS : BOX_FIELDS + FACE_LANDMARK_FIELDS]) < -1.5)


def _has_yolov5_layers(network: Network) -> bool:
    """SiLU or Hardswish, a Focus or 6x6 stem, or channel shuffles: Darknet's YOLOs have none of them."""
    producers, stem = network.producers(), network.consumers()[network.inputs[0]][0]
    gates = [(node, producers.get(name)) for node in network.nodes if node.op == "Mul" for name in node.inputs]
    return (
        any(gate and gate.op in ("Sigmoid", "HardSigmoid") and gate.inputs[0] in node.inputs for node, gate in gates)
        or any(node.op == "HardSwish" or node.get("perm") == [0, 2, 1, 3, 4] for node in network.nodes)
        or stem.op == "Slice"
        or stem.get("kernel_shape") == [6, 6]
    )
