"""What Orin's DLA accepts, after TensorRT's "DLA Supported Layers and Restrictions".

These rules are a filter. TensorRT's builder has the last word, and the planner cuts again where it objects.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engines.graph.network import Network, Node

MAX_BATCH = 4096
MAX_SIDE = 8192
MAX_KERNEL = 32
MAX_WINDOW = 8
MAX_HWC4_GROUPS = 4
FP16_MAX = 65504

# In INT8, these layers' inputs share one scale, or their inputs and outputs do.
PRODUCTS = frozenset({"Mul", "Div", "Pow"})
SHARED_INPUT_SCALE = PRODUCTS | {"Add", "Sub", "Max", "Sum"}
SHARED_SCALE = frozenset({"Concat", "MaxPool", "AveragePool", "Slice", "Split", "Reshape", "Transpose"})
FP16_ONLY = frozenset({"Softmax"})

Values = Callable[[Network, Node], Sequence[float]]


@dataclass(frozen=True)
class Limit:
    what: str
    measure: Values
    low: int
    high: int

    def broken(self, network: Network, node: Node) -> str | None:
        for value in self.measure(network, node):
            if not self.low <= value <= self.high:
                allowed = f"only {self.low}" if self.low == self.high else f"{self.low} to {self.high}"
                return f"its {self.what} is {value:g}, and the DLA takes {allowed}"
        return None


@dataclass(frozen=True)
class Need:
    what: str
    holds: Callable[[Network, Node], object]

    def broken(self, network: Network, node: Node) -> str | None:
        return None if self.holds(network, node) else f"the DLA needs {self.what}"


def kernel(network: Network, node: Node) -> list[int]:
    return list(node.get("kernel_shape") or network.shapes[node.inputs[1]][2:])


def pads(network: Network, node: Node) -> list[int]:
    """Top, left, bottom, right, with `auto_pad` worked out."""
    mode = node.get("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return list(node.get("pads", [0, 0, 0, 0]))
    before, after = network.shapes[node.inputs[0]][2:], network.shapes[node.outputs[0]][2:]
    if node.op == "ConvTranspose":
        before, after = after, before
    sides = zip(before, after, _extent(network, node), node.get("strides", [1, 1]), strict=True)
    totals = [max(0, (out - 1) * stride + extent - size) for size, out, extent, stride in sides]
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return less + more if mode == "SAME_UPPER" else more + less


def _extent(network: Network, node: Node) -> list[int]:
    return [(k - 1) * d + 1 for k, d in zip(kernel(network, node), node.get("dilations", [1, 1]), strict=True)]


def _attribute(name: str) -> Values:
    return lambda _, node: np.ravel(node.get(name, [])).tolist()


def _axis(node: Node, default: int) -> int:
    return int(node.get("axis", default)) % 4


def _operand_values(index: int) -> Values:
    return lambda network, node: [] if (values := network.operand(node, index)) is None else values.ravel().tolist()


def _broadcasts_simply(network: Network, node: Node) -> bool:
    full = network.shapes[node.outputs[0]]
    batch, channels = full[:2]
    shapes = {network.shapes[name] for name in node.inputs}
    return full in shapes and shapes <= {full, (batch, channels, 1, 1), (batch, 1, 1, 1)}


def _clips_from_zero(network: Network, node: Node) -> bool:
    low, high = network.operand(node, 1), network.operand(node, 2)
    return low is not None and high is not None and not low.any() and bool(np.all((high >= 1) & (high <= 127)))


def _scales_by_whole_numbers(network: Network, node: Node) -> bool:
    scales = network.operand(node, 2)
    if scales is None or scales.shape != (4,) or node.get("axes") or node.get("antialias"):
        return False
    most = {"nearest": 32, "linear": 4}.get(node.get("mode", "nearest"), 0)
    return scales[0] == scales[1] == 1 and all(scale == int(scale) and 1 <= scale <= most for scale in scales[2:])


def _samples_as_the_dla(_: Network, node: Node) -> bool:
    coordinates = node.get("coordinate_transformation_mode", "half_pixel")
    if node.get("mode", "nearest") != "nearest":
        return bool(coordinates == "half_pixel")
    return (coordinates, node.get("nearest_mode", "round_prefer_floor")) in {
        ("asymmetric", "floor"),
        ("half_pixel", "round_prefer_floor"),
        ("half_pixel", "round_prefer_ceil"),
    }


def _softmax_fits(network: Network, node: Node) -> bool:
    shape, modern = network.shapes[node.inputs[0]], network.opsets[""] >= 13
    axis = _axis(node, -1 if modern else 1)
    alone = shape[0] * shape[axis] == network.size(node.inputs[0])
    # Before opset 13, Softmax also ran over all later axes.
    return axis != 0 and (alone or (shape[axis] <= 1024 and (modern or axis == 3)))


_CONSTANT_OPERANDS = Need(
    "every input but the first to be constant", lambda network, node: network.variables(node) == node.inputs[:1]
)
_POOL = (
    Limit("window", kernel, 1, MAX_WINDOW),
    Limit("stride", _attribute("strides"), 1, 16),
    Limit("padding", pads, 0, 7),
    Limit("dilation", _attribute("dilations"), 1, 1),
)
_ELEMENTWISE = (
    Need(
        "no constant operand, unless it only scales or shifts whole channels",
        lambda network, node: network.variables(node) == node.inputs,
    ),
    Need("operands of one shape, or one value a channel, or a single value", _broadcasts_simply),
)

RULES: dict[str, tuple[Limit | Need, ...]] = {
    "Conv": (
        _CONSTANT_OPERANDS,
        Limit("kernel", kernel, 1, MAX_KERNEL),
        Limit("stride", _attribute("strides"), 1, 8),
        Limit("dilation", _attribute("dilations"), 1, 32),
        Limit("padding", pads, 0, 31),
        Need(
            "padding that is less than the kernel",
            lambda network, node: all(
                p < k for p, k in zip(pads(network, node), _extent(network, node) * 2, strict=True)
            ),
        ),
    ),
    "ConvTranspose": (
        _CONSTANT_OPERANDS,
        Limit("kernel", kernel, 1, MAX_KERNEL),
        Limit("stride", _attribute("strides"), 1, 32),
        Limit("dilation", _attribute("dilations"), 1, 1),
        Limit("number of groups", _attribute("group"), 1, 1),
        Limit("padding", pads, 0, 0),
        Limit("output padding", _attribute("output_padding"), 0, 0),
    ),
    "MaxPool": _POOL,
    "AveragePool": _POOL,
    "GlobalMaxPool": (),
    "Relu": (),
    "LeakyRelu": (),
    "Sigmoid": (),
    "Tanh": (),
    "Abs": (),
    "Clip": (Need("a lower bound of 0 and an upper bound of 1 to 127", _clips_from_zero),),
    "BatchNormalization": (_CONSTANT_OPERANDS,),
    "Add": _ELEMENTWISE,
    "Sub": _ELEMENTWISE,
    "Mul": _ELEMENTWISE,
    "Max": _ELEMENTWISE,
    "Sum": _ELEMENTWISE,
    "Div": _ELEMENTWISE,
    "Pow": _ELEMENTWISE,
    "LRN": (Need("a window of 3, 5, 7 or 9", lambda _, node: node.get("size") in (3, 5, 7, 9)),),
    "Concat": (
        Need("it to join along the channels", lambda _, node: _axis(node, 1) == 1),
        Need("two or more inputs, none constant", lambda net, node: len(net.variables(node)) == len(node.inputs) > 1),
    ),
    "Slice": (_CONSTANT_OPERANDS, Limit("step", _operand_values(4), 1, 1)),
    "Split": (_CONSTANT_OPERANDS,),
    "Resize": (
        _CONSTANT_OPERANDS,
        Need("whole scales of height and width, up to 32 for nearest and 4 for linear", _scales_by_whole_numbers),
        Need("half_pixel coordinates, or asymmetric ones rounded down for nearest", _samples_as_the_dla),
    ),
    "Softmax": (Need("one axis, not the batch, of at most 1024 values or with no other beside it", _softmax_fits),),
    "Reshape": (_CONSTANT_OPERANDS,),
    "Transpose": (Need("the batch to stay first", lambda _, node: node.get("perm", [3])[0] == 0),),
}


def objection(network: Network, node: Node) -> str | None:
    """Why the DLA cannot run this node, or None if it can."""
    if node.domain or node.op not in RULES:
        return f"the DLA has no {node.op} layer"
    batch = next((network.shapes[name][0] for name in network.inputs if len(network.shapes[name]) == 4), 1)
    for name in (*network.variables(node), *filter(None, node.outputs)):
        shape = network.shapes.get(name)
        if shape is None:
            return "the size of a tensor depends on the data, and the DLA needs fixed shapes"
        if network.dtypes[name] != np.float32:
            return f"it works on {network.dtypes[name]}, and the DLA takes only real numbers"
        if len(shape) != 4:
            return f"it has a tensor of {len(shape)} dimensions, and the DLA takes 4"
        if shape[0] != batch or batch > MAX_BATCH:
            return f"it has a batch of {shape[0]}, and the DLA takes one batch size throughout, up to {MAX_BATCH}"
        if max(shape) > MAX_SIDE or min(shape) < 1:
            return f"it has a tensor of {'x'.join(map(str, shape))}, and the DLA takes sides of 1 to {MAX_SIDE}"
    weights = [network.constants[name] for name in node.inputs if name in network.constants]
    if any(values.dtype == np.float32 and np.abs(values).max(initial=0) > FP16_MAX for values in weights):
        return f"it has a constant beyond {FP16_MAX}, and the DLA computes in FP16"
    return next(filter(None, (rule.broken(network, node) for rule in RULES[node.op])), None)
