"""Lets one HTTP request, with all that follows it, in to the port that its Host or its headers name."""

import ssl
from contextlib import ExitStack, closing, suppress

from sandyard.admission.identity import authorize
from sandyard.execution import tunnels
from sandyard.gateway import upstream
from sandyard.gateway.heads import Answer, Request, refuse
from sandyard.lifecycle.service import require_feature
from sandyard.model.access import Caller, Permission, Role
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.e2b import pausing, terms
from sandyard.server.e2b.addressing import Address, address_in
from sandyard.server.e2b.errors import of_a_sandbox
from sandyard.server.e2b.passes import Passes
from sandyard.server.gate import Gate
from sandyard.server.listening import CUT
from sandyard.server.services import Services
from sandyard.streams import Stream, Tls, pump

_TOKEN, _PASSED_ON = b"e2b-traffic-access-token", b"sandyard-passed-on"
_NOT_FOR_THE_SANDBOX = _TOKEN, _PASSED_ON, b"e2b-sandbox-id", b"e2b-sandbox-port"


def _trusting_all() -> ssl.SSLContext:
    """The other end is the sandbox itself, whatever its certificate says."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


class Ports:
    def __init__(self, services: Services, gate: Gate, passes: Passes) -> None:
        self._services, self._gate, self._passes = services, gate, passes

    async def _caller(self, sandbox_id: str, token: bytes | None) -> Caller:
        """The public may do what its owner has asked for, which is to enter and perhaps to resume it."""
        services = self._services
        if not (tenant := await self._passes.tenant_of(sandbox_id)):
            raise SandyardError(ErrorCode.NOT_FOUND, "sandbox_not_found", "there is no such sandbox")
        if not token:
            public = Caller(tenant, "traffic to its port", Role.VIEWER, frozenset())
            live = services.reconciler.planes.get(sandbox_id)
            record = live.record if live else await services.lifecycle.resolve(public, sandbox_id)
            if (
                terms.PUBLIC in record.request.labels
                and not services.config.recent().tenants[tenant].no_public_previews
            ):
                return public
        if services.cluster:
            await services.cluster.membership.catch_up()
        authorize(caller := self._passes.holder("traffic", sandbox_id, token), Permission.EXEC)
        return caller

    async def _dial(self, caller: Caller, address: Address, request: Request, closers: ExitStack) -> Stream:
        services, port = self._services, address.port
        cluster = None if request.values(_PASSED_ON) else services.cluster
        if cluster and (node := await cluster.forwarder.holder(caller.tenant, address.sandbox_id)):
            request.set(_PASSED_ON, b"1")
            return closers.enter_context(closing(await cluster.peers.connect(node)))
        record = await pausing.awake(services, caller, address.sandbox_id)
        require_feature(record, "ports")
        try:
            if not 0 < port < 65536:
                raise ConnectionError("a port is a number from 1 to 65535")
            inside = await tunnels.dial(await services.lifecycle.attach(caller, record.id), port)
        except OSError as error:
            message = f"The sandbox is running but port is not open: {error}"
            raise SandyardError(ErrorCode.CONFLICT, "port_closed", message) from None
        closers.enter_context(closing(inside))
        labels = record.request.labels
        for name in _NOT_FOR_THE_SANDBOX:
            request.set(name, None)
        if mask := labels.get(terms.HOST_MASK):
            request.set(b"Host", mask.replace("${PORT}", str(port)).encode())
        return (
            Tls(inside, _trusting_all(), "localhost")
            if str(port) in labels.get(terms.HTTPS_PORTS, "").split()
            else inside
        )

    async def serve(self, outside: Stream) -> None:
        with suppress(OSError), ExitStack() as closers:
            try:
                request = await Request.read(outside)
            except OSError as error:
                await refuse(outside, 400, upstream.in_words(error))
                return
            headers = {name.lower(): value for name, value in request.headers}
            try:
                address = address_in(headers) or Address("", 0)
                caller = await self._caller(address.sandbox_id, headers.get(_TOKEN))
                closers.enter_context(self._gate.while_valid(caller, {"path": "", CUT: outside.close}))
                inside = await self._dial(caller, address, request, closers)
                await request.send(inside)
            except SandyardError as error:
                status, message = of_a_sandbox(error)
                await refuse(outside, 403 if status == 401 else status, message)
            except OSError as error:
                await refuse(outside, 502, upstream.in_words(error))
            else:
                await pump(request.rest, Answer(inside))
