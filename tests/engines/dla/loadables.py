"""Tiny stand-in loadables whose right answers are exact in every precision."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from engines.core.plan import Artifact, Plan, TensorSpec
from tests.drivers.python.standin_loadable import write_loadable

SCALE = 0.25


def spec(name, shape, dtype="float16", layout="chw16"):
    return TensorSpec(name=name, shape=shape, dtype=dtype, layout=layout, scale=SCALE if dtype == "int8" else None)


def onnx_model(nodes, inputs, outputs, constants):
    """`inputs` and `outputs` are shapes by name."""
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in shapes.items()]
        for shapes in (inputs, outputs)
    )
    weights = [numpy_helper.from_array(np.asarray(values, np.float32), name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)


def multiplier(folder, inputs, outputs, precision="fp16"):
    """An artifact whose output k (from 0) is input k, or the only input, times k + 2."""
    nodes = [
        helper.make_node("Mul", [inputs[index % len(inputs)].name, f"factor{index}"], [output.name])
        for index, output in enumerate(outputs)
    ]
    shapes = [{tensor.name: tensor.shape for tensor in tensors} for tensors in (inputs, outputs)]
    model = onnx_model(nodes, *shapes, {f"factor{index}": index + 2 for index in range(len(outputs))})
    described = [[(t.name, t.shape, t.dtype, t.layout.upper()) for t in tensors] for tensors in (inputs, outputs)]
    scales = {tensor.name: SCALE for tensor in (*inputs, *outputs)}
    loadable = write_loadable(
        model.SerializeToString(), *described, precision=precision, scales=scales, fp16_nodes=set()
    )
    (folder / "loadable.bin").write_bytes(loadable)
    plan = Plan(
        target="dla",
        precision=precision,
        task="raw",
        decoding="raw",
        image=None,
        model_inputs=inputs,
        inputs=inputs,
        outputs=outputs,
        results=outputs,
    )
    return Artifact(plan=plan, folder=folder)


def doubler(folder, shape=(1, 3, 5, 7)):
    return multiplier(folder, [spec("x", shape, layout="dla_hwc4")], [spec("y", shape)])


def fill(slot, seed):
    """Writes random multiples of SCALE into the inputs, and returns them in order."""
    random = np.random.default_rng(seed)
    written = []
    for buffer in slot.inputs.values():
        written.append(random.integers(-30, 31, buffer.spec.shape).astype(np.float32) * SCALE)
        buffer.write(written[-1])
    return written


def is_right(slot, written):
    return all(
        np.array_equal(buffer.read(), written[index % len(written)] * (index + 2))
        for index, buffer in enumerate(slot.outputs.values())
    )


def runs_right(engine, seed=0):
    written = fill(engine.slots[0], seed)
    engine.run(engine.slots[0])
    return is_right(engine.slots[0], written)
