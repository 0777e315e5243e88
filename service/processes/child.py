"""Child processes: spawned, never forked, since CUDA and NvSci do not survive a fork."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from engines.core.errors import AbreastError
from engines.cpu.offline_cores import guard_onnxruntime
from service.processes.channel import Channel

Returned = TypeVar("Returned")

# Not `-m`, which would let a service.py in the user's working folder shadow ours.
_BOOTSTRAP = (
    "import sys; del sys.path[0]; import json; sys.path[:] = json.loads(sys.argv[3]); "
    "from service.processes.child import enter; enter()"
)
_SOCKET_BUFFER_BYTES = 4 << 20  # a frame crosses in one write, as far as the kernel's limit allows


def spawn(module: str) -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """Runs `main(channel)` of the module in a new process, which ends when the returned socket closes."""
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
    environment = {"OPENBLAS_NUM_THREADS": "1", **os.environ}
    environment.pop("ABREAST_API_KEY", None)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, module, str(theirs.fileno()), json.dumps(sys.path)],
            stdin=subprocess.DEVNULL,
            stdout=2,  # a library's chatter must not mix with --json
            pass_fds=[theirs.fileno()],
            env=environment,
        )
    return process, ours


def enter() -> None:
    # A terminal and systemd signal the whole group. The parent finishes its work first, and then ends us.
    for number in (signal.SIGINT, signal.SIGTERM):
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


def describe_exit(code: int) -> str:
    return f"ended with status {code}" if code >= 0 else f"was ended by signal {-code} ({signal.strsignal(-code)})"


def child_lost(process: "subprocess.Popen[bytes]", purpose: str) -> AbreastError:
    """For a child that has hung up without an answer."""
    return AbreastError(
        f"The process for {purpose} {describe_exit(process.wait())}. The lines above may say why; "
        "check the free memory, and run `abreast doctor`."
    )


def call_in_child(
    function: Callable[..., Returned], *arguments: object, progress: Callable[[str], None], doing: str
) -> Returned:
    """Returns `function(*arguments, progress)` from a short-lived process, and raises its AbreastError."""
    process, connection = spawn(__name__)
    channel = Channel(connection)
    try:
        channel.send((function, arguments))
        while True:
            kind, value = channel.receive()
            if kind == "progress":
                progress(value)
            elif kind == "error":
                raise value
            else:
                returned: Returned = value
                return returned
    except (EOFError, ConnectionError):
        raise child_lost(process, doing) from None
    finally:
        channel.close()
        process.kill()
        process.wait()


def main(channel: Channel) -> None:
    function, arguments = channel.receive()
    outcome: tuple[str, Any]
    try:
        outcome = "returned", function(*arguments, lambda text: channel.send(("progress", text)))
    except (AbreastError, OSError) as error:
        outcome = "error", error
    channel.send(outcome)
