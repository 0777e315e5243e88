import itertools

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

from engines.core.plan import DEVICE_GRAPH_FILE
from tests import graphs
from tests.engines.graph.plans import assert_exact, device_nodes, device_ops, plan_for


def rewritten(tmp_path, build, shape=(1, 4, 12, 12), opset=14):
    """Plans a convolution and what `build` puts after it, and checks that the result is exact."""
    graph = graphs.Graph(opset=opset)
    x = graph.conv(graph.input("x", shape), shape[1], 4, 5)
    path = graph.save(tmp_path / "m.onnx", [build(graph, x)])
    plan, folder = plan_for(path, task="raw")
    assert_exact(path, plan, folder)
    return [node.op for node in plan.moved], folder


def focus(graph, x, pixels=((0, 0), (1, 0), (0, 1), (1, 1)), end=2**31):
    parts = [graph.add("Slice", graph.add("Slice", x, [y], [end], [2], [2]), [c], [end], [-1], [2]) for y, c in pixels]
    return graph.add("Concat", *parts, axis=1)


@pytest.mark.parametrize(
    ("build", "kernels"),
    [
        (lambda g, x: g.conv(focus(g, x), 16, 5, 3), [[6, 6]]),
        (lambda g, x: g.conv(focus(g, x, ((1, 1), (0, 1), (1, 1))), 12, 5, 3, 2), [[6, 6]]),
        (lambda g, x: g.conv(g.add("Tanh", focus(g, x)), 16, 5), [[2, 2], [1, 1]]),
        (lambda g, x: g.conv(focus(g, x), 16, 5, 3, dilations=[2, 2]), [[2, 2], [3, 3]]),
        (lambda g, x: g.conv(g.add("SpaceToDepth", x, blocksize=3), 36, 5), [[3, 3]]),
    ],
)
def test_focus_becomes_a_convolution(tmp_path, build, kernels):
    moved, folder = rewritten(tmp_path, build)
    assert moved == []
    attributes = [a for node in device_nodes(folder)[1:] for a in node.attribute]
    assert [list(a.ints) for a in attributes if a.name == "kernel_shape"] == kernels


def test_slices_that_stop_early_are_no_focus(tmp_path):
    assert "Concat" in rewritten(tmp_path, lambda g, x: focus(g, x, end=8))[0]


@pytest.mark.parametrize(
    ("window", "options", "count"),
    [
        ([9, 9], {"pads": [4] * 4}, 2),
        ([13, 13], {"pads": [6] * 4}, 2),
        ([15, 3], {"pads": [7, 1, 7, 1], "strides": [2, 3]}, 3),
        ([9, 9], {"auto_pad": "SAME_UPPER"}, 2),
        ([10, 12], {"strides": [2, 2]}, 2),
    ],
)
def test_large_max_pools_become_chains(tmp_path, window, options, count):
    moved, folder = rewritten(tmp_path, lambda g, x: g.conv(g.add("MaxPool", x, kernel_shape=window, **options), 4, 2))
    assert (moved, device_ops(folder).count("MaxPool")) == ([], count)


def test_a_lopsided_max_pool_stays_as_it_is(tmp_path):
    assert rewritten(tmp_path, lambda g, x: g.add("MaxPool", x, kernel_shape=[9, 9], pads=[1, 1, 4, 4]))[0] == [
        "MaxPool"
    ]


def dense(graph, x, before, after, **options):
    weight = graph.random.normal(0, before**-0.5, (after, before) if options.get("transB") else (before, after))
    return graph.add("Gemm", x, weight, graph.random.normal(size=after), **options)


@pytest.mark.parametrize("sides", [(7, 7), (1, 1), (10, 12), (13, 26), (64, 3)])
def test_global_average_pooling_and_a_gemm_stay_on_the_dla(tmp_path, sides):
    def head(graph, x):
        return dense(graph, graph.add("Flatten", graph.add("GlobalAveragePool", x)), 4, 6, transB=1)

    assert rewritten(tmp_path, head, (1, 4, *sides))[0] == ["Reshape"]


def test_an_average_over_a_large_prime_side_goes_to_the_tail(tmp_path):
    assert rewritten(tmp_path, lambda g, x: g.add("GlobalAveragePool", x), (1, 4, 37, 4))[0] == ["GlobalAveragePool"]


@pytest.mark.parametrize(
    "head",
    [
        lambda g, x: dense(g, g.add("ReduceMean", x, axes=[-1, -2], keepdims=0), 4, 6, alpha=0.5, beta=2.0),
        lambda g, x: g.add("MatMul", g.add("Squeeze", g.add("ReduceMean", x, axes=[2, 3]), [2, 3]), np.eye(4, 6)),
        lambda g, x: dense(g, g.add("Flatten", g.add("AveragePool", x, kernel_shape=[12, 12])), 4, 6),
        lambda g, x: dense(g, g.add("Relu", dense(g, g.add("Reshape", x, [1, -1]), 576, 9)), 9, 6, transB=1),
        lambda g, x: dense(g, g.add("HardSwish", dense(g, g.add("Flatten", x), 576, 9)), 9, 6),
        lambda g, x: dense(g, g.silu(g.add("Sub", np.arange(9.0), dense(g, g.add("Flatten", x), 576, 9))), 9, 6),
    ],
)
def test_other_classifier_heads_stay_on_the_dla(tmp_path, head):
    assert rewritten(tmp_path, head)[0] == ["Reshape"]


def test_squeeze_and_excitation_stays_on_the_dla(tmp_path):
    def block(graph, x):
        gate = dense(graph, graph.add("Flatten", graph.add("GlobalAveragePool", x)), 4, 4)
        gate = graph.add("Reshape", graph.add("HardSigmoid", gate, alpha=0.9, beta=0.4), [1, 4, 1, 1])
        return graph.conv(graph.add("Mul", x, gate), 4, 2)

    assert rewritten(tmp_path, block)[0] == []


def test_a_resize_to_a_size_gets_scales(tmp_path):
    def to_size(side):
        return lambda g, x: g.conv(g.add("Resize", x, "", "", [1, 4, side, side]), 4, 2)

    assert rewritten(tmp_path, to_size(24))[0] == []
    assert rewritten(tmp_path, to_size(18))[0] == ["Resize", "Conv"]


CHANNELS = np.array([0.5, -2.0, 3.0, 0.25]).reshape(4, 1, 1)


@pytest.mark.parametrize("constant", [1.5, CHANNELS, np.broadcast_to(CHANNELS, (1, 4, 12, 12))])
@pytest.mark.parametrize(
    ("op", "constant_first"),
    [*itertools.product(("Add", "Sum", "Sub", "Mul"), (False, True)), ("Div", False), ("PRelu", False)],
)
def test_a_constant_operand_becomes_weights(tmp_path, op, constant_first, constant):
    def layer(graph, x):
        x = graph.add("Tanh", x)  # or the constant would be folded into the convolution
        return graph.conv(graph.add(op, *((constant, x) if constant_first else (x, constant))), 4, 2, 3)

    moved, folder = rewritten(tmp_path, layer)
    assert moved == []
    computed = {name for node in device_nodes(folder) for name in node.output}
    takes_weights = ("Conv", "BatchNormalization")
    assert all(computed >= set(node.input) for node in device_nodes(folder) if node.op_type not in takes_weights)


@pytest.mark.parametrize(
    "layer",
    [
        lambda g, x: g.add("Add", x, np.arange(12.0)),
        lambda g, x: g.add("Div", 2.0, g.add("Sigmoid", x)),
        lambda g, x: g.add("Pow", x, 3.0),
    ],
)
def test_a_constant_that_is_no_scale_or_shift_goes_to_the_tail(tmp_path, layer):
    assert rewritten(tmp_path, layer)[0]


@pytest.mark.parametrize(
    ("bounds", "starts", "ends"),
    [
        (([1], [2**63 - 1], [1]), [0, 1, 0, 0], [1, 4, 12, 12]),
        (([-5, -99], [-1, 3], [-1, 2], [1, 1]), [0, 0, 0, 7], [1, 4, 3, 11]),
        (([0, 2], [1, 3]), [0, 2, 0, 0], [1, 3, 12, 12]),
    ],
)
def test_slice_bounds_become_int32(tmp_path, bounds, starts, ends):
    moved, folder = rewritten(tmp_path, lambda g, x: g.conv(g.add("Slice", x, *bounds), ends[1] - starts[1], 2))
    constants = {item.name: to_array(item) for item in onnx.load(folder / DEVICE_GRAPH_FILE).graph.initializer}
    operands = [constants[name] for name in device_nodes(folder)[1].input[1:]]
    assert (moved, {values.dtype.name for values in operands}) == ([], {"int32"})
    assert [values.tolist() for values in operands[:2]] == [starts, ends]
