"""Passes one HTTP request, and all that follows it, to the port of a sandbox that its Host or its headers name."""

import ssl
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from starlette.requests import empty_receive

from sandyard.model.access import Caller, Permission, Role
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.api.call import Call
from sandyard.server.api.e2b import auth, errors, labels, pausing
from sandyard.server.api.e2b.addressing import Address, address_in
from sandyard.server.api.forwarding import Forwarder
from sandyard.server.api.v1 import network, sandboxes
from sandyard.server.control.keyring import unauthenticated
from sandyard.server.gateway import upstream
from sandyard.server.gateway.heads import Answer, Request, refuse
from sandyard.server.services import Services
from sandyard.streams import Stream, Tls, pump

_TOKEN = b"e2b-traffic-access-token"
_FORWARDED = b"sandyard-passed-on"
_NOT_FOR_THE_SANDBOX = _TOKEN, _FORWARDED, b"e2b-sandbox-id", b"e2b-sandbox-port"

# Traffic that is let in does only what the sandbox's owner has asked for: it looks the sandbox up, perhaps resumes it,
# and connects. No request of the client's is ever dispatched with these.
_TRAFFIC_PERMISSIONS = frozenset({Permission.READ, Permission.CREATE, Permission.EXEC})


def _traffic_call(services: Services, caller: Caller) -> Call:
    caller = replace(caller, permissions=caller.permissions | _TRAFFIC_PERMISSIONS)
    return Call({"type": "http", "headers": [], "caller": caller}, empty_receive, services)


async def _admit(services: Services, sandbox_id: str, token: bytes | None) -> tuple[Call, str | None]:
    """Return the call that a connection is made under, and the ID of the key whose end cuts it."""
    tenant = await services.access_tokens.tenant_of(sandbox_id)
    if not tenant:
        raise SandyardError(ErrorCode.NOT_FOUND, "sandbox_not_found", "there is no such sandbox")
    await services.keyring.catch_up()
    if not token:
        public = _traffic_call(services, Caller(tenant, "traffic to its port", Role.VIEWER, frozenset()))
        info = await sandboxes.describe_sandbox(public, sandbox_id)
        if labels.PUBLIC in info.labels and not services.config.recent().tenants[tenant].no_public_previews:
            holder = await services.access_tokens.any_holder(sandbox_id)
            if not holder:
                message = "the key that made this sandbox's ports public has ended; connect to the sandbox with another"
                raise unauthenticated("key_revoked", message)
            return public, holder.key_id
    caller = auth.token_holder(services.access_tokens, "traffic", sandbox_id, token)
    network.connect_to_port.authorize(caller)  # before it is lent any permission
    return _traffic_call(services, caller), caller.key_id


def _port_closed(reason: str) -> SandyardError:
    return SandyardError(ErrorCode.CONFLICT, "port_closed", f"The sandbox is running but port is not open: {reason}")


def _unverified_tls() -> ssl.SSLContext:
    """Return a context that checks no certificate, since the other end can only be the sandbox itself."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


async def _connect(call: Call, address: Address, request: Request, closers: ExitStack) -> Stream:
    """Connect to the port, or to the server that has the sandbox, and rewrite the request's headers for that."""
    forwarder = None if request.values(_FORWARDED) else Forwarder.of(call.services)
    if forwarder and (peer := await forwarder.connect(call.caller.tenant, address.sandbox_id)):
        request.set(_FORWARDED, b"1")
        return closers.enter_context(closing(peer))
    info = await pausing.ensure_running(call, address.sandbox_id)
    if not 0 < address.port < 65536:
        raise _port_closed("a port is a number from 1 to 65535")
    try:
        _, inside = await network.connect_to_port(call, info.id, address.port)
    except SandyardError as error:
        if error.subtype == "port_closed":
            raise _port_closed(error.message) from None
        raise
    closers.enter_context(closing(inside))
    for name in _NOT_FOR_THE_SANDBOX:
        request.set(name, None)
    if mask := info.labels.get(labels.HOST_MASK):
        request.set(b"Host", mask.replace("${PORT}", str(address.port)).encode())
    if str(address.port) in info.labels.get(labels.HTTPS_PORTS, "").split():
        return Tls(inside, _unverified_tls(), "localhost")
    return inside


async def serve(services: Services, outside: Stream) -> None:
    with suppress(OSError), ExitStack() as closers:
        try:
            request = await Request.read(outside)
        except OSError as error:
            await refuse(outside, 400, upstream.in_words(error))
            return
        headers = {name.lower(): value for name, value in request.headers}
        try:
            address = address_in(headers) or Address("", 0)
            call, key_id = await _admit(services, address.sandbox_id, headers.get(_TOKEN))
            closers.enter_context(services.keyring.while_valid(key_id, outside.close))
            inside = await _connect(call, address, request, closers)
            await request.send(inside)
        except SandyardError as error:
            status, message = errors.for_sandbox_call(error)
            await refuse(outside, 403 if status == 401 else status, message)
        except OSError as error:
            await refuse(outside, 502, upstream.in_words(error))
        else:
            await pump(request.rest, Answer(inside))
