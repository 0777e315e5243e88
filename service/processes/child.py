"""Child processes: spawned, never forked, since CUDA and NvSci do not survive a fork."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from engines.cpu.offline_cores import guard_onnxruntime
from service.processes.channel import Channel

EXIT_WAIT_S = 5.0  # a process that is stuck in a driver may outlast even SIGKILL

# Not `-m`, which would let a service.py in the user's working folder shadow ours.
_BOOTSTRAP = (
    "import sys; del sys.path[0]; import json; sys.path[:] = json.loads(sys.argv[3]); "
    "from service.processes.child import enter; enter()"
)


class ChildLost(Exception):
    """It ended or hung without an answer. The text completes "The process ..."."""


class ChildProcess:
    """Runs `main(channel)` of a module in a new process, which ends when `connection` closes.

    An event loop takes `connection` over. Any other caller uses `send` and `receive`.
    """

    def __init__(self, module: str, inherited_fds: Sequence[int] = ()) -> None:
        self.connection, theirs = socket.socketpair()
        environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
        environment.pop("ABREAST_API_KEY", None)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, module, str(theirs.fileno()), json.dumps(sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=2,  # a library's chatter must not mix with --json
                pass_fds=[theirs.fileno(), *inherited_fds],
                env=environment,
            )

    @cached_property
    def _channel(self) -> Channel:
        return Channel(self.connection)

    def send(self, message: object) -> None:
        with suppress(OSError):  # the next `receive` says why the child has gone
            self._channel.send(message)

    def receive(self, seconds: float | None = None) -> Any:
        """Raises ChildLost, after which the process is gone."""
        self.connection.settimeout(seconds)
        try:
            return self._channel.receive()
        except TimeoutError:
            ending = f"gave no answer in {seconds:g} s and was ended"
            self.stop()
        except EOFError:
            self.stop(EXIT_WAIT_S)
            ending = describe_exit(self.process.returncode)
        raise ChildLost(ending)

    def stop(self, grace_s: float = 0.0) -> None:
        """Gives the process this long to end by itself."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(grace_s)
        self.process.kill()
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(EXIT_WAIT_S)


def enter() -> None:
    # A terminal and systemd signal the whole group. The parent finishes its work first, and then ends us.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    connection = socket.socket(fileno=int(sys.argv[2]))
    connection.set_inheritable(False)
    threading.Thread(target=_end_with_parent, args=(connection,), daemon=True).start()
    guard_onnxruntime()
    __import__(sys.argv[1], fromlist=["main"]).main(Channel(connection))


def _end_with_parent(connection: socket.socket) -> None:
    poller = select.poll()
    poller.register(connection, 0)  # only a hang-up wakes it
    poller.poll()
    os._exit(1)


def describe_exit(code: int | None) -> str:
    if code is None:
        return "is stuck in the kernel"
    return f"ended with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"
