"""JSON Schemas: whether one can be used, and whether a value matches it."""

from collections.abc import Callable, Iterator
from typing import Any

from sandyard.documents.values import Location


def _validator(schema: Any) -> Any:
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, registry=referencing.Registry())  # an empty one, so that no $ref is fetched


def _objects(part: object, at: Location = ()) -> Iterator[tuple[Location, dict[str, Any]]]:
    if isinstance(part, dict):
        yield at, part
    for key, inner in part.items() if isinstance(part, dict) else enumerate(part) if isinstance(part, list) else ():
        yield from _objects(inner, (*at, key))


def _leads_to_a_schema(schema: dict[str, Any], reference: str) -> bool:
    from referencing import Registry, exceptions, jsonschema

    dialect = jsonschema.specification_with(schema.get("$schema", ""), jsonschema.DRAFT202012)
    try:
        target = Registry().resolver_with_root(dialect.create_resource(schema)).lookup(reference)
    except exceptions.Unresolvable:
        return False
    return isinstance(target.contents, dict | bool)


def _flaws(schema: dict[str, Any]) -> Iterator[tuple[Location, str]]:
    import jsonschema

    try:
        _validator(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        yield tuple(error.absolute_path), f"it is not a valid JSON Schema at {error.json_path}: {error.message[:200]}"
    has_one_base = not any(at and "$id" in part for at, part in _objects(schema))
    for at, part in _objects(schema):
        if isinstance(reference := part.get("$ref"), str):
            if not reference.startswith("#"):
                yield (*at, "$ref"), f"$ref {reference[:100]!r} leads outside the schema; copy that part into $defs"
            if has_one_base and not _leads_to_a_schema(schema, reference):
                yield (*at, "$ref"), f"$ref {reference[:100]!r} leads to no schema; add that one, or correct the path"


def flaw(schema: object) -> tuple[Location, str] | None:
    """The first reason why it cannot be used, and where in it that stands."""
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        return (), "it is not a JSON Schema; write keys such as type and required"
    try:
        return next(_flaws(schema), None)
    except Exception as error:  # the library lets those of `re`, `urllib` and others through
        return (), f"it is not a valid JSON Schema: {str(error)[:200]}"


def matcher(schema: object) -> Callable[[object], str | None]:
    """It says why a value does not match."""
    from jsonschema.exceptions import best_match

    validator = _validator(schema)

    def mismatch(value: object) -> str | None:
        try:
            error = best_match([first] if (first := next(validator.iter_errors(value), None)) else [])
        except Exception as failure:  # as above
            return f"could not be held against its schema: {failure}"
        return f"does not match its schema at {error.json_path}: {error.message}" if error else None

    return mismatch
