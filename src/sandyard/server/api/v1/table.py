"""All of Sandyard's own operations, and the OpenAPI document that describes them."""

import asyncio
from functools import cache

from starlette.responses import Response

from sandyard.model.base import to_json
from sandyard.server.api.call import Call
from sandyard.server.api.operation import Operations
from sandyard.server.api.v1 import (
    access,
    accounts,
    catalog,
    cells,
    datasets,
    files,
    images,
    network,
    probes,
    processes,
    sandboxes,
    secrets,
    stacks,
    system,
)

_BUSIEST = processes, sandboxes, files, cells  # routes are tried in order
_MODULES = *_BUSIEST, stacks, images, catalog, datasets, network, secrets, accounts, access, system, probes
_undocumented = Operations()

TABLES = [*(module.operations for module in _MODULES), probes.for_peers, _undocumented]


@cache
def _openapi() -> str:
    from sandyard.server.api.openapi import document

    return to_json(document(TABLES))


@_undocumented.add(["GET /openapi.json", "HEAD /openapi.json"])
async def describe_api(call: Call) -> Response:
    return Response(await asyncio.to_thread(_openapi), media_type="application/json")
