"""Finds the convolutions behind an anchor-free head's table, so that only their promising cells need decoding."""

import math
from collections import defaultdict

import numpy as np

from engines.core.plan import GridHead, GridLevel, ImageInput, TensorSpec
from engines.core.tensors import TensorBuffer
from engines.graph.network import Network
from engines.tasks.yolo.columns import BOX
from engines.tasks.yolo.grid_reader import GridReader
from engines.tasks.yolo.table_reader import TableReader
from engines.tasks.yolo.table_search import FoundTable

_KEYPOINT_FORMULAS = ((2.0, 0.0), (1.0, 0.5))  # YOLOv8's and YOLO26's


def find_grid(network: Network, found: FoundTable) -> GridHead | None:
    """Only a head for which our decoding gives, on a probe, what the model's own layers give."""
    levels = _levels(network, found)
    if not levels:
        return None
    depth = network.shapes[levels[0].boxes][1] // BOX
    # A quantiser has often rounded the values of the bins, so they are taken from the graph.
    weights = (network.operand(node, 1) for node in found.probed.probes.nodes if node.op in ("Conv", "MatMul"))
    values = next((each.ravel() for each in weights if each is not None and each.size == depth), np.arange(depth))
    bins = tuple(map(float, values)) if depth > 1 else ()
    for formula in ("distances",) if bins else ("distances", "offsets"):
        for keypoint_formula in _KEYPOINT_FORMULAS if found.keypoint_shape else (None,):
            grid = GridHead(levels=levels, formula=formula, bins=bins, keypoint_formula=keypoint_formula)
            if _decodes_alike(network, grid, found):
                return grid
    return None


def _levels(network: Network, found: FoundTable) -> tuple[GridLevel, ...]:
    table, probed = found.table, found.probed
    _, _, height, width = network.shapes[network.inputs[0]]
    sizes = {"boxes": BOX, "objectness": int(table.objectness is not None), "scores": found.class_count}
    sizes["extras"] = table.extras.stop - table.extras.start if table.extras else 0
    ends = np.cumsum(list(sizes.values()))
    roles: defaultdict[tuple[int, ...], dict[str, str]] = defaultdict(dict)
    for name, (_, columns) in sorted(probed.reach.items(), key=lambda item: item[1][0][0]):
        shape, places = network.shapes[name], set(np.searchsorted(ends, columns, side="right").tolist())
        if len(shape) != 4 or height * shape[3] != width * shape[2] or len(places) > 1 or max(places) >= len(sizes):
            return ()
        role = list(sizes)[places.pop()]
        if role in roles[shape[2:]] or (shape[1] % BOX if role == "boxes" else shape[1] != sizes[role]):
            return ()
        roles[shape[2:]][role] = name
    wanted = {role for role, size in sizes.items() if size}
    if table.class_numbers or any(level.keys() != wanted for level in roles.values()):
        return ()
    if sum(map(math.prod, roles)) != probed.rows:
        return ()
    return tuple(GridLevel(stride=height / sides[0], **names) for sides, names in roles.items())


def _decodes_alike(network: Network, grid: GridHead, found: FoundTable) -> bool:
    if any(network.shapes[level.boxes][1] != BOX * max(len(grid.bins), 1) for level in grid.levels):
        return False
    probes, (_, _, height, width) = found.probed.probes, network.shapes[network.inputs[0]]
    buffers = {
        name: TensorBuffer(TensorSpec(name=name, shape=values.shape, dtype="float32"), values.ravel().view(np.uint8))
        for name, values in probes.noise.items()
    }
    ours = GridReader(grid, network.shapes)
    theirs = TableReader(found.table, found.class_count, ImageInput(height=height, width=width, fit="letterbox"))
    pairs = list(zip(ours.rows(buffers, -1), theirs.rows(probes.wild, -1), strict=True))
    positions = np.arange(ours.position_count)
    if shape := found.keypoint_shape:
        pairs.append((ours.keypoints(buffers, positions, shape), theirs.keypoints(probes.wild, positions, shape)))
    elif found.table.extras:
        pairs.append((ours.extras(buffers, positions), theirs.extras(probes.wild, positions)))
    return all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-5 * np.abs(b).max(initial=1)) for a, b in pairs)
