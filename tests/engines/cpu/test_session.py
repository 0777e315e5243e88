import gc

import numpy as np

from engines.cpu.session import open_session, run_session
from tests import graphs


def test_an_output_that_is_also_an_input_outlives_the_feed(tmp_path):
    graph = graphs.Graph(0)
    x = graph.input("x", [1, 64])
    graph.save(tmp_path / "m.onnx", [x, graph.add("Neg", x, name="minus")])
    results = run_session(open_session(tmp_path / "m.onnx"), ["x", "minus_out"], {"x": np.ones((1, 64), np.float32)})
    gc.collect()
    litter = [np.full((1, 64), 7, np.float32) for _ in range(20)]  # takes over memory that was freed
    assert (results["x"].tolist(), results["minus_out"].tolist()) == ([[1] * 64], [[-1] * 64])
    assert not any(np.shares_memory(results["x"], array) for array in litter)
