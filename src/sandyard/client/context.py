"""Reads a build's Dockerfile and context from a local folder."""

import base64
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from sandyard.client.arguments import given, read_secret
from sandyard.client.sending import DetailedUpload, LocalPath, TreeUpload, local_errors
from sandyard.model import patterns
from sandyard.model.catalog import MAX_DOCKERFILE, BuildOptions, BuildRequest
from sandyard.model.errors import invalid
from sandyard.model.text import decode
from sandyard.model.tree import MAX_DEPTH
from sandyard.model.validation import parse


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


def _encoded(secrets: object) -> dict[str, str]:
    problem = "secrets: give a dict from each ID to its value, or to the Path of a file that holds it"
    if not isinstance(secrets, Mapping):
        raise invalid(problem)
    encoded = {}
    for name, stated in secrets.items():
        if not isinstance(stated, str | bytes | os.PathLike):
            raise invalid(problem)
        value = read_secret("", stated) if isinstance(stated, os.PathLike) else os.fsencode(stated)
        encoded[name] = base64.b64encode(value).decode()
    return encoded


def open_build(
    context: LocalPath, file: LocalPath | None, name: str, options: BuildOptions
) -> tuple[BuildRequest, TreeUpload]:
    """Return a build's request, and the upload of its context."""
    text, files = open_context(context, file)
    stated = given(**options) | {"name": name, "dockerfile": text, "secrets": _encoded(options.get("secrets") or {})}
    return parse(BuildRequest, stated), files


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
