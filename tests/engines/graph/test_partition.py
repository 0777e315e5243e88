import itertools

import numpy as np
import pytest

from engines.core.errors import BuildError, DoesNotFitDla, ModelError
from engines.core.plan import BuildConfig
from engines.core.tensors import size_bytes
from engines.graph.costs import multiply_adds
from engines.graph.folding import load_network
from engines.graph.layouts import dla_input, dla_output
from engines.graph.partition import cut_for_dla
from tests import graphs
from tests.engines.graph.plans import assert_exact, device_nodes, device_ops, plan_for

UNSUPPORTED = ("Erf", "Softplus", "Elu", "Neg")


def random_graph(path, seed, steps=(4, 11), more_often=()):
    """A few supported and unsupported nodes, each on earlier tensors of any size."""
    graph = graphs.Graph(seed)
    random = graph.random
    tensors = {graph.input("x", [1, 3, 12, 12]): (3, 12)}
    tensors[graph.conv("x", 3, 40, 5)] = (40, 12)
    for _ in range(random.integers(*steps)):
        name = str(random.choice(list(tensors)[-4:]))
        channels, side = tensors[name]
        kind = random.choice(["conv", "unary", "unsupported", "pool", "larger", "join", "slice", *more_often])
        if kind == "conv":
            after = int(random.integers(1, 40))
            tensors[graph.conv(name, channels, after, gain=1)] = (after, side)
        elif kind in ("unary", "unsupported"):
            op = random.choice(UNSUPPORTED if kind == "unsupported" else ("Relu", "Sigmoid", "Tanh"))
            tensors[graph.add(str(op), name)] = (channels, side)
        elif kind == "pool" and side > 1:
            tensors[graph.add("MaxPool", name, kernel_shape=[2, 2], strides=[2, 2])] = (channels, side // 2)
        elif kind == "larger" and side < 24:
            tensors[graph.add("Resize", name, "", [1.0, 1.0, 2.0, 2.0])] = (channels, 2 * side)
        elif kind == "slice" and channels > 1:
            tensors[graph.add("Slice", name, [0], [channels // 2], [1])] = (channels // 2, side)
        else:
            other = str(random.choice([other for other, shape in tensors.items() if shape[1] == side]))
            if tensors[other][0] == channels:
                tensors[graph.add("Add", name, other)] = (channels, side)
            else:
                tensors[graph.add("Concat", name, other, axis=1)] = (channels + tensors[other][0], side)
    read = {name for node in graph.nodes for name in node.input}
    outputs = [name for name in list(tensors)[1:] if name not in read or random.random() < 0.1]
    return graph.save(path, list(dict.fromkeys([list(tensors)[1]] * (seed % 2) + outputs)))


def merit(network, part):
    """Most multiply-adds first, then fewest bytes."""
    read_on_cpu = {*network.outputs, *(name for node in network.nodes if node not in part for name in node.inputs)}
    crossing = [dla_output(network, name) for node in part for name in node.outputs if name in read_on_cpu]
    crossing += [dla_input(network, "x")] if any("x" in node.inputs for node in part) else []
    return sum(multiply_adds(network, node) for node in part), -sum(map(size_bytes, crossing))


def closed_parts(network):
    producers = network.producers()
    able = [node for node in network.nodes if node.op not in UNSUPPORTED]
    for count in range(len(able) + 1):
        for part in itertools.combinations(able, count):
            if all(producers[name] in part for node in part for name in node.inputs if name in producers):
                yield part


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs_get_the_best_cut_and_an_exact_tail(tmp_path, seed):
    path = random_graph(tmp_path / "m.onnx", seed)
    network, _ = load_network(BuildConfig(path=path))
    best = max(merit(network, part) for part in closed_parts(network))
    assert merit(network, cut_for_dla(network, {}).device.nodes) == best

    if best[0] < 0.2 * sum(multiply_adds(network, node) for node in network.nodes):
        with pytest.raises(DoesNotFitDla):
            plan_for(path, task="raw")
        return
    plan, folder = plan_for(path, task="raw")
    assert not set(device_ops(folder)) & set(UNSUPPORTED)
    assert len(plan.moved) + len(device_ops(folder)) == len(network.nodes)
    assert_exact(path, plan, folder)


def test_the_cut_moves_to_where_few_bytes_cross_and_says_why(tmp_path):
    graph = graphs.Graph()
    x = graph.conv(graph.input("x", [1, 3, 16, 16]), 3, 16, name="conv")
    x = graph.add("MaxPool", x, kernel_shape=[4, 4], strides=[4, 4], name="smaller")
    x = graph.add("Resize", x, "", [1.0, 1.0, 2.0, 2.0], name="larger")
    plan, _ = plan_for(
        graph.save(tmp_path / "m.onnx", [graph.add("Relu", graph.add("Erf", x, name="erf"), name="end")])
    )
    assert [spec.name for spec in plan.outputs] == ["smaller_out"]
    assert {node.name: node.reason for node in plan.moved} == {
        "larger": "the DLA could run it, but more bytes would cross",
        "erf": "the DLA has no Erf layer",
        "end": "it comes after erf",
    }


def conv(graph, x, kernel=1, **options):
    return graph.conv(x, 4, 4, kernel, **options)


def pool(window, **options):
    return lambda g, x: g.add("AveragePool", x, kernel_shape=[window] * 2, **options)


def resize(scale, **options):
    return lambda g, x: g.add("Resize", x, "", [1.0, 1.0, scale, scale], **options)


@pytest.mark.parametrize(
    ("accepted", "refused", "reason"),
    [
        (lambda g, x: conv(g, x, 32), lambda g, x: conv(g, x, 33), "kernel is 33"),
        (lambda g, x: conv(g, x, stride=8), lambda g, x: conv(g, x, stride=9), "stride is 9"),
        (
            lambda g, x: conv(g, x, 3, pads=[2] * 4),
            lambda g, x: conv(g, x, 3, pads=[0, 0, 0, 3]),
            "less than the kernel",
        ),
        (pool(8, auto_pad="SAME_UPPER"), pool(9), "window is 9"),
        (pool(2, strides=[16, 16]), pool(2, strides=[17, 1]), "stride is 17"),
        (resize(4.0, mode="linear"), resize(5.0, mode="linear"), "whole scales"),
        (resize(2.0), resize(1.5), "whole scales"),
        (resize(2.0), resize(2.0, coordinate_transformation_mode="align_corners"), "half_pixel"),
        (lambda g, x: g.add("Clip", x, 0.0, 6.0), lambda g, x: g.add("Clip", x, -1.0, 6.0), "lower bound of 0"),
        (lambda g, x: g.add("Concat", x, x, axis=-3), lambda g, x: g.add("Concat", x, x, axis=2), "along the channels"),
        (
            lambda g, x: g.add("Slice", x, [1], [9], [2]),
            lambda g, x: g.add("Slice", x, [1], [9], [2], [2]),
            "step is 2",
        ),
        (
            lambda g, x: g.add("Max", x, g.add("GlobalMaxPool", x)),
            lambda g, x: g.add("Max", x, g.add("Slice", x, [0], [1], [2])),
            "one shape",
        ),
        (lambda g, x: g.add("Max", x, conv(g, x)), lambda g, x: g.add("Max", x, 1.0), "no constant operand"),
        (
            lambda g, x: conv(g, x, bias=np.full(4, 6e4)),
            lambda g, x: conv(g, x, bias=np.full(4, 7e4)),
            "computes in FP16",
        ),
        (
            lambda g, x: g.add("Reshape", x, [1, 2, 68, 34]),
            lambda g, x: g.add("Reshape", x, [2, 2, 34, 34]),
            "batch of 2",
        ),
        (lambda g, x: g.add("LRN", x, size=9), lambda g, x: g.add("LRN", x, size=11), "3, 5, 7 or 9"),
        (
            lambda g, x: g.add("Reshape", g.add("Concat", x, x, axis=1), [1, 2, 1, -1]),
            lambda g, x: g.add("Reshape", g.add("Concat", x, x, axis=1), [1, 1, 1, -1]),
            "sides of 1 to 8192",
        ),
        (
            lambda g, x: g.add("ConvTranspose", x, np.ones((4, 4, 2, 2)), strides=[2, 2]),
            lambda g, x: g.add("ConvTranspose", x, np.ones((4, 4, 4, 4)), strides=[2, 2], pads=[1] * 4),
            "padding is 1",
        ),
    ],
)
def test_each_limit_is_held_from_both_sides(tmp_path, accepted, refused, reason):
    def objections(layer):
        graph = graphs.Graph()
        path = graph.save(tmp_path / "m.onnx", [layer(graph, graph.input("x", [1, 4, 34, 34]))])
        moved = cut_for_dla(load_network(BuildConfig(path=path))[0], {}).moved
        return [node.reason for node in moved if "more bytes" not in node.reason]

    assert objections(accepted) == []
    assert reason in objections(refused)[0]


def test_what_tensorrt_rejects_is_cut_off(tmp_path):
    path = graphs.classifier(tmp_path / "m.onnx")
    plan, folder = plan_for(path, task="raw", rejected={"logits": "the buffer is too small"})
    assert "logits" not in [node.name for node in device_nodes(folder)]
    assert plan.moved[0].reason == "TensorRT rejects it: the buffer is too small"
    assert_exact(path, plan, folder)
    with pytest.raises(DoesNotFitDla, match="stops at stem: TensorRT rejects it"):
        plan_for(path, rejected={"stem": "no"})
    with pytest.raises(BuildError, match="no node for"):
        plan_for(path, rejected={"unheard of": "no"})


def test_a_model_that_hardly_fits_is_refused_for_the_dla_alone(tmp_path):
    graph = graphs.Graph()
    x = graph.add("Erf", graph.conv(graph.input("x", [1, 4, 8, 8]), 4, 4), name="early")
    path = graph.save(tmp_path / "m.onnx", [graph.conv(x, 4, 4, 3)])
    with pytest.raises(DoesNotFitDla, match=r"10% of its multiply-adds .* early: the DLA has no Erf layer.*gpu"):
        plan_for(path)
    for target in ("gpu", "cpu"):
        plan, folder = plan_for(path, target)
        assert (plan.device_macs, plan.tail_inputs) == (4 * 4 * 64 * 10, ())
        assert_exact(path, plan, folder)
    with pytest.raises(DoesNotFitDla, match="no convolution"):
        plan_for(graph.save(path, [graph.add("Relu", "x")]))
    with pytest.raises(ModelError, match="no FP32"):
        plan_for(path, precision="fp32")


@pytest.mark.parametrize(
    ("shape", "second_reader", "layouts"),
    [
        ((1, 3, 8, 32), False, ("dla_hwc4", "chw16")),
        ((1, 3, 8, 32), True, ("dla_linear", "chw16")),
        ((1, 2, 8, 32), False, ("dla_linear", "chw16")),
        ((1, 16, 7, 7), False, ("chw16", "chw16")),
        ((1, 1, 8, 32), False, ("dla_hwc4", "dla_linear")),
    ],
)
def test_layouts(tmp_path, shape, second_reader, layouts):
    graph = graphs.Graph()
    x = graph.conv(graph.input("x", shape), shape[1], 1 if shape[1] == 1 else 16)
    x = graph.add("Add", x, graph.conv("x", 3, 16)) if second_reader else x
    plan, _ = plan_for(graph.save(tmp_path / "m.onnx", [x]))
    assert (plan.inputs[0].layout, plan.outputs[0].layout) == layouts


def test_traffic_counts_a_layer_and_its_activation_once(tmp_path):
    graph = graphs.Graph()
    path = graph.save(tmp_path / "m.onnx", [graph.silu(graph.conv(graph.input("x", [1, 4, 8, 8]), 4, 6, 3))])
    values = 4 * 64 + (6 * 4 * 9 + 6) + 6 * 64
    assert [plan_for(path, target)[0].traffic_bytes for target in ("dla", "cpu")] == [2 * values, 4 * values]
