"""From a recipe to a stored artifact. This imports TensorRT where a device needs it, so call it in a child."""

import shutil
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from engines.builds.keys import BuildKeys
from engines.builds.parts import with_parts
from engines.builds.store import MANIFEST_FILE, Store, key_digest
from engines.core.devices import DeviceKind
from engines.core.plan import DEVICE_GRAPH_FILE, Artifact, BuildConfig, Plan
from engines.core.progress import Progress
from engines.gpu.batch_sizes import default_max_batch
from engines.gpu.manifest import NO_BATCHES_FILE
from engines.tensorrt.library import check_precision


def build_artifact(
    build_config: BuildConfig,
    kind: DeviceKind,
    store: Store,
    progress: Progress = print,
    board: Mapping[str, str] | None = None,
) -> Artifact:
    if kind == "cpu":
        build_config = build_config.model_copy(update={"precision": "fp32"})
    if build_config.precision != "int8":
        build_config = build_config.model_copy(update={"calibration": None, "fp16_layers": ()})
    # What only another device's build depends on must not cost this one a rebuild.
    if kind != "dla":
        build_config = build_config.model_copy(update={"unsupported_on": "cpu", "max_dla_segments": None})
    machine = {} if kind == "cpu" else {**(board or {}), **toolchain(kind)}
    keys = BuildKeys(build_config, kind, machine)
    check_precision(build_config.precision)  # before the time that calibration takes

    def plan(folder: Path) -> None:
        from engines.builds.planner import make_plan

        progress(f"planning for the {kind.upper()} in {build_config.precision.upper()}")
        make_plan(build_config, kind, folder)

    def build(folder: Path) -> None:
        progress(f"building for the {kind.upper()} in {build_config.precision.upper()}")
        for path in planned.iterdir():
            if path.name != MANIFEST_FILE:
                shutil.copyfile(path, folder / path.name)
        if kind == "dla":
            from engines.builds.dla_retries import build_or_replan

            build_or_replan(build_config, folder, progress)
        elif kind == "gpu":
            from engines.gpu.builder import build_engine

            timing_cache = timing_cache_path(store, machine)
            build_engine(
                Plan.load(folder), folder, folder, timing_cache=timing_cache, max_batch=max_batch, progress=progress
            )

    planned = store.entry("plans", keys.of_plan(), plan, progress)
    max_batch = 1
    if kind == "gpu":
        graph_bytes = (planned / DEVICE_GRAPH_FILE).stat().st_size
        max_batch = build_config.max_batch or default_max_batch(Plan.load(planned), graph_bytes)
    unbatched = keys.of_build(planned)
    folder = store.entry(kind, unbatched | {"max_batch": max_batch} if max_batch > 1 else unbatched, build, progress)
    artifact = Artifact(
        plan=_load_plan(folder, build_config.max_batch),
        folder=folder,
        plan_folder=planned,
        first_release_key=keys.of_first_release(),
        unbatched_key=key_digest(unbatched),
        sha256=keys.sha256,
    )
    return with_parts(artifact, lambda part: build_artifact(part, "gpu", store, progress, board))


def _load_plan(folder: Path, max_batch: int | None) -> Plan:
    """With a warning where the user asked for batches and gets none."""
    plan, reason = Plan.load(folder), folder / NO_BATCHES_FILE
    if max_batch is None or not reason.exists():
        return plan
    why = reason.read_text(encoding="utf-8")
    warning = f"max_batch is {max_batch}, but the GPU runs one input at a time. {why} max_batch = 1 ends this warning."
    return plan.model_copy(update={"warnings": (*plan.warnings, warning)})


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
