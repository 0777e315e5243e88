"""The file through which `abreast counters`, as root, hands its readings to a server that is not."""

import json
import os
import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from service.telemetry.clocks import Clock
from service.telemetry.heat import Heat

COUNTERS_VARIABLE = "ABREAST_COUNTERS"
STALE_AFTER_S = 3.0


class NoReading(Exception):
    """A source has nothing to give. The text says why."""


class Counters(BaseModel):
    version: Literal[1] = 1
    written_at: Annotated[float, Field(allow_inf_nan=False)]  # seconds since the epoch
    gbps: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    reason: str | None = None  # why there is no `gbps`
    power_mode: str | None = None
    emc: Clock = Clock()
    gpu: Clock = Clock()
    dla: Clock = Clock()
    bytes_per_emc_clock: int | None = None
    heat: Heat = Heat()


def counters_path() -> Path | None:
    name = os.environ.get(COUNTERS_VARIABLE)
    return Path(name) if name else None


def read_counters(path: Path) -> Counters:
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise NoReading(f"{path} is no file; set {COUNTERS_VARIABLE} to what `abreast counters --out` names")
        fields = json.loads(path.read_bytes())
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > 1:
            raise NoReading(f"{path} has version {version}, from a newer Abreast; upgrade this one")
        counters = Counters.model_validate(fields)
    except OSError as error:
        raise NoReading(f"{path} cannot be read ({error.strerror}); check that `abreast counters` runs") from error
    except ValueError as error:
        raise NoReading(f"{path} was not written by `abreast counters`") from error
    age = abs(time.time() - counters.written_at)
    if age > STALE_AFTER_S:
        raise NoReading(f"{path} is stale by {age:.0f} s; check that `abreast counters` runs")
    return counters


def write_counters(path: Path, counters: Counters) -> None:
    """Readers see the old file or the new one, never a part. A link at `path` is replaced, not followed."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            os.fchmod(descriptor, 0o644)
            file.write(counters.model_dump_json())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
