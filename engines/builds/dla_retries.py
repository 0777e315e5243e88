"""Plans and builds for the DLA until TensorRT, which has the last word, accepts the plan."""

from collections.abc import Mapping
from pathlib import Path

from engines.builds.planner import make_plan
from engines.core.errors import BuildError, GraphRejected, LayersRejected
from engines.core.plan import BuildConfig, Plan
from engines.core.progress import Progress
from engines.dla.builder import build_loadable, first_rejected_node


def build_or_replan(build_config: BuildConfig, folder: Path, progress: Progress) -> None:
    """Adds the loadable to a folder that holds a plan. Each refusal leads to an earlier cut."""
    rejected: dict[str, str] = {}
    while True:
        try:
            return _build_cut(build_config, folder, rejected, progress)
        except LayersRejected as error:
            progress(f"{error} Cutting before that and trying again")
            reasons = error.reasons
        except GraphRejected as error:
            progress(f"{error} Looking for the layer that is the cause")
            node = first_rejected_node(Plan.load(folder), folder, progress)
            progress(f"It is {node}. Cutting before that and trying again")
            reasons = {node: "the graph does not build from this layer on"}
        if reasons.keys() <= rejected.keys():
            raise BuildError(
                f'{LayersRejected(reasons)} No cut avoids that. Put the model on the GPU: devices = ["gpu"].'
            )
        rejected |= reasons
        make_plan(build_config, "dla", folder, rejected=rejected)


def _build_cut(build_config: BuildConfig, folder: Path, rejected: Mapping[str, str], progress: Progress) -> None:
    """In INT8, falls back on the mix of precisions that NVIDIA's own YOLOv5 has."""
    plan = Plan.load(folder)
    try:
        build_loadable(plan, folder, folder, progress=progress)
    except BuildError as error:
        if plan.precision != "int8" or not plan.fp16_nodes:
            raise
        plainer = make_plan(build_config, "dla", folder, rejected=rejected, head_only=True)
        if plainer.fp16_nodes == plan.fp16_nodes:
            raise
        progress(f"{error} Trying again with only the head in FP16")
        build_loadable(plainer, folder, folder, progress=progress)
