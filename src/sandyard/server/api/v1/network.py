"""A sandbox's network: what it may reach, and the ways in to its ports."""

import base64
import re
from collections.abc import AsyncGenerator
from typing import Annotated

from pydantic import Field

from sandyard.model.access import Permission
from sandyard.model.base import Model, Page
from sandyard.model.capabilities import Diagnosis
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.files import Changed
from sandyard.model.lines import TunnelDataLine, TunnelLine
from sandyard.model.network import Network, NetworkSetting, Preview, PreviewRequest, ProbeRequest
from sandyard.model.sandbox import SandboxInfo
from sandyard.model.secrets import API_HOST
from sandyard.model.units import MIB
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import Upload
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.outputs import CREATED_SECRET, Lines, mapped
from sandyard.server.api.scope import CONSOLE_ONLY, OWN_SOCKET
from sandyard.server.node import networks
from sandyard.server.node.hooks.network import NetworkHook
from sandyard.server.node.probing import Probe
from sandyard.server.store.idempotency import IdempotencyRecord
from sandyard.streams import Stream

operations = Operations("network")

Port = Annotated[int, Field(ge=1, le=65535, description="The port on the sandbox's loopback.")]


class Sent(Model):
    """This many bytes were written to the tunnel."""

    size: int


@operations.add("PUT /v1/sandboxes/{sandbox}/network", Permission.CREATE, replay=Replay("network set", reruns=True))
async def set_network(call: Call, sandbox: str, body: NetworkSetting) -> SandboxInfo:
    """Change what a sandbox may reach. The answer comes once every connection that is no longer allowed is cut."""
    if call.earlier:
        return await networks.enforce(call.services.runners, str(call.earlier.sandbox_id))
    try:
        fleet = call.fleet()
    except SandyardError:
        if body.mode != Network.NONE:
            raise
        fleet = call.services.config.fleet()  # a bad config must not keep a network on
    return await networks.set_network(call.services.runners, call.context, sandbox, body, fleet)


@operations.add("POST /v1/sandboxes/{sandbox}/network/probe", Permission.EXEC)
async def probe_target(call: Call, sandbox: str, body: ProbeRequest) -> Diagnosis:
    """Try DNS, TCP, TLS and one HTTP GET from within a sandbox. If a layer fails, it is the last check."""
    runners = call.services.runners
    connection = await runners.connect(call.caller, sandbox)
    connection.record.require("gateway")
    async with runners.using(connection):
        return await Probe(runners.of(connection.record.id).hook(NetworkHook), connection, body.target).run()


def _host(call: Call) -> str | None:
    """Return the name under which this caller reaches the server."""
    found = re.fullmatch(r"([A-Za-z0-9._-]{1,253})(?::\d+)?|\[([0-9A-Fa-f:]+)](?::\d+)?", call.headers.get("host", ""))
    is_local = call.scope[OWN_SOCKET] or call.scope[CONSOLE_ONLY]
    return None if is_local or not found or found[1] == API_HOST else found[1] or found[2]


async def _exposed_before(call: Call, earlier: IdempotencyRecord) -> Preview:
    found = await call.services.previews.search(call.caller, str(earlier.sandbox_id), _host(call), str(earlier.result))
    if not found:
        raise SandyardError(ErrorCode.CONFLICT, "preview_ended", "this request's preview has ended since")
    return found[0]


@operations.add(
    "POST /v1/sandboxes/{sandbox}/ports",
    Permission.EXEC,
    output=CREATED_SECRET,
    replay=Replay("port expose", answer=_exposed_before),
)
async def expose_port(call: Call, sandbox: str, body: PreviewRequest) -> Preview:
    """Give a port in a sandbox a URL. An earlier URL for that port stops working."""
    return await call.services.previews.expose(call.context, sandbox, body, call.fleet(), _host(call))


@operations.add("GET /v1/sandboxes/{sandbox}/ports", Permission.READ)
async def list_ports(call: Call, sandbox: str) -> Page[Preview]:
    """List a sandbox's previews. Only a caller who may run commands gets their URLs."""
    return Page[Preview](items=await call.services.previews.search(call.caller, sandbox, _host(call)))


@operations.add("DELETE /v1/sandboxes/{sandbox}/ports/{port}", Permission.EXEC, replay=Replay("port close"))
async def close_port(call: Call, sandbox: str, port: Port) -> Changed:
    """Close a port's preview. The answer comes once its connections have been cut."""
    await call.services.previews.close_port(call.context, sandbox, port)
    return call.changed()


@Operations().add([], Permission.EXEC)  # it has no route, since HTTP cannot carry its result
async def connect_to_port(call: Call, sandbox: str, port: int) -> tuple[str, Stream]:
    """Return the sandbox's ID, and a connection to the port on its loopback. The caller must close that."""
    return await call.services.tunnels.connect(call.caller, sandbox, port)


def _tunnel_line(item: str | bytes) -> TunnelLine | TunnelDataLine:
    return TunnelLine(tunnel_id=item) if isinstance(item, str) else TunnelDataLine(data=base64.b64encode(item).decode())


@operations.add(
    "POST /v1/sandboxes/{sandbox}/tunnels",
    Permission.EXEC,
    output=Lines("A `tunnel` line comes first, and then `data` lines.", kinds=(TunnelLine, TunnelDataLine)),
)
async def open_tunnel(call: Call, sandbox: str, port: Port) -> AsyncGenerator[TunnelLine | TunnelDataLine]:
    """Open one TCP connection to a sandbox's loopback, which lasts as long as this answer."""
    sandbox_id, stream = await connect_to_port(call, sandbox, port)
    return mapped(_tunnel_line, call.services.tunnels.open(call.caller, sandbox_id, stream))


@operations.add("POST /v1/sandboxes/{sandbox}/tunnels/{tunnel}", Permission.EXEC)
async def write_to_tunnel(
    call: Call,
    sandbox: str,
    tunnel: str,
    data: Annotated[bytes, Upload("The body is what is to be written, of at most 1 MiB.", MIB)],
    close: bool = False,
) -> Sent:
    """Write to a tunnel. Like the connection itself, this cannot be repeated. Here `sandbox` must be the ID."""
    await call.services.tunnels.write(call.caller, sandbox, tunnel, data, close=close)
    return Sent(size=len(data))
