"""An ONNX graph with known shapes, in a form that is easy to query and to edit."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engines.core.errors import ModelError
from engines.core.tensors import Array
from engines.cpu.session import open_session, run_session

Shape = tuple[int, ...]

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})


@dataclass(eq=False)
class Node:
    name: str
    op: str
    inputs: list[str]  # "" where an optional input is left out
    outputs: list[str]
    attributes: list[onnx.AttributeProto] = field(default_factory=list)
    domain: str = ""
    own_multiply_adds: int | None = None  # the model's, where a rewrite added some with zeros and ones
    copies: bool = False  # a rewrite's convolution that only copies channels

    def get(self, name: str, default: Any = None) -> Any:
        for attribute in self.attributes:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def set(self, **values: Any) -> None:
        """None removes an attribute."""
        kept = [attribute for attribute in self.attributes if attribute.name not in values]
        self.attributes = kept + [helper.make_attribute(k, v) for k, v in values.items() if v is not None]

    @property
    def reads(self) -> list[str]:
        """The inputs, and what the bodies of a branch or a loop take from outside."""
        bodies = [attribute.g for attribute in self.attributes if attribute.HasField("g")]
        return [name for name in self.inputs if name] + [name for body in bodies for name in _free_names(body)]

    @classmethod
    def from_proto(cls, node: onnx.NodeProto) -> "Node":
        domain = "" if node.domain == "ai.onnx" else node.domain
        return cls(node.name, node.op_type, list(node.input), list(node.output), list(node.attribute), domain)

    def to_proto(self) -> onnx.NodeProto:
        node = helper.make_node(self.op, self.inputs, self.outputs, self.name, domain=self.domain or None)
        node.attribute.extend(self.attributes)
        return node


def _free_names(body: onnx.GraphProto) -> list[str]:
    own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
    own.update(name for node in body.node for name in node.output)
    read = [name for node in body.node for name in Node.from_proto(node).reads]
    return [name for name in (*read, *(value.name for value in body.output)) if name not in own]


@dataclass
class Network:
    nodes: list[Node]  # each after those that it reads
    inputs: list[str]
    outputs: list[str]
    constants: dict[str, Array]
    shapes: dict[str, Shape]  # lacks tensors whose shape depends on the data
    dtypes: dict[str, np.dtype[Any]]
    opsets: dict[str, int]
    metadata: dict[str, str]

    @classmethod
    def from_model(cls, model: onnx.ModelProto) -> "Network":
        graph = model.graph
        network = cls(
            [Node.from_proto(node) for node in graph.node],
            [value.name for value in graph.input],
            list(dict.fromkeys(value.name for value in graph.output)),
            {},
            {},
            {},
            {"" if opset.domain == "ai.onnx" else opset.domain: opset.version for opset in model.opset_import},
            {entry.key: entry.value for entry in model.metadata_props},
        )
        for value in (*graph.input, *graph.value_info, *graph.output):
            tensor = value.type.tensor_type
            if tensor.elem_type:
                network.dtypes[value.name] = np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
            if tensor.HasField("shape") and all(side.HasField("dim_value") for side in tensor.shape.dim):
                network.shapes[value.name] = tuple(side.dim_value for side in tensor.shape.dim)
        for initializer in graph.initializer:
            network.set_constant(initializer.name, numpy_helper.to_array(initializer))
        return network

    def to_model(self) -> onnx.ModelProto:
        def describe(name: str) -> onnx.ValueInfoProto:
            if name not in self.dtypes:
                return helper.make_empty_tensor_value_info(name)
            element = helper.np_dtype_to_tensor_dtype(self.dtypes[name])
            return helper.make_tensor_value_info(name, element, self.shapes.get(name))

        used = dict.fromkeys([*(name for node in self.nodes for name in node.reads), *self.outputs])
        inner = [name for node in self.nodes for name in node.outputs if name not in self.outputs]
        graph = helper.make_graph(
            [node.to_proto() for node in self.nodes],
            "abreast",
            [describe(name) for name in self.inputs],
            [describe(name) for name in self.outputs],
            [numpy_helper.from_array(self.constants[name], name) for name in used if name in self.constants],
            value_info=[describe(name) for name in inner if name in self.shapes],
        )
        domains = {"", *(node.domain for node in self.nodes)}
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items() if domain in domains]
        ir_version = max(7, helper.find_min_ir_version_for(opsets, ignore_unknown=True))
        return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="abreast")

    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    def consumers(self) -> defaultdict[str, list[Node]]:
        readers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.reads):
                readers[name].append(node)
        return readers

    def variables(self, node: Node) -> list[str]:
        """What the node reads, less the constants."""
        return [name for name in node.reads if name not in self.constants]

    def operand(self, node: Node, index: int) -> Array | None:
        """The node's input at this position, where it is there and constant."""
        return self.constants.get(node.inputs[index]) if index < len(node.inputs) else None

    def size(self, name: str) -> int:
        return math.prod(self.shapes.get(name, (0,)))

    def between(self, inputs: Sequence[str], outputs: Sequence[str]) -> "Network":
        """The nodes that compute `outputs` from `inputs`. It shares nodes and tensors with this network."""
        given, needed, kept = set(inputs), set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in given for name in node.outputs):
                kept.append(node)
                needed.update(node.reads)
        used = [name for name in inputs if name in needed]
        return replace(self, nodes=kept[::-1], inputs=used, outputs=list(outputs))

    def copy(self) -> "Network":
        """One to which nodes and tensors can be added without a trace in this one."""
        return Network(**{name: copy.copy(value) for name, value in vars(self).items()})

    def prune(self) -> None:
        self.nodes = self.between(self.inputs, self.outputs).nodes

    def set_constant(self, name: str, values: Array) -> None:
        self.constants[name], self.shapes[name], self.dtypes[name] = values, values.shape, values.dtype

    def new_constant(self, hint: str, values: Any, dtype: Any = np.float32) -> str:
        name = unused_name(hint, self.dtypes)
        self.set_constant(name, np.array(values, dtype))
        return name

    def new_node(self, hint: str, op: str, inputs: Sequence[str], shape: Iterable[int], **attributes: Any) -> Node:
        """A node with one new FP32 output. The caller gives it its place in `nodes`."""
        output = unused_name(f"{hint}_output", self.dtypes)
        self.shapes[output], self.dtypes[output] = tuple(shape), np.dtype(np.float32)
        node = Node(output.replace(f"{hint}_output", hint, 1), op, list(inputs), [output])
        node.set(**attributes)
        return node

    def substitute(self, old: Node, chain: Sequence[Node]) -> None:
        """Puts the chain in the node's place. Its last node takes over the outputs."""
        chain[-1].outputs = old.outputs
        index = self.nodes.index(old)
        self.nodes[index : index + 1] = chain

    def name_nodes(self) -> None:
        """Gives each node a name of its own, the same on every run."""
        taken: set[str] = set()
        for index, node in enumerate(self.nodes):
            node.name = unused_name(node.name or f"{node.op}_{index}", taken)
            taken.add(node.name)


def unused_name(hint: str, taken: Any) -> str:
    name, count = hint, 1
    while name in taken:
        count += 1
        name = f"{hint}_{count}"
    return name


class Runner:
    """Runs a network on the CPU."""

    def __init__(self, network: Network, threads: int = 1) -> None:
        self._inputs, self._outputs = network.inputs, network.outputs
        self._session = open_session(network.to_model().SerializeToString(), threads)

    def __call__(self, feeds: dict[str, Array]) -> dict[str, Array]:
        import onnxruntime

        quiet = onnxruntime.RunOptions()
        quiet.log_severity_level = 4
        try:
            return run_session(self._session, self._outputs, {name: feeds[name] for name in self._inputs}, quiet)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise ModelError(f"The model does not run ({error}). Export it again with fixed shapes.") from error


def probe_inputs(network: Network) -> dict[str, Array]:
    """Noise from 0 to 1. Integers, which may be indices, come out as zeros."""
    random = np.random.default_rng(0)
    return {
        name: np.asarray(random.random(network.shapes[name])).astype(network.dtypes[name]) for name in network.inputs
    }
