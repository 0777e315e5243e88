"""A process that calls functions for the doctor, so that a driver's abort or hang ends only that call."""

import os
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from engines.core.errors import AbreastError, DeviceFault
from engines.dla.remedies import REPORT
from service.processes.channel import Channel
from service.processes.child import describe_exit, spawn

Returned = TypeVar("Returned")

PATIENCE_S = 60.0
REPORT_NOW = "Attach the self-test's file to a bug report."  # in place of the advice to run what is running
MOST_OUTPUT_BYTES = 4000
EXIT_WAIT_S = 5.0  # a process that is stuck in a driver may outlast even SIGKILL


class CallFailed(Exception):
    def __init__(self, message: str, output: str, *, explained: bool) -> None:
        super().__init__(message)
        self.output = output  # the end of what the process printed during the call
        self.explained = explained  # the message is one of our errors, and holds a remedy


class Child:
    """Starts on the first call, and again after a call that left it dead or unsafe."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket, Channel] | None = None

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(self, function: Callable[..., Returned], *arguments: object, seconds: float = PATIENCE_S) -> Returned:
        """Raises CallFailed, as do `begin` and `resume`."""
        returned: Returned = self._ask(function, arguments, seconds)
        return returned

    def begin(self, function: Callable[..., Generator[None, None, Any]], *arguments: object) -> None:
        """Runs a generator up to its one `yield`, so that several children can go on from there at one moment."""
        self._ask(function, arguments, PATIENCE_S)

    def resume(self) -> Any:
        """What that generator returns."""
        return self._ask(None, (), PATIENCE_S)

    def stop(self) -> None:
        if self._running is not None:
            process, _, channel = self._running
            self._running = None
            process.kill()
            channel.close()
            with suppress(subprocess.TimeoutExpired):
                process.wait(EXIT_WAIT_S)

    def _ask(self, function: Callable[..., object] | None, arguments: tuple[object, ...], seconds: float) -> Any:
        if self._running is None:
            process, connection = spawn(__name__)
            self._running = process, connection, Channel(connection)
        process, connection, channel = self._running
        connection.settimeout(seconds)
        with tempfile.NamedTemporaryFile(prefix="abreast-output-") as log:
            try:
                channel.send((log.name, function, arguments))
                outcome, value = channel.receive()
            except TimeoutError:
                outcome, value = "lost", f"The process gave no answer in {seconds:g} s and was ended."
            except (EOFError, ConnectionError):
                outcome, value = "lost", f"The process {_ending(process)}."
            if outcome == "returned":
                return value
            output = log.read()[-MOST_OUTPUT_BYTES:].decode(errors="replace").strip()
        if outcome != "refused":
            self.stop()
        if outcome == "lost" and output:
            value += f" It last printed: {output.splitlines()[-1][-300:]}"
        raise CallFailed(value, output, explained=outcome in ("refused", "fault"))


def _ending(process: "subprocess.Popen[bytes]") -> str:
    try:
        return describe_exit(process.wait(EXIT_WAIT_S))
    except subprocess.TimeoutExpired:
        return "hung up"


def _advance(generator: Generator[None, None, Any]) -> Any:
    try:
        return next(generator)
    except StopIteration as end:
        return end.value


def main(channel: Channel) -> None:
    begun: Generator[None, None, Any] | None = None
    while True:
        try:
            log, function, arguments = channel.receive()
        except EOFError:
            return
        with Path(log).open("ab") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        try:
            value = function(*arguments) if function else begun
            if isinstance(value, Generator):
                begun, value = value, _advance(value)
            reply = "returned", value
        except AbreastError as error:
            reply = "fault" if isinstance(error, DeviceFault) else "refused", str(error).replace(REPORT, REPORT_NOW)
        except Exception as error:  # whatever a library raises is a result here
            traceback.print_exc()
            reply = "raised", f"{type(error).__name__}: {error}"
        sys.stdout.flush()
        channel.send(reply)
