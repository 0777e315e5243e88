"""Reads from a network what it does, how an image enters it and how its output is decoded."""

import ast
from dataclasses import dataclass

import numpy as np

from engines.core.errors import ModelError
from engines.core.plan import BuildConfig, Decoding, ImageInput, Preprocess, TaskName, YoloHead
from engines.graph.network import RESHAPES, Network, Runner, probe_inputs
from engines.tasks.yolo.head_search import BOX_FIELDS, class_count, find_bare_levels, find_head, head_with_anchors

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
IMAGENET_CROP_SHARE = 224 / 256
_USE_RAW = 'Set task = "raw" to send and receive its tensors as they are.'


@dataclass(frozen=True)
class Interpretation:
    task: TaskName
    decoding: Decoding
    image: ImageInput | None = None
    head: YoloHead | None = None
    class_count: int = 0
    labels: tuple[str, ...] | None = None


def read_task(network: Network, build_config: BuildConfig) -> Interpretation:
    """Also ends the network at the tensors that the task decodes."""
    interpretation = _read(network, build_config, build_config.task or ("detect" if build_config.anchors else None))
    if build_config.anchors and interpretation.task != "detect":
        raise ModelError(
            f'anchors is for detectors, and the task of {build_config.path} is "{interpretation.task}". Remove it.'
        )
    if build_config.preprocess and interpretation.task != "classify":
        raise ModelError(
            f'preprocess is for classifiers, and the task of {build_config.path} is "{interpretation.task}". Remove it.'
        )
    return interpretation


def _read(network: Network, build_config: BuildConfig, task: TaskName | None) -> Interpretation:
    if task == "raw":
        return Interpretation("raw", "raw")
    names = _class_names(network)
    if fault := _input_fault(network):
        if task is None and names is None:
            return Interpretation("raw", "raw")
        raise ModelError(f"{build_config.path} cannot take images: {fault}. Export it that way. Or: {_USE_RAW}")
    outputs = ", ".join("x".join(map(str, network.shapes[name])) for name in network.outputs)
    interpretation = None
    if task != "classify":
        interpretation = _read_detector(network, build_config, names, asked=task == "detect")
    if interpretation is None and task != "detect":
        interpretation = _read_classifier(network, build_config, names, asked=task == "classify")
    if interpretation is None:
        if task is None:
            return Interpretation("raw", "raw")
        expected = "YOLO boxes in pixels with scores" if task == "detect" else "one score a class"
        raise ModelError(f"The outputs of {build_config.path} ({outputs}) are not {expected}. {_USE_RAW}")
    if names is not None and len(names) != interpretation.class_count:
        raise ModelError(
            f"{build_config.path} names {len(names)} classes in its metadata, but its output has "
            f"{interpretation.class_count}. Export it again, or correct its `names` entry"
            + (" or the anchors." if build_config.anchors else ".")
        )
    network.prune()
    return interpretation


def drop_final_softmax(network: Network) -> bool:
    """Ends a classifier before its last reshapes and softmax, which the decoding does anyway. True if it had one."""
    producers, dropped = network.producers(), False
    while (node := producers.get(network.outputs[0])) and node.inputs[0] in producers:
        shape = network.shapes[node.inputs[0]]
        over_all_classes = node.op == "Softmax" and shape[node.get("axis", -1)] == network.size(node.inputs[0])
        if node.op not in RESHAPES and (dropped or not over_all_classes):
            break
        dropped |= over_all_classes
        network.outputs = [node.inputs[0]]
    network.prune()
    return dropped


def _input_fault(network: Network) -> str | None:
    shape, dtype = network.shapes[network.inputs[0]], network.dtypes[network.inputs[0]]
    if len(network.inputs) != 1:
        return f"it has {len(network.inputs)} inputs, and needs one"
    if len(shape) != 4 or shape[0] != 1 or shape[1] not in (1, 3) or dtype != np.float32:
        return f"its input is {dtype} {'x'.join(map(str, shape))}, and needs to be float 1x3xHxW or 1x1xHxW"
    return None


def _class_names(network: Network) -> tuple[str, ...] | None:
    """Exporters write a Python literal: a list, or a dict by class number."""
    try:
        names = ast.literal_eval(network.metadata.get("names", "").strip())
        if isinstance(names, dict):
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number[number] for number in range(len(by_number))]
    except (ValueError, SyntaxError, KeyError, TypeError, RecursionError, MemoryError):
        return None
    return tuple(str(name) for name in names) if isinstance(names, list | tuple) and names else None


def _read_detector(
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
                f"finest level first. If it is no detector: {_USE_RAW}"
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


def _read_classifier(
    network: Network, build_config: BuildConfig, names: tuple[str, ...] | None, asked: bool
) -> Interpretation | None:
    shapes = {name: network.shapes[name] for name in network.outputs if network.dtypes[name] == np.float32}
    flat = [name for name, shape in shapes.items() if shape[1:2] == (network.size(name),) and shape[1] > 1]
    if not flat or not (asked or len(network.outputs) == 1):
        return None
    network.outputs = flat[:1]
    producers = network.producers()
    last = producers.get(flat[0])
    while last and last.op in RESHAPES:
        last = producers.get(last.inputs[0])
    decoding: Decoding = "probabilities" if last and last.op in ("Softmax", "Sigmoid") else "logits"
    image = _cropped_image(network, build_config.preprocess or Preprocess())
    return Interpretation("classify", decoding, image, None, network.size(flat[0]), names)


def _cropped_image(network: Network, given: Preprocess) -> ImageInput:
    _, channels, height, width = network.shapes[network.inputs[0]]
    if given.crop and (given.crop, given.crop) != (height, width):
        raise ModelError(f"preprocess.crop is {given.crop}, but the model takes {height}x{width}. Remove crop.")
    resize = given.resize or round(max(height, width) / IMAGENET_CROP_SHARE)
    if resize < max(height, width):
        raise ModelError(
            f"preprocess.resize is {resize}, less than the {height}x{width} that is then cut out. "
            f"Set it to {max(height, width)} or more."
        )
    mean, std = given.mean or IMAGENET_MEAN, given.std or IMAGENET_STD
    return ImageInput(
        height=height,
        width=width,
        channels=3 if channels == 3 else 1,
        fit="crop",
        resize=resize,
        interpolation=given.interpolation or "bilinear",
        mean=mean if channels == 3 else (sum(mean) / 3,),
        std=std if channels == 3 else (sum(std) / 3,),
    )
