"""The floor for any Python front: a uvicorn application that only reads the body. It prints its port.

It has glibc keep large buffers, as the front does, unless it is given `--untuned`.
"""

import socket
import sys

import uvicorn

from engines.images.memory import keep_large_buffers


async def app(scope, receive, send) -> None:
    chunks, more = [], True
    while more:
        message = await receive()
        chunks.append(message.get("body", b""))
        more = message.get("more_body", False)
    answer = b"%d" % len(b"".join(chunks))
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(answer))]})
    await send({"type": "http.response.body", "body": answer})


if __name__ == "__main__":
    if "--untuned" not in sys.argv:
        keep_large_buffers()
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    config = uvicorn.Config(app, loop="uvloop", http="httptools", lifespan="off", log_level="error", access_log=False)
    uvicorn.Server(config).run([listener])
