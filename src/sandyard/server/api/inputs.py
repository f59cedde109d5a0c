"""Reads an operation's arguments from a call. Its handler's signature says where each is found.

- A parameter that the path names comes from the path.
- `body` is the JSON body. A missing one counts as `{}`. Its model's `max_body` replaces the usual limit on its size.
- One that is annotated with `Upload` is the body as it was sent.
- One that is annotated with `From` is what its function returns. Those are called last, in their order.
- Any other model stands for the query parameters that are its fields, and anything else is one query parameter.
"""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin
from urllib.parse import parse_qsl

from pydantic import BaseModel, Field, create_model

from sandyard.model.errors import invalid
from sandyard.model.validation import parse
from sandyard.server.api.call import Call, exact_query

Wait = Annotated[float, Field(ge=0, le=300, description="How many seconds to wait for the outcome.")]
PageSize = Annotated[int, Field(ge=1, le=1000, description="How many items to give at most.")]
PageToken = Annotated[int | None, Field(ge=0, lt=1 << 62, description="The `next_page` of the last answer.")]
Confirm = Annotated[bool, Field(description="Accept what it costs on a billable backend.")]
ConfirmKey = Annotated[bool, Field(description="Accept that a sandbox with `inherit_auth` can act as the caller.")]

_FILE_NAMES = "path", "name"  # these query parameters may hold bytes that are not UTF-8


@dataclass(frozen=True)
class Upload:
    """Marks the parameter that gets the body: as `bytes` if it has a `limit`, and otherwise as a stream of pieces."""

    description: str
    limit: int | None = None
    media_type: str = "application/octet-stream"


@dataclass(frozen=True)
class From:
    """Marks a parameter that an adapter finds itself. `read` takes the call, and the parameter's type."""

    read: Callable[[Any, Any], Awaitable[object]]


def _is_list(annotation: object) -> bool:
    return get_origin(annotation) is list or any(map(_is_list, get_args(annotation)))


class _Parameters:
    """A model whose fields come from the path and the query."""

    def __init__(self, model: type[BaseModel]) -> None:
        self.model = model
        self._is_list = {field.alias or name: _is_list(field.annotation) for name, field in model.model_fields.items()}

    def read(self, given: dict[str, list[str]]) -> BaseModel:
        names = self._is_list.keys() & given.keys()
        return parse(self.model, {name: given[name] if self._is_list[name] else given[name][-1] for name in names})


class Inputs:
    def __init__(self, handler: Callable[..., Any]) -> None:
        self.body: type[BaseModel] | None = None
        self.upload: tuple[str, Upload] | None = None
        self._groups: dict[str, _Parameters] = {}
        self._readers: dict[str, tuple[From, object]] = {}
        single: dict[str, Any] = {}
        for name, parameter in [*inspect.signature(handler).parameters.items()][1:]:
            kind = parameter.annotation
            mark = getattr(kind, "__metadata__", [None])[-1]
            if name == "body":
                self.body = kind
            elif isinstance(mark, Upload):
                self.upload = name, mark
            elif isinstance(mark, From):
                self._readers[name] = mark, kind.__origin__
            elif isinstance(kind, type) and issubclass(kind, BaseModel):
                self._groups[name] = _Parameters(kind)
            else:
                single[name] = kind, ... if parameter.default is parameter.empty else parameter.default
        self._single = _Parameters(create_model(f"{handler.__name__}_parameters", **single))

    @property
    def parameters(self) -> list[type[BaseModel]]:
        return [each.model for each in (self._single, *self._groups.values())]

    async def _read_body(self, call: Call, model: type[BaseModel]) -> BaseModel:
        limit = getattr(model, "max_body", None)
        if not await (call.body(limit) if limit else call.body()):
            return parse(model, {})
        media_type = call.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type != "application/json" and not media_type.endswith("+json"):
            raise invalid("the body must be JSON, sent with Content-Type: application/json")
        value = await call.json()
        return parse(model, {} if value is None else value)

    async def read(self, call: Call) -> dict[str, Any]:
        given: dict[str, list[str]] = {}
        for name, value in parse_qsl(call.scope["query_string"].decode(errors="replace"), keep_blank_values=True):
            given.setdefault(name, []).append(value)
        for name in given.keys() & _FILE_NAMES:
            given[name] = [exact_query(call.scope)[name]]
        given |= {name: [value] for name, value in call.path_params.items()}
        arguments = dict(self._single.read(given))
        arguments |= {name: group.read(given) for name, group in self._groups.items()}
        if self.body:
            arguments["body"] = await self._read_body(call, self.body)
        elif self.upload:
            name, upload = self.upload
            arguments[name] = await call.body(upload.limit) if upload.limit else call.pieces()
        return arguments | {name: await mark.read(call, kind) for name, (mark, kind) in self._readers.items()}
