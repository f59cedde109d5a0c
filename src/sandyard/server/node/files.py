"""File calls. Contents pass through as a stream, and are never held whole."""

import base64
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable
from contextlib import aclosing
from dataclasses import dataclass, field

from sandyard.backends.contract import Inspects
from sandyard.model.access import Caller, Permission
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.files import (
    MAX_LISTING,
    FileAttributes,
    FileEntry,
    FileEvent,
    MakeFolder,
    Move,
    PathRequest,
    Remove,
    SetAttribute,
)
from sandyard.model.plane import Context
from sandyard.model.tree import DIGEST_SIZE, Entry, FileEnd, TreeDecoder, TreeEncoder
from sandyard.server.control.admission.identity import denied
from sandyard.server.control.idempotency import RequestContext, result_of
from sandyard.server.control.vault import Vault
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.runners import Runners
from sandyard.server.store.idempotency import IdempotencyRecord


def _context(connection: SandboxConnection, target: PathRequest) -> Context:
    return Context(user=connection.instance.user_for(target.user), cwd=connection.instance.workdir)


def _with_attributes(connection: SandboxConnection) -> Inspects:
    if not connection.inspecting_plane:
        raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", "its backend does not offer extended attributes")
    return connection.inspecting_plane


async def _digest_of(tree: AsyncIterable[bytes]) -> str:
    """Read a tree stream to its end, and return its digest, which is its last bytes."""
    tail = b""
    async for data in tree:
        tail = (tail + data[-DIGEST_SIZE:])[-DIGEST_SIZE:]
    return tail.hex()


@dataclass
class FileUpload:
    """One file's contents as a tree stream. `end` has the file's size and hash once it has been read."""

    contents: AsyncIterable[bytes]
    mode: int | None
    end: FileEnd = field(init=False)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        encoder = TreeEncoder()
        yield encoder.entry(Entry("file", mode=self.mode))
        async for data in self.contents:
            yield encoder.contents(data)
        ending, self.end = encoder.end_file()
        yield ending + encoder.end()


class Files:
    def __init__(self, vault: Vault, runners: Runners) -> None:
        self._vault = vault
        self._runners = runners

    async def upload(
        self,
        context: RequestContext,
        reference: str,
        target: PathRequest,
        tree: AsyncIterable[bytes],
        earlier: IdempotencyRecord | None,
    ) -> str:
        """Store a tree stream, and return its digest as it was computed in the sandbox. A repeat is only compared."""
        if earlier:
            if (digest := result_of(earlier)) != await _digest_of(tree):
                raise context.conflict("an upload of other contents")
            return str(digest)

        async def effect(connection: SandboxConnection) -> str:
            return await connection.plane.put(_context(connection, target), target.path, tree)

        return str(await self._runners.change(context, reference, effect))

    async def _attach_for_contents(self, caller: Caller, reference: str) -> SandboxConnection:
        connection = await self._runners.connect(caller, reference)
        enters = connection.record.request.inherit_auth or self._vault.any_injected(caller.tenant)
        # Any path can be a link to a secret, or to a command's variables.
        if enters and Permission.EXEC not in caller.permissions:
            raise denied("permission", "its files may hold a secret, so reading them needs the permission exec")
        return connection

    async def download(
        self, caller: Caller, reference: str, target: PathRequest, *, file_only: bool
    ) -> AsyncGenerator[bytes]:
        connection = await self._attach_for_contents(caller, reference)
        tree = connection.plane.get(_context(connection, target), target.path, file_only=file_only)
        async with self._runners.using(connection), aclosing(tree):
            async for data in tree:
                yield data

    async def read(self, caller: Caller, reference: str, target: PathRequest) -> AsyncGenerator[bytes]:
        decoder = TreeDecoder()
        async with aclosing(self.download(caller, reference, target, file_only=True)) as tree:
            async for data in tree:
                yield b"".join(item for item in decoder.feed(data) if isinstance(item, bytes))
        decoder.close()

    async def stat(self, caller: Caller, reference: str, target: PathRequest) -> FileEntry:
        connection = await self._runners.connect(caller, reference)
        async with self._runners.using(connection):
            return await connection.plane.stat(_context(connection, target), target.path)

    async def entries(
        self, caller: Caller, reference: str, target: PathRequest, pattern: str | None, limit: int | None
    ) -> list[FileEntry]:
        """List a folder. With no `limit`, an answer that would be incomplete is an error."""
        connection = await self._runners.connect(caller, reference)
        async with self._runners.using(connection):
            entries = await connection.plane.entries(
                _context(connection, target), target.path, pattern, limit or MAX_LISTING + 1
            )
        if len(entries) > MAX_LISTING:
            raise invalid(f"{target.path!r} gives more than {MAX_LISTING:,} entries; set a limit", "too_many_entries")
        return entries

    async def watch(
        self, caller: Caller, reference: str, target: PathRequest, *, recursive: bool
    ) -> AsyncGenerator[FileEvent | None]:
        connection = await self._runners.connect(caller, reference)
        changes = connection.plane.watch(_context(connection, target), target.path, recursive=recursive)
        async with self._runners.using(connection), aclosing(changes):
            async for event in changes:
                yield event

    async def attributes(self, caller: Caller, reference: str, target: PathRequest, depth: int) -> list[FileAttributes]:
        connection = await self._attach_for_contents(caller, reference)
        async with self._runners.using(connection):
            found = await _with_attributes(connection).xattrs(_context(connection, target), target.path, depth)
        return [
            FileAttributes(path=path, attributes={name: base64.b64encode(data).decode() for name, data in each.items()})
            for path, each in found.items()
        ]

    async def change(
        self, context: RequestContext, reference: str, body: SetAttribute | MakeFolder | Move | Remove
    ) -> None:
        def effect(connection: SandboxConnection) -> Awaitable[None]:
            inside = _context(connection, body)
            match body:
                case SetAttribute():
                    value = base64.b64decode(body.value_base64)
                    return _with_attributes(connection).set_xattr(inside, body.path, body.name, value)
                case MakeFolder():
                    return connection.plane.mkdir(inside, body.path, body.mode)
                case Move():
                    return connection.plane.move(inside, body.path, body.destination)
                case Remove():
                    return connection.plane.remove(inside, body.path, recursive=body.recursive)

        await self._runners.change(context, reference, effect)
