"""How a built engine's tensors relate to its plan's. Stored beside the engine."""

import json
from pathlib import Path
from typing import ClassVar, TypeVar

from engines.core.errors import BuildError
from engines.core.plan import Record, TensorSpec

ENGINE_FILE = "model.engine"
MANIFEST_FILE = "engine.json"
NO_BATCHES_FILE = "no_batches.txt"  # why a model that was to get an engine for batches has none
VERSION = 1
SCORE_COLUMN = 4  # by which the rows of the shortlist are ranked

AnyManifest = TypeVar("AnyManifest", bound="Manifest")


class Binding(Record):
    tensor: str  # its name in the engine
    spec: TensorSpec  # as a slot shows it

    def shape(self, rows: int = 1) -> tuple[int, ...]:
        """As the engine has it in a batch of `rows`."""
        shape = self.spec.shape
        if self.spec.layout == "hwc":
            shape = (shape[0], *shape[2:], shape[1])
        return (shape[0] * rows, *shape[1:]) if shape else ()


class Manifest(Record):
    file: ClassVar[str] = MANIFEST_FILE
    engine_file: ClassVar[str] = ENGINE_FILE

    version: int = VERSION
    tensorrt: str
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    shortlist: tuple[Binding, ...] = ()  # positions and logits, by falling score

    @property
    def groups(self) -> tuple[tuple[Binding, ...], ...]:
        return self.inputs, self.outputs, self.shortlist

    def save(self, folder: Path) -> None:
        (folder / self.file).write_text(self.model_dump_json(indent=1), encoding="utf-8")

    @classmethod
    def load(cls: type[AnyManifest], folder: Path) -> AnyManifest:
        path = folder / cls.file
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


class BatchManifest(Manifest):
    """Of a second engine, for two inputs or more. The first stays static, so that one input loses nothing."""

    file: ClassVar[str] = "batches.json"
    engine_file: ClassVar[str] = "batches.engine"

    sizes: tuple[int, ...]  # rising; each has an execution context in each station

    @classmethod
    def is_in(cls, folder: Path) -> bool:
        return (folder / cls.file).exists()
