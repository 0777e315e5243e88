"""The routes and the runtime in one process, where what a reload leaves behind can be seen."""

import asyncio
import base64
import gc
import json
import weakref

from service.api.app import behind_middleware, create_app
from tests.scenes import PICTURE
from tests.servers import until
from tests.service.api.in_process import connected
from tests.service.runtime.runtimes import config_of, running

KSERVE_IMAGE = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [base64.b64encode(PICTURE).decode()]}
REQUESTS = {
    "POST /v1/models/a/infer?classes=0": PICTURE,
    "POST /v1/detect": PICTURE,
    "POST /v1/vision/custom/a": PICTURE,
    "POST /v2/models/a/infer": json.dumps({"inputs": [KSERVE_IMAGE]}).encode(),
    **{f"GET {path}": b"" for path in ("/v1/models", "/v2/models/a", "/metrics", "/dashboard/news", "/v1/contention")},
}


def test_no_route_keeps_a_model_that_has_been_replaced():
    async def scenario():
        async with running("a") as runtime:
            responder = behind_middleware(create_app(runtime, None), None, access_log=False).responder
            for line, body in REQUESTS.items():
                async with connected(None, responder=responder) as (_, client):
                    reader, writer = await asyncio.open_unix_connection(sock=client)
                    writer.write(b"%b HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (line.encode(), len(body), body))
                    assert (await reader.read()).startswith(b"HTTP/1.1 200"), line
                    writer.close()
            replaced = weakref.ref(runtime.models["a"])
            await runtime.serve_models(config_of(a={"priority": 1}))
            await until(lambda: len(runtime.costs.warm_up) == 1)  # the last step of its retirement
            await asyncio.sleep(0)
            gc.collect()
            assert replaced() is None

    asyncio.run(scenario())
