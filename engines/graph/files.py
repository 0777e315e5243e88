"""The files that make up a model. Every warm start comes here, so ONNX is imported only where it must be."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from engines.core.errors import ModelError

if TYPE_CHECKING:
    import onnx

_IR_VERSION_TAG = b"\x08"  # field 1 of a model, which protobuf writes first
_LOCATION_KEY = b"\x0a\x08location"  # in the entry that points to a weight file
_EXPORT = (
    "Export it to ONNX and give that file. YOLOv5: python export.py --weights {name} --include onnx. "
    "Ultralytics: yolo export model={name} format=onnx. Others: torch.onnx.export."
)


def source_files(path: Path) -> list[Path]:
    """The model, then its external weight files."""
    _refuse_other_kinds(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if content[:1] == _IR_VERSION_TAG and content.find(_LOCATION_KEY) < 0:
            return [path]
    return [path, *dict.fromkeys(file for _, file in _external_tensors(_parse(path), path))]


def read_model(path: Path) -> "onnx.ModelProto":
    """The model with all its weights in memory."""
    _refuse_other_kinds(path)
    model = _parse(path)
    for tensor, file in _external_tensors(model, path):
        _read_weights(tensor, file)
    return model


def _refuse_other_kinds(path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix in (".pt", ".pth", ".ckpt", ".torchscript", ".safetensors"):
        raise ModelError(f"{path} is a PyTorch file, and Abreast reads ONNX. {_EXPORT.format(name=path.name)}")
    if suffix in (".engine", ".plan", ".trt", ".nvdla", ".loadable"):
        raise ModelError(
            f"{path} is a built engine, which holds no graph to cut. Abreast builds its own from the original model. "
            + _EXPORT.format(name=f"{path.stem}.pt")
        )
    if path.is_dir():
        raise ModelError(f"{path} is a folder. Give the .onnx file itself.")
    if not path.is_file():
        raise ModelError(f"The model {path} does not exist. Check the path.")
    try:
        start = _first_bytes(path)
    except OSError as error:
        raise ModelError(f"The model {path} cannot be read ({error.strerror}). Check its permissions.") from error
    if not start:
        raise ModelError(f"The model {path} is empty. Copy or download it again.")
    if start.startswith((b"PK\x03\x04", b"\x80\x02")):
        raise ModelError(f"{path} is a PyTorch file or an archive, not ONNX. {_EXPORT.format(name='MODEL.pt')}")
    if start.startswith((b"ptrt", b"ftrt")):
        raise ModelError(f"{path} is a TensorRT engine, not ONNX. {_EXPORT.format(name='MODEL.pt')}")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ModelError(f"{path} is a web page, not ONNX. Download the model again from its raw link.")


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")
    return start


def _parse(path: Path) -> "onnx.ModelProto":
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped,unused-ignore]

    model = onnx.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except DecodeError:
        model.Clear()
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{path} is not an ONNX model, or is cut short. Export, copy or download it again.")
    return model


def graphs_in(graph: "onnx.GraphProto") -> Iterator["onnx.GraphProto"]:
    """The graph and the bodies of its branches and loops."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def tensors_in(model: "onnx.ModelProto") -> Iterator["onnx.TensorProto"]:
    for graph in graphs_in(model.graph):
        yield from graph.initializer
        yield from (attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t"))


def _external_tensors(model: "onnx.ModelProto", path: Path) -> Iterator[tuple["onnx.TensorProto", Path]]:
    for tensor in tensors_in(model):
        if tensor.data_location != tensor.EXTERNAL:
            continue
        location = Path(next((entry.value for entry in tensor.external_data if entry.key == "location"), ""))
        if location.is_absolute() or ".." in location.parts:
            raise ModelError(
                f"{path} takes weights from {location}, outside its own folder. Export it again with them beside it."
            )
        # Where the model is a link, its weights may lie beside the link or beside what it points to.
        file = next((f for f in (path.parent / location, path.resolve().parent / location) if f.is_file()), None)
        if file is None:
            raise ModelError(f"{path} keeps its weights in {location}, which is missing. Put that file beside it.")
        yield tensor, file


def _read_weights(tensor: "onnx.TensorProto", file: Path) -> None:
    """ONNX's own reader refuses links, and model caches are made of them."""
    _first_bytes(file)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    size = file.stat().st_size
    offset, length = entries.get("offset", "0"), entries.get("length", "0")
    if not (offset.isdecimal() and length.isdecimal() and int(offset) + int(length) <= size):
        raise ModelError(f"The weight file {file} is cut short or belongs to another export. Copy it again.")
    with file.open("rb") as stream:
        stream.seek(int(offset))
        tensor.raw_data = stream.read(int(length) if "length" in entries else -1)
    tensor.data_location = tensor.DEFAULT
    del tensor.external_data[:]
