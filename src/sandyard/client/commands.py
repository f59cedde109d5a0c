"""Turns the arguments of `exec` and `spawn` into a checked command."""

import base64
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence

from sandyard.client.sending import Data, pieces_of
from sandyard.model.errors import invalid
from sandyard.model.process import MAX_INLINE_STDIN, Command
from sandyard.model.units import DurationLike, SizeLike
from sandyard.model.validation import parse, raw

CommandLike = str | Sequence[str | os.PathLike[str]]


def _text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def build_command(
    command: CommandLike,
    cwd: str | os.PathLike[str] | None,
    env: Mapping[str, str] | None,
    user: str | int | None,
    stdin: Data | None,
    timeout: DurationLike | None,
    max_output: SizeLike | None,
    *,
    open_stdin: bool,
    secrets: str | Sequence[str] | None = None,
    terminal: tuple[int, int] | None = None,
) -> tuple[Command, Data | None]:
    """Also returns the stdin that is too long to travel with the command, and must be written after it."""
    if stdin is not None and not isinstance(stdin, Iterable) and not hasattr(stdin, "read"):
        raise invalid(f"stdin cannot be {stdin!r:.40}; give bytes, text or an open file")
    inline = b""
    if isinstance(stdin, bytes | bytearray | str) and len(stdin) <= MAX_INLINE_STDIN // 4:  # UTF-8 takes up to four
        inline, stdin = b"".join(pieces_of(stdin)), None
    digest = None
    if isinstance(stdin, bytes | bytearray | str):
        digest = hashlib.sha256(raw(stdin) if isinstance(stdin, str) else stdin).hexdigest()
    fields = {
        "command": [_text(word) for word in command] if isinstance(command, list | tuple) else command,
        "cwd": _text(cwd),
        "env": env,
        "secrets": secrets,
        "user": user,
        "timeout": timeout,
        "max_output": max_output,
        "stdin_base64": base64.b64encode(inline).decode(),
        "stdin_sha256": digest,
        "terminal": terminal and {"rows": terminal[0], "cols": terminal[1]},
        "keep_stdin_open": open_stdin or stdin is not None,
    }
    return parse(Command, {name: value for name, value in fields.items() if value is not None}), stdin
