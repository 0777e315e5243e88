"""Tells whether a network is a detector, and in which form it gives its boxes."""

from dataclasses import replace

import numpy as np

from engines.core.errors import ModelError, Unsettled
from engines.core.plan import Decoding, Preprocess, TaskName, YoloHead
from engines.graph.network import Network
from engines.tasks.preprocessing import has_weights_for_bytes, image_input
from engines.tasks.task import Convention, Evidence, Interpretation, ModelFile
from engines.tasks.yolo.bare_heads import read_bare_head
from engines.tasks.yolo.columns import BOX, table_sides
from engines.tasks.yolo.grid_search import find_grid
from engines.tasks.yolo.head_search import class_count, find_head
from engines.tasks.yolo.selection import Selection, find_selection
from engines.tasks.yolo.table_search import FoundTable, find_table

_YOLO = Convention("YOLOv5's", Preprocess(fit="letterbox"), folds_normalisation=True)
_YOLOX = Convention("YOLOX's", Preprocess(fit="top_left", channels="bgr", scale=1), folds_normalisation=True)


def read_detector(network: Network, model: ModelFile, evidence: Evidence) -> Interpretation | None:
    """Also a segmenter or a pose model, unless the settings ask for boxes alone."""
    if model.metadata.task == "obb" and not (model.settings.task or model.settings.output):
        return None  # its boxes are turned by an angle, so without that they would be wrong
    if (selection := find_selection(network)) and (found := _read_before(selection, network, model, evidence)):
        return found
    if not model.settings.anchors:
        _join_levels(network)
    return _read(network, network.outputs, model, evidence)


def _read_before(selection: Selection, network: Network, model: ModelFile, evidence: Evidence) -> Interpretation | None:
    question = None
    for names in selection.candidates:
        trial, noted = replace(network, outputs=[*names, *selection.untouched]), Evidence()
        try:
            found = _read(trial, names, model, noted)
        except Unsettled as error:
            question = error
            continue
        if found:
            network.outputs = trial.outputs
            # YOLOv10 and its heirs pick the best boxes and then the best classes, and were trained to need no more.
            needs_none = set(selection.ops) == {"TopK"} and (len(selection.ops) == 2 or model.metadata.end_to_end)
            own_step = "choice of the best boxes" if set(selection.ops) == {"TopK"} else "NMS"
            ours = "It needs no NMS" if needs_none else "Abreast's NMS follows each request's conf and iou"
            evidence.found(f"It is read before its own {own_step}. {ours}.")
            evidence.extend(noted)
            return replace(found, nms=not needs_none)
    if question:
        raise question
    return None


def _join_levels(network: Network) -> None:
    """Outputs that are each one level's rows become one table."""
    shapes = [network.shapes[name] for name in network.outputs if table_sides(network, name)]
    if len(shapes) < max(len(network.outputs), 2) or len({(len(shape), shape[-1]) for shape in shapes}) > 1:
        return
    rows, fields = [shape[-2] for shape in shapes], shapes[0][-1]
    if len(set(rows)) == len(rows) and fields > BOX and not {1, BOX} & set(rows):  # four rows would be the boxes
        shape = (*shapes[0][:-2], sum(rows), fields)
        network.nodes.append(network.new_node("levels/Concat", "Concat", network.outputs, shape, axis=len(shape) - 2))
        network.outputs = network.nodes[-1].outputs


def _read(network: Network, names: list[str], model: ModelFile, evidence: Evidence) -> Interpretation | None:
    settings = model.settings
    if head := _own_head(network, model, evidence) or read_bare_head(network, model, evidence):
        network.outputs = [level.tensor for level in head.levels]
        image = image_input(model, _yolo(model), evidence)
        return Interpretation("detect", "yolo_head", image, head, class_count(network, head), model.metadata.names)
    if not (found := find_table(network, names, model, evidence)):
        return None
    if settings.anchors:
        raise ModelError(f"{settings.path} decodes its boxes itself, so anchors would have no effect. Remove anchors.")
    if settings.task == "detect":
        boxes_alone = replace(found, table=found.table.model_copy(update={"extras": None}))
        grid = find_grid(network, found)
        found = replace(boxes_alone, prototypes=None, keypoint_shape=None)
        if grid:
            levels = tuple(level.model_copy(update={"extras": None}) for level in grid.levels)
            grid = grid.model_copy(update={"levels": levels, "keypoint_formula": None})
    else:
        grid = find_grid(network, found)
    task: TaskName = "segment" if found.prototypes else "pose" if found.keypoint_shape else "detect"
    tensors = [part.tensor for part in found.probed.parts]
    network.outputs = [*tensors, *filter(None, [found.prototypes])]
    return Interpretation(
        task,
        _decoding(found),
        image_input(model, _convention(model, found, bool(grid and grid.formula == "offsets")), evidence),
        class_count=found.class_count,
        labels=model.metadata.names,
        table=found.table,
        grid=grid,
        nms=not model.metadata.end_to_end,
        prototypes=found.prototypes,
        keypoint_shape=found.keypoint_shape,
    )


def _own_head(network: Network, model: ModelFile, evidence: Evidence) -> YoloHead | None:
    settings = model.settings
    if not (head := find_head(network)):
        return None
    own = [[round(side, 2) for anchor in level.anchors for side in anchor] for level in head.levels]
    if given := settings.anchors:
        same_form = [len(level) for level in own] == [len(level) for level in given]
        if not (same_form and np.allclose(own, given, rtol=0.01)):
            raise ModelError(f"{settings.path} has its own anchors, {own}, and the given ones differ. Remove anchors.")
    if settings.output not in (None, "yolov5"):
        raise ModelError(f'{settings.path} decodes its boxes as YOLOv5 does. Remove output = "{settings.output}".')
    evidence.found("Its last layers are YOLOv5's decoding, which gave its anchors.")
    return head


def _yolo(model: ModelFile) -> Convention:
    return replace(_YOLO, stated=model.metadata.from_yolo_tools)


def _convention(model: ModelFile, found: FoundTable, has_yolox_head: bool) -> Convention:
    output = model.settings.output
    if output == "yolox" or found.table.form == "offsets":
        return _YOLOX
    # Other detectors share the head that YOLOX decodes in its graph, so the size of its pixels must tell.
    return _YOLOX if has_yolox_head and has_weights_for_bytes(model) else _yolo(model)


def _decoding(found: FoundTable) -> Decoding:
    table = found.table
    is_plain = table.form == "centres" and table.unit == (1, 1) and not table.class_numbers
    if is_plain and len(found.probed.parts) == 1 and table.boxes.transposed != (table.objectness is not None):
        return "yolo_columns" if table.boxes.transposed else "yolo_rows"
    return "box_table"
