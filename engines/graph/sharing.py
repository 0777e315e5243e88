"""Which tensors must have one INT8 scale between them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from engines.core.devices import DeviceKind
from engines.graph.network import Network, Node
from engines.graph.rules import SHARED_INPUT_SCALE, SHARED_SCALE

STEPS = 127  # of a symmetric scale, on either side of zero


@dataclass(frozen=True)
class Group:
    tensors: tuple[str, ...]
    sources: tuple[str, ...]  # those whose values decide the scale; the others copy, pick, average or gate these


def scale_groups(network: Network, layers: Sequence[Node], target: DeviceKind) -> list[Group]:
    """The groups of all that these layers read and write, in the order in which they are computed."""
    members: dict[str, set[str]] = {}
    derived = set()
    sigmoids = {product: sigmoid for sigmoid, product in silus(network)}
    for node in layers:
        inputs, outputs = real_tensors(network, node.reads), real_tensors(network, node.outputs)
        members.update((name, {name}) for name in (*inputs, *outputs) if name not in members)
        sharing = []
        if node in sigmoids:
            # One scale for all three, as in NVIDIA's own YOLOv5 for the DLA. The GPU has no such rule.
            if target == "dla":
                sharing = inputs + outputs
                derived.update(sigmoids[node].outputs)
        elif node.op in SHARED_INPUT_SCALE:
            sharing = inputs
        elif (node.op in SHARED_SCALE or node.copies) and inputs:
            sharing = inputs + outputs
            derived.update(outputs)
        merged = set().union(*(members[name] for name in sharing))
        members.update(dict.fromkeys(merged, merged))

    position = {name: index for index, name in enumerate(members)}
    ordered = dict.fromkeys(tuple(sorted(group, key=position.__getitem__)) for group in members.values())
    return [Group(tensors, tuple(name for name in tensors if name not in derived)) for tensors in ordered]


def silus(network: Network) -> list[tuple[Node, Node]]:
    """The sigmoid and the product of each."""
    consumers = network.consumers()
    names = [name for name in list(consumers) if activation_after(consumers, name) == "SiLU"]
    return [(consumers[name][0], consumers[name][1]) for name in names]


def real_tensors(network: Network, names: Collection[str]) -> list[str]:
    """Those that a scale can apply to: computed, of a fixed shape, and not integers."""
    fixed = [name for name in names if name in network.shapes and name not in network.constants]
    return [name for name in fixed if network.dtypes[name].kind == "f"]


def activation_after(consumers: Mapping[str, list[Node]], name: str) -> str | None:
    """The operator of the only node that reads the tensor, or SiLU."""
    readers = consumers[name]
    if len(readers) == 1:
        return readers[0].op
    if [node.op for node in readers] == ["Sigmoid", "Mul"] and consumers[readers[0].outputs[0]] == readers[1:]:
        return "SiLU"
    return None
