"""File calls. Contents pass through as a stream, and are never held whole."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import aclosing

from sandyard.admission.identity import denied
from sandyard.execution.changes import Changes
from sandyard.execution.finding import Finder
from sandyard.execution.vault import Vault
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.requests import Change
from sandyard.lifecycle.service import Lifecycle
from sandyard.model.access import Caller, Permission
from sandyard.model.errors import invalid
from sandyard.model.files import (
    MAX_LISTING,
    Changed,
    FileEntry,
    FileEvent,
    MakeFolder,
    Move,
    PathRequest,
    Remove,
    Stored,
    Written,
)
from sandyard.model.plane import Context
from sandyard.model.tree import DIGEST_SIZE, Entry, FileEnd, TreeDecoder, TreeEncoder


def _context(live: Live, target: PathRequest) -> Context:
    return Context(user=live.instance.user_for(target.user), cwd=live.instance.workdir)


class Files:
    def __init__(self, lifecycle: Lifecycle, changes: Changes, vault: Vault) -> None:
        self.finder = Finder()
        self._vault = vault
        self._lifecycle = lifecycle
        self._changes = changes

    async def upload(self, change: Change, reference: str, target: PathRequest, tree: AsyncIterable[bytes]) -> Stored:
        trailer = b""

        async def noting_digest() -> AsyncIterator[bytes]:
            nonlocal trailer
            async for data in tree:
                trailer = (trailer + data[-DIGEST_SIZE:])[-DIGEST_SIZE:]
                yield data

        async def effect(live: Live) -> str:
            return await live.plane.put(_context(live, target), target.path, noting_digest())

        digest, replayed = await self._changes.apply(change, reference, "upload", target, effect)
        if replayed:  # the body is known only once it has been read
            async for _ in noting_digest():
                pass
            if trailer.hex() != digest:
                raise change.intent("upload").conflict("an upload of other contents")
        return Stored(request_id=change.request_id, replayed=replayed, digest=str(digest))

    async def write(
        self, change: Change, reference: str, target: PathRequest, mode: int | None, contents: AsyncIterable[bytes]
    ) -> Written:
        written: list[FileEnd] = []

        async def tree() -> AsyncIterator[bytes]:
            encoder = TreeEncoder()
            yield encoder.entry(Entry("file", mode=mode))
            async for data in contents:
                yield encoder.contents(data)
            ending, file = encoder.end_file()
            written.append(file)
            yield ending + encoder.end()

        stored = await self.upload(change, reference, target, tree())
        return Written(request_id=change.request_id, replayed=stored.replayed, path=target.path, **vars(written[0]))

    async def download(
        self, caller: Caller, reference: str, target: PathRequest, *, file_only: bool
    ) -> AsyncGenerator[bytes]:
        live = await self._lifecycle.attach(caller, reference)
        enters = live.record.request.inherit_auth or self._vault.any_entered(caller.tenant)
        # Any path can be a link to a secret, or to a command's variables.
        if enters and Permission.EXEC not in caller.permissions:
            raise denied("permission", "its files may hold a secret, so reading them needs the permission exec")
        tree = live.plane.get(_context(live, target), target.path, file_only=file_only)
        async with self._lifecycle.using(live), aclosing(tree):
            async for data in tree:
                yield data

    async def read(self, caller: Caller, reference: str, target: PathRequest) -> AsyncGenerator[bytes]:
        decoder = TreeDecoder()
        async with aclosing(self.download(caller, reference, target, file_only=True)) as tree:
            async for data in tree:
                yield b"".join(item for item in decoder.feed(data) if isinstance(item, bytes))
        decoder.close()

    async def stat(self, caller: Caller, reference: str, target: PathRequest) -> FileEntry:
        live = await self._lifecycle.attach(caller, reference)
        async with self._lifecycle.using(live):
            return await live.plane.stat(_context(live, target), target.path)

    async def entries(
        self, caller: Caller, reference: str, target: PathRequest, pattern: str | None, limit: int | None
    ) -> list[FileEntry]:
        """With no `limit`, an answer that would be incomplete is an error."""
        live = await self._lifecycle.attach(caller, reference)
        async with self._lifecycle.using(live):
            context, most = _context(live, target), limit or MAX_LISTING + 1
            entries = await self.finder.find(live, context, target.path, pattern, most) if pattern else None
            if entries is None:
                entries = await live.plane.entries(context, target.path, pattern, most)
        if len(entries) > MAX_LISTING:
            raise invalid(f"{target.path!r} gives more than {MAX_LISTING:,} entries; set a limit", "too_many_entries")
        return entries

    async def watch(
        self, caller: Caller, reference: str, target: PathRequest, *, recursive: bool
    ) -> AsyncGenerator[FileEvent | None]:
        live = await self._lifecycle.attach(caller, reference)
        changes = live.plane.watch(_context(live, target), target.path, recursive=recursive)
        async with self._lifecycle.using(live), aclosing(changes):
            async for event in changes:
                yield event

    async def _change(
        self, change: Change, reference: str, kind: str, body: PathRequest, effect: Callable[[Live], Awaitable[None]]
    ) -> Changed:
        _, replayed = await self._changes.apply(change, reference, kind, body, effect)
        return Changed(request_id=change.request_id, replayed=replayed)

    async def mkdir(self, change: Change, reference: str, body: MakeFolder) -> Changed:
        async def effect(live: Live) -> None:
            await live.plane.mkdir(_context(live, body), body.path, body.mode)

        return await self._change(change, reference, "mkdir", body, effect)

    async def move(self, change: Change, reference: str, body: Move) -> Changed:
        async def effect(live: Live) -> None:
            await live.plane.move(_context(live, body), body.path, body.destination)

        return await self._change(change, reference, "move", body, effect)

    async def remove(self, change: Change, reference: str, body: Remove) -> Changed:
        async def effect(live: Live) -> None:
            await live.plane.remove(_context(live, body), body.path, recursive=body.recursive)

        return await self._change(change, reference, "remove", body, effect)
