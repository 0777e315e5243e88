"""A camera's events, as server-sent events."""

import asyncio
import socket
from contextlib import suppress
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from service.api.cameras import cameras_with
from service.api.exchanges import EXCHANGE, Exchange
from service.api.replies import documented_errors

if TYPE_CHECKING:  # a server with no camera imports none of their code
    from service.cameras.events import EventHub, Subscription

KEEP_ALIVE_S = 5.0  # proxies end a silent reply, and only a write finds out that a client has vanished

_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # nginx would gather the events
]
_TCP_NOTSENT_LOWAT = 25  # Linux's number, for which conda's Python has no name
_MOST_UNSENT_BYTES = 16 << 10  # in the kernel, which would otherwise keep megabytes of old events for a slow client
_EXAMPLE = 'data: {"camera":"gate","frame":512,"age_ms":21.4,"detections":[]}\n\n'

router = APIRouter(tags=["Cameras"])


class EventStream(Response):
    media_type = "text/event-stream"

    def __init__(self, hub: "EventHub", camera: str, status_code: int = 200) -> None:
        super().__init__(status_code=status_code)
        self._hub = hub
        self._camera = camera

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[EXCHANGE]
        connection = exchange.connection
        await send({"type": "http.response.start", "status": self.status_code, "headers": _HEADERS})
        if exchange.head.scope["method"] != "HEAD" and not connection.has_ended:
            with suppress(OSError):
                accepted = connection.transport.get_extra_info("socket")
                accepted.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)
            with self._hub.subscribe(self._camera) as subscription:
                # The client's leaving, the server's stop and the camera's removal all end it in one way.
                subscription.on_end, exchange.on_leaving = connection.stop_waiting_for_client, subscription.end
                connection.call_at_shutdown(subscription.end)
                await _relay(subscription, send)
        await send({"type": "http.response.body"})


async def _relay(subscription: "Subscription", send: Send) -> None:
    loop, backlog = asyncio.get_running_loop(), subscription.backlog
    reported = 0
    text = b"retry: 1000\n\n"  # how soon a browser is to connect again
    while True:
        await send({"type": "http.response.body", "body": text, "more_body": True})
        if not backlog and not subscription.has_ended:
            subscription.changed.clear()
            timer = loop.call_later(KEEP_ALIVE_S, subscription.changed.set)
            await subscription.changed.wait()
            timer.cancel()
        if subscription.has_ended:
            return
        text = b"data: %b\n\n" % backlog.take()[1] if backlog else b": keep-alive\n\n"
        if subscription.lost > reported:
            text, reported = b": lost %d\n\n%b" % (subscription.lost - reported, text), subscription.lost


@router.get(
    "/v1/cameras/{name}/events",
    summary="Follow a camera's events",
    response_class=EventStream,
    responses={200: {"content": {EventStream.media_type: {"example": _EXAMPLE}}}, **documented_errors(401, 404, 503)},
)
async def follow_events(name: str, request: Request) -> Response:
    """Server-sent events. Each `data:` line is the inference reply for one frame, with its camera, time and tracks."""
    return EventStream(cameras_with(request, name).events, name)
