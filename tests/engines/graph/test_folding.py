import logging

import numpy as np
import onnx
import onnxslim
import pytest
from onnx import helper

from engines.core.errors import ModelError
from engines.core.plan import DEVICE_GRAPH_FILE, Preprocess
from tests import graphs
from tests.engines.graph.plans import assert_exact, device_nodes, device_ops, noise, plan_for, run_plan


def start(opset=13, shape=(1, 4, 8, 8)):
    graph = graphs.Graph(opset=opset)
    return graph, graph.conv(graph.input("x", shape), 4, 6, 3)


@pytest.mark.parametrize(
    ("settings", "size"),
    [({}, (224, 224)), ({"input_size": (48, 64)}, (48, 64)), ({"preprocess": Preprocess(crop=40)}, (40, 40))],
)
def test_dynamic_shapes_are_pinned(tmp_path, settings, size):
    plan, _ = plan_for(graphs.classifier(tmp_path / "m.onnx", size=None), "cpu", **settings)
    assert plan.inputs[0].shape == (1, 3, *size)


def test_sizes_that_cannot_be_are_refused(tmp_path):
    with pytest.raises(ModelError, match="exported for 32x32"):
        plan_for(graphs.classifier(tmp_path / "fixed.onnx"), input_size=(64, 64))

    graph, x = start(shape=("n", 4, "h", "w"))
    halved = graph.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
    joined = graph.add("Concat", x, graph.add("Resize", halved, np.zeros(0), [1.0, 1.0, 2.0, 2.0]), axis=1)
    with pytest.raises(ModelError, match="set to 9x9: set input_size"):
        plan_for(graph.save(tmp_path / "odd.onnx", [joined]), input_size=(9, 9))
    with pytest.raises(ModelError, match=r"stride, 32\. Set input_size = \[64, 32\]"):
        plan_for(graph.save(tmp_path / "odd.onnx", [joined], {"stride": "32"}), input_size=(40, 32))

    graph = graphs.Graph()
    with pytest.raises(ModelError, match="Axis 1 of the input words"):
        plan_for(graph.save(tmp_path / "text.onnx", [graph.add("Relu", graph.input("words", ["n", "length"]))]), "cpu")


def test_shape_arithmetic_is_folded_away(tmp_path):
    graph, x = start(shape=("n", 4, "h", "w"))
    sides = graph.add("Mul", graph.add("Shape", x), [1, 1, 2, 2])
    path = graph.save(tmp_path / "m.onnx", [graph.add("Resize", x, "", "", sides)])
    plan, folder = plan_for(path, input_size=(6, 10))
    assert (device_ops(folder), [node.op for node in plan.moved]) == (["Conv"], ["Resize"])
    assert_exact(path, plan, folder)


def test_an_fp16_export_becomes_fp32(tmp_path):
    graph = graphs.Graph()
    weight = graph.random.normal(size=(6, 4, 1, 1)).astype(np.float16)
    x = graph.add("Conv", graph.input("x", [1, 4, 8, 8], np.float16), weight)
    x = graph.add("Cast", graph.add("Relu", graph.add("Cast", x, to=1)), to=10)
    plan, folder = plan_for(graph.save(tmp_path / "m.onnx", [x]), "gpu")
    assert [spec.dtype for spec in plan.inputs + plan.outputs] == ["float32", "float32"]
    feeds = noise(plan)
    expected = np.einsum("oc,nchw->nohw", weight[:, :, 0, 0].astype(np.float32), feeds["x"]).clip(0)
    np.testing.assert_allclose(run_plan(plan, folder, feeds)[x], expected, atol=1e-5)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_an_old_upsample_samples_the_same_pixels(tmp_path, mode):
    graph, x = start(opset=9)
    path = graph.save(
        tmp_path / "m.onnx", [graph.conv(graph.add("Upsample", x, [1.0, 1.0, 2.0, 2.0], mode=mode), 6, 2)]
    )
    assert_exact(path, *plan_for(path))


def test_a_new_opset_is_lowered_for_tensorrt(tmp_path):
    graph, x = start(opset=20)
    first, second = graph.add("Split", x, axis=1, num_outputs=2, outputs=2)
    larger = graph.add("Resize", first, "", [1.0, 1.0, 2.0, 2.0], antialias=0, keep_aspect_ratio_policy="stretch")
    path = graph.save(tmp_path / "m.onnx", [larger, graph.add("ReduceMean", second, [1, 3])])
    plan, folder = plan_for(path, "gpu")
    model = onnx.load(folder / DEVICE_GRAPH_FILE)
    assert (model.opset_import[0].version, model.ir_version, plan.rewrites) == (17, 8, ())
    assert_exact(path, plan, folder)


def test_an_opset_that_cannot_be_lowered_is_kept_and_named(tmp_path):
    graph, x = start(opset=20)
    path = graph.save(tmp_path / "m.onnx", [graph.add("Gelu", x)])
    plan, folder = plan_for(path, "gpu")
    assert "opset 20, since Gelu" in plan.rewrites[0]
    assert_exact(path, plan, folder)

    plan, folder = plan_for(path, "dla")
    assert onnx.load(folder / DEVICE_GRAPH_FILE).opset_import[0].version == 17
    assert_exact(path, plan, folder)


def test_nodes_get_unique_names_that_do_not_change(tmp_path):
    path = graphs.classifier(tmp_path / "m.onnx")
    model = onnx.load(path)
    for index, node in enumerate(model.graph.node):
        node.name = "same" if index % 2 else ""
    onnx.save(model, path)
    first, second = ([node.name for node in device_nodes(plan_for(path)[1])] for _ in range(2))
    assert first == second
    assert all(first) and len(set(first)) == len(first)


def test_a_branch_in_the_tail_gets_what_it_reads_from_outside(tmp_path):
    graph, x = start()

    def branch(op):
        result = helper.make_tensor_value_info(f"{op}_result", 1, [1, 6, 8, 8])
        return helper.make_graph([helper.make_node(op, [x], [result.name])], op, [], [result])

    chosen = graph.add("If", graph.input("flag", [], bool), then_branch=branch("Erf"), else_branch=branch("Neg"))
    path = graph.save(tmp_path / "m.onnx", [chosen])
    plan, folder = plan_for(path)
    assert set(plan.tail_inputs) == {x, "flag"}
    assert_exact(path, plan, folder)


def test_an_output_whose_size_depends_on_the_data_is_refused(tmp_path):
    graph, x = start()
    found = graph.add("NonZero", graph.add("Relu", x))
    with pytest.raises(ModelError, match=r"depends on the data \(NonZero\)"):
        plan_for(graph.save(tmp_path / "m.onnx", [found]))

    path = graph.save(tmp_path / "m.onnx", [graph.add("ReduceSum", found)])
    assert_exact(path, *plan_for(path))


def test_malformed_graphs_get_a_message(tmp_path):
    graph, x = start()
    with pytest.raises(ModelError, match="not valid"):
        plan_for(graph.save(tmp_path / "m.onnx", [graph.add("Add", x, "nowhere")]))
    with pytest.raises(ModelError, match="not valid"):
        plan_for(graph.save(tmp_path / "m.onnx", [graph.add("Add", x, np.zeros((1, 5, 1, 1)))]))


@pytest.mark.parametrize("fault", ["wrong values", "exception"])
def test_a_faulty_fusion_is_noticed_and_left_out(tmp_path, monkeypatch, fault):
    def faulty_slim(model, skip_optimizations, slim=onnxslim.slim):
        model = slim(model, skip_optimizations=skip_optimizations)
        if "graph_fusion" not in skip_optimizations:
            assert fault != "exception"
            model.graph.node[1].op_type = "Abs"
        return model

    monkeypatch.setattr(onnxslim, "slim", faulty_slim)
    path = graphs.raw_model(tmp_path / "m.onnx")
    assert_exact(path, *plan_for(path))


def test_planning_leaves_the_logging_as_it_was(tmp_path):
    root = logging.getLogger()
    before = root.handlers[:], root.level, root.manager.disable
    plan_for(graphs.raw_model(tmp_path / "m.onnx"))
    assert (root.handlers, root.level, root.manager.disable) == before
