"""Lifts the scales out of a model with QuantizeLinear and DequantizeLinear nodes, which the DLA cannot run."""

import numpy as np

from engines.core.tensors import Array
from engines.graph.network import Network, Node
from engines.graph.sharing import STEPS

_ABSORBS_RELU = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "BatchNormalization"}


def lift_scales(network: Network) -> dict[str, float]:
    """Leaves a plain FP32 network whose weights are the rounded ones, and gives symmetric scales by tensor name."""
    scales: dict[str, float] = {}
    producers = network.producers()
    for node in [node for node in network.nodes if node.op == "DequantizeLinear" and _is_plain(network, node)]:
        store = producers.get(node.inputs[0])
        if store and not (store.op == "QuantizeLinear" and _is_plain(network, store)):
            continue
        source = store.inputs[0] if store else node.inputs[0]
        if source in network.constants:
            network.set_constant(node.outputs[0], _weights(network, store, node))
            network.nodes.remove(node)
        elif store and network.size(node.inputs[1]) == 1 and (limits := _limits(network, store)):
            step, zero = (value.item() for value in _step_and_zero(network, node))
            low, high = ((limit - zero) * step for limit in limits)
            scale = step if zero == 0 and limits == (-128, 127) else max(-low, high) / STEPS
            # Quantisers drop a ReLU or ReLU6 where the range does its work.
            clips = low == 0 and source in producers and producers[source].op in _ABSORBS_RELU
            name = _bypass(network, node, source, high if clips else None)
            scales[name] = max(scale, scales.get(name, 0))
    network.prune()
    return scales


def _is_plain(network: Network, node: Node) -> bool:
    zero = network.operand(node, 2)
    constant = all(name in network.constants for name in node.inputs[1:] if name)
    return constant and not node.get("block_size") and (zero is None or zero.dtype.kind in "iu")


def _limits(network: Network, store: Node) -> tuple[int, int] | None:
    zero = network.operand(store, 2)
    dtype = network.dtypes.get(store.outputs[0], np.dtype(np.uint8)) if zero is None else zero.dtype
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else None


def _step_and_zero(network: Network, node: Node) -> tuple[Array, Array]:
    """Shaped to broadcast along the node's axis."""
    step, zero = network.constants[node.inputs[1]], network.operand(node, 2)
    shape = []
    if step.size > 1:
        shape = [1] * len(network.shapes[node.inputs[0]])
        shape[node.get("axis", 1)] = step.size
    return step.reshape(shape), (np.zeros_like(step) if zero is None else zero.astype(np.float32)).reshape(shape)


def _weights(network: Network, store: Node | None, load: Node) -> Array:
    if store:
        step, zero = _step_and_zero(network, store)
        stored = np.clip(np.rint(network.constants[store.inputs[0]] / step) + zero, *_limits(network, store) or (0, 0))
    else:
        stored = network.constants[load.inputs[0]].astype(np.float32)
    step, zero = _step_and_zero(network, load)
    return np.asarray((stored - zero) * step, np.float32)


def _bypass(network: Network, load: Node, source: str, ceiling: float | None) -> str:
    """Takes the pair of nodes out of the way, and gives the name under which their readers now find the values."""
    name = load.outputs[0]
    if ceiling is None and name not in network.outputs:
        for node in network.nodes:
            node.inputs = [source if read == name else read for read in node.inputs]
    load.op, load.inputs, load.attributes, load.domain = "Identity" if ceiling is None else "Relu", [source], [], ""
    if ceiling is not None and abs(ceiling - 6) < 0.01:
        load.op = "Clip"
        load.inputs += [network.new_constant(f"{name}_bound", bound) for bound in (0, 6)]
    return name if ceiling is not None or name in network.outputs else source
