"""The detector that ships inside the package, and a picture with one shape of each of its classes."""

from pathlib import Path

SHAPES_MODEL = Path(__file__).resolve().with_name("shapes.onnx")
SHAPES_PICTURE = SHAPES_MODEL.with_suffix(".jpg")
