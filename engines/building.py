"""From a recipe to a stored artifact. This imports TensorRT where a device needs it, so call it in a child."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

from engines.devices import DeviceKind
from engines.graph.files import source_files
from engines.plan import Artifact, Plan, Recipe
from engines.store import Store, file_digest, key_digest

Progress = Callable[[str], None]


def build_artifact(
    recipe: Recipe, kind: DeviceKind, store: Store, progress: Progress = print, board: Mapping[str, str] | None = None
) -> Artifact:
    if kind == "cpu":
        recipe = recipe.model_copy(update={"precision": "fp32"})
    if recipe.precision != "int8":
        recipe = recipe.model_copy(update={"calibration": None, "fp16_layers": ()})
    machine = {} if kind == "cpu" else {**(board or {}), **toolchain(kind)}
    key = {
        "model": [file_digest(path) for path in source_files(recipe.path)],
        "calibration": _calibration_digest(recipe.calibration),
        "settings": recipe.model_dump(mode="json", exclude={"path", "calibration"}),
        "machine": machine,
        "code": _code_digest(kind),
    }

    def make(folder: Path) -> None:
        progress(f"building for the {kind.upper()} in {recipe.precision.upper()}")
        if kind != "cpu":
            from engines.tensorrt_building import check_precision

            check_precision(recipe.precision)
        if kind == "dla":
            from engines.dla.attempts import plan_and_build

            plan_and_build(recipe, folder, progress)
            return
        from engines.graph.planner import make_plan

        plan = make_plan(recipe, kind, folder)
        if kind == "gpu":
            from engines.gpu.builder import build_engine

            build_engine(plan, folder, folder, timing_cache=timing_cache_path(store, machine), progress=progress)

    folder = store.entry(kind, key, make, progress)
    return Artifact(plan=Plan.load(folder), plan_folder=folder, engine_folder=folder)


def timing_cache_path(store: Store, machine: Mapping[str, str]) -> Path:
    """One for all models, since networks share most of their layers' timings."""
    return store.root / f"timing-{key_digest(machine)}.cache"


@cache
def toolchain(kind: DeviceKind) -> dict[str, str]:
    """The libraries that build for a kind of device. Raises DeviceUnavailable where they cannot."""
    if kind == "dla":
        from engines.dla.builder import builder_identity

        return builder_identity()
    if kind == "gpu":
        from engines.gpu.probe import gpu_identity

        return gpu_identity()
    return {}


def _calibration_digest(source: Path | None) -> str | None:
    if source is None or not source.exists():  # the planner explains a missing one
        return None
    files = [source] if source.is_file() else [path for path in source.rglob("*") if path.is_file()]
    return key_digest(sorted(file_digest(path) for path in files))


@cache
def _code_digest(kind: DeviceKind) -> str:
    """A release that plans or builds differently outdates the entries; a number kept by hand would be forgotten."""
    package = Path(__file__).parent
    sources = [package / "plan.py", *package.glob("graph/**/*.py")]
    if kind != "cpu":
        sources += [*package.glob("tensorrt_*.py"), *package.glob("gpu/*.py" if kind == "gpu" else "dla/builder.py")]
    return key_digest([file_digest(path) for path in sorted(sources)])
