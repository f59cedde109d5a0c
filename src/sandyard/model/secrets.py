"""Secrets: their names, where they appear in a sandbox, and how they are kept out of output."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sandyard.model.base import Input, Model, Replayed
from sandyard.model.network import Host
from sandyard.model.text import decode, encoding_of
from sandyard.model.units import KIB

MAX_SECRET = 64 * KIB
FOLDER = "/run/secrets"
KEY_FILE = f"{FOLDER}/sandyard-api-key"
API_HOST = "api.sandyard.internal"

_LONGEST_PUNCTUATION, _LEAST_PART, _MOST_LINES = 7, 4, 64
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
    """Strip the byte order mark and final line break that an editor adds, for use in a variable or a header."""
    errors = "surrogateescape" if encoding_of(value) == "utf-8" else "replace"
    return decode(value, errors).encode(errors="surrogateescape").rstrip(b"\r\n")


def _no_path(host: object) -> object:
    if isinstance(host, str) and re.search(r"(?<![:/])/.", host):
        raise ValueError("give the host alone; a secret cannot be kept to one path of it")
    return host


class SecretValue(Input):
    """The value to store for a secret. With a `host`, the secret is brokered, and never enters a sandbox."""

    value_base64: str = Field(repr=False, description="The value in base64, of at most 64 KiB")
    host: Annotated[Host, BeforeValidator(_no_path)] | None = Field(
        default=None, description="The only host to which the server sends the secret, over TLS"
    )
    header: Annotated[str, AfterValidator(_check_header)] | None = Field(
        default=None, description="The header that carries a brokered secret; by default `Authorization: Bearer {}`"
    )

    @model_validator(mode="after")
    def _check_header_has_host(self) -> Self:
        if self.header and not self.host:
            raise ValueError("a header is for a brokered secret, so give its host too")
        return self


class SecretInfo(Model):
    """A stored secret, without its value."""

    name: str
    host: str | None = Field(description="The only host that receives a brokered secret")
    header: str | None = Field(description="The header that carries a brokered secret")
    url: str | None = Field(description="The URL that a sandbox calls in place of `host`")
    set_by: str
    set_at: datetime
    replayed: Replayed = False


def _partial_match(data: bytes, needles: list[bytes]) -> int:
    """Return the length of the longest suffix of `data` that is a prefix of a needle."""
    view, first = memoryview(data), len(data)
    for needle in needles:
        at = data.find(needle[:1], max(len(data) - len(needle) + 1, 0), first)
        while at >= 0 and not needle.startswith(view[at:]):
            at = data.find(needle[:1], at + 1, first)
        first = first if at < 0 else at
    return len(data) - first


def _lines_to_hide(value: bytes) -> list[bytes]:
    """Return the parts of a value to mask.

    A value of any length is masked. Of several lines, one such as `},` is skipped, since it reveals nothing and occurs
    in much other text.
    """
    lines = [line for line in map(bytes.strip, value.splitlines()) if line]
    if len(lines) > _MOST_LINES:
        return [value.strip()]
    return [each for each in lines if len(each) > _LONGEST_PUNCTUATION or re.search(rb"[\w\x80-\xff]", each)] or lines


class Mask:
    """A filter that overwrites secrets in a stream with stars. It holds back bytes that may be the start of one."""

    def __init__(self, values: Iterable[bytes]) -> None:
        found = {line for value in values for line in _lines_to_hide(as_line(value))}
        self._needles = sorted(found, key=len, reverse=True)
        self.reach = len(self._needles[0]) if self._needles else 0
        self.held = b""
        self._recent = b""

    def feed(self, data: bytes, *, after_gap: bool = False) -> bytes:
        if after_gap:
            cut = _partial_match(data[: self.reach][::-1], [needle[::-1] for needle in self._needles])
            data = b"*" * cut + data[cut:] if cut >= _LEAST_PART else data
        whole, given = self._recent + data, len(self._recent) - len(self.held)
        self._recent = whole[max(len(whole) - 2 * self.reach, 0) :]
        clear = max(len(whole) - _partial_match(whole, self._needles), given)  # a short value may begin a longer one
        for needle in self._needles:
            whole = whole.replace(needle, b"*" * len(needle))
        self.held = whole[clear:]
        return whole[given:clear]

    def release(self, *, ended: bool) -> bytes:
        """Flush the held bytes for a reader who cannot wait.

        Unless the stream has `ended`, the rest of a value may yet follow.
        """
        held, self.held = self.held, b""
        begun = _partial_match(self._recent, self._needles)  # also counts the pieces that were released before
        return held if ended or begun < _LEAST_PART else b"*" * len(held)
