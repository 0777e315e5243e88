"""Networks, and the ONNX parser that fills them."""

import weakref

import numpy as np

from ._common import IS_8, IS_11, DataType, Strict, data_type, start

UNPARSED = {"DynamicQuantizeLinear", "ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul", "Unique", "Det"}
# These take constants through layers of their own. The others keep them as weights.
CONSTANT_LAYER_OPS = {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "PRelu", "Gemm", "MatMul", "Concat"}
MOST_TOP_K = 3840


class ITensor(Strict):
    name = ""
    shape = ()
    allowed_formats = 1
    dtype = property(lambda self: self._dtype) if IS_11 else DataType.FLOAT

    def __init__(self, name, shape=(), dtype=DataType.FLOAT):
        self.name, self.shape, self._dtype, self._scale = name, shape, dtype, None
        if not IS_11:
            self.dtype = dtype

    if not IS_11:

        def set_dynamic_range(self, min, max):
            if not (np.isfinite([min, max]).all() and min <= max):
                return False
            self._scale = float(np.abs([min, max]).max()) / 127
            return True


class ILayer(Strict):
    name = ""
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    if not IS_11:
        precision = DataType.FLOAT

    def __init__(self, name, inputs, outputs, node=None):
        self.name, self._inputs, self._outputs, self._node = name, inputs, outputs, node

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]


class INetworkDefinition(Strict):
    num_inputs = property(lambda self: len(self._inputs))
    num_outputs = property(lambda self: len(self._outputs))
    num_layers = property(lambda self: len(self._layers))

    def __init__(self, flags):
        self._flags = flags
        self._inputs, self._outputs, self._layers = [], [], []
        self._tensors, self._constants = {}, {}
        self._model = self._parser = None

    def get_input(self, index):
        return self._inputs[index]

    def get_output(self, index):
        return self._outputs[index]

    def get_layer(self, index):
        return self._layers[index]


class ParserError(Exception):
    def desc(self):
        return self.args[0]

    def node(self):
        return self.args[1]


class OnnxParser(Strict):
    num_errors = property(lambda self: len(self._errors))

    def __init__(self, network, logger):
        start(logger)
        self._network, self._errors = network, []
        network._parser = weakref.ref(self)

    def get_error(self, index):
        return self._errors[index]

    def parse(self, model, path=None):
        try:
            self._parse(bytes(model))
        except ParserError as error:
            self._errors.append(error.with_traceback(None))
        return not self._errors

    def _parse(self, data):
        import onnx

        network = self._network
        if IS_8 and not network._flags & 1:
            raise ParserError("The parser needs a network that was created with EXPLICIT_BATCH.", -1)
        network._model = onnx.load_from_string(data)
        graph = onnx.shape_inference.infer_shapes(network._model).graph
        self._declared = {
            value.name: value.type.tensor_type for value in (*graph.value_info, *graph.input, *graph.output)
        }
        network._constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        network._inputs = [self._tensor(value.name) for value in graph.input if value.name not in network._constants]
        for index, node in enumerate(graph.node):
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                network._constants[node.output[0]] = onnx.numpy_helper.to_array(node.attribute[0].t)
            else:
                self._check(index, node)
                self._add_layers(node)
        network._outputs = [self._tensor(value.name) for value in graph.output]

    def _tensor(self, name):
        from onnx.helper import tensor_dtype_to_np_dtype

        if name not in self._network._tensors:
            declared = self._declared.get(name)
            shape = tuple(side.dim_value or -1 for side in declared.shape.dim) if declared else ()
            dtype = tensor_dtype_to_np_dtype(declared.elem_type or 1).name if declared else "float32"
            dtype = data_type({"float64": "float32", "int64": "int32" if IS_8 else "int64"}.get(dtype, dtype))
            if dtype is None:
                raise ParserError(f"The type of {name} is not supported.", -1)
            self._network._tensors[name] = ITensor(name, shape, dtype)
        return self._network._tensors[name]

    def _check(self, index, node):
        constants = self._network._constants
        if node.op_type in UNPARSED or node.domain not in ("", "ai.onnx"):
            raise ParserError(f"No importer or plugin for {node.op_type}.", index)
        activations = [self._tensor(name) for name in node.input if name and name not in constants]
        if node.op_type != "Cast" and any(tensor.dtype is DataType.UINT8 for tensor in activations):
            raise ParserError("Only a cast can read a UINT8 tensor.", index)
        if node.op_type == "TopK" and len(node.input) > 1:
            count = constants.get(node.input[1])
            if count is None or count.item() > MOST_TOP_K:
                raise ParserError(f"K must be a constant of at most {MOST_TOP_K}.", index)

    def _add_layers(self, node):
        inputs = []
        for name in filter(None, node.input):
            if name not in self._network._constants:
                inputs.append(self._tensor(name))
            elif node.op_type in CONSTANT_LAYER_OPS:
                inputs.append(self._add_helper("Shuffle", [self._add_helper("Constant", [], name)]))
            elif node.op_type == "Slice" and name in node.input[1:3] and self._is_dynamic_slice(node):
                inputs.append(self._add_helper("Cast", [self._add_helper("Constant", [], name)]))
        outputs = [self._tensor(name) for name in node.output if name]
        layer = ILayer(node.name or f"node_of_{node.output[0]}", inputs, outputs, node)
        layer._network = weakref.ref(self._network)
        self._network._layers.append(layer)

    def _is_dynamic_slice(self, node):
        """From version 10, the parser reads a slice's bounds at once only if they are INT32."""
        starts = self._network._constants.get(node.input[1])
        return not IS_8 and (starts is None or starts.dtype != np.int32)

    def _add_helper(self, kind, inputs, name=None):
        unnamed = f"(Unnamed Layer* {self._network.num_layers}) [{kind}]"
        output = ITensor(f"{unnamed}_output")
        self._network._layers.append(ILayer(name or unnamed, inputs, [output]))
        return output
