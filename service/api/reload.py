"""POST /v1/reload"""

from fastapi import APIRouter, Request

from service.api.replies import documented_errors
from service.api.status import started_runtime
from service.runtime.reloading import Reloaded, Reloader

router = APIRouter(tags=["Administration"])


@router.post(
    "/v1/reload", summary="Read the configuration and the model files again", responses=documented_errors(401, 409, 503)
)
async def reload(request: Request) -> Reloaded:
    """Answers once the new models serve, which takes minutes if they must be built. No request is interrupted.

    If anything is wrong, nothing changes. The server reads only its own files: the request's body is ignored.
    """
    started_runtime(request)
    reloader: Reloader = request.app.state.reloader
    return await reloader.reload()
