import math

import numpy as np
import onnx
import pytest

from engines.core.plan import BuildConfig
from engines.graph.batching import NotBatchable, batched_model
from engines.graph.folding import load_network
from engines.graph.image_input import as_planes
from engines.graph.network import Network, Runner
from tests import graphs

SEEDS = 60


def shuffle(graph, x, batch=1):
    """ShuffleNet's, which merges the batch with the channels and then moves it."""
    x = graph.add("Transpose", graph.add("Reshape", x, [2 * batch, 2, 16]), perm=[1, 0, 2])
    x = graph.add("Reshape", x, [2, batch, 2, 4, 4])
    return graph.add("Sub", *(graph.add("Gather", x, np.int64(half), axis=0) for half in (0, 1)))


def attention(graph, x):
    """A vision transformer's, with a class token."""
    x = graph.add("Concat", graph.random.normal(0, 1, (1, 1, 16)), graph.add("Reshape", x, [1, 4, 16]), axis=1)
    both = graph.add("Transpose", graph.add("Reshape", x, [1, 5, 2, 2, 4]), perm=[2, 0, 3, 1, 4])
    queries, keys = (graph.add("Squeeze", half, [0]) for half in graph.add("Split", both, outputs=2, axis=0))
    scores = graph.add("MatMul", queries, graph.add("Transpose", keys, perm=[0, 1, 3, 2]))
    x = graph.add("MatMul", graph.add("Softmax", scores, axis=-1), keys)
    x = graph.add("Reshape", graph.add("Transpose", x, perm=[0, 2, 1, 3]), [5, 8])
    return graph.add("Reshape", graph.add("Gemm", x, graph.random.normal(0, 1, (8, 3))), [1, 5, 3])


BATCHABLE = {
    "reshaped": lambda graph, x: graph.add("Reshape", x, [1, -1]),
    "squeezed": lambda graph, x: graph.add("Squeeze", graph.add("GlobalAveragePool", x)),
    "resized": lambda graph, x: graph.add("Resize", x, "", "", [1, 4, 7, 9]),
    "shuffled": shuffle,
    "attention": attention,
}
NOT_BATCHABLE = {
    "is not what each input gives alone": lambda graph, x: graph.add("Sub", x, graph.add("ReduceMean", x)),
    "has no axis": lambda graph, x: graph.add("ReduceMax", x, keepdims=0),
    "no other batch": lambda graph, x: graph.add(
        "MatMul", graph.random.normal(0, 1, (3, 4)), graph.add("Reshape", x, [4, 16])
    ),
    "same outputs": lambda graph, x: graph.add("Greater", x, np.float32(2)),
}


def save(folder, ending):
    graph = graphs.Graph()
    return graph.save(folder / "single.onnx", [ending(graph, graph.add("Relu", graph.input("x", [1, 4, 4, 4])))])


@pytest.mark.parametrize("name", BATCHABLE)
def test_each_input_of_a_batch_gets_the_outputs_of_the_file(tmp_path, name):
    path = save(tmp_path, BATCHABLE[name])
    (tmp_path / "batched.onnx").write_bytes(batched_model(load_network(BuildConfig(path=path))[0]).SerializeToString())
    inputs = np.random.default_rng(1).normal(0, 1, (5, 4, 4, 4)).astype(np.float32)
    ((output, found),) = graphs.run(tmp_path / "batched.onnx", {"x": inputs}).items()
    expected = np.concatenate([graphs.run(path, {"x": each[None]})[output] for each in inputs])
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("reason", NOT_BATCHABLE)
def test_a_graph_whose_batch_cannot_be_proved_is_refused(tmp_path, reason):
    network, _ = load_network(BuildConfig(path=save(tmp_path, NOT_BATCHABLE[reason])))
    with pytest.raises(NotBatchable, match=reason):
        batched_model(network)


@pytest.mark.parametrize("batch", [2, 8])
def test_a_fixed_batch_is_cut_to_one_image_in_whichever_axis_it_lies(tmp_path, batch):
    graph = graphs.Graph()
    x = shuffle(graph, graph.conv(graph.input("x", [batch, 3, 4, 4]), 3, 4), batch)
    path = graph.save(tmp_path / "fixed.onnx", [graph.add("Reshape", x, [batch, -1], name="y")])
    images = np.random.default_rng(1).random((batch, 3, 4, 4), np.float32)
    single = Runner(as_planes(load_network(BuildConfig(path=path))[0]).network)
    found = np.concatenate([single({"x": image[None]})["y_out"] for image in images])
    np.testing.assert_allclose(found, graphs.run(path, {"x": images})["y_out"], atol=1e-5)


def tangle(graph, random):
    """Operators on any axis, the batch's too."""
    shape = [int(side) for side in (random.integers(1, 3), *random.integers(1, 4, 3))]
    x = graph.input("x", shape)
    for _ in range(random.integers(1, 6)):
        axis, kind = int(random.integers(len(shape))), random.integers(9)
        if kind == 0:
            order = random.permutation(len(shape)).tolist()
            x, shape = graph.add("Transpose", x, perm=order), [shape[each] for each in order]
        elif kind == 1:
            shape = random.permutation([*shape, 1][:6]).tolist() if len(shape) < 5 else [math.prod(shape)]
            x = graph.add("Reshape", x, shape)
        elif kind == 2:
            x = graph.add("Softmax", x, axis=axis)
        elif kind == 3:
            x = graph.add("Sub", x, graph.add("Mul", graph.add("ReduceMax", x, axes=[axis]), 0.5))
        elif kind == 4 and len(shape) > 1:
            x = graph.add("Gather", x, np.int64(shape.pop(axis) - 1), axis=axis)
        elif kind == 5:
            x = graph.add("Concat", x, random.normal(0, 1, shape) if axis % 2 else x, axis=axis)
            shape[axis] *= 2
        elif kind == 6:
            x, shape[axis] = graph.add("Slice", x, [0], [1], [axis]), 1
        elif kind == 7:
            x = graph.add("CumSum", x, np.int64(axis))
        else:
            x = graph.add("Add", x, random.normal(0, 1, shape[axis:]))
    return graph.add("Tanh", x, name="y")


def test_any_graph_is_either_refused_or_right_in_a_batch_of_any_size(tmp_path):
    accepted = 0
    for seed in range(SEEDS):
        graph = graphs.Graph(seed)
        path = graph.save(tmp_path / "single.onnx", [tangle(graph, graph.random)])
        network = Network.from_model(onnx.load(path))
        try:
            (tmp_path / "batched.onnx").write_bytes(batched_model(network).SerializeToString())
        except NotBatchable:
            continue
        accepted += 1
        inputs = graph.random.normal(0, 1, (5, *network.shapes["x"])).astype(np.float32)
        alone = [Runner(network)({"x": each})["y_out"] for each in inputs]
        for count in (2, 5):
            found = graphs.run(tmp_path / "batched.onnx", {"x": np.concatenate(inputs[:count])})["y_out"]
            np.testing.assert_allclose(found, np.concatenate(alone[:count]), atol=1e-5, err_msg=f"seed {seed}")
    assert 0.2 * SEEDS < accepted < SEEDS
