"""Decides which layers of a device's graph run in INT8, and with which scales."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from engines.core.devices import DeviceKind
from engines.core.errors import ModelError
from engines.core.plan import BuildConfig
from engines.graph.calibration import MOST_IMAGES, Objective, calibrate, spread_over
from engines.graph.costs import multiply_adds
from engines.graph.network import RESHAPES, Network, Node
from engines.graph.rules import FP16_ONLY, PRODUCTS
from engines.graph.scale_cache import check_cache_fits, read_scale_cache
from engines.graph.sharing import STEPS, Group, activation_after, real_tensors, scale_groups, silus
from engines.images.folders import image_files

SILU_FLOOR = 5.0  # SiLU is still -0.03 at -5, so its input needs this range however small its output is
_AVERAGES = {"AveragePool", "GlobalAveragePool", "ReduceMean"}
_KEEPS_RANGE = {"Relu", "LeakyRelu", "PRelu", "Clip", "Resize"}


@dataclass(frozen=True)
class Quantisation:
    scales: dict[str, float] = field(default_factory=dict)
    fp16_nodes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def quantise(
    network: Network,
    device: Network,
    objective: Objective,
    build_config: BuildConfig,
    lifted: Mapping[str, float],
    target: DeviceKind,
    head_only: bool = False,
) -> Quantisation:
    """`device` is the part of `network` to quantise, and `lifted` holds the scales of a Q/DQ model.

    With `head_only`, no layer stays FP16 for the sake of accuracy but the head and those that the user names.
    """
    head = set() if objective.image is None else _head_nodes(network)
    required = head | _named_nodes(network, build_config.fp16_layers)
    sensitive = set() if head_only else _before_head(network, head) | _gates(network)
    layers = _int8_layers(network, device, required | sensitive) or _int8_layers(network, device, required)
    if not layers:
        raise ModelError(
            'No layer is left for INT8: the last ones and those in fp16_layers stay FP16. Set precision = "fp16".'
        )
    groups = scale_groups(network, layers, target)
    source = build_config.calibration
    if source is None and not lifted:
        raise ModelError(
            "INT8 needs scales. Set calibration to a folder of typical images (50 to 200) or to a TensorRT "
            "calibration cache, or give a Q/DQ model."
        )
    if source is not None and not source.exists():
        raise ModelError(f"The calibration {source} does not exist. Give a folder of images or a TensorRT cache.")
    if source is not None and source.is_dir():
        if objective.image is None:
            raise ModelError(
                'A model with the task "raw" takes no images, so it cannot be calibrated on a folder. '
                "Give a TensorRT calibration cache or a Q/DQ model."
            )
        files = spread_over(image_files(source), MOST_IMAGES)
        scales = _bounded_scales(network, objective, groups)
        rest = [group for group in groups if group.tensors[0] not in scales]
        for group, scale in zip(rest, calibrate(network, objective, rest, files), strict=True):
            scales.update(dict.fromkeys(group.tensors, scale))
        origin = f"{len(files)} calibration image{'s' * (len(files) > 1)}"
    else:
        given = read_scale_cache(source) if source else lifted
        if source:
            check_cache_fits(source, list(given), build_config.path)
        scales = _complete(network, objective, groups, given)
        origin = "the calibration cache" if source else "the model's Q/DQ nodes"

    int8 = [node for node in layers if all(name in scales for name in _tensors(network, node))]
    if not any(multiply_adds(network, node) for node in int8):
        raise ModelError(
            f"The scales in {source or build_config.path} cover no convolution of this graph; tensor names differ "
            "between exports. Calibrate this very file, or set calibration to a folder of images."
        )
    notes = [f"The INT8 scales come from {origin}."]
    if unscaled := [node.name for node in layers if node not in int8]:
        notes.append(f"{len(unscaled)} layers have no scale there and stay FP16, the first being {unscaled[0]}.")
    return Quantisation(
        {name: scales[name] for node in int8 for name in _tensors(network, node)},
        tuple(node.name for node in device.nodes if node not in int8 and _computes_reals(network, node)),
        tuple(notes),
    )


def _int8_layers(network: Network, device: Network, held: set[Node]) -> list[Node]:
    """None unless one has weights. A SiLU is held whole and with its convolution, which the DLA computes as one."""
    producers = network.producers()
    for sigmoid, product in silus(network):
        if sigmoid in held or product in held:
            before = producers.get(sigmoid.inputs[0])
            held = held | {sigmoid, product} | ({before} if before and multiply_adds(network, before) else set())
    layers = [node for node in device.nodes if node not in held and node.op not in FP16_ONLY]
    return layers if any(multiply_adds(network, node) for node in layers) else []


def _tensors(network: Network, node: Node) -> list[str]:
    return real_tensors(network, [*node.reads, *node.outputs])


def _computes_reals(network: Network, node: Node) -> bool:
    return bool(real_tensors(network, node.reads) and real_tensors(network, node.outputs))


def _named_nodes(network: Network, patterns: Sequence[str]) -> set[Node]:
    named = set()
    for pattern in patterns:
        matches = {node for node in network.nodes if node.name == pattern or fnmatchcase(node.name, pattern)}
        if not matches:
            nearest = difflib.get_close_matches(pattern, [node.name for node in network.nodes], 1, cutoff=0)
            raise ModelError(f"fp16_layers: no node matches {pattern!r}. The nearest name is {nearest[0]!r}.")
        named |= matches
    return named


def _head_nodes(network: Network) -> set[Node]:
    """The last layers with weights, and all that follows them."""

    def has_weights(node: Node) -> bool:
        # Anchor-free heads decode with a fixed convolution that gives one channel, which is no layer in this sense.
        return multiply_adds(network, node) > 0 and (node.op != "Conv" or network.shapes[node.outputs[0]][1] > 1)

    feeds = [name for node in network.nodes if has_weights(node) for name in node.reads]
    return set(network.nodes) - set(network.between(network.inputs, feeds).nodes)


def _before_head(network: Network, head: set[Node]) -> set[Node]:
    """A SiLU, whose rounding would blur the boxes, or an average, for which its input's scale is far too coarse."""
    consumers, held = network.consumers(), set(head)
    for node in reversed(network.nodes):
        if node.op in _AVERAGES | RESHAPES and held.issuperset(consumers[node.outputs[0]]):
            held.add(node)
    return held | {product for _, product in silus(network) if held.intersection(consumers[product.outputs[0]])}


def _gates(network: Network) -> set[Node]:
    """Products of unlike tensors, as in HardSwish. In INT8 they would share one scale, and the smaller would vanish.

    SiLU is spared, since the DLA does not round its sigmoid.
    """
    products = {node for node in network.nodes if node.op in PRODUCTS and len(set(network.variables(node))) > 1}
    return products - {product for _, product in silus(network)}


def _bounded_scales(network: Network, objective: Objective, groups: Sequence[Group]) -> dict[str, float]:
    """For groups whose range is known without a measurement: images, and what a sigmoid or tanh gives."""
    bounds = {node.outputs[0]: 1.0 for node in network.nodes if node.op in ("Sigmoid", "Tanh")}
    if image := objective.image:
        ends = (abs(end - m) / s for m, s in zip(image.mean, image.std, strict=True) for end in (0, 255 * image.scale))
        bounds[network.inputs[0]] = max(ends)
    return {
        name: max(bounds[source] for source in group.sources) / STEPS
        for group in groups
        if all(source in bounds for source in group.sources)
        for name in group.tensors
    }


def _complete(
    network: Network, objective: Objective, groups: Sequence[Group], given: Mapping[str, float]
) -> dict[str, float]:
    """Makes given scales obey the sharing rules, and infers those that quantisers leave out before activations."""
    # A sigmoid's range is known; converters that copy a neighbour's scale onto it would leave it a few steps.
    sigmoids = {node.outputs[0] for node in network.nodes if node.op == "Sigmoid"}
    scales = {name: scale for name, scale in given.items() if name in network.shapes and name not in sigmoids}
    bounded = _bounded_scales(network, objective, groups)
    scales |= {name: scale for name, scale in bounded.items() if name not in network.inputs or name not in scales}
    floors = {sigmoid.inputs[0]: SILU_FLOOR / STEPS for sigmoid, _ in silus(network) if sigmoid.inputs[0] not in scales}
    consumers = network.consumers()
    count = -1
    while count != len(scales):
        count = len(scales)
        for group in groups:
            if known := [scales[name] for name in group.tensors if name in scales]:
                least = max(floors.get(name, 0) for name in group.tensors)
                scales.update(dict.fromkeys(group.tensors, max(least, *known)))
        for name in (name for group in groups for name in group.tensors if consumers[name]):
            kind, after = activation_after(consumers, name), consumers[name][-1].outputs[0]
            if after in scales and (kind == "SiLU" or kind in _KEEPS_RANGE):
                scales.setdefault(name, max(scales[after], floors.get(name, 0)))
        for node in network.nodes:
            if node.op in _KEEPS_RANGE and node.inputs[0] in scales:
                scales.setdefault(node.outputs[0], scales[node.inputs[0]])
    return scales
