# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Proves that files and commands work in a sandbox, by using them."""

import secrets
from typing import TYPE_CHECKING

from sandyard.model.capabilities import Check
from sandyard.model.errors import SandyardError

if TYPE_CHECKING:
    from .sandbox import Sandbox

RESTART = "sandyard server stop && sandyard doctor"


def failed(name: str, error: SandyardError, remedy: str = RESTART) -> Check:
    return Check(name=name, ok=False, detail=error.message, remedy=error.hint.command if error.hint else remedy)


def file_canary(box: "Sandbox") -> Check:
    name, path, data = "file canary", f".sandyard-canary-{secrets.token_hex(4)}", secrets.token_bytes(4096)
    try:
        box.files.write(path, data)
        try:
            same = box.files.read(path) == data
        finally:
            box.files.remove(path)
    except SandyardError as error:
        return failed(name, error)
    detail = "a file was written, and read back " + ("unchanged" if same else "changed")
    return Check(name=name, ok=same, detail=detail, remedy=None if same else RESTART)


def command_canary(
    box: "Sandbox", name: str = "command canary", command: tuple[str, ...] = ("echo",), remedy: str = RESTART
) -> Check:
    token = secrets.token_hex(8)
    try:
        result = box.exec([*command, token], timeout=60)
    except SandyardError as error:
        return failed(name, error, remedy)
    if result.ok and result.stdout.strip() == token:
        return Check(name=name, ok=True, detail=f"{command[0]} ran, and its output came back")
    detail = f"{command[0]} did not run as it should: {result.stderr.strip()[-300:] or result.message or result.stdout}"
    return Check(name=name, ok=False, detail=detail, remedy=remedy)
