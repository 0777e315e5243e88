"""How a command was told its models, so that advice can name a command or a file that exists."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from service.config.schema import Config

_DEVICE_KEYS = {"devices", "fallback"}  # which are written as names


class Origin(BaseModel):
    model_config = ConfigDict(frozen=True)

    config: str | None = Field(None, description="The configuration file.")
    flags: tuple[str, ...] = Field((), description="The values of --model, with absolute paths.")
    tables: dict[str, dict[str, Any]] = Field(default_factory=dict, description="Of the models that no file names.")

    @property
    def arguments(self) -> list[str]:
        return [*filter(None, [self.config]), *(word for flag in self.flags for word in ("--model", flag))]


def origin_of(path: Path | None, model_flags: Sequence[str] | None, written: Config, loaded: Config) -> Origin:
    """`written` is the file's configuration, and `loaded` has the flags' or the default models too."""
    tables = {}
    for name, model in loaded.models.items():
        if name not in written.models:
            tables[name] = model.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=_DEVICE_KEYS)
            tables[name] |= {key: str(value.absolute()) for key, value in model if isinstance(value, Path)}
            tables[name] |= {"devices": [str(device) for device in model.devices]} if model.devices else {}
            tables[name] |= {"fallback": str(model.fallback)} if model.fallback else {}
    flags = [
        f"{name}={table['path']}" + (f"@{','.join(table['devices'])}" if "devices" in table else "")
        for name, table in tables.items()
    ]
    return Origin(
        config=str(path.absolute()) if path else None, flags=tuple(flags) if model_flags else (), tables=tables
    )
