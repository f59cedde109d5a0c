"""Types that describe an HTTP request and its failures, whichever client sends it."""

import json
from typing import Any, NamedTuple

Json = dict[str, Any]


def encode_json(value: object) -> str:
    """Return what `model.base.to_json` does, without importing pydantic."""
    return json.dumps(value, default=lambda model: model.model_dump(mode="json"), separators=(",", ":"))


class RequestHead(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    write_timeout: float
    read_timeout: float | None


class BrokenStreamError(Exception):
    """The request may have arrived, but its response did not, or not all of it."""

    def __init__(self, cause: object, *, permanent: bool = False) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.permanent = permanent  # it timed out, or would fail the same way again


class NoConnectionError(BrokenStreamError):
    """Nothing was sent."""
