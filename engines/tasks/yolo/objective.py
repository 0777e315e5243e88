"""What INT8 must keep close in a detector: its scores, and its likely boxes against their own size."""

from functools import partial

import numpy as np

from engines.core.tensors import Array
from engines.graph.calibration import Objective
from engines.graph.network import Network
from engines.graph.outputs import continued, joined, split
from engines.tasks.task import Interpretation
from engines.tasks.yolo.head_search import append_decoding
from engines.tasks.yolo.table_reader import TableReader, plain_table

_LIKELY = 0.01


def detector_objective(network: Network, interpretation: Interpretation) -> Objective:
    assert interpretation.image is not None and interpretation.model is not None
    table = interpretation.table
    if interpretation.head:  # YOLOv5's formula weighs the errors of its kin's heads well enough
        decoded = network.copy()
        append_decoding(decoded, interpretation.head.levels)
        name = decoded.outputs[0]
        table = plain_table(name, *decoded.shapes[name][1:], transposed=False, objectness=True)
    assert table is not None
    reader = TableReader(table, interpretation.class_count, interpretation.image)
    if not interpretation.head:
        outputs = [*reader.tensors, *filter(None, [interpretation.prototypes])]
        decoded = continued(network, interpretation.model.planes.network, network.outputs, outputs)
    sizes = {name: decoded.size(name) for name in decoded.outputs}
    return Objective(joined(decoded), interpretation.image, partial(_distance, reader, sizes, interpretation))


def _distance(
    reader: TableReader, sizes: dict[str, int], interpretation: Interpretation, result: Array, exact: Array
) -> float:
    both = split(result, sizes), split(exact, sizes)
    likely = np.union1d(*(reader.passing(arrays, _LIKELY) for arrays in both))
    if not len(likely):
        return 0.0
    rows, true_rows = (reader.rows_at(arrays, likely) for arrays in both)
    scores, true_scores = (each.objectness[:, None] * np.maximum(each.scores, 0) for each in (rows, true_rows))
    weights, sides = true_scores.max(1)[:, None], np.maximum(true_rows.boxes[:, 2:], 1)
    distance = np.square(scores - true_scores).sum()
    distance += np.square((rows.boxes - true_rows.boxes) / np.tile(sides, 2) * weights).sum()
    if shape := interpretation.keypoint_shape:
        points, true_points = (reader.keypoints(arrays, likely, shape)[..., :2] for arrays in both)
        distance += np.square((points - true_points) * (weights / sides)[:, None]).mean(axis=1).sum()
    if name := interpretation.prototypes:
        for ours, true in ([reader.extras(arrays, likely) for arrays in both], [arrays[name] for arrays in both]):
            distance += np.square(weights).sum() * np.square(ours - true).sum() / max(np.square(true).sum(), 1e-9)
    return float(distance)
