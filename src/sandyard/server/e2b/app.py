"""The E2B routes as one application, and who is calling it."""

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

from sandyard.concurrency import Tasks
from sandyard.model.access import KEY_PREFIX, Caller
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.names import is_sandbox_id
from sandyard.server.e2b import code, errors, filesystem, metrics, processes, sandboxes, snapshots, transfers, watching
from sandyard.server.e2b.addressing import ENVD, INTERPRETER, address_in, is_control
from sandyard.server.e2b.passes import Passes
from sandyard.server.e2b.ports import Ports
from sandyard.server.e2b.visits import Visits
from sandyard.server.gate import Gate
from sandyard.server.keyring import unauthenticated
from sandyard.server.routing import assemble, error_in
from sandyard.server.services import Services

_INSTEAD = {
    "templates": "make one with `sandyard image build` and `sandyard template create`",
    "volumes": "make one with `sandyard volume create`, and mount it by its name",
    "secrets": "use `sandyard secret`",
}


async def _answer(request: Request, cause: Exception) -> Response:
    if isinstance(cause, HTTPException) and cause.status_code in (404, 405):
        path = request.scope["raw_path"].decode("latin-1")[:200]
        advice = next((text for name, text in _INSTEAD.items() if name in path.split("/")), "")
        cause = errors.not_served(f"{request.method} {path}", advice)
    return errors.response_to(error_in(request, cause), request.scope)


class E2bApi:
    def __init__(self, services: Services, gate: Gate) -> None:
        self._services = services
        self.tasks = Tasks()
        self.passes = Passes(services.database, services.keyring, services.vault)
        self.visits = Visits(services)
        self.ports = Ports(services, gate, self.passes)
        modules = processes, filesystem, transfers, watching, code, sandboxes, snapshots, metrics
        self.app = assemble(FastAPI, services, [module.router for module in modules], _answer, openapi_url=None)
        self.app.state.e2b = self

    def _holder_of_key(self, headers: dict[bytes, bytes]) -> Caller:
        key = (headers.get(b"x-api-key") or headers.get(b"authorization", b"").removeprefix(b"Bearer ")).strip()
        if key.startswith(b"e2b_"):  # the only shape that some SDKs let through
            key = KEY_PREFIX.encode() + key.removeprefix(b"e2b_")
        try:
            return self._services.keyring.authenticate(key)
        except SandyardError as error:
            if error.subtype != "unknown_key":
                raise
            raise unauthenticated(error.subtype, "set E2B_API_KEY to a key from `sandyard key create`") from None

    async def identify(self, scope: Scope) -> Caller:
        """Also puts the port and the sandbox that it is for before its path."""
        headers = dict(scope["headers"])
        if is_control(scope):
            return self._holder_of_key(headers)
        address, token = address_in(headers), headers.get(b"x-access-token")
        if address and not (address.is_own and is_sandbox_id(address.sandbox_id)):
            raise invalid("this names no sandbox of this server, or is for a port and follows an unanswered request")
        sandbox_id, port = address or (None, ENVD)
        if not (sandbox_id and token) and scope["path"] == "/files":
            caller, sandbox_id = await self.passes.signer(scope, sandbox_id)
        elif not token and port == INTERPRETER and scope["path"].startswith("/contexts"):
            caller = self.passes.holder("traffic", str(sandbox_id), headers.get(b"e2b-traffic-access-token"))
        else:
            caller = self.passes.holder("access", str(sandbox_id), token)
        scope["path"] = f"/{port}/{sandbox_id}{scope['path']}"
        return caller

    refusal = staticmethod(errors.response_to)

    async def close(self) -> None:
        await self.tasks.close()
