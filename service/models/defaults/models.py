"""The models that are served where the user names none."""

import logging
from pathlib import Path
from typing import Any

from service.models.defaults.embedded import SHAPES_MODEL
from service.models.defaults.fetching import RESNET_FILE, YOLO_FILE, fetch_models, find_file

log = logging.getLogger("abreast")

_RESNET_PREPROCESS = {"resize": 235, "crop": 224, "interpolation": "bicubic"}  # timm's, for these weights
_DEFAULTS: tuple[tuple[str, str, str, dict[str, Any]], ...] = (
    ("yolov5n", YOLO_FILE, "dla", {}),
    ("resnet18", RESNET_FILE, "gpu", {"preprocess": _RESNET_PREPROCESS}),
)


def default_models(home: Path) -> dict[str, dict[str, Any]]:
    """The configuration's tables by model name. The embedded detector stands in for a model that cannot be had."""
    folder = home.absolute() / "models"
    missing = [file for _, file, _, _ in _DEFAULTS if find_file(folder, file) is None]
    problems = fetch_models(folder, missing) if missing else {}
    tables = {}
    for name, file, device, settings in _DEFAULTS:
        placement = {"devices": [device], "fallback": "cpu"}
        if path := find_file(folder, file):
            tables[name] = {"path": str(path), **placement, **settings}
        else:
            substitute = f"shapes-{device}"
            problem = problems.get(file, f"{folder / file} has been removed. Start again to fetch it.")
            log.warning("The embedded model %s takes the place of %s: %s", substitute, name, problem)
            tables[substitute] = {"path": str(SHAPES_MODEL), **placement}
    return tables
