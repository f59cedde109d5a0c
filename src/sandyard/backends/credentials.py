"""Reads a provider's key. The config names only its variable, so no file, record or answer ever holds the key."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator

from sandyard.backends.contract import refused
from sandyard.model.capabilities import Check


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]{0,63}", name):  # it may be the key itself, so it is not shown
        raise ValueError("give the name of the variable that holds the key, such as MY_API_KEY, and not the key")
    return name


KeyVariable = Annotated[str, AfterValidator(_check_variable)]


def _value(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def key_check(variable: str) -> Check:
    key = _value(variable)
    if key and key.isascii() and key.isprintable():
        return Check(name="key", ok=True, detail=f"the server has {variable}")
    what = "holds characters that no key has" if key else "is not set"
    detail = f"{variable} {what} in the server's environment, which is as it was when the server started"
    return Check(name="key", ok=False, detail=detail, remedy=f"export {variable}=YOUR_KEY && sandyard server stop")


def key_in(variable: str) -> str:
    if not (check := key_check(variable)).ok:
        raise refused(check.detail)
    return _value(variable)
