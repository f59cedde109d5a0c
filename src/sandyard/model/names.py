"""The rules for the names of sandboxes and of a tenant's other resources."""

import re
from typing import Annotated

from pydantic import AfterValidator

ID_PREFIX = "sbx-"  # with no underscore, an ID can be part of a host's name


def is_sandbox_id(text: str) -> bool:
    return bool(re.fullmatch(ID_PREFIX + "[0-9a-f]{16}", text))


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name) or is_sandbox_id(name):
        raise ValueError(
            f"{name[:70]!r} cannot be a name; use up to 63 letters, digits, dots, dashes and underscores, "
            "starting with a letter or a digit, and not shaped like a sandbox's ID"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]
