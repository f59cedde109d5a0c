"""What every E2B route needs from its request."""

import hashlib
import re
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict
from pydantic.alias_generators import to_camel

from sandyard.lifecycle.requests import Change, new_id
from sandyard.model.base import Model, to_json
from sandyard.server.e2b import errors, rpc
from sandyard.server.e2b.settings import E2bSettings
from sandyard.server.responses import Stream
from sandyard.server.routes.common import Call, new_router

if TYPE_CHECKING:
    from sandyard.server.e2b.app import E2bApi


class Message(Model):
    """Like Protobuf, it ignores what it does not know."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class E2bCall(Call):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.e2b: E2bApi = request.app.state.e2b

    @property
    def settings(self) -> E2bSettings:
        return self.services.config.recent().e2b

    @property
    def confirmed(self) -> bool:
        return self.headers.get("sandyard-confirm", "").lower() in ("yes", "true", "1")

    def step(self) -> Change:
        """The protocol has no request IDs, so each step gets a new one."""
        return Change(self.caller, new_id("req-"))

    def keyed(self, suffix: str = "") -> Change:
        """For the few calls that can carry a key of their own."""
        key = self.headers.get("idempotency-key") or new_id("req-")
        if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,119}", key):
            key = "e2b-" + hashlib.sha256(key.encode()).hexdigest()
        self.scope["request_id"] = key
        return Change(self.caller, key + suffix)

    def frames(self, frames: AsyncGenerator[bytes], keepalive: object) -> Stream:
        return Stream(frames, rpc.STREAM, on_error=errors.last_frame, heartbeat=self.heartbeat(rpc.frame(keepalive)))


def answer(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


def router_at(port: int, service: str = "") -> APIRouter:
    """The app puts a call's port and sandbox before its path."""
    return new_router("e2b", f"/{port}/{{sandbox}}{service}")
