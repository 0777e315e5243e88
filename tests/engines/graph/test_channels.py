"""Channel shuffles and constant channels stay on the DLA, and compute the same."""

import numpy as np
import pytest

from engines.builds.planner import draft_plan
from engines.core.plan import BuildConfig
from engines.graph.costs import total_multiply_adds
from engines.graph.folding import load_network
from engines.graph.network import Runner, probe_inputs
from tests import graphs
from tests.engines.graph.plans import assert_exact, device_nodes, device_ops, noise, plan_for
from tests.engines.graph.test_int8 import int8_error
from tests.servers import run_abreast


def planned(tmp_path, build, shape=(1, 3, 6, 10), **settings):
    """A convolution to 12 channels, and what `build` puts after it."""
    graph = graphs.Graph()
    x = graph.add("Relu", graph.conv(graph.input("x", shape), 3, 12, 3))
    path = graph.save(tmp_path / "m.onnx", [build(graph, x)])
    plan, folder = plan_for(path, **{"task": "raw"} | settings)
    assert_exact(path, plan, folder)
    assert plan.total_macs == total_multiply_adds(load_network(BuildConfig(path=path))[0])
    return plan, folder


def shuffle(graph, x, groups=2, sides=(6, 10), order=(0, 2, 1, 3, 4)):
    grouped = graph.add("Reshape", x, [1, groups, -1, *sides])
    return graph.add("Reshape", graph.add("Transpose", grouped, perm=order), [1, -1, *sides])


def unit(graph, x, sides=(6, 10)):
    """ShuffleNetV2's: half of the shuffled channels pass, and half are convolved."""
    kept, changed = graph.add("Split", shuffle(graph, x, sides=sides), axis=1, outputs=2)
    return graph.add("Concat", kept, graph.add("Relu", graph.conv(changed, 6, 6, 3)), axis=1)


def fastest_unit(graph, x):
    """As YOLO-FastestV2 writes it, with the channels in the batch's place."""
    pairs = graph.add("Transpose", graph.add("Reshape", x, [6, 2, 60]), perm=[1, 0, 2])
    halves = graph.add("Reshape", pairs, [2, -1, 6, 6, 10])
    kept, changed = (graph.add("Gather", halves, np.int64(index), axis=0) for index in (0, 1))
    return graph.add("Concat", kept, graph.conv(changed, 6, 6), axis=1)


def depthwise(graph, x):
    return graph.add("Conv", x, graph.random.normal(size=(12, 1, 3, 3)), group=12)


@pytest.mark.parametrize(
    ("build", "convolutions"),
    [
        (lambda g, x: g.conv(shuffle(g, x, 3), 12, 4, 3), 2),
        (lambda g, x: depthwise(g, shuffle(g, x, 4)), 3),
        (lambda g, x: g.conv(unit(g, unit(g, x)), 12, 4), 6),
        (lambda g, x: g.conv(fastest_unit(g, x), 12, 4), 4),
        (lambda g, x: g.conv(g.add("Gather", x, [5, 0, 5, -1], axis=1), 4, 4), 2),
        (lambda g, x: g.conv(g.add("Slice", x, [-1], [-99], [1], [-2]), 6, 4), 2),
    ],
)
def test_moved_channels_become_weights(tmp_path, build, convolutions):
    plan, folder = planned(tmp_path, build)
    assert (plan.moved, plan.device_macs) == ((), plan.total_macs)
    assert device_ops(folder).count("Conv") == convolutions
    assert set(device_ops(folder)) <= {"Conv", "Relu", "Concat"}


@pytest.mark.parametrize("order", [(0, 2, 1, 4, 3), (0, 3, 2, 1, 4)])
def test_moves_that_mix_pixels_are_no_channel_shuffle(tmp_path, order):
    plan, _ = planned(tmp_path, lambda g, x: g.conv(shuffle(g, x, order=order), 12, 2))
    assert "Transpose" in [node.op for node in plan.moved]


def coordinates(height, width):
    return np.indices((height, width))[None] / [[[[height]], [[width]]]]


@pytest.mark.parametrize(
    "constant",
    [
        np.broadcast_to(np.array([0.0, -2.0]).reshape(1, 2, 1, 1), (1, 2, 6, 10)),
        coordinates(6, 10),
        coordinates(40, 64),
        np.random.default_rng(0).random((1, 2, 47, 23)),
    ],
)
def test_constant_channels_become_weights(tmp_path, constant):
    def join(graph, x):
        return graph.conv(graph.add("Concat", constant, x, constant, axis=1), 16, 4, 3)

    plan, _ = planned(tmp_path, join, (1, 3, *constant.shape[2:]))
    assert (plan.moved, plan.device_macs) == ((), plan.total_macs)


@pytest.mark.parametrize(
    ("scale", "mode", "coordinates", "stays"),
    [
        (2.0, "linear", "pytorch_half_pixel", True),
        (0.5, "linear", "pytorch_half_pixel", True),
        (0.5, "nearest", "asymmetric", True),
        (0.55, "linear", "half_pixel", False),
        (0.5, "linear", "align_corners", False),
    ],
)
def test_resizing_as_nanodet_does_stays_on_the_dla(tmp_path, scale, mode, coordinates, stays):
    def resize(graph, x):
        options = {"mode": mode, "coordinate_transformation_mode": coordinates}
        return graph.conv(graph.add("Resize", x, "", [1.0, 1.0, scale, scale], **options), 12, 2)

    assert (not planned(tmp_path, resize)[0].moved) == stays


def classifier(graph, x):
    x = graph.add("Concat", unit(graph, unit(graph, x, (24, 24)), (24, 24)), coordinates(24, 24), axis=1)
    x = graph.add("Relu", graph.conv(x, 14, 8, 3, 3))
    return graph.conv(x, 8, 5, 8, pads=[0] * 4)


def test_in_int8_a_copy_of_channels_keeps_their_scale(tmp_path):
    images = graphs.pictures(tmp_path / "images", 3)
    plan, folder = planned(tmp_path, classifier, (1, 3, 24, 24), task="classify", precision="int8", calibration=images)
    copies = [node for node in device_nodes(folder) if node.name.endswith("/copy")]
    assert len(copies) == 2
    assert all(plan.scales[node.input[0]] == plan.scales[node.output[0]] for node in copies)
    assert len(plan.fp16_nodes) == 1
    assert int8_error(plan, folder, noise(plan)) < 0.05


def test_the_stand_in_dla_builds_and_runs_them(tmp_path):
    planned(tmp_path, classifier, (1, 3, 24, 24))
    graphs.pictures(tmp_path / "images", 3)
    options = ("--task", "classify", "--device", "dla", "--precision", "int8", "--calibration", "images")
    run = run_abreast("eval", "m.onnx", "--images", "images", *options, jetson=True, cwd=tmp_path)
    assert run.returncode == 0, run.stderr
    assert "rejects" not in run.stderr


@pytest.mark.parametrize("name", ["yolov5-lite-e", "nanodet_m_320"])
def test_trained_shuffle_nets_fit_the_dla_and_compute_the_same(shared_data, name):
    settings = BuildConfig(path=shared_data / "zoo" / f"{name}.onnx", task="raw")
    plan, cut = draft_plan(settings, "dla")
    assert plan.device_macs >= 0.95 * plan.total_macs
    feeds = probe_inputs(cut.device)
    results = Runner(cut.tail)(Runner(cut.device)(feeds))
    for output, expected in graphs.run(settings.path, feeds).items():
        np.testing.assert_allclose(results[output], expected, atol=2e-4, rtol=1e-4)
