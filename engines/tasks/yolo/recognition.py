"""Tells whether a network is a YOLO detector, and in which form it gives its boxes."""

import numpy as np

from engines.core.errors import ModelError
from engines.core.plan import BuildConfig, Decoding, ImageInput
from engines.graph.network import Network, Runner, probe_inputs
from engines.tasks.task import USE_RAW, Interpretation
from engines.tasks.yolo.head_search import BOX_FIELDS, class_count, find_bare_levels, find_head, head_with_anchors


def read_detector(
    network: Network, build_config: BuildConfig, names: tuple[str, ...] | None, asked: bool
) -> Interpretation | None:
    _, channels, height, width = network.shapes[network.inputs[0]]
    image = ImageInput(
        height=height,
        width=width,
        channels=3 if channels == 3 else 1,
        fit="letterbox",
        mean=(0.0,) * channels,
        std=(1.0,) * channels,
    )
    head = find_head(network)
    if head and build_config.anchors:
        own = [[round(side, 2) for anchor in level.anchors for side in anchor] for level in head.levels]
        same_form = [len(level) for level in own] == [len(level) for level in build_config.anchors]
        if not (same_form and np.allclose(own, build_config.anchors, rtol=0.01)):
            raise ModelError(
                f"{build_config.path} has its own anchors, {own}, and the given ones differ. Remove anchors."
            )
    elif head is None and (levels := find_bare_levels(network)):
        depth = network.shapes[levels[0]][1]
        by_anchor = any(len(network.shapes[name]) == 5 for name in network.outputs)
        if build_config.anchors:
            head = head_with_anchors(network, levels, build_config.anchors)
        elif depth > BOX_FIELDS and (asked or by_anchor or (len(levels) > 1 and depth % 3 == 0 and depth > 15)):
            raise ModelError(
                f"{build_config.path} looks like a YOLO export that ends at its head, so its anchors are not in the "
                f"file. Set anchors to those it was trained with: {len(levels)} lists of width, height, ... in pixels, "
                f"finest level first. If it is no detector: {USE_RAW}"
            )
    if head:
        network.outputs = [level.tensor for level in head.levels]
        return Interpretation("detect", "yolo_head", image, head, class_count(network, head), names)
    if not (found := _find_boxes(network, names)):
        return None
    if build_config.anchors:
        raise ModelError(
            f"{build_config.path} decodes its boxes itself, so anchors would have no effect. Remove anchors."
        )
    return Interpretation("detect", found[0], image, None, found[1], names)


def _find_boxes(network: Network, names: tuple[str, ...] | None) -> tuple[Decoding, int] | None:
    """Looks for an output of decoded boxes, and checks on a probe that it holds pixels and scores."""
    candidates = [name for name in network.outputs if len(network.shapes[name]) == 3 and network.shapes[name][0] == 1]
    if not candidates:
        return None
    for name, values in Runner(network.between(network.inputs, candidates))(probe_inputs(network)).items():
        for rows, transposed in ((values[0], False), (values[0].T, True)):
            if not _holds_boxes(rows):
                continue
            fields = rows.shape[1]
            # Anchor-free heads give columns and no objectness. Names tell where an export was transposed.
            objectness = len(names) == fields - BOX_FIELDS if names else not transposed and fields > BOX_FIELDS
            if objectness == transposed:
                network.nodes.append(
                    network.new_node("decode/Transpose", "Transpose", [name], (1, *values[0].T.shape), perm=[0, 2, 1])
                )
                name = network.nodes[-1].outputs[0]
            network.outputs = [name]
            return ("yolo_rows", fields - BOX_FIELDS) if objectness else ("yolo_columns", fields - 4)
    return None


def _holds_boxes(rows: np.typing.NDArray[np.float32]) -> bool:
    if rows.shape[1] < BOX_FIELDS or rows.dtype != np.float32:
        return False
    centres, sizes, scores = rows[:, :2], rows[:, 2:4], rows[:, 4:]
    in_pixels = np.ptp(centres, axis=0).min() > 4 and sizes.max() > 1
    if not (in_pixels and scores.min() >= -1e-3 and scores.max() <= 1 + 1e-3):
        return False
    # NMS-free exports give two corners, which move together across the image, and often a score and a class number.
    together = np.cov(centres[:, 0], sizes[:, 0])[0, 1] > 0.5 * np.var(centres[:, 0])
    numbered = rows.shape[1] == 6 and (rows[:, 5] == np.rint(rows[:, 5])).all()
    return not ((sizes >= centres).all() and (together or numbered))
