"""abreast build"""

from typing import Annotated, Any

import typer

from service.cli.options import ConfigArgument, JsonOption, ModelOption, print_json, results


def command(
    config: ConfigArgument = None,
    model: ModelOption = None,
    prune: Annotated[
        bool,
        typer.Option("--prune", help="Then remove every other build from the store, unless a server has it loaded."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Build the engines ahead of time, so that the server starts in seconds.

    Example: abreast build --model yolo=yolov5s.onnx@dla
    """
    from engines.builds import pruning
    from service.config.home import abreast_home
    from service.config.labels import labels_for
    from service.config.schema import MEGABYTE
    from service.models.placement import place
    from service.models.selection import load_config

    builds: list[dict[str, Any]] = []
    placements = place(load_config(config, model))
    for placement in placements:
        plan = placement.artifact.plan
        labels_for(placement.name, plan, placement.config.labels)  # a mistake shows now, and not at the first start
        builds.append(
            {
                "model": placement.name,
                "device": str(placement.device),
                "task": plan.task,
                "precision": plan.precision,
                "folder": str(placement.artifact.folder),
                "segments": [segment.device for segment in plan.segments],
                "parts": [str(part.folder) for part in placement.artifact.parts.values()],
            }
        )
    artifacts = [artifact for placement in placements for artifact in placement.artifact.builds()]
    used = {folder for artifact in artifacts for folder in (artifact.folder, artifact.plan_folder) if folder}
    pruned = pruning.prune(abreast_home() / "store", used) if prune else None
    if as_json:
        report: dict[str, object] = {"builds": builds}
        if pruned is not None:
            removed, in_use = list(map(str, pruned.removed)), list(map(str, pruned.in_use))
            report["pruned"] = {"removed": removed, "freed_bytes": pruned.freed_bytes, "in_use": in_use}
        print_json(report)
        return
    for build in builds:
        results.print("{model} is built for {device} in {precision}: {folder}".format(**build), soft_wrap=True)
        if build["segments"]:
            results.print(f"  Its segments run on: {', '.join(build['segments']).upper()}", soft_wrap=True)
        for folder in build["parts"]:
            results.print(f"  A segment for the GPU: {folder}", soft_wrap=True)
    if pruned is not None:
        results.print(f"Plans and builds removed: {len(pruned.removed)}, of {pruned.freed_bytes / MEGABYTE:.1f} MB.")
        for folder in pruned.in_use:
            results.print(f"Kept, since another process is using it: {folder}", soft_wrap=True)
