"""What the user asks of a model (a recipe), and what the graph package makes of it (a plan).

Plain data with no ONNX import, so that the front and the lanes can read plans cheaply.
"""

from operator import truediv
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from engines.core.devices import DeviceKind

Precision = Literal["fp32", "fp16", "int8"]
TaskName = Literal["detect", "segment", "pose", "classify", "features", "raw"]
OutputForm = Literal["yolov5", "yolov8", "yolox", "darknet", "yolov5_face", "corners", "corners_scores", "centres"]
Fit = Literal["letterbox", "top_left", "stretch", "crop"]
Layout = Literal["linear", "hwc", "dla_linear", "dla_hwc4", "chw16", "chw32"]
Decoding = Literal[
    "yolo_head",  # raw logits of the head convolutions, described by Plan.head
    "yolo_rows",  # 1 x N x (5 + classes): centre x, centre y, width, height, objectness, class scores
    "yolo_columns",  # 1 x (4 + classes) x N: the same without objectness, as anchor-free heads give
    "box_table",  # any other rows of boxes. Plan.table describes all three
    "grid_head",  # raw values of an anchor-free head's convolutions, described by Plan.grid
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
SEGMENT_GRAPH_FILE = "segment-{}.onnx"  # of those between the first and the tail, counted from 1
OWN_OUTPUTS_GRAPH_FILE = "own_outputs.onnx"  # from the results to the outputs that the model's file has


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


def _lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _fraction(value: object) -> object:
    """TOML has no arithmetic, so 1/255 comes as text."""
    if not isinstance(value, str) or "/" not in value:
        return value
    try:
        return truediv(*map(float, value.split("/", 1)))
    except (ValueError, ZeroDivisionError):
        return value


AnyCase = BeforeValidator(_lower_case)


class Preprocess(Record):
    """How an image becomes the input, as the user gives it. What is left out is read from the model, or assumed."""

    fit: Annotated[Fit | None, AnyCase] = None
    resize: Side | None = None
    crop: Side | None = None
    interpolation: Annotated[Literal["nearest", "bilinear", "bicubic"] | None, AnyCase] = None
    channels: Annotated[Literal["rgb", "bgr"] | None, AnyCase] = None
    scale: Annotated[Positive | None, BeforeValidator(_fraction)] = None
    mean: tuple[Finite, Finite, Finite] | None = None
    std: tuple[Positive, Positive, Positive] | None = None


class BuildConfig(Record):
    path: Path
    precision: Precision = "fp16"
    task: TaskName | None = None
    output: OutputForm | None = None
    label_count: int | None = None  # of the user's label file, which may tell what the graph does not
    input_size: tuple[Side, Side] | None = None  # height and width, for a dynamic export
    anchors: tuple[tuple[Positive, ...], ...] | None = None  # w, h, w, h... in pixels, a level each, finest first
    preprocess: Preprocess | None = None
    calibration: Path | None = None  # a folder of images, or a TensorRT calibration cache
    fp16_layers: tuple[str, ...] = ()  # node names or glob patterns that stay FP16 in an INT8 build
    unsupported_on: Literal["cpu", "gpu"] = "cpu"  # where the layers go that the DLA cannot run
    max_dla_segments: int | None = None  # None lets the planner choose
    max_batch: int | None = None  # on the GPU; None lets the builder choose


class TensorSpec(Record):
    name: str
    shape: tuple[int, ...]  # logical: no padding, and N, C, H, W in every layout but "linear", which takes any rank
    dtype: str  # a NumPy name
    layout: Layout = "linear"
    scale: float | None = None  # INT8 only: real value = stored value * scale


class ImageInput(Record):
    """How an upright image becomes the model's input: fitted, then (pixel * scale - mean) / std."""

    height: int
    width: int
    channels: Literal[1, 3] = 3
    bgr: bool = False  # the order of the model's channels, and so of mean and std
    fit: Fit
    resize: int | None = None  # "crop" only: the shorter side before the centre is cut out
    interpolation: Literal["nearest", "bilinear", "bicubic"] = "bilinear"
    antialias: bool = False  # for "stretch"; "crop" always does
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0, 0.0, 0.0)
    std: tuple[float, ...] = (1.0, 1.0, 1.0)

    def as_setting(self) -> Preprocess:
        fields = self.model_dump(include={"fit", "resize", "interpolation", "scale"})
        mean, std = (self.mean * 3)[:3], (self.std * 3)[:3]
        return Preprocess.model_validate(fields | {"channels": "bgr" if self.bgr else "rgb", "mean": mean, "std": std})


class YoloLevel(Record):
    tensor: str  # a device output, 1 x anchors * (5 + classes) x H x W
    stride: float
    anchors: tuple[tuple[float, float], ...]  # in pixels


class YoloHead(Record):
    levels: tuple[YoloLevel, ...]  # finest first
    formula: Literal["yolov5", "darknet"] = "yolov5"
    skipped: int = 0  # fields between the objectness and the classes: a face's landmarks


class GridLevel(Record):
    """Names of results, each 1 x fields x H x W."""

    stride: float
    boxes: str
    scores: str
    objectness: str | None = None
    extras: str | None = None  # mask coefficients or key points


class GridHead(Record):
    """One box a cell: four distances from its centre, each a number or a distribution, or YOLOX's offsets."""

    levels: tuple[GridLevel, ...]  # in the order of the model's own rows
    formula: Literal["distances", "offsets"]
    bins: tuple[float, ...] = ()  # the distance that each bin stands for, where they are distributions
    keypoint_formula: tuple[float, float] | None = None  # a and b of (a * value + b + cell) * stride


class Columns(Record):
    """Some columns of a result that has a row for each box, or if `transposed` a column."""

    tensor: str
    rows: int
    start: int
    stop: int
    transposed: bool = False


class BoxTable(Record):
    boxes: Columns
    form: Literal["centres", "corners", "offsets"] = "centres"  # "offsets" are YOLOX's, from each cell of `strides`
    strides: tuple[int, ...] = ()
    unit: tuple[float, float] = (1, 1)  # pixels in x and y for a value of 1
    objectness: Columns | None = None
    scores: Columns  # one a class, or a single one with `class_numbers`
    class_numbers: Columns | None = None
    extras: Columns | None = None  # mask coefficients or key points


class MovedNode(Record):
    """A node that the CPU computes in place of the DLA."""

    name: str
    op: str
    reason: str


class Segment(Record):
    """A part of a model that one device runs in one go. It reads the model's inputs and any earlier segment's outputs.

    A tensor that several DLA segments have is one buffer, so it has the same spec in each.
    """

    device: DeviceKind
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    macs: int = 0
    traffic_bytes: int = 0  # estimated DRAM traffic of one run


class Plan(Record):
    """Stands in a folder beside its graphs: the device's, and those of the tail and of any other segments.

    They have static shapes and compute in FP32; builders lower the precision.
    Where there are `segments`, "the device" is all the DLA's together, less the tensors that only pass between those.
    """

    version: Literal[1] = 1
    target: DeviceKind
    precision: Precision
    task: TaskName
    decoding: Decoding
    image: ImageInput | None  # None for the task "raw"
    model_inputs: tuple[TensorSpec, ...]  # what a caller supplies in place of an image
    channels_last: bool = False  # of an image among them
    inputs: tuple[TensorSpec, ...]  # of the device's graph, as the device reads them; model_inputs come first
    outputs: tuple[TensorSpec, ...]  # of the device's graph, as the device writes them
    tail_inputs: tuple[str, ...] = ()  # names from model_inputs and earlier outputs; empty where there is no tail
    # Empty for one graph on the device and perhaps a tail. Else the DLA has the first and every second one.
    segments: tuple[Segment, ...] = ()
    results: tuple[TensorSpec, ...]  # the tail's outputs, else those of the other segments
    own_outputs: tuple[TensorSpec, ...] = ()  # the file's, where they are not the results; a side of -1 varies
    head: YoloHead | None = None
    grid: GridHead | None = None
    table: BoxTable | None = None
    nms: bool = True  # false for a detector that was trained to need none
    prototypes: str | None = None  # a segmenter's result from which its masks are mixed
    keypoint_shape: tuple[int, int] | None = None  # how many points, and 2 values each or, with a score, 3
    class_count: int = 0
    labels: tuple[str, ...] | None = None
    scales: dict[str, float] = {}  # INT8: by tensor name in the device's graph
    fp16_nodes: tuple[str, ...] = ()  # INT8: nodes that stay FP16
    reading: tuple[str, ...] = ()  # how the model is read, and on what evidence; a sentence each
    assumed: tuple[str, ...] = ()  # the same where the file does not tell
    question: str | None = None  # why what looks like a detector takes no images, and the setting that it needs
    moved: tuple[MovedNode, ...] = ()
    rewrites: tuple[str, ...] = ()  # a sentence each
    warnings: tuple[str, ...] = ()  # what the user should hear at every start
    device_macs: int = 0
    total_macs: int = 0
    traffic_bytes: int = 0  # estimated DRAM traffic of one run on the device

    def graph_file(self, index: int) -> str:
        """Of the segment at this index."""
        if index == 0:
            return DEVICE_GRAPH_FILE
        is_tail = self.tail_inputs and index >= len(self.segments) - 1
        return TAIL_GRAPH_FILE if is_tail else SEGMENT_GRAPH_FILE.format(index + 1)

    def device_segments(self) -> dict[int, Segment]:
        """Those that the plan's own engine runs, by index. A plan without `segments` has one."""
        whole = Segment(
            device=self.target,
            inputs=self.inputs,
            outputs=self.outputs,
            macs=self.device_macs,
            traffic_bytes=self.traffic_bytes,
        )
        return {index: each for index, each in enumerate(self.segments or (whole,)) if each.device == self.target}

    def save(self, folder: Path) -> None:
        (folder / PLAN_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Plan":
        return cls.model_validate_json((folder / PLAN_FILE).read_bytes())


class Artifact(Record):
    """A model built for one kind of device."""

    plan: Plan
    folder: Path  # the plan, its graphs and what the builder made of them
    plan_folder: Path | None = None  # the entry of the store that it was built from
    first_release_key: str | None = None
    unbatched_key: str | None = None  # of the same build without batches, whose single runs are the same
    sha256: str | None = None  # of the model's file
    parts: dict[int, "Artifact"] = {}  # by index in plan.segments: each GPU segment, as a model of the task "raw"

    @property
    def key(self) -> str:
        """Changes with whatever goes into the build."""
        return self.folder.name

    def builds(self) -> list["Artifact"]:
        """Itself and its parts: the entries of the store that it needs in order to run."""
        return [self, *self.parts.values()]
