"""Joins the E2B API's routes into one dispatcher, and identifies their callers."""

from functools import partial

from starlette.responses import Response
from starlette.types import Scope

from sandyard.concurrency import Tasks
from sandyard.model.access import Caller
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.names import is_sandbox_id
from sandyard.server.api.dispatcher import Dispatcher
from sandyard.server.api.e2b import auth, code, errors, filesystem, ports, processes, sandboxes, transfers
from sandyard.server.api.e2b.addressing import ENVD, INTERPRETER, address_in, is_control
from sandyard.server.api.e2b.calls import E2bCall
from sandyard.server.services import Services
from sandyard.streams import Stream

_MODULES = processes, filesystem, transfers, code, sandboxes
_ALTERNATIVES = {
    "templates": "make one with `sandyard image build` and `sandyard template create`",
    "volumes": "make one with `sandyard volume create`, and mount it by its name",
    "secrets": "use `sandyard secret`",
}


class E2bApi:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._tasks = Tasks()
        new_call = partial(E2bCall, services=services, boots={}, tasks=self._tasks)
        self.dispatcher = Dispatcher([module.operations for module in _MODULES], new_call, self.refusal)

    async def identify(self, scope: Scope) -> Caller:
        """Return the caller. If the call is addressed to a sandbox, put its port and ID before the path."""
        headers = dict(scope["headers"])
        if is_control(scope):
            return auth.api_key_holder(self._services.keyring, headers)
        address = address_in(headers)
        if address and not (address.is_served_here and is_sandbox_id(address.sandbox_id)):
            raise invalid("this names no sandbox of this server, or is for a port and follows an unanswered request")
        sandbox_id, port = address or (None, ENVD)
        tokens = self._services.access_tokens
        token = headers.get(b"x-access-token")
        if not (sandbox_id and token) and scope["path"] == "/files":
            caller, sandbox_id = await auth.url_signer(tokens, scope, sandbox_id)
        elif not token and port == INTERPRETER and scope["path"].startswith("/contexts"):
            caller = auth.token_holder(tokens, "traffic", str(sandbox_id), headers.get(b"e2b-traffic-access-token"))
        else:
            caller = auth.token_holder(tokens, "access", str(sandbox_id), token)
        scope["path"] = f"/{port}/{sandbox_id}{scope['path']}"
        return caller

    def refusal(self, error: SandyardError, scope: Scope) -> Response:
        if error.subtype == "bad_route":
            path = scope["raw_path"].decode("latin-1")[:200]
            advice = next((text for name, text in _ALTERNATIVES.items() if name in path.split("/")), "")
            error = scope["error"] = errors.not_served(f"{scope['method']} {path}", advice)
        return errors.response_to(error, scope)

    def serve_port(self, outside: Stream) -> None:
        """Take over a connection whose request is for a sandbox's port, and close it when that is served."""
        self._tasks.spawn(ports.serve(self._services, outside)).add_done_callback(lambda _: outside.close())

    async def close(self) -> None:
        await self._tasks.close()
