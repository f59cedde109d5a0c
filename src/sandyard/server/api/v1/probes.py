"""Health checks and metrics, and the blobs that servers hand to each other."""

from typing import Annotated

from pydantic import Field
from starlette.responses import FileResponse, Response

from sandyard.model.access import Permission
from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.image import DIGEST
from sandyard.server.api.call import Call
from sandyard.server.api.operation import Operations
from sandyard.server.api.outputs import Output
from sandyard.server.api.scope import FROM_PEER
from sandyard.server.control.accounting.metrics import MEDIA_TYPE
from sandyard.server.control.cluster.peers import PEER_BLOBS
from sandyard.server.store import sandboxes

operations = Operations("monitoring")
for_peers = Operations()


class Health(Model):
    """The check has passed."""

    ok: bool = True


@operations.add("GET /healthz", Permission.READINESS)
async def is_alive(call: Call) -> Health:
    """Check that the server answers."""
    return Health()


@operations.add("GET /readyz", Permission.READINESS)
async def is_ready(call: Call) -> Health:
    """Check that the server can start sandboxes.

    The answer is 503 while the store cannot be read, the config has an error, or the disk has too little room.
    """
    try:
        await call.services.database.run(sandboxes.count_live)
        call.services.router.check_disk(call.fleet())
    except SandyardError as error:
        why = error.message if call.caller.is_operator else "its operator can see why with `sandyard doctor`"
        message = f"the server is not ready: {why}"
        raise SandyardError(ErrorCode.UNAVAILABLE, error.subtype, message, retryable=True) from None
    return Health()


@operations.add("GET /metrics", Permission.READ, output=Output("The answer is in Prometheus's text format."))
async def read_metrics(call: Call) -> Response:
    """Give the metrics of the caller's tenant, or of every tenant for a key that is for all."""
    text = await call.services.metrics.render(call.caller.scope, call.services.reconciler.swept)
    return Response(text, media_type=MEDIA_TYPE)


@for_peers.add(f"GET {PEER_BLOBS}/{{digest}}", Permission.ADMIN)
async def hand_out_blob(call: Call, digest: Annotated[str, Field(pattern=f"^{DIGEST}$")]) -> Response:
    path = call.services.blobs.path(digest)
    if not (call.scope.get(FROM_PEER) and call.caller.key_id is None and path.exists()):
        raise SandyardError(ErrorCode.NOT_FOUND, "blob_not_found", "this server has no such blob for you")
    return FileResponse(path)
