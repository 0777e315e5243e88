"""Finds which task a network has. Where the file does not settle how to read it, nothing is guessed."""

from dataclasses import replace

from engines.core.errors import ModelError, Unsettled
from engines.core.plan import BuildConfig, TaskName
from engines.graph import layouts
from engines.graph.folding import require_fixed_outputs
from engines.graph.image_input import as_planes, input_fault
from engines.graph.network import Network
from engines.tasks.metadata import ExportMetadata
from engines.tasks.registry import TASKS
from engines.tasks.task import USE_RAW, Evidence, Interpretation, ModelFile


def read_task(original: Network, build_config: BuildConfig) -> tuple[Network, Interpretation]:
    """The network to build, which ends at the tensors that the task decodes."""
    implied: TaskName | None = "detect" if build_config.anchors or build_config.output else None
    try:
        network, interpretation = _read(original, build_config, implied)
    except Unsettled as question:
        if _is_meant_for_images(build_config) or not original.shapes.keys() >= set(original.outputs):
            raise
        network, interpretation = original, Interpretation("raw", "raw", question=str(question))
    for key in dict.fromkeys(key for task in TASKS.values() for key in task.own_settings):
        if getattr(build_config, key) and key not in TASKS[interpretation.task].own_settings:
            users = "models that take images" if key == "preprocess" else "detectors"
            raise ModelError(
                f'{key} is for {users}, and the task of {build_config.path} is "{interpretation.task}". Remove it.'
            )
    require_fixed_outputs(network)
    return network, interpretation


def _is_meant_for_images(settings: BuildConfig) -> bool:
    """Without any such setting a program may be sending it tensors, which needs no answer to the question."""
    calibrates = settings.calibration is not None and settings.calibration.is_dir()
    return any(
        (settings.task, settings.output, settings.anchors, settings.preprocess, settings.label_count, calibrates)
    )


def _read(original: Network, settings: BuildConfig, implied: TaskName | None) -> tuple[Network, Interpretation]:
    raw, path, asked = (original, Interpretation("raw", "raw")), settings.path, settings.task or implied
    if asked == "raw":
        return raw
    metadata, own_input = ExportMetadata.read(original.metadata), layouts.linear(original, original.inputs[0])
    unclaimed = asked is None and metadata.names is None
    if fault := input_fault(original):
        if unclaimed:
            return raw
        raise ModelError(f"{path} cannot take images: {fault}. Export it that way. Or: {USE_RAW}")
    if own_input.shape[0] > 1 and unclaimed and not _is_meant_for_images(settings):
        raise Unsettled(f"{path} takes a fixed batch of {own_input.shape[0]}. To send it one image a time, set task.")

    planes = as_planes(original)
    model = ModelFile(planes, own_input.model_copy(update={"shape": (1, *own_input.shape[1:])}), metadata, settings)
    for task in [TASKS[asked]] if asked else TASKS.values():
        network, evidence = planes.network.copy(), Evidence()
        if interpretation := task.recognise(network, model, evidence):
            break
    else:
        outputs = ", ".join("x".join(map(str, original.shapes.get(name, "?"))) for name in original.outputs)
        raise ModelError(
            f'The outputs of {path} ({outputs}) are not {task.expected_outputs}. Set task = "features" to get them '
            f"as they are for an image. Or: {USE_RAW}"
        )
    if interpretation.labels is not None and len(interpretation.labels) != interpretation.class_count:
        raise ModelError(
            f"{path} names {len(interpretation.labels)} classes in its metadata, but its output has "
            f"{interpretation.class_count}. Export it again, or correct its `names` entry"
            + (" or the anchors." if settings.anchors else " or output." if settings.output else ".")
        )
    if own_input.shape[0] > 1:
        evidence.found(f"Its fixed batch of {own_input.shape[0]} is cut to one image.")
    network.prune()
    network.nodes = [replace(node, inputs=list(node.inputs), outputs=list(node.outputs)) for node in network.nodes]
    return network, replace(interpretation, model=model, evidence=evidence)
