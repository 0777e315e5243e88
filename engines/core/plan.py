"""What the user asks of a model (a recipe), and what the graph package makes of it (a plan).

Plain data with no ONNX import, so that the front and the lanes can read plans cheaply.
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from engines.core.devices import DeviceKind

Precision = Literal["fp32", "fp16", "int8"]
TaskName = Literal["detect", "classify", "raw"]
Layout = Literal["linear", "hwc", "dla_linear", "dla_hwc4", "chw16", "chw32"]
Decoding = Literal[
    "yolo_head",  # raw logits of the head convolutions, described by Plan.head
    "yolo_rows",  # 1 x N x (5 + classes): centre x, centre y, width, height, objectness, class scores
    "yolo_columns",  # 1 x (4 + classes) x N: the same without objectness, as anchor-free heads give
    "logits",
    "probabilities",
    "raw",
]
Side = Annotated[int, Field(gt=0, le=8192)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, Field(allow_inf_nan=False)]

PLAN_FILE = "plan.json"
DEVICE_GRAPH_FILE = "device.onnx"
TAIL_GRAPH_FILE = "tail.onnx"


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Preprocess(Record):
    """A classifier's recipe as the user gives it. What is left out follows the usual ImageNet recipe."""

    resize: Side | None = None
    crop: Side | None = None
    interpolation: Literal["nearest", "bilinear", "bicubic"] | None = None
    mean: tuple[Finite, Finite, Finite] | None = None
    std: tuple[Positive, Positive, Positive] | None = None


class BuildConfig(Record):
    path: Path
    precision: Precision = "fp16"
    task: TaskName | None = None
    input_size: tuple[Side, Side] | None = None  # height and width, for a dynamic export
    anchors: tuple[tuple[Positive, ...], ...] | None = None  # w, h, w, h... in pixels, a level each, finest first
    preprocess: Preprocess | None = None
    calibration: Path | None = None  # a folder of images, or a TensorRT calibration cache
    fp16_layers: tuple[str, ...] = ()  # node names or glob patterns that stay FP16 in an INT8 build


class TensorSpec(Record):
    name: str
    shape: tuple[int, ...]  # logical: no padding, and N, C, H, W in every layout but "linear", which takes any rank
    dtype: str  # a NumPy name
    layout: Layout = "linear"
    scale: float | None = None  # INT8 only: real value = stored value * scale


class ImageInput(Record):
    """How an upright RGB image becomes the model's input: fitted, then (pixel / 255 - mean) / std."""

    height: int
    width: int
    channels: Literal[1, 3] = 3
    fit: Literal["letterbox", "crop"]
    resize: int | None = None  # "crop" only: the shorter side before the centre is cut out
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)


class YoloLevel(Record):
    tensor: str  # a device output, 1 x anchors * (5 + classes) x H x W
    stride: float
    anchors: tuple[tuple[float, float], ...]  # in pixels


class YoloHead(Record):
    levels: tuple[YoloLevel, ...]  # finest first


class MovedNode(Record):
    """A node that the CPU computes in place of the DLA."""

    name: str
    op: str
    reason: str


class Plan(Record):
    """Stands in a folder beside the device's graph and, where there is one, the tail's.

    Both graphs have static shapes and compute in FP32; builders lower the precision.
    """

    version: Literal[1] = 1
    target: DeviceKind
    precision: Precision
    task: TaskName
    decoding: Decoding
    image: ImageInput | None  # None for the task "raw"
    model_inputs: tuple[TensorSpec, ...]  # what a caller supplies
    inputs: tuple[TensorSpec, ...]  # of the device's graph, as the device reads them; named as in model_inputs
    outputs: tuple[TensorSpec, ...]  # of the device's graph, as the device writes them
    tail_inputs: tuple[str, ...] = ()  # names from outputs and model_inputs; empty where there is no tail
    results: tuple[TensorSpec, ...]  # the tail's outputs, else the device's; an image task decodes the first
    head: YoloHead | None = None
    class_count: int = 0
    labels: tuple[str, ...] | None = None
    scales: dict[str, float] = {}  # INT8: by tensor name in the device's graph
    fp16_nodes: tuple[str, ...] = ()  # INT8: nodes that stay FP16
    moved: tuple[MovedNode, ...] = ()
    rewrites: tuple[str, ...] = ()  # a sentence each
    warnings: tuple[str, ...] = ()  # what the user should hear at every start
    device_macs: int = 0
    total_macs: int = 0
    traffic_bytes: int = 0  # estimated DRAM traffic of one run on the device

    def save(self, folder: Path) -> None:
        (folder / PLAN_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        return cls.model_validate_json((folder / PLAN_FILE).read_bytes())


class Artifact(Record):
    """A model built for one kind of device."""

    plan: Plan
    folder: Path  # the plan, its graphs and what the builder made of them
    first_release_key: str | None = None

    @property
    def key(self) -> str:
        """Changes with whatever goes into the build."""
        return self.folder.name
