import base64
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import Path, Query, Response

from sandyard.execution.probing import Probe
from sandyard.lifecycle.service import require_feature
from sandyard.model.access import Permission
from sandyard.model.base import Model, Page
from sandyard.model.capabilities import Diagnosis
from sandyard.model.files import Changed
from sandyard.model.network import Exposure, NetworkSetting, Preview, ProbeRequest
from sandyard.model.sandbox import SandboxInfo
from sandyard.model.secrets import API_HOST
from sandyard.model.units import MIB
from sandyard.server.listening import CONSOLE_ONLY, OWN_SOCKET
from sandyard.server.responses import JSON_LINES, json_line, json_response
from sandyard.server.routes.common import Call, ChangeCall, needs, new_router, streams, takes_bytes

router = new_router("network")


class Sent(Model):
    size: int


@router.put("/sandboxes/{sandbox}/network", response_model=SandboxInfo)
@needs(Permission.CREATE)
async def set_network(call: ChangeCall, sandbox: str, setting: NetworkSetting) -> Response:
    """Answers once every connection that it no longer allows has been cut."""
    return json_response(await call.services.networks.set(call.change, sandbox, setting, call.fleet_for(setting)))


@router.post("/sandboxes/{sandbox}/network/probe", response_model=Diagnosis)
@needs(Permission.EXEC)
async def probe_target(call: Call, sandbox: str, wanted: ProbeRequest) -> Response:
    """Tries DNS, TCP, TLS and one HTTP GET from within. The last check is the layer that failed, if one did."""
    live = await call.services.lifecycle.attach(call.caller, sandbox)
    require_feature(live.record, "gateway")
    async with call.services.lifecycle.using(live):
        return json_response(await Probe(call.services.networks, live, wanted.target).run())


def _host(call: Call) -> str | None:
    """The name under which this caller reaches the server."""
    found = re.fullmatch(r"([A-Za-z0-9._-]{1,253})(?::\d+)?|\[([0-9A-Fa-f:]+)](?::\d+)?", call.headers.get("host", ""))
    is_local = call.scope[OWN_SOCKET] or call.scope[CONSOLE_ONLY]
    return None if is_local or not found or found[1] == API_HOST else found[1] or found[2]


@router.post("/sandboxes/{sandbox}/ports", response_model=Preview, status_code=201)
@needs(Permission.EXEC)
async def expose_port(call: ChangeCall, sandbox: str, wanted: Exposure) -> Response:
    """An earlier URL for that port stops working."""
    made = await call.services.previews.expose(call.change, sandbox, wanted, call.fleet(), _host(call))
    return json_response(made, 201, {"Cache-Control": "no-store"})


@router.get("/sandboxes/{sandbox}/ports", response_model=Page[Preview])
@needs(Permission.READ)
async def list_ports(call: Call, sandbox: str) -> Response:
    return json_response(Page[Preview](items=await call.services.previews.search(call.caller, sandbox, _host(call))))


@router.delete("/sandboxes/{sandbox}/ports/{port}", response_model=Changed)
@needs(Permission.EXEC)
async def close_port(call: ChangeCall, sandbox: str, port: Annotated[int, Path(ge=1, le=65535)]) -> Response:
    """Answers once its connections have been cut."""
    return json_response(await call.services.previews.close_port(call.change, sandbox, port))


@router.post(
    "/sandboxes/{sandbox}/tunnels",
    response_class=Response,
    responses=streams(JSON_LINES, "A line of type `tunnel`, then `data` in base64; an empty one is the end of input"),
)
@needs(Permission.EXEC)
async def open_tunnel(call: Call, sandbox: str, port: Annotated[int, Query(ge=1, le=65535)]) -> Response:
    """One TCP connection to its loopback, which lasts as long as this answer."""

    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(call.services.tunnels.open(call.caller, sandbox, port)) as items:
            async for item in items:
                if isinstance(item, str):
                    yield json_line("tunnel", tunnel_id=item)
                else:
                    yield json_line("data", data=base64.b64encode(item).decode())

    return call.json_lines(lines())


@router.post("/sandboxes/{sandbox}/tunnels/{tunnel}", response_model=Sent, openapi_extra=takes_bytes("At most 1 MiB"))
@needs(Permission.EXEC)
async def write_to_tunnel(call: Call, sandbox: str, tunnel: str, close: bool = False) -> Response:
    """Like the connection itself, this cannot be repeated. `sandbox` is its ID."""
    await call.services.tunnels.write(call.caller, sandbox, tunnel, data := await call.body(MIB), close=close)
    return json_response(Sent(size=len(data)))
