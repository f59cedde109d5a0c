"""Proves that files and commands work in a sandbox, by using them."""

import secrets
from typing import TYPE_CHECKING

from sandyard.client.endpoint import derived_id, request_id_or_new
from sandyard.model.capabilities import Check
from sandyard.model.errors import SandyardError

if TYPE_CHECKING:
    from .sandbox import AsyncSandbox

RESTART = "sandyard server stop && sandyard doctor"
FILE_PREFIX = ".sandyard-canary-"
_ECHO = ("echo",)


def failed(name: str, error: SandyardError, remedy: str = RESTART) -> Check:
    return Check(name=name, ok=False, detail=error.message, remedy=error.hint.command if error.hint else remedy)


async def file_canary(box: "AsyncSandbox", request_id: str | None = None) -> Check:
    request_id, path, data = (
        request_id_or_new(request_id),
        FILE_PREFIX + secrets.token_hex(4),
        secrets.token_bytes(4096),
    )
    await box.files.write(path, data, request_id=derived_id(request_id, "write"))
    try:
        same = await box.files.read(path) == data
    finally:
        await box.files.remove(path, request_id=derived_id(request_id, "remove"))
    detail = "a file was written, and read back " + ("unchanged" if same else "changed")
    return Check(name="file canary", ok=same, detail=detail, remedy=None if same else RESTART)


async def command_canary(
    box: "AsyncSandbox",
    request_id: str | None = None,
    name: str = "command canary",
    command: tuple[str, ...] = _ECHO,
    remedy: str = RESTART,
) -> Check:
    token = secrets.token_hex(8)
    result = await box.exec([*command, token], timeout=60, request_id=request_id)
    if result.ok and result.stdout.strip() == token:
        return Check(name=name, ok=True, detail=f"{command[0]} ran, and its output came back")
    if command == _ECHO and box.latest.image and result.exit_code == 127 and "echo" in result.stderr:
        return Check(name=name, ok=True, detail="its image has no echo; a process started, and its error came back")
    detail = f"{command[0]} did not run as it should: {result.stderr.strip()[-300:] or result.message or result.stdout}"
    return Check(name=name, ok=False, detail=detail, remedy=remedy)


async def both_canaries(box: "AsyncSandbox") -> list[Check]:
    """Here an error is a failed check too."""
    checks = []
    for name, canary in (("file canary", file_canary), ("command canary", command_canary)):
        try:
            checks.append(await canary(box))
        except SandyardError as error:
            checks.append(failed(name, error))
    return checks
