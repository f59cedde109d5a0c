"""The names of sandboxes and of what a tenant keeps."""

import re
from typing import Annotated

from pydantic import AfterValidator

ID_PREFIX = "sbx_"


def check_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}", name) or name.startswith(ID_PREFIX):
        raise ValueError(
            f"{name[:70]!r} cannot be a name; use up to 63 letters, digits, dots, dashes and underscores, "
            f"starting with a letter or a digit but not with {ID_PREFIX}"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]
