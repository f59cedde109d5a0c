"""Turns the arguments of the SDK's calls into validated routes, queries, headers and bodies."""

import base64
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from sandyard.client.endpoint import segment
from sandyard.client.sending import Data, LocalPath, pieces_of
from sandyard.model.errors import invalid
from sandyard.model.files import PathRequest
from sandyard.model.image import registry_of
from sandyard.model.mounts import TOKEN_HEADER, VersionRequest
from sandyard.model.process import MAX_INLINE_STDIN, Command
from sandyard.model.request import RequestOptions, SandboxRequest
from sandyard.model.secrets import MAX_SECRET, check_secret_name
from sandyard.model.validation import parse, raw

RemotePath = str | os.PathLike[str]
CommandLike = str | Sequence[str | os.PathLike[str]]


def given(**fields: object) -> dict[str, Any]:
    """Leave out the fields that are None, so that a model's defaults apply."""
    return {name: value for name, value in fields.items() if value is not None}


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def file_target(path: RemotePath, user: str | int | None) -> dict[str, Any]:
    return dict(parse(PathRequest, {"path": _text(path), "user": user}))


def build_command(
    command: CommandLike, cwd: RemotePath | None, stdin: Data | None, *, open_stdin: bool = False, **options: object
) -> tuple[Command, Data | None]:
    """Return the command, and any stdin that is too long to be sent with it and must be written afterwards."""
    if stdin is not None and not isinstance(stdin, Iterable) and not hasattr(stdin, "read"):
        raise invalid(f"stdin cannot be {stdin!r:.40}; give bytes, text or an open file")
    inline = b""
    if isinstance(stdin, bytes | bytearray | str) and len(stdin) <= MAX_INLINE_STDIN // 4:  # UTF-8 takes up to four
        inline, stdin = b"".join(pieces_of(stdin)), None
    elif isinstance(stdin, bytes | bytearray | str):
        options["stdin_sha256"] = hashlib.sha256(raw(stdin) if isinstance(stdin, str) else stdin).hexdigest()
    fields = given(
        command=[_text(word) for word in command] if isinstance(command, list | tuple) else command,
        cwd=_text(cwd),
        stdin_base64=base64.b64encode(inline).decode(),
        keep_stdin_open=open_stdin or stdin is not None,
        **options,
    )
    return parse(Command, fields), stdin


def body_of(command: Command) -> dict[str, object]:
    """Leave out the defaults, except a stated `max_output`: stating it accepts that output is cut."""
    stated = {"max_output": command.max_output} if "max_output" in command.model_fields_set else {}
    return command.model_dump(exclude_defaults=True) | stated


def _with_real_source(mount: str | Mapping[str, object]) -> str | Mapping[str, object]:
    """Make a mount's source absolute, and resolve its links, since a server follows none."""

    def real(path: str | os.PathLike[str]) -> str:
        return os.path.realpath(os.path.expanduser(path)) if path else ""

    if isinstance(mount, str):
        source, colon, rest = mount.partition(":")
        return real(source) + colon + rest if colon else mount
    if isinstance(mount, Mapping) and isinstance(folder := mount.get("source"), str | os.PathLike):
        return {**mount, "source": real(folder)}
    return mount


def sandbox_request(request: RequestOptions) -> dict[str, Any]:
    """Return the headers, query and body of a create, a fork or a dry run."""
    headers = token_headers(request.pop("dataset_token_env", None))
    query = {"confirm_inherit_auth": request.pop("confirm_inherit_auth", None) or None}
    if mounts := request.get("mounts"):
        request["mounts"] = [*map(_with_real_source, [mounts] if isinstance(mounts, str | Mapping) else mounts)]
    return {"headers": headers, "query": query, "body": parse(SandboxRequest, request).model_dump(exclude_unset=True)}


def token_headers(variables: str | Sequence[str] | None) -> dict[str, str]:
    """Read dataset tokens from the named variables, which keeps them out of command lines and scripts."""
    tokens = []
    for name in [variables] if isinstance(variables, str) else variables or []:
        token = os.environ.get(name, "").strip()
        if not 0 < len(token) <= 1024:
            is_safe_to_show = name.isupper() and len(name) < 64  # otherwise it may be the token itself
            shown = f"the variable {name}" if is_safe_to_show else "that variable"
            advice = "give its name, not its value"
            raise invalid(f"{shown} must hold a dataset's token, of up to 1,024 characters; {advice}")
        tokens.append(quote(os.fsencode(token), safe=""))
    return {TOKEN_HEADER: ",".join(tokens)} if tokens else {}


def selection(
    labels: Mapping[str, str] | None, state: str | Sequence[str] | None, task_id: str | None, owner: str | None
) -> dict[str, object]:
    return {
        "label": [f"{key}={value}" for key, value in (labels or {}).items()],
        "state": [state] if isinstance(state, str) else [*(state or ())],
        "task_id": task_id,
        "owner": owner,
    }


def dataset_route(name: str, version: int | str | None = None) -> tuple[str, int | None]:
    """Return a dataset's route, and the number of `version` or None for the current one."""
    wanted = parse(VersionRequest, {"name": name} | given(version=version))
    if wanted.version in ("none", "pending"):
        raise invalid(f"{wanted.version} is no version here; give a number, or leave it out")
    return f"/datasets/{segment(wanted.name)}", None if isinstance(wanted.version, str) else wanted.version


def login_route(registry: str) -> str:
    try:
        return f"/images/logins/{segment(registry_of(registry))}"
    except ValueError as error:
        raise invalid(str(error)) from None


def secret_route(name: str) -> str:
    try:
        return f"/secrets/{check_secret_name(name)}"
    except ValueError as error:
        raise invalid(str(error)) from None


def read_secret(variable: str, file: LocalPath | None) -> bytes:
    """Read a variable or a file. An error quotes neither name, since the caller may have passed the value itself."""
    if file is None:
        if (value := os.environ.get(variable)) is None:
            raise invalid("no such variable is set here; export it, or give the name of a variable or a file")
        return os.fsencode(value)
    try:
        with open(os.path.expanduser(file), "rb") as source:
            return source.read(MAX_SECRET + 1)
    except OSError as error:
        raise invalid(f"the secret's file cannot be read ({error.strerror})") from None
