"""A provider's key. The config names the variable that holds it, so no file, record or answer ever does."""

import os
import re
from typing import Annotated

from pydantic import AfterValidator

from sandyard.backends.contract import BackendError
from sandyard.model.capabilities import Check
from sandyard.model.sandbox import FailureCategory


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
    return Check(
        name="key",
        ok=False,
        detail=f"{variable} {what} in the server's environment, which is as it was when the server started",
        remedy=f"export {variable}=YOUR_KEY && sandyard server stop",
    )


def key_in(variable: str) -> str:
    if not (check := key_check(variable)).ok:
        raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, check.detail, effect="none")
    return _value(variable)
