"""A real device for the profiler, in a process of its own as under the server."""

import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from engines.core.errors import AbreastError
from service.models.placement import Placement
from service.processes.channel import Channel
from service.processes.child import child_lost, spawn
from service.telemetry.board import Board
from service.tools.profiler.executors import LoadedReplica, Run

LOADING_TIMEOUT_S = 300.0
STOPPING_TIMEOUT_S = 20.0  # and twenty runs
CLOSING_TIMEOUT_S = 3.0


class ProcessExecutor:
    """Takes the placements of one device, and times `prepare` and `finish` on `image` where one is given."""

    def __init__(
        self, placements: Sequence[Placement], board: Board, image: bytes | None, device_timeout_s: float | None
    ) -> None:
        self._device = placements[0].device
        self._process, self._connection = spawn("service.tools.profiler.executor_child")
        self._channel = Channel(self._connection)
        try:
            self._send((placements, board, image, device_timeout_s))
            self.subjects: Sequence[LoadedReplica] = self._receive(LOADING_TIMEOUT_S)
        except BaseException:
            self.close()
            raise

    def start(self, model: str, period_s: float) -> None:
        self._send(("start", model, period_s))

    def stop(self) -> Sequence[Run]:
        self._send(("stop",))
        runs: list[Run] = self._receive(STOPPING_TIMEOUT_S + 20 * max(subject.run_s for subject in self.subjects))
        return runs

    def close(self) -> None:
        self._send(("close",))
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(CLOSING_TIMEOUT_S)
        self._channel.close()
        self._process.kill()
        self._process.wait()

    def _send(self, message: object) -> None:
        with suppress(OSError):  # the next `_receive` says why the child has gone
            self._channel.send(message)

    def _receive(self, timeout_s: float) -> Any:
        self._connection.settimeout(timeout_s)
        try:
            answer = self._channel.receive()
        except TimeoutError:
            raise AbreastError(
                f"{self._device} gave no answer in {timeout_s:.0f} s. Run `abreast doctor --selftest`."
            ) from None
        except EOFError:
            raise child_lost(self._process, str(self._device)) from None
        if isinstance(answer, AbreastError):
            raise AbreastError(f"{self._device}: {answer}")
        return answer
