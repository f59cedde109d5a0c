"""A backend's table in the config."""

import json
import re


def _key(name):
    return name if re.fullmatch(r"[\w-]+", name) else json.dumps(name)


def _value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(_value, value)) + "]" if isinstance(value, list) else json.dumps(value)


def backend_table(name, keys):
    """A key that is None is left out."""
    lines = (f"{key} = {_value(value)}\n" for key, value in keys.items() if value is not None)
    return f"[backends.{name}]\n" + "".join(lines)
