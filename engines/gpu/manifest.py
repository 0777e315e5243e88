"""How a built engine's tensors relate to its plan's. Stored beside the engine."""

import json
from pathlib import Path

from engines.core.errors import BuildError
from engines.core.plan import Record, TensorSpec

ENGINE_FILE = "model.engine"
MANIFEST_FILE = "engine.json"
VERSION = 1
SCORE_COLUMN = 4  # by which the rows of the shortlist are ranked


class Binding(Record):
    tensor: str  # its name in the engine
    spec: TensorSpec  # as a slot shows it


class Manifest(Record):
    version: int = VERSION
    tensorrt: str
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    shortlist: tuple[Binding, ...] = ()  # positions and logits, by falling score

    def save(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST_FILE
        try:
            fields = json.loads(path.read_bytes())
            if fields["version"] > VERSION:
                raise BuildError(
                    f"{path} has version {fields['version']}, from a newer Abreast. "
                    "Upgrade, or delete its folder to build the engine again."
                )
            return cls.model_validate(fields)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BuildError(f"{path} is missing or damaged. Delete its folder to build the engine again.") from error
