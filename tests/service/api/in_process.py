"""A connection that the test's own event loop serves."""

import asyncio
import socket
from contextlib import asynccontextmanager

import uvicorn
from uvicorn.server import ServerState

from service.api.connections import HttpConnection
from service.config.schema import LimitsConfig


@asynccontextmanager
async def connected(app, body_timeout_s=60, responder=None):
    """The protocol on one end of a socket pair, with no keep-alive time."""
    config = uvicorn.Config(app, log_config=None, timeout_keep_alive=0.01)
    limits, state = LimitsConfig(body_timeout_s=body_timeout_s), ServerState()
    ours, client = socket.socketpair()

    def through_asgi(exchange):
        return lambda: app(exchange.head.scope, exchange.receive, exchange.send)

    with client:
        transport, protocol = await asyncio.get_running_loop().create_unix_connection(
            lambda: HttpConnection(responder or through_asgi, limits, config, state, ours), sock=ours
        )
        yield protocol, client
        transport.abort()
