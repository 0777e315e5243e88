"""Runs plans in FP32, and holds them against the models that they came from."""

import numpy as np
import onnx

from engines.builds.planner import make_plan
from engines.core.plan import DEVICE_GRAPH_FILE, TAIL_GRAPH_FILE, BuildConfig
from tests.graphs import run


def plan_for(path, target="dla", rejected=None, folder=None, **settings):
    """The plan and its folder."""
    folder = folder or path.with_suffix(f".{target}")
    return make_plan(BuildConfig(path=path, **settings), target, folder, rejected=rejected or {}), folder


def noise(plan, seed=1):
    random = np.random.default_rng(seed)
    return {spec.name: random.random(spec.shape).astype(spec.dtype) for spec in plan.model_inputs}


def run_plan(plan, folder, feeds):
    if plan.segments:
        known = run_segments(plan, folder, feeds)
        return {spec.name: known[spec.name] for spec in plan.results}
    values = run(folder / DEVICE_GRAPH_FILE, feeds)
    assert {name: value.shape for name, value in values.items()} == {spec.name: spec.shape for spec in plan.outputs}
    if plan.tail_inputs:
        values = run(folder / TAIL_GRAPH_FILE, {name: (feeds | values)[name] for name in plan.tail_inputs})
    assert {name: value.shape for name, value in values.items()} == {spec.name: spec.shape for spec in plan.results}
    return values


def run_segments(plan, folder, feeds):
    """Every segment's inputs and outputs."""
    known = dict(feeds)
    for index, segment in enumerate(plan.segments):
        values = run(folder / plan.graph_file(index), {spec.name: known[spec.name] for spec in segment.inputs})
        assert {name: value.shape for name, value in values.items()} == {s.name: s.shape for s in segment.outputs}
        known |= values
    return known


def assert_exact(path, plan, folder):
    feeds = noise(plan)
    expected, results = run(path, feeds), run_plan(plan, folder, feeds)
    assert results.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(results[name], values, rtol=1e-4, atol=1e-4, err_msg=name)
    for graph in folder.glob("*.onnx"):
        onnx.checker.check_model(graph, full_check=True)


def decode(plan, values, order=None):
    """YOLOv5's rows from a plan's results."""
    if plan.head is None:
        return values[plan.results[0].name][0]
    parts = []
    for index in order or range(len(plan.head.levels)):
        level = plan.head.levels[index]
        logits = values[level.tensor][0].astype(np.float64)
        s = 1 / (1 + np.exp(-logits.reshape(len(level.anchors), -1, *logits.shape[1:])))
        y, x = np.indices(logits.shape[1:])
        s[:, 0], s[:, 1] = (2 * s[:, 0] - 0.5 + x) * level.stride, (2 * s[:, 1] - 0.5 + y) * level.stride
        s[:, 2:4] = (2 * s[:, 2:4]) ** 2 * np.array(level.anchors)[:, :, None, None]
        parts.append(s.transpose(0, 2, 3, 1).reshape(-1, s.shape[1]))
    return np.concatenate(parts)


def device_nodes(folder):
    return onnx.load(folder / DEVICE_GRAPH_FILE).graph.node


def device_ops(folder):
    return [node.op_type for node in device_nodes(folder)]
