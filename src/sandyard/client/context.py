"""Reads a build's Dockerfile and context from a local folder."""

import os
from collections.abc import Callable
from pathlib import Path

from sandyard.client import patterns
from sandyard.client.sending import DetailedUpload, LocalPath, TreeUpload, local_errors
from sandyard.model.catalog import MAX_DOCKERFILE
from sandyard.model.errors import invalid
from sandyard.model.text import decode
from sandyard.model.tree import MAX_DEPTH


def _text(path: Path) -> str:
    with local_errors(path), path.open("rb") as file:
        data = file.read(MAX_DOCKERFILE + 1)
    try:
        if len(data) > MAX_DOCKERFILE:
            raise invalid(f"{path} is larger than the limit of 256 KiB")
        text = decode(data)
    except UnicodeDecodeError:
        raise invalid(f"{path} is not UTF-8; save it as that") from None
    if "\0" in text:
        raise invalid(f"{path} holds a NUL byte, as UTF-16 with no byte order mark does; save it as UTF-8")
    return text if "\n" in text else text.replace("\r", "\n")


def _ignoring(folder: Path, text: str) -> Callable[[str], bool]:
    """Return a test for paths that a .dockerignore excludes.

    Unlike in .gitignore, a pattern starts at the top, and `!` reaches into an excluded folder.
    """
    try:
        rules = patterns.docker_rules(text)
    except ValueError as error:
        raise invalid(f".dockerignore: {error}") from None
    has_exceptions = not all(rule.excludes for rule in rules)

    def is_ignored(relative: str) -> bool:
        if not patterns.is_excluded(rules, relative.rstrip("/")):
            return False
        can_look_in = relative.endswith("/") and relative.count("/") <= MAX_DEPTH
        if not (has_exceptions and can_look_in and os.access(folder / relative, os.R_OK)):
            return True
        with os.scandir(folder / relative) as entries:
            names = (f"{each.name}/" if each.is_dir(follow_symlinks=False) else each.name for each in entries)
            return all(is_ignored(relative + name) for name in names)

    return is_ignored


def open_context(context: LocalPath, file: LocalPath | None) -> tuple[str, TreeUpload]:
    """Return the Dockerfile's text, and the upload of the context."""
    folder = Path(context).expanduser()
    if not folder.is_dir():
        raise invalid(f"the context {os.fspath(context)!r} is not a folder; name a Dockerfile with --file")
    usual = [folder / name for name in ("Dockerfile", "dockerfile", "Containerfile")]
    dockerfile = Path(file).expanduser() if file else next(filter(Path.exists, usual), usual[0])
    ignore = next(filter(Path.exists, [Path(f"{dockerfile}.dockerignore"), folder / ".dockerignore"]), None)
    text = _text(dockerfile)
    sending = DetailedUpload(folder, None, None)
    if ignore:
        sending.excluded = _ignoring(folder, _text(ignore))
    sending.measure()
    return text, sending
