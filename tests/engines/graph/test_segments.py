"""Cuts that return to the DLA, or call on the GPU."""

import itertools
from collections import Counter

import numpy as np
import pytest

from engines.builds.planner import draft_plan
from engines.core.errors import DoesNotFitDla
from engines.core.plan import BuildConfig
from engines.core.tensors import size_bytes
from engines.graph.folding import load_network
from engines.graph.layouts import dla_output
from engines.graph.paces import PACES, layer_ns
from engines.graph.partition import cut_for_dla
from engines.graph.segments import cut_into_segments
from tests import graphs
from tests.engines.graph.plans import assert_exact, plan_for
from tests.engines.graph.test_partition import UNSUPPORTED, random_graph
from tests.segmented import eager_to_cut, segmented_classifier, with_heavy_tail

MORE_OFTEN = ("conv", "conv", "unsupported")


def devices(plan):
    return [segment.device for segment in plan.segments]


def test_random_graphs_in_segments_equal_the_whole(tmp_path):
    seen = Counter()
    for seed in range(24):
        path, most = random_graph(tmp_path / "m.onnx", seed, (12, 30), MORE_OFTEN), 2 + seed % 3
        with eager_to_cut():
            plan, folder = plan_for(path, task="raw", max_dla_segments=most, unsupported_on=("cpu", "gpu")[seed % 2])
        assert_exact(path, plan, folder)
        assert {file.name for file in folder.glob("segment-*")} <= set(map(plan.graph_file, range(len(plan.segments))))
        if not plan.segments:
            continue
        on_dla = plan.device_segments()
        assert list(on_dla) == list(range(0, len(plan.segments), 2)) and len(on_dla) <= most
        assert sum(segment.macs for segment in on_dla.values()) == plan.device_macs
        assert sum(segment.macs for segment in plan.segments) == plan.total_macs
        specs = {spec for segment in on_dla.values() for spec in (*segment.inputs, *segment.outputs)}
        assert len(specs) == len({spec.name for spec in specs}), "one buffer has one layout"
        seen.update([len(on_dla), *devices(plan), "passed on" if specs - {*plan.inputs, *plan.outputs} else ""])
    assert min(seen[kind] for kind in (2, 3, "cpu", "gpu", "passed on")) >= 3, seen


def predicted_ns(network, on_host):
    """The time, and the number of DLA segments that it takes at least."""
    turn = dict.fromkeys(network.inputs, 0)
    sides = {name: {"cpu"} for name in (*network.inputs, *network.outputs)}
    total = 0
    for node in network.nodes:
        side, earliest = "cpu" if node in on_host else "dla", max(turn[name] for name in network.variables(node))
        turn[node.outputs[0]] = earliest if earliest % 2 == (side == "cpu") else earliest + 1
        total += layer_ns(network, node, side)
        for name in (*network.variables(node), *node.outputs):
            sides.setdefault(name, set()).add(side)
    crossing = sum(size_bytes(dla_output(network, name)) for name in sides if len(sides[name]) == 2)
    count = max(turn.values()) // 2 + 1
    return total + crossing * PACES["dla"].crossing_byte + count * PACES["dla"].start, count


def test_the_cut_is_nearly_always_the_fastest_of_all_and_never_slower_than_one_piece(tmp_path):
    ratios = []
    for seed in range(60):
        network, _ = load_network(BuildConfig(path=random_graph(tmp_path / "m.onnx", seed, (8, 12), MORE_OFTEN)))
        first, *others = [node for node in network.nodes if node.op not in UNSUPPORTED]
        in_one, everything = cut_for_dla(network, {}), set(network.nodes)
        if len(others) > 8 or in_one.tail is None or first.inputs[0] != "x" or first.op != "Conv":
            continue
        with eager_to_cut(start_ns=5000):
            cut = cut_into_segments(network, in_one, {}, 2, use_gpu=False)
            (chosen, _), (plain, _) = (predicted_ns(network, everything - set(c.device.nodes)) for c in (cut, in_one))
            parts = (part for count in range(len(others) + 1) for part in itertools.combinations(others, count))
            times = (predicted_ns(network, everything - {first, *part}) for part in parts)
            best, count = min(each for each in times if each[1] <= 2)
        assert chosen < plain if cut.segments else cut is in_one
        ratios += [chosen / best] * (count == 2)
    assert len(ratios) >= 15 and np.mean(np.less(ratios, 1.001)) >= 0.9, ratios


def test_a_return_must_pay_for_its_submission_and_its_crossings(tmp_path):
    def plan(side, kernel):
        graph = graphs.Graph()
        x = graph.add("Erf", graph.conv(graph.input("x", [1, 16, side, side]), 16, 16, 3))
        return plan_for(graph.save(tmp_path / "m.onnx", [graph.conv(x, 16, 16, kernel)]), task="raw")[0]

    assert devices(plan(128, 3)) == ["dla", "cpu", "dla"]
    assert devices(plan(16, 3)) == [], "the submission takes longer than the layer"
    assert devices(plan(256, 1)) == [], "so do the crossings"


def test_the_limit_keeps_some_blocks_off_the_dla_and_says_so(tmp_path):
    path = segmented_classifier(tmp_path / "m.onnx", blocks=5, rounds=1)
    plans = [plan_for(path, max_dla_segments=most, unsupported_on="gpu")[0] for most in (2, None, 16)]
    assert [len(plan.device_segments()) for plan in plans] == [2, 4, 6]
    assert plans[0].device_macs < plans[1].device_macs < plans[2].device_macs
    assert [any("max_dla_segments" in node.reason for node in plan.moved) for plan in plans] == [True, True, False]
    assert plan_for(segmented_classifier(path), max_dla_segments=1)[0].segments == ()


def test_only_a_block_that_is_worth_the_journey_goes_to_the_gpu(tmp_path):
    path = segmented_classifier(tmp_path / "m.onnx", tail=True)
    assert devices(plan_for(path, unsupported_on="gpu")[0]) == ["dla", "gpu", "dla", "cpu"]
    plan, folder = plan_for(with_heavy_tail(path), unsupported_on="gpu")
    assert (devices(plan), plan.tail_inputs) == (["dla", "gpu"], ())
    assert_exact(path, plan, folder)
    assert plan_for(path)[0].segments == ()
    light = graphs.detector(path, obstacle="Erf")
    assert plan_for(light, unsupported_on="gpu")[0] == plan_for(light)[0]


def test_a_model_that_segments_would_leave_mostly_to_the_cpu_is_still_refused(tmp_path):
    def save(rounds):
        graph = graphs.Graph()
        x = graph.add("Reshape", graph.conv(graph.input("x", [1, 16, 32, 32]), 16, 16), [1, 128, 128])
        for _ in range(rounds):
            x = graph.add("Tanh", graph.add("MatMul", x, x))
        return graph.save(tmp_path / "m.onnx", [graph.conv(graph.add("Reshape", x, [1, 16, 32, 32]), 16, 16, 11)])

    assert devices(plan_for(save(1))[0]) == ["dla", "cpu", "dla"]
    with pytest.raises(DoesNotFitDla):
        plan_for(save(8))
    assert devices(plan_for(save(8), unsupported_on="gpu")[0]) == ["dla", "gpu", "dla"]


@pytest.mark.parametrize("unsupported_on", ["cpu", "gpu"])
def test_an_output_may_be_an_input_a_constant_or_any_segments_own(tmp_path, unsupported_on):
    graph = graphs.Graph()
    early = graph.conv(graph.input("x", [1, 8, 8, 8]), 8, 8, 3)
    between = graph.add("Erf", graph.add("Mul", graph.add("Erf", early), "x"))
    late = graph.conv(graph.add("Add", between, graph.input("y", [1, 8, 8, 8])), 8, 8, 3)
    constant = graph.add("Identity", np.ones(3))
    for more in ([], ["x"], [constant], [constant, graph.add("Erf", late)]):
        path = graph.save(tmp_path / "m.onnx", [late, between, early, *more])
        with eager_to_cut():
            plan, folder = plan_for(path, task="raw", unsupported_on=unsupported_on)
        assert len(plan.device_segments()) > 1
        assert_exact(path, plan, folder)


def test_a_tail_that_only_passes_an_input_on_makes_no_segments(tmp_path):
    graph = graphs.Graph()
    path = graph.save(tmp_path / "m.onnx", [graph.conv(graph.input("x", [1, 8, 8, 8]), 8, 8), "x"])
    plan, _ = plan_for(path, task="raw")
    assert plan.tail_inputs and not plan.segments


def test_a_tensor_of_no_fixed_shape_never_lies_between_segments(tmp_path):
    graph = graphs.Graph()
    x = graph.conv(graph.input("x", [1, 8, 8, 8]), 8, 8, 3)
    places = graph.add("Cast", graph.add("NonZero", graph.add("Relu", x)), to=1)
    late = graph.add("ReduceSum", graph.conv(graph.add("Erf", x), 8, 8, 3), keepdims=0)
    path = graph.save(tmp_path / "m.onnx", [graph.add("ReduceSum", graph.add("Mul", places, late), keepdims=0)])
    with eager_to_cut():
        assert plan_for(path, task="raw")[0].segments == ()


@pytest.mark.parametrize(("model", "segments"), [("yolo11n", 2), ("yolo26n", 3)])
def test_yolos_with_attention_leave_only_that_to_the_cpu(shared_data, model, segments):
    plan, _ = draft_plan(BuildConfig(path=shared_data / "zoo" / f"{model}.onnx"), "dla")
    assert devices(plan) == (["dla", "cpu"] * segments)[:-1]
    assert plan.device_macs >= 0.95 * plan.total_macs
