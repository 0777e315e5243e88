"""The keys under which plans and builds are stored, and by which a profile knows its engines.

A plan takes seconds to make, so any change to this package makes it again. A build takes minutes, so it is keyed by
the plan that came out, and stays for as long as that is the same.
"""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import engines
from engines.builds.store import file_digest, key_digest
from engines.core.devices import DeviceKind
from engines.core.plan import BuildConfig, Plan
from engines.graph.files import source_files

# Raise one when that builder makes something else of the same plan. tests/engines/builds/test_building.py notices.
BUILDER_REVISIONS = {"dla": 1, "gpu": 1, "cpu": 1}

_WORDING = {
    "moved",
    "rewrites",
    "warnings",
    "reading",
    "assumed",
    "question",
}  # the parts of a plan that only explain it
_NOT_BUILT = {"path", "calibration", "label_count", "max_batch"}
# Release 0.1.0 keyed a build by these settings, and by these digests of its own source files.
_FIRST_SETTINGS = {"precision", "task", "input_size", "anchors", "preprocess", "fp16_layers"}
_LATER_KEYS = {"fit", "channels", "scale"}  # of preprocess
_FIRST_CODE = {"dla": "862cb9ede61163e0bc46c213", "gpu": "0577ae323d9bac93bea73e03", "cpu": "56e5e7ff20d92c0cb2e0e9aa"}


class BuildKeys:
    """For one model with its settings, on one kind of device. `machine` names the board and its libraries."""

    def __init__(self, build_config: BuildConfig, kind: DeviceKind, machine: Mapping[str, str]) -> None:
        self._recipe, self._kind, self._machine = build_config, kind, dict(machine)
        digests = [file_digest(path) for path in source_files(build_config.path)]
        self._sources = {"model": digests, "calibration": _calibration_digest(build_config.calibration)}
        self.sha256 = digests[0]

    def of_plan(self) -> dict[str, object]:
        settings = self._recipe.model_dump(mode="json", exclude={"path", "calibration", "max_batch"})
        return {**self._sources, "settings": settings, "target": self._kind, "code": _package_digest()}

    def of_build(self, plan_folder: Path) -> dict[str, object]:
        """Without batches."""
        return {
            # The model and the settings too, since the DLA's builder may have to plan again.
            **self._sources,
            "settings": self._recipe.model_dump(mode="json", exclude=_NOT_BUILT, exclude_defaults=True),
            "plan": key_digest(Plan.load(plan_folder).model_dump(mode="json", exclude=_WORDING, exclude_defaults=True)),
            "graphs": {path.name: file_digest(path) for path in sorted(plan_folder.glob("*.onnx"))},
            "machine": self._machine,
            "builder": BUILDER_REVISIONS[self._kind],
        }

    def of_first_release(self) -> str:
        """What profiles written by release 0.1.0 call this build."""
        settings = self._recipe.model_dump(mode="json", include=_FIRST_SETTINGS)
        later = [key for key, value in (settings["preprocess"] or {}).items() if value is None and key in _LATER_KEYS]
        for key in later:
            del settings["preprocess"][key]
        if self._recipe.output:
            settings["output"] = self._recipe.output
        code = _FIRST_CODE.get(self._kind)
        return key_digest({**self._sources, "settings": settings, "machine": self._machine, "code": code})


def _calibration_digest(source: Path | None) -> str | None:
    if source is None or not source.exists():  # the planner explains a missing one
        return None
    files = [source] if source.is_file() else [path for path in source.rglob("*") if path.is_file()]
    return key_digest(sorted(file_digest(path) for path in files))


@cache
def _package_digest() -> str:
    """Of all its sources, wherever they lie: the layouts decide the cut, and the input writers the calibration."""
    files = Path(engines.__file__).parent.rglob("*")
    return key_digest(sorted(file_digest(path) for path in files if path.suffix in (".py", ".c")))
