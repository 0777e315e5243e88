"""Runs the server: the socket, the signals, and the order of starting and stopping."""

import asyncio
import errno
import fcntl
import gc
import ipaddress
import logging
import os
import resource
import shlex
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast
from urllib.parse import quote

import uvicorn
import uvloop
from fastapi import FastAPI

from engines.core.errors import AbreastError
from engines.images.memory import keep_large_buffers
from service.api.acceptor import Acceptor
from service.api.app import behind_middleware, create_app
from service.api.camera_host import CameraHost
from service.api.connections import HttpConnection, Responders
from service.api.keys import ApiKey, load_api_key
from service.config.schema import Config
from service.models.defaults.embedded import SHAPES_PICTURE
from service.models.selection import ConfigSource
from service.runtime.errors import stopping
from service.runtime.reloading import Reloader
from service.runtime.runtime import Runtime

log = logging.getLogger("abreast")

_KEEP_ALIVE_S = 75  # longer than a proxy's, so that the proxy is the one to close
_SPARE_FILES, _LEAST_SPARE_FILES = 256, 40  # for the lanes, the builder and the telemetry
_DRAIN_LIMIT_S = 60
_BACKLOG = 8192  # or the kernel's limit. Beyond it, a client tries again only after a second


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, responders: Responders, runtime: Runtime, listener: socket.socket) -> None:
        limits = runtime.config.limits
        timeouts: dict[str, Any] = {"timeout_keep_alive": _KEEP_ALIVE_S, "timeout_graceful_shutdown": _DRAIN_LIMIT_S}
        super().__init__(
            uvicorn.Config(app, ws="none", lifespan="off", log_config=None, server_header=False, **timeouts)
        )
        new_connection = partial(HttpConnection, responders, limits, self.config, self.server_state)
        self._start_accepting = partial(
            Acceptor, listener, limits.max_connections, new_connection, runtime.refusal_pacer.has_lately_refused
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])
        self._acceptor = self._start_accepting()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._acceptor.close()
        await super().shutdown()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again after draining, and the exit status would not be 0."""
        yield


def serve(source: ConfigSource) -> None:
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    logging.getLogger("python_multipart").setLevel(logging.ERROR)
    key = load_api_key(source.first.server.api_key_file)
    config = _within_open_files(source.first)
    keep_large_buffers()
    with _listen(config.server.host, config.server.port) as listener:
        _grow_file_table(listener, config.limits.max_connections)
        warn_if_exposed(listener.getsockname()[0], key)
        uvloop.run(_run(config, source, key, listener))


def warn_if_exposed(address: str, key: ApiKey | None) -> None:
    if key is None and not ipaddress.ip_address(address).is_loopback:
        log.warning("Serving %s with no API key: anyone who can reach it may use it. Set ABREAST_API_KEY.", address)


async def _run(config: Config, source: ConfigSource, key: ApiKey | None, listener: socket.socket) -> None:
    runtime = Runtime(config, source.first_origin)
    reloader = Reloader(runtime, source, partial(_key_has_changed, config, key))
    app = create_app(runtime, key, reloader)
    cameras = CameraHost(app, runtime)
    middleware = behind_middleware(app, key, config.server.access_log)
    server = _Server(app, middleware.responder, runtime, listener)

    def on_signal() -> None:
        log.info("Stopping at once" if server.should_exit else "Finishing admitted work, then stopping")
        server.force_exit, server.should_exit = server.should_exit, True
        reloader.stop()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reloader.begin)
    # HTTP comes first, so that the liveness probe answers during a build of minutes.
    http = asyncio.create_task(server.serve())
    models = asyncio.create_task(_run_models(runtime, _url(listener)))
    try:
        await asyncio.wait([http, models], return_when=asyncio.FIRST_COMPLETED)
        server.should_exit = True
        reloader.stop()
        await http
        for connection in list(server.server_state.connections):  # those that it would not wait for
            cast(HttpConnection, connection).turn_away(stopping())
        if models.done():
            models.result()
    finally:
        models.cancel()
        await asyncio.wait([models])
        await cameras.stop()
        await runtime.stop()


def _key_has_changed(config: Config, key: ApiKey | None) -> bool:
    try:
        return key is not None and not key.is_same_as(load_api_key(config.server.api_key_file))
    except (AbreastError, OSError):  # the file that it came from is gone
        return True


async def _run_models(runtime: Runtime, url: str) -> None:
    log.info("Listening on %s; loading the models", url)
    await runtime.start()
    gc.freeze()  # a full collection of all that start-up made would stall requests for tens of milliseconds
    _log_readiness(runtime, url)
    await runtime.watch()


def _log_readiness(runtime: Runtime, url: str) -> None:
    for model in runtime.models.values():
        log.info("%s (%s) is on %s", model.name, model.plan.task, ", ".join(model.devices))
    log.info("Ready on %s", url)
    for name in list(runtime.config.cameras)[:1]:
        log.info("See the cameras at %s/, or: curl -N %s/v1/cameras/%s/events", url, url, quote(name))
    if first := next((model for model in runtime.models.values() if model.plan.image), None):
        target = f"{url}/v1/models/{quote(first.name)}/infer"
        log.info("Try: %s", shlex.join(["curl", "--data-binary", f"@{SHAPES_PICTURE}", target]))


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 where both exist
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        remedies = {
            errno.EADDRINUSE: "the port is already in use. Stop the program that has it, or choose another with --port",
            errno.EACCES: "the port needs root. Choose one above 1023 with --port",
        }
        cause = remedies.get(
            getattr(error, "errno", 0), "that is no address of this machine. Choose another with --host"
        )
        raise AbreastError(f"Cannot listen on {host}:{port}: {cause}.") from error


def _url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _grow_file_table(listener: socket.socket, connections: int) -> None:
    """Once there are threads, the kernel stalls the process for milliseconds each time that it doubles the table."""
    os.close(fcntl.fcntl(listener, fcntl.F_DUPFD_CLOEXEC, 2 * connections))


def _within_open_files(config: Config) -> Config:
    """Raises the limit on open files. Where it cannot, allows fewer connections, or no lane could start again."""
    wanted = 2 * config.limits.max_connections + _SPARE_FILES  # as many again may be health checks beyond the limit
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        soft = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    most = max(1, (soft - _LEAST_SPARE_FILES) // 2)
    if soft < 0 or most >= config.limits.max_connections:
        return config
    log.warning(
        "Only %d files may be open, so the server takes %d connections and not %d. Raise the limit to %d "
        "(ulimit -n, or LimitNOFILE in systemd), or lower limits.max_connections.",
        *(soft, most, config.limits.max_connections, wanted),
    )
    return config.model_copy(update={"limits": config.limits.model_copy(update={"max_connections": most})})
