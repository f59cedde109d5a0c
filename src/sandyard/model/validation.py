"""Checked field types, and one clear line for whatever fails them."""

import re
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from sandyard.model.errors import invalid
from sandyard.model.sizes import Limit
from sandyard.model.units import parse_size, positive_duration

MAX_PATH_BYTES = 4095
MAX_ARGUMENT_BYTES = 128 * 1024 - 1  # Linux's own limit on one argument or variable
MAX_ENV_BYTES = 256 * 1024
MAX_VARIABLES = 4096
MAX_LABELS = 64

_HARMLESS = dict.fromkeys(map(ord, "\xa0\u202f\u3000\u200c\u200d"))  # other spaces, and joiners as in emoji

_M = TypeVar("_M", bound=BaseModel)
_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@+=-]{0,127}")


def raw(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def unraw(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def check_c_string(text: str, most: int, what: str) -> str:
    try:
        size = len(raw(text))
    except UnicodeEncodeError:
        raise ValueError(f"{what} is not valid Unicode") from None
    if "\0" in text:
        raise ValueError(f"{what} cannot hold a NUL byte")
    if size > most:
        raise ValueError(f"{what} is {size:,} bytes long; the limit is {most:,}")
    return text


def check_path(path: str) -> str:
    if not path:
        raise ValueError("the path is empty; use '.' for the working folder")
    return check_c_string(path, MAX_PATH_BYTES, "the path")


def _check_env(env: dict[str, str]) -> dict[str, str]:
    for name, value in env.items():
        if not name or "=" in name or not name.isprintable():
            raise ValueError(f"{name[:80]!r} cannot be the name of a variable")
        check_c_string(f"{name}={value}", MAX_ARGUMENT_BYTES, f"the variable {name[:80]}")
    if (size := sum(len(raw(name + value)) + 2 for name, value in env.items())) > MAX_ENV_BYTES:
        raise ValueError(f"the variables take {size:,} bytes; the limit is {MAX_ENV_BYTES:,}")
    return env


def _check_label(text: str) -> str:
    if len(text) > 255 or not (text.isprintable() or text.translate(_HARMLESS).isprintable()):
        raise ValueError(f"{text[:40]!r} must be one line of at most 255 printable characters")
    return text


def _check_user(user: str) -> str:
    if not re.fullmatch(r"[^\s:]{1,64}(:[^\s:]{1,64})?", user) or not user.isprintable():
        raise ValueError(f"{user[:80]!r} is not a user; write a name or a number, or USER:GROUP")
    return user


def _moment(value: object) -> datetime:
    try:
        given = datetime.fromisoformat(str(value))
        return given.astimezone(UTC) if given.tzinfo else given.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise ValueError(f"{value!r:.60} is not a date; write 2027-01-31 or 2027-01-31T18:00+01:00") from None


def check_request_id(request_id: str) -> str:
    if not _REQUEST_ID.fullmatch(request_id):
        raise invalid(
            f"{request_id[:140]!r} cannot be a request ID; use up to 128 letters, digits and . _ : @ + = -, "
            "starting with a letter or a digit",
            "request_id",
        )
    return request_id


def normalize_arch(name: str) -> str:
    name = name.lower().removeprefix("linux/").removesuffix("/v8")
    return {"amd64": "x86_64", "x64": "x86_64", "arm64": "aarch64"}.get(name, name)


def go_arch(arch: str) -> str:
    """Return an architecture's name as images and Kubernetes spell it."""
    return {"x86_64": "amd64", "aarch64": "arm64"}.get(arch, arch)


SandboxPath = Annotated[str, AfterValidator(check_path)]
Environment = Annotated[dict[str, str], AfterValidator(_check_env), Limit(MAX_VARIABLES, things="variables")]
Label = Annotated[str, AfterValidator(_check_label)]
Labels = Annotated[dict[Label, Label], Limit(MAX_LABELS, things="labels"), Field(max_length=MAX_LABELS)]
Moment = Annotated[datetime, BeforeValidator(_moment)]  # in UTC unless it says otherwise
Arch = Annotated[Label, AfterValidator(normalize_arch)]
User = Annotated[
    str, BeforeValidator(lambda user: str(user) if type(user) is int else user), AfterValidator(_check_user)
]


_EXPECTED = {
    **dict.fromkeys(("model_type", "dict_type", "model_attributes_type"), "should be keys with values"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "should be true or false"),
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "should be a whole number"),
    **dict.fromkeys(("float_type", "float_parsing"), "should be a number, such as 2 or 0.5"),
    "list_type": "should be a list, such as [a, b]",
    "string_type": "should be text",
}


def describe_problem(problem: Mapping[str, Any], location: Sequence[object] | None = None) -> str:
    """Turn one of pydantic's errors into a line for a person."""
    place = ".".join(part[:80] for part in (problem["loc"] if location is None else location) if type(part) is str)
    message = str(problem["msg"]).removeprefix("Value error, ")
    if problem["type"] == "missing":
        message = "this is required"
    elif problem["type"] not in ("value_error", "wrong_key", "json_invalid"):
        message = _EXPECTED.get(problem["type"], message.removeprefix("Input "))
        message = f"{message[:1].lower()}{message[1:]}, not {problem['input']!r:.60}"
    return f"{place}: {message}" if place else message


def size_of(value: object, name: str) -> int:
    try:
        return parse_size(value)
    except ValueError as error:
        raise invalid(f"{name}: {error}") from None


def duration_of(value: object, name: str) -> float:
    try:
        return positive_duration(value)
    except ValueError as error:
        raise invalid(f"{name}: {error}") from None


def parse(model: type[_M], data: object) -> _M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise invalid(describe_problem(error.errors()[0])) from None
