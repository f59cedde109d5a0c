"""A build's Dockerfile and context, from a local folder."""

import os
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from sandyard.client.sending import LocalPath, SendingTree, local_errors
from sandyard.model.catalog import MAX_DOCKERFILE
from sandyard.model.errors import invalid


def _text(path: Path) -> str:
    with local_errors(path), path.open("rb") as file:
        data = file.read(MAX_DOCKERFILE + 1)
    try:
        if len(data) > MAX_DOCKERFILE:
            raise invalid(f"{path} is larger than the limit of 256 KiB")
        return data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError:
        raise invalid(f"{path} is not UTF-8; save it as that") from None


def _expression(pattern: str) -> re.Pattern[str]:
    """It also matches all that is below what it names."""
    pattern = posixpath.normpath("/" + pattern.strip().lstrip("/"))[1:]
    made = ""
    for found in re.finditer(r"\*\*/?|\[[^]]+]|\\.|.", pattern):
        token, is_suffix = found[0], not found.start() and not re.search(r"[*?[/]", pattern[2:])
        if token.startswith("**"):
            made += ".*" if is_suffix or found.end() == len(pattern) else "(.*/)?"
        else:
            made += token if token[0] == "[" != token else {"*": "[^/]*", "?": "[^/]"}.get(token, re.escape(token[-1]))
    try:
        return re.compile(f"{made}(/.*)?", re.DOTALL)
    except re.error as error:
        raise invalid(f".dockerignore: {pattern[:80]!r} is no pattern ({error})") from None


def _ignoring(folder: Path, text: str) -> Callable[[str], bool]:
    """Unlike in .gitignore, a pattern starts at the top, and `!` reaches into a folder that is left out."""
    lines = [line.strip() for line in text.splitlines() if line.strip() and not line.startswith("#")]
    rules = [(_expression(line.removeprefix("!")).fullmatch, not line.startswith("!")) for line in reversed(lines)]

    def is_ignored(relative: str) -> bool:
        if not next((ignores for matches, ignores in rules if matches(relative.rstrip("/"))), False):
            return False
        if (
            not relative.endswith("/")
            or all(ignores for _, ignores in rules)
            or not os.access(folder / relative, os.R_OK)
        ):
            return True
        with os.scandir(folder / relative) as entries:
            return all(is_ignored(relative + each.name + "/" * each.is_dir(follow_symlinks=False)) for each in entries)

    return is_ignored


def open_context(context: LocalPath, file: LocalPath | None) -> tuple[str, SendingTree]:
    """The Dockerfile's text, and what is to be sent."""
    folder = Path(context).expanduser()
    if not folder.is_dir():
        raise invalid(f"the context {os.fspath(context)!r} is not a folder; name a Dockerfile with --file")
    usual = [folder / name for name in ("Dockerfile", "dockerfile", "Containerfile")]
    dockerfile = Path(file).expanduser() if file else next(filter(Path.exists, usual), usual[0])
    ignore = next(filter(Path.exists, [Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore"]), None)
    text, sending = _text(dockerfile), SendingTree(folder, None, None)
    if ignore:
        sending.excluded = _ignoring(folder, _text(ignore))
    sending.measure()
    return text, sending
