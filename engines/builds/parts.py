"""The GPU segments of a DLA model, each built as a model of its own."""

from collections.abc import Callable

from engines.core.errors import BuildError, DeviceUnavailable, ModelError
from engines.core.plan import Artifact, BuildConfig

_REMEDY = 'Remove unsupported_on = "gpu" to run those layers on the CPU.'


def with_parts(artifact: Artifact, build_for_gpu: Callable[[BuildConfig], Artifact]) -> Artifact:
    plan = artifact.plan
    if not plan.segments:
        return artifact
    parts = {}
    for index, segment in enumerate(plan.segments):
        if segment.device != "gpu":
            continue
        part = BuildConfig(path=artifact.folder / plan.graph_file(index), task="raw", max_batch=1)
        try:
            parts[index] = build_for_gpu(part)
        except DeviceUnavailable as error:
            raise DeviceUnavailable(f"Its segment {index + 1} needs the GPU. {error} {_REMEDY}") from error
        except (BuildError, ModelError) as error:
            raise BuildError(f"Its segment {index + 1} cannot be built for the GPU. {error} {_REMEDY}") from error
    # The first release had no segments, so what its profiles measured was another build.
    return artifact.model_copy(update={"parts": parts, "first_release_key": None})
