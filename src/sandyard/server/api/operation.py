"""An operation is declared once: its routes, permissions, input, output, and how a repeat of it is answered.

Calling an `Operation` authorizes the caller and finds repeats, whether the dispatcher calls it or an adapter does.
"""

import inspect
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, cast

from pydantic import BaseModel

from sandyard.model.access import Caller, Permission
from sandyard.model.base import Page
from sandyard.model.files import Changed
from sandyard.server.api.call import Call
from sandyard.server.api.forwarding import Subject
from sandyard.server.api.inputs import Inputs
from sandyard.server.api.outputs import Json, Output
from sandyard.server.control.admission.identity import authorize, denied
from sandyard.server.control.idempotency import RepeatedRequestError, result_of
from sandyard.server.store.idempotency import IdempotencyRecord

_P = ParamSpec("_P")
_R = TypeVar("_R")
_C = TypeVar("_C", bound=Call)

# What makes two requests the same. It is None if the handler must read a stream to `identify` the request.
Fingerprint = Callable[..., Sequence[object]] | Literal["path and body"] | None


@dataclass(frozen=True)
class Replay:
    """Makes an operation a change that happens once for each request ID. Its handler gets `call.context`.

    The two functions take any of the handler's parameters, by name. `answer` can also take `earlier`, the record of the
    first request. The kind and the fingerprint are stored, so changing either makes old request IDs conflict.
    """

    kind: str
    fingerprint: Fingerprint = "path and body"
    answer: Callable[..., Awaitable[Any]] | None = None  # by default, what the handler passed to `context.finish`
    records_first: bool = False  # the handler's first effect is to record the request, so a repeat need not wait for it
    reruns: bool = False  # the handler answers a repeat too. It then gets `call.earlier`, and must not act again.


@cache
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return [*inspect.signature(function).parameters]


def _call_by_name(function: Callable[..., _R], arguments: dict[str, Any]) -> _R:
    return function(*(arguments[name] for name in _parameter_names(function)))


def _as_replayed(value: _R) -> _R:
    if isinstance(value, Page):
        return cast(_R, value.model_copy(update={"items": [*map(_as_replayed, value.items)]}))
    if isinstance(value, BaseModel) and "replayed" in type(value).model_fields:
        return cast(_R, value.model_copy(update={"replayed": True}))
    return value


async def _subject_in_path(call: Call) -> Subject | None:
    for kind in ("sandbox", "stack", "dataset", "volume"):
        if kind in call.path_params:
            return Subject(kind, call.path_params[kind])
    return None


@dataclass(frozen=True)
class Operation(Generic[_P, _R]):
    handler: Callable[Concatenate[Any, _P], Awaitable[_R]]
    routes: Sequence[str]  # each is a method and a path, as in "GET /v1/sandboxes/{sandbox}"
    permissions: Sequence[Permission]
    tag: str | None
    output: Output
    replay: Replay | None
    subject: Callable[[Call], Awaitable[Subject | None]]  # what it is about, so that the server that has it answers
    for_operator: str | None  # what it does, if only an admin of all tenants may do that
    also_needs: Callable[..., Permission | None] | None  # takes the parameters, by name, that decide on a further one

    def __post_init__(self) -> None:
        """Check the functions that take arguments by name, or a mistake would show only at the first repeat."""
        by_name = self.also_needs, self.replay and self.replay.fingerprint, self.replay and self.replay.answer
        wanted = {name for function in by_name if callable(function) for name in _parameter_names(function)}
        if unknown := wanted - {"earlier", *self.signature.parameters}:
            raise TypeError(f"{self.handler.__name__} has no parameter {', '.join(sorted(unknown))} to pass on")

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.handler)

    @cached_property
    def inputs(self) -> Inputs:
        return Inputs(self.handler)

    def authorize(self, caller: Caller) -> None:
        """Check all that does not depend on the arguments."""
        for permission in self.permissions:
            authorize(caller, permission)
        if self.for_operator and not caller.is_operator:
            raise denied("permission", f"only an admin of all tenants can {self.for_operator}")

    def _by_name(self, call: Call, /, *args: object, **kwargs: object) -> dict[str, Any]:
        bound = self.signature.bind(call, *args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def fingerprint(self, arguments: dict[str, Any]) -> Sequence[object]:
        if self.replay and callable(self.replay.fingerprint):
            return _call_by_name(self.replay.fingerprint, arguments)
        return [arguments[name] for name in (*re.findall(r"{(\w+)}", self.routes[0]), "body") if name in arguments]

    async def __call__(self, call: Call, /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        self.authorize(call.caller)
        if self.also_needs and (further := _call_by_name(self.also_needs, self._by_name(call, *args, **kwargs))):
            authorize(call.caller, further)
        if not (replay := self.replay):
            return await self.handler(call, *args, **kwargs)
        call = call.with_request_id(call.request_id)  # an adapter's call may be making other changes too
        call.context = call.services.requests.context(call.caller, replay.kind, call.request_id)
        arguments = self._by_name(call, *args, **kwargs)
        if replay.fingerprint:
            call.context.identify(*self.fingerprint(arguments))
        if getattr(self.signature.return_annotation, "__origin__", None) is AsyncGenerator:
            return cast(_R, self._stream_once(call, replay, arguments))
        try:
            async with call.context.first_time(records_first=replay.records_first):
                return await self.handler(call, *args, **kwargs)
        except RepeatedRequestError as repeat:
            call.earlier = repeat.earlier
        return _as_replayed(await self._answer_repeat(replay, call.earlier, arguments))

    async def _stream_once(self, call: Call, replay: Replay, arguments: dict[str, Any]) -> AsyncGenerator[object]:
        """A stream does its work while it is read, so it is guarded for that long."""
        try:
            async with (
                call.context.first_time(records_first=replay.records_first),
                aclosing(cast(AsyncGenerator[object], await _call_by_name(self.handler, arguments))) as items,
            ):
                async for item in items:
                    yield item
        except RepeatedRequestError as repeat:
            yield await self._answer_repeat(replay, repeat.earlier, arguments)

    async def _answer_repeat(self, replay: Replay, earlier: IdempotencyRecord, arguments: dict[str, Any]) -> _R:
        answer = self.handler if replay.reruns else replay.answer
        if answer:
            return cast(_R, await _call_by_name(answer, arguments | {"earlier": earlier}))
        model, result = self.signature.return_annotation, result_of(earlier)
        return cast(_R, arguments["call"].changed() if model is Changed else model.model_validate(result))


@dataclass(frozen=True)
class Operations:
    """A table of operations. Its `add` is the decorator that declares one.

    A table with no tag, such as an adapter's, is left out of OpenAPI, and its handlers return their own responses.
    """

    tag: str | None = None
    rows: list[Operation[..., Any]] = field(default_factory=list)

    def add(
        self,
        routes: str | Sequence[str],
        *permissions: Permission,
        output: Output | None = None,
        replay: Replay | None = None,
        subject: Callable[[Call], Awaitable[Subject | None]] = _subject_in_path,
        for_operator: str | None = None,
        also_needs: Callable[..., Permission | None] | None = None,
    ) -> Callable[[Callable[Concatenate[_C, _P], Awaitable[_R]]], Operation[_P, _R]]:
        def declare(handler: Callable[Concatenate[_C, _P], Awaitable[_R]]) -> Operation[_P, _R]:
            assert permissions or not self.tag, f"{handler.__name__} must name a permission"
            all_routes = [routes] if isinstance(routes, str) else routes
            form = output or (Json() if self.tag else Output())
            row = Operation(handler, all_routes, permissions, self.tag, form, replay, subject, for_operator, also_needs)
            self.rows.append(row)
            return row

        return declare
