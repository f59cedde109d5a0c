"""One call of an operation: who makes it, and what it has sent."""

import copy
import os
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, Self
from urllib.parse import parse_qsl, unquote, unquote_to_bytes

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from sandyard.cells.calls import Setup
from sandyard.home import CONFIG_HEADER, ENVIRONMENT_HEADER
from sandyard.images.credentials import conceal
from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.files import Changed
from sandyard.model.mounts import MOST_MOUNTS, TOKEN_HEADER
from sandyard.model.sizes import TooManyValuesError, load_json
from sandyard.model.units import MIB, format_size
from sandyard.server.control.config import Fleet
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.services import Services
from sandyard.server.store.idempotency import IdempotencyRecord
from sandyard.server.store.records import Origin


def exact_query(scope: Scope) -> dict[str, str]:
    """Return the query with any bytes that are not UTF-8 kept, as file names need."""
    query = scope["query_string"].decode("utf-8", "surrogateescape")
    return dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))


class Call(Request):
    context: RequestContext  # only an operation that declares a `Replay` has one
    earlier: IdempotencyRecord | None = None  # the first request's record, while a repeat is answered
    cell_setup = Setup()  # an adapter can start interpreters in another way

    def __init__(self, scope: Scope, receive: Receive, services: Services) -> None:
        super().__init__(scope, receive)
        self.services = services
        self.request_id: str | None = None  # with none, a change gets a new one
        self.caller: Caller = scope["caller"]
        if tokens := self.headers.get(TOKEN_HEADER):
            self.caller = replace(self.caller, dataset_tokens=tuple(map(unquote, tokens.split(",")[:MOST_MOUNTS])))

    def with_request_id(self, request_id: str | None) -> Self:
        """Return this call under another request ID, for an adapter that calls an operation."""
        other = copy.copy(self)
        other.request_id = request_id
        return other

    def changed(self) -> Changed:
        """Return the answer to a change that has no result of its own."""
        return Changed(request_id=self.context.request_id, replayed=False)

    def fleet(self) -> Fleet:
        """Read the config again if it has changed. A private server takes it, and some variables, from its caller."""
        if self.services.private and self.caller.key_id is None and (named := self.headers.get(CONFIG_HEADER)):
            environment = dict(parse_qsl(self.headers.get(ENVIRONMENT_HEADER, ""), errors="surrogateescape"))
            origin = Origin(config=os.fsdecode(unquote_to_bytes(named)), environment=conceal(environment))
            return self.services.config.current(origin)
        try:
            return self.services.config.current()
        except SandyardError:
            if self.caller.is_operator:
                raise
            message = "the server's config has an error; its operator can see it with `sandyard doctor`"
            raise SandyardError(ErrorCode.UNAVAILABLE, "config", message, retryable=True) from None

    async def pieces(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self.stream():
                yield piece
        except ClientDisconnect:
            raise invalid("the client went away before it had sent the whole body", "body_cut_short") from None

    async def body(self, limit: int = 8 * MIB) -> bytes:
        def check(size: int) -> None:
            if size > limit:
                raise invalid(f"the body is larger than the limit of {format_size(limit)}", "body_too_large")

        if not hasattr(self, "_body"):
            if self.caller.key_id:
                check(int(self.headers.get("content-length", 0)))
            whole = bytearray()
            async for piece in self.pieces():
                whole += piece
                check(len(whole))
            self._body = bytes(whole)
        return self._body

    async def json(self) -> Any:
        try:
            return load_json(await self.body())
        except TooManyValuesError as error:
            raise invalid(f"the body {error}", "body_too_large") from None
        except (ValueError, RecursionError) as error:
            raise invalid(f"the body is not valid JSON: {getattr(error, 'msg', type(error).__name__)}") from None
