import os

from fastapi import Response
from sqlalchemy import Connection

from sandyard.admission.identity import denied
from sandyard.lifecycle.forgetting import forget
from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.capabilities import BackendInfo, NodeInfo, PoolInfo, ServerStatus
from sandyard.model.files import Changed
from sandyard.server.responses import json_response
from sandyard.server.routes.common import Call, ChangeCall, needs, new_router
from sandyard.store import nodes, sandboxes
from sandyard.version import __version__

router = new_router("system")


@router.get("/backends", response_model=Page[BackendInfo])
@needs(Permission.READINESS)
async def list_backends(call: Call, refresh: bool = False) -> Response:
    """What each backend can enforce. For an admin of all tenants, `refresh` probes them again."""
    refresh = refresh and call.caller.is_operator
    backends = await call.services.router.backends(call.fleet(), call.caller.scope, refresh=refresh)
    return json_response(Page[BackendInfo](items=backends))


@router.get("/pools", response_model=Page[PoolInfo])
@needs(Permission.READINESS)
async def list_pools(call: Call) -> Response:
    """This server's warm pools: the tenant's own, or all for an admin of all tenants."""
    call.fleet()
    call.services.pools.follow(call.services.config.last_good.pools)
    return json_response(Page[PoolInfo](items=call.services.pools.describe(call.caller.scope)))


def _nodes(db: Connection) -> list[NodeInfo]:
    counts = sandboxes.count_by_node(db)
    return [
        NodeInfo.model_validate(
            vars(node)
            | {
                "node_id": key,
                "alive": node.is_heard,
                "silent_seconds": round(node.silent_for, 1),
                "sandboxes": counts.get(key, 0),
            }
        )
        for key, node in nodes.everyone(db).items()
    ]


async def _status(call: Call) -> Response:
    services = call.services
    await services.reconciler.caught_up()
    live = await services.database.run(sandboxes.count_live, call.caller.scope)
    status = ServerStatus(running=True, version=__version__, live_sandboxes=live, private=services.private)
    inside = {"pid": os.getpid(), "home": str(services.home.path), "url": services.url}
    if services.cluster and call.caller.is_operator:
        status = status.model_copy(
            update={"node_id": services.database.node, "nodes": await services.database.run(_nodes)}
        )
    return json_response(status.model_copy(update=inside) if call.caller.is_operator else status)


@router.get("/server", response_model=ServerStatus)
@needs(Permission.READINESS)
async def server_status(call: Call) -> Response:
    return await _status(call)


@router.post("/server/stop", response_model=ServerStatus)
@needs(Permission.ADMIN)
async def stop_server(call: Call) -> Response:
    """For an admin of all tenants. Sandboxes live on until their deadlines."""
    if not call.caller.is_operator:
        raise denied("permission", "only an admin of all tenants can stop the server")
    status = await _status(call)
    call.services.stopping.set()
    return status


@router.delete("/nodes/{node}", response_model=Changed)
@needs(Permission.ADMIN)
async def forget_node(call: ChangeCall, node: str) -> Response:
    """For an admin of all tenants, whose word it is that this machine is gone for good, and all that was on it."""
    if not call.caller.is_operator:
        raise denied("permission", "only an admin of all tenants can give up a node")
    return json_response(await call.services.database.run(forget, call.change, node))
