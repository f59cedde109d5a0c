"""Tries a file and a command in an attached sandbox before it is ready, since nothing else is known of it."""

import posixpath
import secrets

from sandyard.backends.contract import Driver
from sandyard.model.errors import SandyardError
from sandyard.model.files import TEMPORARY_FOLDERS
from sandyard.model.plane import Context
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hooks.base import Hook, SetupError
from sandyard.server.node.unrecorded import RUN_ERRORS, read_file, run_unrecorded, write_private_file

_NOT_FOUND = 127


async def _write_somewhere(connection: SandboxConnection, data: bytes) -> str:
    """Write a file and return its path. A container's user often may not write in its working folder."""
    name, refusals = f".sandyard-canary-{secrets.token_hex(4)}", []
    for folder in (connection.instance.workdir, *TEMPORARY_FOLDERS):
        try:
            await connection.plane.stat(Context(connection.instance.user, "/"), folder)  # a write would make it
            await write_private_file(connection, path := posixpath.join(folder, name), data)
        except SandyardError as error:
            refusals.append(error)
        else:
            return path
    raise refusals[0]


async def _try_file(connection: SandboxConnection) -> None:
    data = secrets.token_bytes(4096)
    try:
        path = await _write_somewhere(connection, data)
        try:
            found = await read_file(connection, "/", path, 2 * len(data))
        finally:
            await connection.plane.remove(Context(connection.instance.user, "/"), path, recursive=False)
    except SandyardError as error:
        raise SetupError(f"its file canary failed: {error.message}") from None
    if found != data:
        raise SetupError(f"its file canary failed: {path} came back changed")


async def _try_command(connection: SandboxConnection) -> None:
    token = secrets.token_hex(8)
    try:
        exit_code, stdout = await run_unrecorded(connection, ["echo", token])
    except RUN_ERRORS as error:
        raise SetupError(f"its command canary failed: {str(error) or 'echo did not end'}") from None
    # An image may have no echo. That exit code still shows that a process started, and that its result came back.
    if exit_code != _NOT_FOUND and (exit_code, stdout.strip()) != (0, token.encode()):
        raise SetupError(f"its command canary failed: echo exited with {exit_code}, and printed {stdout[:80]!r}")


class CanariesHook(Hook):
    async def before_ready(self, connection: SandboxConnection, driver: Driver) -> None:
        if connection.record.grant.supplies.attached:
            await _try_file(connection)
            await _try_command(connection)
