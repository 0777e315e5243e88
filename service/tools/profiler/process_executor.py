"""A real device for the profiler, in a process of its own as under the server."""

from collections.abc import Sequence
from typing import Any

from engines.core.errors import AbreastError
from service.models.placement import Placement
from service.processes.child import ChildLost, ChildProcess
from service.telemetry.board import Board
from service.tools.profiler.executors import LoadedReplica, RunSpan

LOADING_TIMEOUT_S = 300.0
STOPPING_TIMEOUT_S = 20.0  # and twenty runs
CLOSING_TIMEOUT_S = 3.0


class ProcessExecutor:
    """Takes the placements of one device, and times `prepare` and `finish` on `image` where one is given."""

    def __init__(
        self, placements: Sequence[Placement], board: Board, image: bytes | None, device_timeout_s: float | None
    ) -> None:
        self._device = placements[0].device
        self._child = ChildProcess("service.tools.profiler.executor_child")
        try:
            self._child.send((placements, board, image, device_timeout_s))
            self.replicas: Sequence[LoadedReplica] = self._receive(LOADING_TIMEOUT_S)
        except BaseException:
            self.close()
            raise

    def start(self, model: str, period_s: float) -> None:
        self._child.send(("start", model, period_s))

    def stop(self) -> Sequence[RunSpan]:
        self._child.send(("stop",))
        runs: list[RunSpan] = self._receive(STOPPING_TIMEOUT_S + 20 * max(replica.run_s for replica in self.replicas))
        return runs

    def close(self) -> None:
        self._child.send(("close",))
        self._child.stop(CLOSING_TIMEOUT_S)

    def _receive(self, timeout_s: float) -> Any:
        try:
            answer = self._child.receive(timeout_s)
        except ChildLost as lost:
            raise AbreastError(
                f"The process for {self._device} {lost}. The lines above may say why; "
                "check the free memory, and run `abreast doctor --selftest`."
            ) from None
        if isinstance(answer, AbreastError):
            raise AbreastError(f"{self._device}: {answer}")
        return answer
