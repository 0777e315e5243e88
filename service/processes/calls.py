"""Calls functions in a child process, so that a library's abort or hang ends only that call."""

import os
import sys
import tempfile
import traceback
from collections.abc import Callable, Generator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeVar

from engines.core.errors import AbreastError, DeviceFault
from service.processes.channel import Channel
from service.processes.child import ChildLost, ChildProcess

Returned = TypeVar("Returned")
AnyChild = TypeVar("AnyChild", bound="Child")

PATIENCE_S = 60.0
MOST_OUTPUT_BYTES = 4000


class CallFailed(Exception):
    def __init__(self, message: str, output: str, error: AbreastError | OSError | None) -> None:
        super().__init__(message)
        self.output = output  # the end of what the process printed during the call, where that is captured
        self.error = error  # what the function raised, unless it crashed, hung or has a bug

    @property
    def explained(self) -> bool:
        """The message is one of our errors, and holds a remedy."""
        return isinstance(self.error, AbreastError)


class Child:
    """Starts on the first call, and again after a call that left it dead or unsafe."""

    def __init__(self, *, capture_output: bool = True) -> None:
        self._capture_output = capture_output
        self._running: ChildProcess | None = None

    def __enter__(self: AnyChild) -> AnyChild:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(
        self,
        function: Callable[..., Returned],
        *arguments: object,
        seconds: float | None = PATIENCE_S,
        progress: Callable[[str], None] | None = None,
    ) -> Returned:
        """With `progress`, the function gets one more argument to report through. Raises CallFailed."""
        returned: Returned = self._ask(function, arguments, seconds, progress)
        return returned

    def begin(self, function: Callable[..., Generator[None, None, Any]], *arguments: object) -> None:
        """Runs a generator up to its one `yield`, so that several children can go on from there at one moment."""
        self._ask(function, arguments)

    def resume(self) -> Any:
        """What that generator returns."""
        return self._ask(None, ())

    def stop(self) -> None:
        if self._running is not None:
            self._running.stop()
            self._running = None

    def _ask(
        self,
        function: Callable[..., object] | None,
        arguments: tuple[object, ...],
        seconds: float | None = PATIENCE_S,
        progress: Callable[[str], None] | None = None,
    ) -> Any:
        child = self._running = self._running or ChildProcess(__name__)
        with tempfile.NamedTemporaryFile(prefix="abreast-output-") if self._capture_output else nullcontext() as log:
            child.send((log and log.name, function, arguments, progress is not None))
            try:
                while (reply := child.receive(seconds))[0] == "progress" and progress:
                    progress(reply[1])
            except ChildLost as lost:
                reply = "lost", f"The process {lost}.", None
            if reply[0] == "returned":
                return reply[1]
            output = log.read()[-MOST_OUTPUT_BYTES:].decode(errors="replace").strip() if log else ""
        outcome, message, error = reply
        if not isinstance(error, AbreastError) or isinstance(error, DeviceFault):
            self.stop()
        if outcome == "lost" and output:
            message += f" It last printed: {output.splitlines()[-1][-300:]}"
        raise CallFailed(message, output, error)


def _advance(generator: Generator[None, None, Any]) -> Any:
    try:
        return next(generator)
    except StopIteration as end:
        return end.value


def main(channel: Channel) -> None:
    begun: Generator[None, None, Any] | None = None
    reply: tuple[object, ...]
    while True:
        try:
            log, function, arguments, reports = channel.receive()
        except EOFError:
            return
        if log:
            with Path(log).open("ab") as file:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(file.fileno(), stream.fileno())
        if reports:
            arguments += (lambda text: channel.send(("progress", text)),)
        try:
            value = function(*arguments) if function else begun
            if isinstance(value, Generator):
                begun, value = value, _advance(value)
            reply = "returned", value
        except AbreastError as error:
            reply = "raised", str(error), error
        except OSError as error:
            reply = "raised", f"{type(error).__name__}: {error}", error
        except Exception as error:  # whatever a library raises is a result here
            traceback.print_exc()
            reply = "raised", f"{type(error).__name__}: {error}", None
        sys.stdout.flush()
        channel.send(reply)
