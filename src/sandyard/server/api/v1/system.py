"""Backends, pools, servers and nodes."""

import os

from sqlalchemy import Connection

from sandyard.model.access import Permission
from sandyard.model.base import Page
from sandyard.model.capabilities import BackendInfo, NodeInfo, PoolInfo, ServerStatus
from sandyard.model.files import Changed
from sandyard.server.api.call import Call
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.control.cluster.node_removal import remove_node
from sandyard.server.store import nodes, sandboxes
from sandyard.version import __version__

operations = Operations("system")


@operations.add("GET /v1/backends", Permission.READINESS)
async def list_backends(call: Call, refresh: bool = False) -> Page[BackendInfo]:
    """List the backends, and what each can enforce. For an admin of all tenants, `refresh` probes them again."""
    refresh = refresh and call.caller.is_operator
    backends = await call.services.router.backends(call.fleet(), call.caller.scope, refresh=refresh)
    return Page[BackendInfo](items=backends)


@operations.add("GET /v1/pools", Permission.READINESS)
async def list_pools(call: Call) -> Page[PoolInfo]:
    """List this server's warm pools: the tenant's own, or all for an admin of all tenants."""
    call.fleet()
    call.services.pools.follow(call.services.config.last_good.pools)
    return Page[PoolInfo](items=call.services.pools.describe(call.caller.scope))


def _nodes(db: Connection) -> list[NodeInfo]:
    counts = sandboxes.count_by_node(db)
    return [
        NodeInfo(
            node_id=node.id,
            name=node.name,
            url=node.url,
            version=node.version,
            alive=node.is_heard,
            silent_seconds=round(node.silent_for, 1),
            sandboxes=counts.get(node.id, 0),
        )
        for node in nodes.everyone(db).values()
    ]


@operations.add("GET /v1/server", Permission.READINESS)
async def describe_server(call: Call) -> ServerStatus:
    """Describe this server. An admin of all tenants also gets its process, its home and the other nodes."""
    services = call.services
    await services.runners.caught_up()
    live = await services.database.run(sandboxes.count_live, call.caller.scope)
    status = ServerStatus(running=True, version=__version__, live_sandboxes=live, private=services.private)
    if not call.caller.is_operator:
        return status
    url = services.listener.url if services.listener else None
    inside: dict[str, object] = {"pid": os.getpid(), "home": str(services.home.path), "url": url}
    if services.database.is_shared:
        inside |= {"node_id": services.database.node, "nodes": await services.database.run(_nodes)}
    return status.model_copy(update=inside)


@operations.add("POST /v1/server/stop", Permission.ADMIN, for_operator="stop the server")
async def stop_server(call: Call) -> ServerStatus:
    """Stop this server. Its sandboxes live on until their deadlines. Only an admin of all tenants can do this."""
    status = await describe_server.handler(call)
    call.services.activity.stopping.set()
    return status


@operations.add(
    "DELETE /v1/nodes/{node}", Permission.ADMIN, for_operator="give up a node", replay=Replay("node forget")
)
async def forget_node(call: Call, node: str) -> Changed:
    """Give up a node, and all that was on it.

    Only an admin of all tenants can do this, and it is their word that the machine is gone for good.
    """
    await call.services.database.run(remove_node, call.context, node)
    return call.changed()
