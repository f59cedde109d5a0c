"""Writes the OpenAPI document from the operations' declarations."""

import functools
import inspect
import operator
from collections.abc import Iterable
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from sandyard.model.lines import ErrorLine, HeartbeatLine
from sandyard.model.subtypes import meanings
from sandyard.server.api.operation import Operation, Operations
from sandyard.server.api.outputs import ErrorBody, Json, Lines
from sandyard.version import __version__

Schema = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_BINARY = {"type": "string", "format": "binary"}
_REQUEST_ID = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": {"type": "string", "maxLength": 128},
    "description": "The request ID. Without one, a retry acts again.",
}
_IN_PATH = {
    "sandbox": "The sandbox's ID or name.",
    "process": "The process's ID.",
    "context": "The context's ID. A language's default context has the language's name.",
    "template": "NAME, or NAME:REVISION.",
    "snapshot": "The snapshot's ID or name.",
    "key": "The key's ID, and not the key itself.",
    "node": "The node's ID or name.",
}


def _answer_type(operation: Operation[..., Any]) -> Any:
    if isinstance(operation.output, Lines):
        return functools.reduce(operator.or_, (*operation.output.kinds, HeartbeatLine, ErrorLine))
    return operation.signature.return_annotation if isinstance(operation.output, Json) else None


def _without_null_defaults(value: Any) -> Any:
    """Generators of clients would take a field with a default for one that is always there."""
    if isinstance(value, dict):
        return {key: _without_null_defaults(each) for key, each in value.items() if (key, each) != ("default", None)}
    return [*map(_without_null_defaults, value)] if isinstance(value, list) else value


class _Schemas:
    """The schemas of all the types that some operations take and give, which share one table of components."""

    def __init__(self, operations: list[Operation[..., Any]]) -> None:
        wanted: set[tuple[Any, JsonSchemaMode]] = {(ErrorBody, "serialization")}
        for operation in operations:
            wanted |= {
                (model, "validation") for model in (*operation.inputs.parameters, operation.inputs.body) if model
            }
            if answer := _answer_type(operation):
                wanted.add((answer, "serialization"))
        adapters = [(kind, mode, TypeAdapter[Any](kind)) for kind, mode in sorted(wanted, key=str)]
        self._found, shared = TypeAdapter.json_schemas(adapters, ref_template=_SCHEMAS + "{model}")
        self.components: dict[str, Schema] = shared["$defs"]

    def of(self, kind: Any, mode: JsonSchemaMode) -> Schema:
        return self._found[kind, mode]

    def inlined(self, model: Any) -> Schema:
        return self.components[self.of(model, "validation")["$ref"].removeprefix(_SCHEMAS)]


def _parameters(operation: Operation[..., Any], path: str, schemas: _Schemas) -> list[Schema]:
    found = []
    for model in map(schemas.inlined, operation.inputs.parameters):
        for name, schema in model.get("properties", {}).items():
            place = "path" if f"{{{name}}}" in path else "query"
            parameter = {"name": name, "in": place, "required": name in model.get("required", ()), "schema": schema}
            if description := schema.get("description") or _IN_PATH.get(name):
                parameter["description"] = description
            found.append(parameter)
    return [*found, _REQUEST_ID] if operation.replay else found


def _describe(operation: Operation[..., Any], path: str, schemas: _Schemas) -> Schema:
    summary, _, more = (inspect.getdoc(operation.handler) or "").partition("\n\n")
    output, inputs = operation.output, operation.inputs
    if kind := _answer_type(operation):
        answer = schemas.of(kind, "serialization")
    else:
        answer = {"type": "string"} if output.media_type == "text/plain" else _BINARY
    error = {
        "description": "The operation has failed.",
        "content": {"application/json": {"schema": schemas.of(ErrorBody, "serialization")}},
    }
    described: Schema = {
        "operationId": operation.handler.__name__,
        "tags": [operation.tag],
        "summary": " ".join(summary.split()),
        "description": more,
        "x-permission": operation.permissions[0].value,
        "x-further-permissions": [permission.value for permission in operation.permissions[1:]],
        "parameters": _parameters(operation, path, schemas),
        "responses": {
            str(output.status): {"description": output.description, "content": {output.media_type: {"schema": answer}}},
            "4XX": error,
            "5XX": error,
        },
    }
    if inputs.body:
        body = schemas.of(inputs.body, "validation")
        required = bool(schemas.inlined(inputs.body).get("required"))
        schema = body if required else {"anyOf": [body, {"type": "null"}]}  # null counts as {}
        described["requestBody"] = {"required": required, "content": {"application/json": {"schema": schema}}}
    elif inputs.upload:
        _, upload = inputs.upload
        described["requestBody"] = {
            "description": upload.description,
            "content": {upload.media_type: {"schema": _BINARY}},
        }
    return {key: value for key, value in described.items() if value}


def document(tables: Iterable[Operations]) -> Schema:
    operations = [operation for table in tables for operation in table.rows if operation.tag]
    schemas = _Schemas(operations)
    paths: dict[str, Schema] = {}
    for operation in operations:
        for method, path in map(str.split, operation.routes):
            paths.setdefault(path, {})[method.lower()] = _describe(operation, path, schemas)
    components = {name: schema for name, schema in schemas.components.items() if not name.endswith("_parameters")}
    components["ErrorSubtype"] = {
        "description": "A subtype says more exactly what went wrong. A later server may add others.",
        "oneOf": [{"type": "string", "const": name, "description": text} for name, text in meanings().items()],
    }
    components["ErrorInfo"]["properties"]["subtype"] = {"$ref": f"{_SCHEMAS}ErrorSubtype"}
    components["JsonValue"]["description"] = "This can be any JSON value."
    for name, schema in components.items():
        if name.startswith("Page_"):  # a generic model's docstring does not reach its instances
            schema["description"] = f"This is one page of a list of `{name.removeprefix('Page_').rstrip('_')}`."
        if name.endswith("Line") and "type" in schema["properties"]:  # it has a default only for the server's sake
            schema["required"] = ["type", *schema.get("required", ())]
    whole: Schema = _without_null_defaults(
        {
            "openapi": "3.1.0",
            "info": {"title": "Sandyard", "version": __version__},
            "paths": paths,
            "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
            "security": [{"key": []}],
        }
    )
    return whole
