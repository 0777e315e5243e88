"""abreast build"""

from service.cli.options import ConfigArgument, JsonOption, ModelOption, print_json, results


def command(config: ConfigArgument = None, model: ModelOption = None, as_json: JsonOption = False) -> None:
    """Build the engines ahead of time, so that the server starts in seconds.

    Example: abreast build --model yolo=yolov5s.onnx@dla
    """
    from service.config.labels import labels_for
    from service.models.placement import place
    from service.models.selection import load_config

    builds = []
    for placement in place(load_config(config, model)):
        plan = placement.artifact.plan
        labels_for(placement.name, plan, placement.config.labels)  # a mistake shows now, and not at the first start
        builds.append(
            {
                "model": placement.name,
                "device": str(placement.device),
                "task": plan.task,
                "precision": plan.precision,
                "folder": str(placement.artifact.folder),
            }
        )
    if as_json:
        print_json({"builds": builds})
        return
    for build in builds:
        results.print("{model} is built for {device} in {precision}: {folder}".format(**build), soft_wrap=True)
