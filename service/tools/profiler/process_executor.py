"""A real device for the profiler, in a process of its own as under the server."""

from collections.abc import Sequence
from typing import Any

from engines.core.errors import AbreastError
from service.admission.interface import Replica
from service.models.placement import Placement
from service.processes.child import ChildLost, ChildProcess
from service.telemetry.board import Board
from service.tools.profiler.executors import LoadedReplica, RunSpan
from service.tools.profiler.replicas import WarmUp

LOADING_TIMEOUT_S = 300.0
STOPPING_TIMEOUT_S = 20.0  # and twenty runs
CLOSING_TIMEOUT_S = 3.0


class ProcessExecutor:
    """Takes the placements of one device, with their segments. It times `prepare` and `finish` on `image`, if given."""

    replicas: Sequence[LoadedReplica] = ()  # for its owner to set: a model in segments needs other devices' times

    def __init__(
        self, placements: Sequence[Placement], board: Board, image: bytes | None, device_timeout_s: float | None
    ) -> None:
        self._device = placements[0].device
        self._child = ChildProcess("service.tools.profiler.executor_child")
        try:
            self._child.send((placements, board, image, device_timeout_s))
            self.warm_ups: dict[Replica, WarmUp] = self._receive(LOADING_TIMEOUT_S)
        except BaseException:
            self.close()
            raise

    def start(self, model: str, period_s: float, inputs: int = 1) -> None:
        self._child.send(("start", model, period_s, inputs))

    def stop(self) -> Sequence[RunSpan]:
        self._child.send(("stop",))
        longest_s = max(max((each.times.total_s, *each.times.batch_s)) for each in self.warm_ups.values())
        runs: list[RunSpan] = self._receive(STOPPING_TIMEOUT_S + 20 * longest_s)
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
