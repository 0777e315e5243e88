"""Builds models in a child process, the only place where the builders' libraries are imported."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from engines.core.devices import DeviceKind
from engines.core.errors import AbreastError, BuildError
from engines.core.plan import Artifact, BuildConfig
from engines.core.progress import Progress
from service.config.home import abreast_home
from service.processes.calls import CallFailed, Child
from service.telemetry.board import read_board

Returned = TypeVar("Returned")


class Builder(Child):
    """A crash of TensorRT is a BuildError like any other failed build."""

    def __init__(self) -> None:
        super().__init__(capture_output=False)
        self._board = read_board().build_identity()

    def build(self, build_config: BuildConfig, kind: DeviceKind, progress: Progress) -> Artifact:
        return self._run(_build, build_config, kind, abreast_home(), self._board, progress=progress)

    def dla_cores(self) -> int:
        return self._run(_dla_cores)

    def _run(self, function: Callable[..., Returned], *arguments: object, progress: Progress | None = None) -> Returned:
        try:
            return self.call(function, *arguments, seconds=None, progress=progress)
        except CallFailed as failure:
            advice = "The lines above may say why; check the free memory, and run `abreast doctor`."
            raise failure.error or BuildError(f"The build failed. {str(failure).rstrip('.')}. {advice}") from None


def _build(
    build_config: BuildConfig, kind: DeviceKind, home: Path, board: Mapping[str, str], progress: Progress
) -> Artifact:
    from engines.builds.building import build_artifact
    from engines.builds.store import Store

    try:
        return build_artifact(build_config, kind, Store(home / "store"), progress, board)
    except OSError as error:
        where = Path(error.filename or home)
        if not (where.is_relative_to(home) or home.is_relative_to(where)):
            raise
        raise AbreastError(
            f"Cannot write to {home}: {error.strerror}. "
            "Make room or grant access there, or set ABREAST_HOME to a writable folder."
        ) from error


def _dla_cores() -> int:
    from engines.dla.probe import core_count

    return core_count()
