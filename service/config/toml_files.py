"""Users' TOML files, checked against a model."""

import re
import sys
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from engines.core.errors import AbreastError
from engines.core.textfiles import read_text
from service.config.validation import describe_validation_error

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


Model = TypeVar("Model", bound=BaseModel)


def read_toml(path: Path, model: type[Model]) -> Model:
    """Validators find the file's folder in their context, as "folder"."""
    text = read_text(path)
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise AbreastError(f"{path} is not valid TOML: {error}. {_remedy(path, text, str(error))}") from error
    version = table.get("version", 1)
    if isinstance(version, int) and version > 1:
        raise AbreastError(f"{path}: version is {version}, and this release reads version 1. Upgrade Abreast.")
    try:
        return model.model_validate(table, context={"folder": path.absolute().parent})
    except ValidationError as error:
        raise AbreastError(f"{path}: {describe_validation_error(error, model)}") from error


def _remedy(path: Path, text: str, complaint: str) -> str:
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        return f"Give a TOML file here, not {path.suffix[1:].upper()}."
    if re.search("twice|overwrite|duplicate", complaint, re.IGNORECASE):
        return "Give each table and key once."
    number = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(number[1]) - 1] if number else ""
    if "\N{NO-BREAK SPACE}" in line:
        return "The line holds a no-break space, as web pages leave. Type its spaces again."
    if fraction := re.search(r"= *([0-9.]+ */ *[0-9.]+)", line):
        return f'TOML has no fractions. Write it in quotes: "{fraction[1]}".'
    if "\\" in line:
        return "Write a path with / or in 'single' quotes."
    return 'Write key = value, with text in "straight" quotes, decimals with a point, and true or false in lower case.'
