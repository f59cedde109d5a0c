"""Small calls that the server makes in a sandbox for itself, and that are on no record."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

from sandyard.model.errors import SandyardError
from sandyard.model.plane import Context, Launch, ProcessLostError, UnknownProcessError
from sandyard.model.process import Chunk
from sandyard.model.tree import Entry, TreeDecoder, TreeEncoder
from sandyard.server.control.idempotency import new_id
from sandyard.server.node.connection import SandboxConnection

RUN_ERRORS = SandyardError, ProcessLostError, UnknownProcessError, TimeoutError
_COMMAND_TIMEOUT = 10


async def read_file(connection: SandboxConnection, folder: str, path: str, limit: int) -> bytes:
    """Return the contents of a small file, or raise `ValueError` if it has more than `limit` bytes."""
    decoder, contents = TreeDecoder(), b""
    async with aclosing(connection.plane.get(Context(connection.instance.user, folder), path, file_only=True)) as tree:
        async for piece in tree:
            contents += b"".join(item for item in decoder.feed(piece) if isinstance(item, bytes))
            if len(contents) > limit:
                raise ValueError
    return contents


async def write_private_file(connection: SandboxConnection, path: str, data: bytes) -> None:
    """Write a file that only the sandbox's default user can read."""

    async def tree() -> AsyncIterator[bytes]:
        encoder = TreeEncoder()
        yield encoder.entry(Entry("file", mode=0o400)) + encoder.contents(data) + encoder.end_file()[0] + encoder.end()

    await connection.plane.put(Context(connection.instance.user, "/"), path, tree())


async def run_unrecorded(connection: SandboxConnection, command: list[str]) -> tuple[int | None, bytes]:
    """Run a short command that is on no record, and return its exit code and stdout. Raises `RUN_ERRORS`."""
    instance, process_id = connection.instance, new_id("proc_")
    launch = Launch(command, Context(instance.user, "/"), instance.env, _COMMAND_TIMEOUT, 4096, b"", False)
    async with asyncio.timeout(2 * _COMMAND_TIMEOUT):
        states = [state async for state in connection.plane.follow(process_id, launch)]
        items = [item async for item in connection.plane.output(process_id, 0, follow=False)]
    stdout = b"".join(item.data for item in items if isinstance(item, Chunk) and item.stream == "stdout")
    return states[-1].exit_code, stdout
