"""Tiny ONNX models with random weights, shaped like the exports that users bring."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from PIL import Image

ANCHORS = ((10, 13, 16, 30, 33, 23), (30, 61, 62, 45, 59, 119), (116, 90, 156, 198, 373, 326))


class Graph:
    """Builds a model a node at a time. Operands that are not names become constants."""

    def __init__(self, seed=0, opset=13):
        self.random = np.random.default_rng(seed)
        self.opset = opset
        self.nodes, self.inputs, self.constants = [], [], []
        self.declared = {}  # outputs whose type cannot be inferred

    def input(self, name, shape, dtype=np.float32):
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, values):
        if not isinstance(values, np.ndarray | np.generic):
            values = np.array(values)
        values = np.asarray(values, np.float32 if values.dtype == np.float64 else values.dtype)
        self.constants.append(numpy_helper.from_array(values, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def add(self, op, *operands, name=None, outputs=1, **attributes):
        name = name or f"{op}_{len(self.nodes)}"
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        results = [f"{name}_out{index or ''}" for index in range(outputs)]
        self.nodes.append(helper.make_node(op, inputs, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def conv(self, x, before, after, kernel=1, stride=1, gain=1.5, bias=None, **options):
        weight = self.random.normal(0, gain / np.sqrt(before * kernel**2), (after, before, kernel, kernel))
        bias = self.random.normal(0, 0.1, after) if bias is None else bias
        options = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [(kernel - 1) // 2] * 4} | options
        return self.add("Conv", x, weight, bias, **options)

    def silu(self, x, name=None):
        return self.add("Mul", x, self.add("Sigmoid", x), name=name)

    def save(self, path, outputs, metadata=None, external=False):
        values = [self.declared.get(name) or helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, values, self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(domain, 1) for domain in {node.domain for node in self.nodes} - {""}]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
        model = onnx.shape_inference.infer_shapes(model)
        helper.set_model_props(model, metadata or {})
        onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=256)
        return path


def run(path, feeds):
    """The model's outputs by name, from ONNX Runtime with nothing optimised."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    values = session.run(names, {value.name: feeds[value.name] for value in session.get_inputs()})
    return {name: value.copy() for name, value in zip(names, values, strict=True)}  # one may be a view of a feed


def _pyramid(graph, x, channels, levels, focus, obstacle):
    """Features of 8 channels at strides 8, 16 and so on, with a residual, a pooling block and an upsampling."""
    if focus:
        end = 2**31
        rows = [graph.add("Slice", x, [y], [end], [2], [2]) for y in (0, 1, 0, 1)]
        parts = [graph.add("Slice", row, [i // 2], [end], [3], [2]) for i, row in enumerate(rows)]
        x = graph.conv(graph.add("Concat", *parts, axis=1), 4 * channels, 8, 3, name="stem")
    else:
        x = graph.conv(x, channels, 8, 6, 2, name="stem")
    x = graph.silu(graph.conv(graph.silu(x), 8, 8, 3, 2))
    x = graph.add("Add", x, graph.silu(graph.conv(x, 8, 8, 3)))
    features = []
    for level in range(levels):
        x = graph.silu(graph.conv(x, 8, 8, 3, 2, name=f"down{level}"), f"feature{level}")
        features.append(x)
    if obstacle:
        x = graph.add(obstacle, x, name="obstacle")
    window = 9 if focus else 5
    pooled = graph.add("MaxPool", x, kernel_shape=[window] * 2, pads=[window // 2] * 4)
    features[-1] = graph.silu(graph.conv(graph.add("Concat", x, pooled, axis=1), 16, 8), "pooled")
    if levels > 1:
        sampling = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        larger = graph.add("Resize", features[-1], np.zeros(0), [1.0, 1.0, 2.0, 2.0], **sampling)
        features[-2] = graph.silu(graph.conv(graph.add("Concat", larger, features[-2], axis=1), 16, 8), "merged")
    return features


def detector(
    path,
    *,
    classes=3,
    anchors=ANCHORS,
    size=(64, 64),
    channels=3,
    names=True,
    ending="rows",
    order=None,
    focus=False,
    obstacle=None,
    size_power=2.0,
    external=False,
    seed=0,
):
    """A YOLOv5 with the input "images".

    `ending` is "rows" (the stock export), "rows+levels" (6.0's four outputs), "levels" (5-D logits), "convolutions"
    or "sigmoids". `order` shuffles the levels. `obstacle` puts an operator before the last layers, and a
    `size_power` other than 2 makes the decoding differ from YOLOv5's.
    """
    graph = Graph(seed)
    features = _pyramid(graph, graph.input("images", [1, channels, *size]), channels, len(anchors), focus, obstacle)
    fields, count = 5 + classes, len(anchors[0]) // 2
    endings = {"convolutions": [], "sigmoids": [], "levels": [], "rows": []}
    for level in order or range(len(anchors)):
        stride = 8 << level
        height, width = size[0] // stride, size[1] // stride
        bias = np.tile([0, 0, 0, 0, -1.5] + [0] * classes, count) + graph.random.normal(0, 0.3, count * fields)
        x = graph.conv(features[level], 8, count * fields, gain=2.5, bias=bias, name=f"head{level}")
        endings["convolutions"].append(x)
        if ending == "sigmoids":
            endings["sigmoids"].append(graph.add("Sigmoid", x))
        if ending in ("convolutions", "sigmoids"):
            continue
        x = graph.add("Transpose", graph.add("Reshape", x, [1, count, fields, height, width]), perm=[0, 1, 3, 4, 2])
        endings["levels"].append(x)
        if ending == "levels":
            continue
        xy, wh, scores = graph.add("Split", graph.add("Sigmoid", x), [2, 2, fields - 4], axis=4, outputs=3)
        grid = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1) - 0.5
        xy = graph.add("Mul", graph.add("Add", graph.add("Mul", xy, 2.0), grid), float(stride))
        sides = np.array(anchors[level], float).reshape(1, count, 1, 1, 2)
        wh = graph.add("Mul", graph.add("Pow", graph.add("Mul", wh, 2.0), size_power), sides)
        endings["rows"].append(graph.add("Reshape", graph.add("Concat", xy, wh, scores, axis=4), [1, -1, fields]))
    if endings["rows"]:
        endings["rows"] = [graph.add("Concat", *endings["rows"], axis=1, name="rows")]
    outputs = endings["levels"] + endings["rows"] if ending == "rows+levels" else endings[ending]
    metadata = {"names": str({number: f"thing {number}" for number in range(classes)})} if names else None
    return graph.save(path, outputs, metadata, external)


def anchor_free_detector(
    path, *, classes=3, size=(64, 64), names=True, transposed=False, box_scale=1.0, extras=None, seed=0
):
    """A YOLOv8: box sides as distributions over 4 bins, and the output 1 x (4 + classes) x N."""
    graph = Graph(seed)
    features = _pyramid(graph, graph.input("images", [1, 3, *size]), 3, 3, False, None)
    levels, centres, strides = [], [], []
    for level, x in enumerate(features):
        x = graph.add("Concat", graph.conv(x, 8, 16), graph.conv(x, 8, classes, gain=3), axis=1)
        levels.append(graph.add("Reshape", x, [1, 16 + classes, -1]))
        stride = 8 << level
        cells = np.stack(np.meshgrid(np.arange(size[1] // stride), np.arange(size[0] // stride))).reshape(2, -1)
        centres.append(cells + 0.5)
        strides.append(np.full(cells.shape[1], stride * box_scale))
    bins, scores = graph.add("Split", graph.add("Concat", *levels, axis=2), [16, classes], axis=1, outputs=2)
    bins = graph.add("Transpose", graph.add("Reshape", bins, [1, 4, 4, -1]), perm=[0, 2, 1, 3])
    sides = graph.add("Conv", graph.add("Softmax", bins, axis=1), np.arange(4.0).reshape(1, 4, 1, 1))
    near, far = graph.add("Split", graph.add("Reshape", sides, [1, 4, -1]), [2, 2], axis=1, outputs=2)
    centre = graph.add("Add", graph.add("Mul", graph.add("Sub", far, near), 0.5), np.concatenate(centres, 1))
    boxes = graph.add("Mul", graph.add("Concat", centre, graph.add("Add", near, far), axis=1), np.concatenate(strides))
    parts, more = [boxes, graph.add("Sigmoid", scores)], []
    if extras:  # three mask coefficients, or one key point
        values = graph.add("Concat", *(graph.add("Reshape", graph.conv(x, 8, 3), [1, 3, -1]) for x in features), axis=2)
        place, seen = graph.add("Split", values, [2, 1], axis=1, outputs=2)
        place = graph.add("Mul", graph.add("Add", place, np.concatenate(centres, 1)), np.concatenate(strides))
        parts += [values] if extras == "masks" else [place, graph.add("Sigmoid", seen)]
        more = [graph.silu(graph.conv(features[0], 8, 3, 3))] if extras == "masks" else []
    x = graph.add("Concat", *parts, axis=1, name="columns")
    if transposed:
        x = graph.add("Transpose", x, perm=[0, 2, 1])
    return graph.save(
        path, [x, *more], {"names": str([f"thing {number}" for number in range(classes)])} if names else None
    )


def classifier(path, *, classes=10, size=32, softmax=False, names=False, seed=0):
    """A small ResNet with the input "input". A `size` of None leaves the batch and the sides dynamic."""
    graph = Graph(seed)
    x = graph.input("input", [1, 3, size, size] if size else ["batch", 3, "height", "width"])
    x = graph.add("Relu", graph.conv(x, 3, 8, 3, 2, name="stem"))
    x = graph.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = graph.add("Relu", graph.add("Add", x, graph.conv(x, 8, 8, 3)))
    x = graph.add("Flatten", graph.add("GlobalAveragePool", x))
    weight, bias = graph.random.normal(0, 1, (classes, 8)), graph.random.normal(0, 0.1, classes)
    x = graph.add("Gemm", x, weight, bias, transB=1, name="logits")
    if softmax:
        x = graph.add("Softmax", x, axis=1, name="probabilities")
    return graph.save(path, [x], {"names": str([f"kind {number}" for number in range(classes)])} if names else None)


def backbone(path, ending="pooled"):
    """A ResNet without its last layer, with the input "input" and the output "vector_out", or with another ending."""
    graph = Graph()
    x = graph.add("Relu", graph.conv(graph.input("input", [1, 3, 32, 32]), 3, 8, 3, 2))
    x = graph.conv(x, 8, 10) if ending == "squeezenet" else graph.add("Add", x, graph.conv(x, 8, 8, 3))
    maps = graph.add("Relu", x)
    x = graph.add("Flatten", graph.add("GlobalAveragePool", maps), name="vector")
    if ending in ("linear", "normalised"):
        x = graph.add("Gemm", x, graph.random.normal(0, 1, (8, 16)))
    if ending == "normalised":
        x = graph.add("Div", x, graph.add("ReduceL2", x, axes=[1]))
    return graph.save(path, [x, maps] if ending == "two" else [x])


def raw_model(path, *, tail=True, seed=0):
    """The input "x" is 1x5x6x7. The output "features_out" fits the DLA; with `tail`, "erf_out" follows on the CPU."""
    graph = Graph(seed)
    x = graph.add("Relu", graph.conv(graph.input("x", [1, 5, 6, 7]), 5, 9, 3), name="features")
    return graph.save(path, [x, graph.add("Erf", x, name="erf")] if tail else [x])


def pictures(folder, count, seed=0):
    """Fills the folder with pictures of coloured patches, 80 wide and 60 high."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    for number in range(count):
        patches = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
        patches.resize((80, 60), Image.Resampling.BILINEAR).save(folder / f"{number}.png")
    return folder
