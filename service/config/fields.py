"""The kinds of value that several of the configuration's tables have."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo

from engines.core.devices import Device

LOWEST_PRIORITY = 1000


def _relative_to_file(path: Path, info: ValidationInfo) -> Path:
    folder: Path = (info.context or {}).get("folder", Path.cwd())
    if "\0" in str(path):
        raise ValueError("a path cannot hold a NUL character")
    return folder / (Path.home() / Path(*path.parts[1:]) if path.parts[:1] == ("~",) else path)


def _device(value: object) -> Device:
    return value if isinstance(value, Device) else Device.parse(str(value))


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


UserPath = Annotated[Path, AfterValidator(_relative_to_file)]
DeviceName = Annotated[Device, PlainValidator(_device)]
OneOrMany = BeforeValidator(_listed)
Count = Annotated[int, Field(gt=0)]
Priority = Annotated[int, Field(ge=1, le=LOWEST_PRIORITY)]
DeadlineMs = Annotated[float, Field(gt=0, le=3_600_000, allow_inf_nan=False)]
