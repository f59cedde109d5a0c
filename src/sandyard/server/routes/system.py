import os

from fastapi import Response

from sandyard.model.base import Page
from sandyard.model.capabilities import BackendInfo, ServerStatus
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, new_router
from sandyard.store import sandboxes
from sandyard.version import __version__

router = new_router("system")


@router.get("/backends", response_model=Page[BackendInfo])
async def list_backends(call: Call, refresh: bool = False) -> Response:
    """What each backend can enforce. `refresh` probes them again."""
    backends = await call.services.router.backends(call.fleet(), refresh=refresh)
    return json_response(Page[BackendInfo](items=backends))


async def _status(call: Call) -> Response:
    await call.services.reconciler.caught_up()
    live = await call.services.database.run(sandboxes.count_live)
    home = str(call.services.home.path)
    return json_response(
        ServerStatus(running=True, pid=os.getpid(), version=__version__, home=home, live_sandboxes=live)
    )


@router.get("/server", response_model=ServerStatus)
async def server_status(call: Call) -> Response:
    return await _status(call)


@router.post("/server/stop", response_model=ServerStatus)
async def stop_server(call: Call) -> Response:
    """Sandboxes live on until their deadlines."""
    status = await _status(call)
    call.services.stopping.set()
    return status
