"""Writes the embedded model and its sample picture: python -m training.export shapes.pt service/models/defaults"""

import argparse
import io
from pathlib import Path

import onnx
import torch

from training.examples import INPUT_SIDE
from training.network import STRIDES, Detector
from training.scenes import CLASS_NAMES, encode_jpeg, sample_scene


def onnx_from_weights(weights: Path) -> onnx.ModelProto:
    detector = Detector().eval()
    detector.load_state_dict(torch.load(weights))
    exported = io.BytesIO()
    # The tracing exporter, as for a stock YOLOv5 file. It folds the batch norms into the convolutions.
    torch.onnx.export(
        detector,
        (torch.zeros(1, 3, INPUT_SIDE, INPUT_SIDE),),
        exported,
        input_names=["images"],
        output_names=["output0"],
        opset_version=12,
        dynamo=False,
    )
    model = onnx.load_from_string(exported.getvalue())
    onnx.helper.set_model_props(model, {"stride": str(max(STRIDES)), "names": str(dict(enumerate(CLASS_NAMES)))})
    onnx.checker.check_model(model, full_check=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    onnx.save(onnx_from_weights(options.weights), options.folder / "shapes.onnx")
    (options.folder / "shapes.jpg").write_bytes(encode_jpeg(sample_scene().image))


if __name__ == "__main__":
    main()
