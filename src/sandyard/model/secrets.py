"""Secrets: their names, where they appear in a sandbox, and how they are kept out of output."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sandyard.model.base import Input, Model
from sandyard.model.network import Host
from sandyard.model.units import KIB

MAX_SECRET = 64 * KIB
FOLDER = "/run/secrets"
KEY_FILE = f"{FOLDER}/sandyard-api-key"
API_HOST = "api.sandyard.internal"

_LEAST_MASKED, _LEAST_PART, _MOST_LINES = 8, 4, 64
_OF_THE_CONNECTION = "host", "connection", "content-length", "transfer-encoding", "upgrade"


def check_secret_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]([A-Za-z0-9_]{0,58}[A-Za-z0-9])?", name):
        # It is not quoted, since it may be the value.
        raise ValueError(
            "give a secret's name, as in GITHUB_TOKEN, and never its value; see `sandyard secret set --help`"
        )
    return name


def _check_header(header: str) -> str:
    found = re.fullmatch(r"([A-Za-z0-9-]{1,64}): *([ -~]{0,200})", header.strip())
    if not found or found[2].count("{}") != 1 or found[1].lower() in _OF_THE_CONNECTION:
        raise ValueError("write a header with {} in place of the secret, as in 'Authorization: Bearer {}'")
    return f"{found[1]}: {found[2]}"


SecretName = Annotated[str, AfterValidator(check_secret_name)]
SecretNames = Annotated[
    list[SecretName],
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names, json_schema_input_type=str | list[str]),
    Field(max_length=16),
]


def broker_host(name: str) -> str:
    return f"{name.lower().replace('_', '-')}.secret.internal"


def as_line(value: bytes) -> bytes:
    """For a variable or a header: without what an editor puts around a file's text."""
    if value.startswith((b"\xff\xfe", b"\xfe\xff")):
        value = value.decode("utf-16", errors="replace").encode()
    return value.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")


def _no_path(host: object) -> object:
    if isinstance(host, str) and re.search(r"(?<![:/])/.", host):
        raise ValueError("give the host alone; a secret cannot be kept to one path of it")
    return host


class SecretValue(Input):
    value_base64: str = Field(repr=False, description="At most 64 KiB")
    host: Annotated[Host, BeforeValidator(_no_path)] | None = Field(
        default=None, description="Makes it brokered: it is sent only to this host, over TLS"
    )
    header: Annotated[str, AfterValidator(_check_header)] | None = Field(
        default=None, description="By default `Authorization: Bearer {}`"
    )

    @model_validator(mode="after")
    def _check_header_has_host(self) -> Self:
        if self.header and not self.host:
            raise ValueError("a header is for a brokered secret, so give its host too")
        return self


class SecretInfo(Model):
    name: str
    host: str | None
    header: str | None
    url: str | None = Field(description="What a sandbox calls in place of `host`")
    set_by: str
    set_at: datetime
    replayed: bool = False


def _open_end(data: bytes, needles: list[bytes]) -> int:
    """The length of the longest end of `data` that a needle begins with."""
    view, first = memoryview(data), len(data)
    for needle in needles:
        at = data.find(needle[:1], max(len(data) - len(needle) + 1, 0), first)
        while at >= 0 and not needle.startswith(view[at:]):
            at = data.find(needle[:1], at + 1, first)
        first = first if at < 0 else at
    return len(data) - first


class Mask:
    """Overwrites values in a stream with as many stars. What may begin one is held back until that is clear."""

    def __init__(self, values: Iterable[bytes]) -> None:
        parts = (
            lines if len(lines := value.splitlines()) <= _MOST_LINES else [value] for value in map(as_line, values)
        )
        found = {part.strip() for lines in parts for part in lines}
        self._needles = sorted((part for part in found if len(part) >= _LEAST_MASKED), key=len, reverse=True)
        self.reach = len(self._needles[0]) if self._needles else 0
        self.held = b""
        self._recent = b""

    def feed(self, data: bytes, *, after_gap: bool = False) -> bytes:
        if after_gap:
            cut = _open_end(data[: self.reach][::-1], [needle[::-1] for needle in self._needles])
            data = b"*" * cut + data[cut:] if cut >= _LEAST_PART else data
        whole, given = self._recent + data, len(self._recent) - len(self.held)
        self._recent = whole[max(len(whole) - 2 * self.reach, 0) :]
        for needle in self._needles:
            whole = whole.replace(needle, b"*" * len(needle))
        clear = max(len(whole) - _open_end(whole, self._needles), given)
        self.held = whole[clear:]
        return whole[given:clear]

    def release(self, *, ended: bool) -> bytes:
        """For a reader who cannot wait. Unless the stream has `ended`, the rest of a value may yet follow."""
        held, self.held = self.held, b""
        return held if ended or len(held) < _LEAST_PART else b"*" * len(held)
