from typing import Annotated

from fastapi import Path, Response
from fastapi.responses import FileResponse

from sandyard.model.access import Permission
from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.image import DIGEST
from sandyard.server.listening import FROM_PEER, PEER_BLOBS
from sandyard.server.metrics import MEDIA_TYPE
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, needs, new_router, streams
from sandyard.store import sandboxes

router = new_router("monitoring", prefix="")


class Health(Model):
    ok: bool = True


@router.get("/healthz", response_model=Health)
@needs(Permission.READINESS)
async def is_alive(call: Call) -> Response:
    return json_response(Health())


@router.get("/readyz", response_model=Health)
@needs(Permission.READINESS)
async def is_ready(call: Call) -> Response:
    """503 while the store cannot be read, the config has an error or the disk is too full for a new sandbox."""
    try:
        await call.services.database.run(sandboxes.count_live)
        call.services.router.check_disk(call.fleet())
    except SandyardError as error:
        why = error.message if call.caller.is_operator else "its operator can see why with `sandyard doctor`"
        raise SandyardError(
            ErrorCode.UNAVAILABLE, error.subtype, f"the server is not ready: {why}", retryable=True
        ) from None
    return json_response(Health())


@router.get("/metrics", response_class=Response, responses=streams("text/plain", "In Prometheus's text format"))
@needs(Permission.READ)
async def metrics(call: Call) -> Response:
    """Of the caller's tenant, or of every one for a key that is for all."""
    text = await call.services.metrics.render(call.caller.scope, call.services.reconciler.swept)
    return Response(text, media_type=MEDIA_TYPE)


@router.get(PEER_BLOBS + "/{digest}", include_in_schema=False)
@needs(Permission.ADMIN)
async def hand_out_blob(call: Call, digest: Annotated[str, Path(pattern=f"^{DIGEST}$")]) -> Response:
    if not (
        call.scope.get(FROM_PEER) and call.caller.key_id is None and (path := call.services.blobs.path(digest)).exists()
    ):
        raise SandyardError(ErrorCode.NOT_FOUND, "blob_not_found", "this server has no such blob for you")
    return FileResponse(path)
