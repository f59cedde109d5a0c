"""Checks that a JSON Schema is usable, and validates values against it."""

from collections.abc import Callable, Iterator
from typing import Any

from sandyard.documents.values import Location

MOST_OBJECTS, MOST_UNSORTED = 10_000, 1000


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


def _resolver(schema: dict[str, Any]) -> Callable[[str], bool]:
    """Return a test of whether a reference leads to a schema. Anchors are collected once, not per reference."""
    from referencing import Registry, exceptions, jsonschema

    dialect = jsonschema.specification_with(schema.get("$schema", ""), jsonschema.DRAFT202012)
    name = (root := dialect.create_resource(schema)).id() or ""
    resolver = Registry().with_resource(name, root).crawl().resolver(name)

    def leads_to_a_schema(reference: str) -> bool:
        try:
            return isinstance(resolver.lookup(reference).contents, dict | bool)
        except exceptions.Unresolvable:
            return False

    return leads_to_a_schema


def _over_limits(schema: dict[str, Any]) -> Iterator[tuple[Location, str]]:
    """Yield what would be too slow: jsonschema takes about 1 ms an object, and is quadratic on unsortable lists."""
    for count, (at, part) in enumerate(_objects(schema)):
        if count == MOST_OBJECTS:
            yield (), f"it has more than the limit of {MOST_OBJECTS:,} objects"
        for key in ("enum", "required", "type"):
            items = part.get(key)
            is_long = isinstance(items, list) and len(items) > MOST_UNSORTED
            if is_long and {*map(type, items or ())} not in ({str}, {int}, {float}, {int, float}):
                message = f"{key} has more than the limit of {MOST_UNSORTED:,} entries"
                yield (*at, key), f"{message} for a list that is not all text or all numbers"


def _flaws(schema: dict[str, Any]) -> Iterator[tuple[Location, str]]:
    import jsonschema

    yield from _over_limits(schema)
    try:
        _validator(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        yield tuple(error.absolute_path), f"it is not a valid JSON Schema at {error.json_path}: {error.message[:200]}"
    has_one_base = not any(at and "$id" in part for at, part in _objects(schema))
    leads_to_a_schema = _resolver(schema)
    for at, part in _objects(schema):
        if isinstance(reference := part.get("$ref"), str):
            if not reference.startswith("#"):
                yield (*at, "$ref"), f"$ref {reference[:100]!r} leads outside the schema; copy that part into $defs"
            if has_one_base and not leads_to_a_schema(reference):
                yield (*at, "$ref"), f"$ref {reference[:100]!r} leads to no schema; add that one, or correct the path"


def flaw(schema: object) -> tuple[Location, str] | None:
    """Return the first reason that a schema cannot be used, with its location."""
    if not isinstance(schema, dict) or not isinstance(schema.get("$schema", ""), str):
        return (), "it is not a JSON Schema; write keys such as type and required"
    try:
        return next(_flaws(schema), None)
    except Exception as error:  # the library lets those of `re`, `urllib` and others through
        return (), f"it is not a valid JSON Schema: {str(error)[:200]}"


def matcher(schema: object) -> Callable[[object], str | None]:
    """Return a function that says why a value does not match the schema."""
    from jsonschema.exceptions import best_match

    validator = _validator(schema)

    def mismatch(value: object) -> str | None:
        try:
            error = best_match([first] if (first := next(validator.iter_errors(value), None)) else [])
        except Exception as failure:  # as above
            return f"could not be held against its schema: {failure}"
        return f"does not match its schema at {error.json_path}: {error.message}" if error else None

    return mismatch
