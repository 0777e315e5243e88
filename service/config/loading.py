"""The configuration as a command is given it: a TOML file, --model flags, or neither."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from engines.core.errors import AbreastError
from service.config.cameras import CameraConfig
from service.config.home import abreast_home
from service.config.schema import Config
from service.config.toml_files import read_toml
from service.config.validation import describe_validation_error

DefaultModels = Callable[[Path], dict[str, dict[str, Any]]]  # from the home folder to tables by name


def read_config(path: Path | None) -> Config:
    if path is not None and path.suffix.lower() == ".onnx":
        raise AbreastError(f"{path} is a model, not a configuration. Give it as --model NAME={path}.")
    if path is not None and re.match(r"([^/]*=)?\w+:/", str(path)):  # not quoted, since it may hold a password
        raise AbreastError("The configuration is a file, not a URL. Give a camera as --camera NAME=URL.")
    return Config() if path is None else read_toml(path, Config)


def add_models(config: Config, model_flags: Sequence[str] | None, default_models: DefaultModels) -> Config:
    """Flags add to a file's models. Where neither names any, the default models are fetched."""
    tables: dict[str, Any] = {}
    for name, table in map(_parse_model_flag, model_flags or ()):
        if name in tables or name in config.models:
            raise AbreastError(f"Two models are named {name!r}. Give each --model a name of its own.")
        tables[name] = table
    if not tables and not config.models:
        logging.getLogger("abreast").info("No model is named, so the default models are used")
        tables = default_models(abreast_home())
    try:
        return Config.model_validate({**dict(config), "models": {**config.models, **tables}})
    except ValidationError as error:
        origin = "--model: " if model_flags else "With the default models: " if tables else ""
        raise AbreastError(origin + describe_validation_error(error, Config)) from error


def add_cameras(config: Config, cameras: Mapping[str, CameraConfig]) -> Config:
    """Before `add_models`, which checks the whole."""
    for name in cameras.keys() & config.cameras.keys():
        raise AbreastError(f"Two cameras are named {name!r}. Give each --camera a name of its own.")
    return config.model_copy(update={"cameras": {**config.cameras, **cameras}})


def _parse_model_flag(flag: str) -> tuple[str, dict[str, object]]:
    name, _, source = flag.partition("=")
    if not name or not source:
        raise AbreastError(f"--model {flag!r} is not NAME=PATH[@DEVICE]. Write it as --model yolo=yolov5s.onnx@dla.")
    path, at, devices = source.rpartition("@")
    if not at or "/" in devices or "." in devices:  # the @ belongs to the path
        return name, {"path": source}
    return name, {"path": path, "devices": devices.split(",")}
