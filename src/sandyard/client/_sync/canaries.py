# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Proves that files and commands work in a sandbox, by using them."""

import posixpath
import secrets
from typing import Protocol

from sandyard.client.diagnosis import RESTART, failed
from sandyard.client.endpoint import derived_id, request_id_or_new
from sandyard.model.capabilities import Check
from sandyard.model.errors import SandyardError
from sandyard.model.files import TEMPORARY_FOLDERS
from sandyard.model.process import ProcessResult
from sandyard.model.sandbox import SandboxInfo

from .files import Files

FILE_PREFIX = ".sandyard-canary-"
_ECHO = ("echo",)


class Usable(Protocol):
    """What a canary uses of a sandbox."""

    latest: SandboxInfo
    files: Files

    def exec(self, command: list[str], *, timeout: int, request_id: str | None) -> ProcessResult: ...


def file_canary(box: Usable, request_id: str | None = None) -> Check:
    request_id = request_id_or_new(request_id)
    name = FILE_PREFIX + secrets.token_hex(4)
    data = secrets.token_bytes(4096)
    folders = ["", *TEMPORARY_FOLDERS] if box.latest.attached else [""]  # its user may not own its working folder
    for number, folder in enumerate(folders, 1):
        path = posixpath.join(folder, name)
        try:
            box.files.write(path, data, request_id=derived_id(request_id, f"write-{number}"))
            break
        except OSError:
            if number == len(folders):
                raise
    try:
        same = box.files.read(path) == data
    finally:
        box.files.remove(path, request_id=derived_id(request_id, "remove"))
    detail = "a file was written, and read back " + ("unchanged" if same else "changed")
    return Check(name="file canary", ok=same, detail=detail, remedy=None if same else RESTART)


def command_canary(
    box: Usable,
    request_id: str | None = None,
    name: str = "command canary",
    command: tuple[str, ...] = _ECHO,
    remedy: str = RESTART,
) -> Check:
    token = secrets.token_hex(8)
    result = box.exec([*command, token], timeout=60, request_id=request_id)
    if result.ok and result.stdout.strip() == token:
        return Check(name=name, ok=True, detail=f"{command[0]} ran, and its output came back")
    if command == _ECHO and box.latest.image and result.exit_code == 127 and "echo" in result.stderr:
        return Check(name=name, ok=True, detail="its image has no echo; a process started, and its error came back")
    detail = f"{command[0]} did not run as it should: {result.stderr.strip()[-300:] or result.message or result.stdout}"
    return Check(name=name, ok=False, detail=detail, remedy=remedy)


def both_canaries(box: Usable) -> list[Check]:
    """Run the file canary and the command canary. An error counts as a failed check."""
    checks = []
    for name, canary in (("file canary", file_canary), ("command canary", command_canary)):
        try:
            checks.append(canary(box))
        except SandyardError as error:
            checks.append(failed(name, error))
    return checks


def python_canary(box: Usable) -> Check:
    python = "python3", "-c", "import pip, sys; print(sys.argv[1])"
    try:
        check = command_canary(box, None, "python", python, f"python3 -m ensurepip; {RESTART}")
    except SandyardError as error:
        check = failed("python", error)
    return check.model_copy(update={"required": False})
