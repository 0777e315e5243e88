"""Post-processing of YOLOv8's anchor-free head beside YOLOv5's, and beside YOLOv8's own last layers.

    python -m benchmarks.heads [--data FOLDER]

All of it runs on the CPU. The DLA's buffers are ordinary memory in the DLA's layouts, handled as if it were uncached.
"""

import platform
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.common import argument_parser, coco_images
from benchmarks.processing import Abreast, cpu_ms, mean_ms
from engines.core.payloads import EncodedImage, Options
from engines.images import kernels
from engines.tasks.yolo import recognition
from tests.boxes import Agreement, match_boxes

MOST_TIMES_YOLOV5 = 2
BUFFERS = {"DLA FP16": "dla", "CPU FP32": "cpu"}


def float_again(source: Path, target: Path) -> Path:
    """A dynamically quantised model with its rounded weights, and without its quantisers."""
    model = onnx.load(source)
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        cast = producers.get(node.input[0]) if node.op_type == "Mul" else None
        if cast and cast.op_type == "Cast" and (layer := producers[cast.input[0]]).op_type == "ConvInteger":
            step = constants[producers[node.input[1]].input[1]]
            weights = (constants[layer.input[1]].astype(np.float32) - constants[layer.input[3]]) * step
            graph.initializer.append(numpy_helper.from_array(weights, f"{layer.name}.weights"))
            inputs = [producers[layer.input[0]].input[0], graph.initializer[-1].name]
            node.CopyFrom(helper.make_node("Conv", inputs, list(node.output), node.name))
            node.attribute.extend(layer.attribute)
    onnx.save(model, target)
    return target


def main() -> int:
    data = argument_parser(__doc__).parse_args().data
    files, options, right = list(coco_images(data).values())[::2], Options(), True
    print(
        f"CPU time of one thread on {platform.machine()}; no DLA ran. YOLOv5n and YOLOv8n at 640, {len(files)} images."
    )
    print(kernels.absence() or "The compiled kernels are in use.")
    print(f"{'ms an image':12}{'YOLOv5':>8}{'YOLOv8':>8}{'times':>7}{'own layers':>12}  YOLOv8's boxes against those")
    with tempfile.TemporaryDirectory() as scratch:
        yolov8 = float_again(data / "models" / "yolov8n_int8.onnx", Path(scratch, "yolov8n.onnx"))
        for name, target in BUFFERS.items():
            sides = {
                "YOLOv5": Abreast(data / "models" / "yolov5n.onnx", Path(scratch, target, "v5"), target),
                "YOLOv8": Abreast(yolov8, Path(scratch, target, "v8"), target),
            }
            with patch.object(recognition, "find_grid", lambda *_: None):
                sides["own"] = Abreast(yolov8, Path(scratch, target, "own"), target)
            timings, agreement = [], Agreement()
            for file in files:
                for side in sides.values():
                    side.before(EncodedImage(file), options)
                    side.network()
                agreement += match_boxes(sides["own"].after(options), sides["YOLOv8"].after(options))
                timings.append(cpu_ms({key: partial(side.after, options) for key, side in sides.items()}))
            ms = mean_ms(timings)
            times = ms["YOLOv8"] / ms["YOLOv5"]
            print(f"{name:12}{ms['YOLOv5']:8.2f}{ms['YOLOv8']:8.2f}{times:7.2f}{ms['own']:12.2f}  {agreement}")
            right &= times <= MOST_TIMES_YOLOV5 and agreement.found >= 0.98 and agreement.extra <= 0.02
    print("On the CPU the model's own layers are part of the network, and so not in these times.")
    return 0 if right else 1


if __name__ == "__main__":
    sys.exit(main())
