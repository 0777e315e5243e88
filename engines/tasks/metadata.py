"""What exporters write into a model's metadata, as Python literals."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ExportMetadata:
    names: tuple[str, ...] | None = None
    task: str | None = None  # only Ultralytics' package states one
    keypoint_shape: tuple[int, int] | None = None
    end_to_end: bool = False
    from_yolo_tools: bool = False  # Ultralytics' package or YOLOv5's repository

    @classmethod
    def read(cls, entries: Mapping[str, str]) -> "ExportMetadata":
        shape = _literal(entries.get("kpt_shape", ""))
        is_shape = isinstance(shape, list | tuple) and [type(side) for side in shape] == [int, int]
        names = _names(_literal(entries.get("names", "")))
        from_yolo_tools = "ultralytics" in entries.get("author", "").lower() or {"stride", "names"} <= entries.keys()
        return cls(
            names,
            entries.get("task", "").strip().lower() or None,
            (shape[0], shape[1]) if isinstance(shape, list | tuple) and is_shape and shape[1] in (2, 3) else None,
            _literal(entries.get("end2end", "")) is True,
            from_yolo_tools,
        )


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None


def _names(names: object) -> tuple[str, ...] | None:
    """A list, or a dict by class number."""
    if isinstance(names, dict):
        try:
            by_number = {int(number): name for number, name in names.items()}
            names = [by_number[number] for number in range(len(by_number))]
        except (ValueError, KeyError, TypeError):
            return None
    return tuple(str(name) for name in names) if isinstance(names, list | tuple) and names else None
