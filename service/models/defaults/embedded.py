"""The detector that ships inside the package, and a picture and a clip with one shape of each of its classes."""

from pathlib import Path

SHAPES_MODEL = Path(__file__).resolve().with_name("shapes.onnx")
SHAPES_PICTURE = SHAPES_MODEL.with_suffix(".jpg")
SHAPES_CLIP = SHAPES_MODEL.with_suffix(".mp4")
