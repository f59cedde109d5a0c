"""Turns tree streams and other changes into batches of plain file calls, in constant memory."""

import asyncio
import posixpath
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, Iterator
from contextlib import suppress

from sandyard.backends.hosted.remote import Node, Piece, Remote, Step, in_sandbox
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.files import MAX_LISTING
from sandyard.model.plane import PlaneLostError
from sandyard.model.tree import DIGEST_SIZE, MAX_DEPTH, Entry, FileEnd, TreeDecoder, TreeEncoder
from sandyard.model.validation import raw, unraw

_BATCH_BYTES = 2 << 20
_BATCH_ITEMS = 200
_MAX_LINKS = 40
_SLACK = 4096  # a file may have grown, and those in /proc say that they are empty
_CLEANUP_TIMEOUT = 10


class _Changes:
    """Applies the steps of one call, and knows whether a failure leaves a trace."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._waiting: list[Step] = []
        self._size = 0
        self._changed = False
        self.made: set[str] = set()  # the folders that were created

    async def add(self, step: Step) -> None:
        if len(self._waiting) >= _BATCH_ITEMS or self._size + len(step.data) > _BATCH_BYTES:
            await self.flush()
        self._waiting.append(step)
        self._size += len(step.data)

    async def flush(self) -> None:
        steps, self._waiting, self._size = self._waiting, [], 0
        if not steps:
            return
        changed, errno = await self._remote.apply(steps)
        done = [step for step, did in zip(steps, changed, strict=False) if did and step.action != "append"]
        self._changed |= bool(done)
        self.made |= {step.path for step in done if step.action == "folder"}
        if errno:
            step = steps[len(changed) - 1]
            if errno == "EEXIST" and step.action == "folder" and step.other:
                errno = "ENOTDIR"
            raise in_sandbox(errno, step.other if step.action == "move" else step.path)

    def explain(self, error: SandyardError) -> SandyardError:
        if self._changed:
            error.code, error.effect, error.retryable = ErrorCode.PARTIAL_FAILURE, "applied", False
            error.message += "; what was changed before that stays changed"
        return error


def needed_folder(path: str, mode: int = 0o755) -> Step:
    """Return the step for a parent folder, so that a file in its place gives ENOTDIR."""
    return Step("folder", path, other=path, mode=mode)


async def change(remote: Remote, *steps: Step) -> None:
    changes = _Changes(remote)
    try:
        for step in steps:
            await changes.add(step)
        await changes.flush()
    except SandyardError as error:
        raise changes.explain(error) from None


def in_order(nodes: list[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: raw(node.below).split(b"/"))


async def _written_through(remote: Remote, path: str) -> str:
    """Follow links as open() would, and return the path that a write reaches."""
    for _ in range(_MAX_LINKS):
        if posixpath.basename(path) in ("", ".", ".."):
            raise in_sandbox("EISDIR", path)
        try:
            node = (await remote.walk(path, 0, None, 0, follow=False))[0]
        except FileNotFoundError:
            return path
        if node.kind == "file":
            return path
        if node.kind != "symlink":
            raise in_sandbox("EISDIR" if node.kind == "directory" else "ENXIO", path)
        path = posixpath.join(posixpath.dirname(path), node.target)
    raise in_sandbox("ELOOP", path)


class _Upload:
    def __init__(self, remote: Remote, root: str) -> None:
        self.changes = _Changes(remote)
        self._remote = remote
        self._root = self._path = root
        self._name = f".sandyard-{secrets.token_hex(8)}.tmp"
        self._entry = Entry("other")
        self._parents: list[str] = []
        self._stamps: list[Step] = []
        self._data = bytearray()
        self._last: Step | None = None
        self._temporaries: dict[str, None] = {}  # the latest ones

    async def begin(self, entry: Entry) -> None:
        self._entry = entry
        del self._parents[entry.depth :]
        if entry.depth:
            self._path = posixpath.join(self._parents[-1], unraw(entry.name))
        elif entry.kind == "file":
            self._path = await _written_through(self._remote, self._root)
            await self.changes.add(needed_folder(posixpath.dirname(self._path)))
        if entry.kind == "directory":
            self._parents.append(self._path)
            mode = 0o755 if entry.mode is None else entry.mode
            self._stamps.append(Step("stamp", self._path, mode=mode, mtime_ns=entry.mtime_ns))
            await self.changes.add(needed_folder(self._path, mode | 0o700))
        elif entry.kind == "symlink":
            await self.changes.add(Step("link", self._path, unraw(entry.target)))

    async def _append(self, data: bytes) -> str:
        temporary = posixpath.join(posixpath.dirname(self._path), self._name)
        self._temporaries.pop(temporary, None)
        self._temporaries[temporary] = None
        if len(self._temporaries) > _BATCH_ITEMS:
            del self._temporaries[next(iter(self._temporaries))]
        await self.changes.add(Step("append", self._path, temporary, data=data))
        return temporary

    async def contents(self, data: bytes) -> None:
        self._data += data
        while len(self._data) >= _BATCH_BYTES:
            await self._append(bytes(self._data[:_BATCH_BYTES]))
            await self.changes.flush()
            del self._data[:_BATCH_BYTES]

    async def end_file(self, end: FileEnd) -> None:
        temporary, entry = await self._append(bytes(self._data)), self._entry
        self._data.clear()
        step = Step("publish", self._path, temporary, entry.mode, entry.mtime_ns, end.sha256)
        if entry.depth:
            await self.changes.add(step)
        else:  # a lone file appears only once the whole stream has been checked
            self._last = step

    async def finish(self) -> None:
        if self._last:
            await self.changes.add(self._last)
        await self.changes.flush()
        for stamp in reversed(self._stamps):  # last, since a mode may forbid writing
            if stamp.path in self.changes.made:
                await self.changes.add(stamp)
        await self.changes.flush()

    async def clean_up(self) -> None:
        with suppress(SandyardError, PlaneLostError, TimeoutError):
            async with asyncio.timeout(_CLEANUP_TIMEOUT):
                if self._temporaries:
                    await self._remote.apply([Step("erase", path) for path in self._temporaries])


async def put(remote: Remote, path: str, tree: AsyncIterable[bytes]) -> str:
    """Store a tree stream. Its digest is checked here, and each file's hash again in the sandbox."""
    upload = _Upload(remote, path)
    decoder = TreeDecoder()
    trailer = b""
    try:
        async for data in tree:
            trailer = (trailer + data[-DIGEST_SIZE:])[-DIGEST_SIZE:]
            for item in decoder.feed(data):
                if isinstance(item, Entry):
                    await upload.begin(item)
                elif isinstance(item, FileEnd):
                    await upload.end_file(item)
                else:
                    await upload.contents(item)
        decoder.close()
        await upload.finish()
    except BaseException as error:
        await upload.clean_up()
        if isinstance(error, SandyardError):
            raise upload.changes.explain(error) from None
        raise
    return trailer.hex()


def _first_piece(node: Node, root: str) -> Piece:
    return Piece(node.path(root), 0, min(node.size + _SLACK, _BATCH_BYTES))


def _batches(nodes: list[Node], root: str) -> Iterator[list[Node]]:
    batch: list[Node] = []
    size = 0
    for node in nodes:
        length = _first_piece(node, root).length if node.kind == "file" else 0
        if len(batch) >= _BATCH_ITEMS or size + length > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(node)
        size += length
    yield batch


async def _contents(remote: Remote, node: Node, piece: Piece, data: bytes) -> AsyncGenerator[bytes]:
    yield data
    while len(data) == piece.length:
        piece = Piece(piece.path, piece.offset + piece.length, _BATCH_BYTES)
        yield (data := (await remote.read([piece]))[0])
    if piece.offset and (await remote.walk(piece.path, 0, None, 0, follow=True))[0].inode != node.inode:
        raise in_sandbox("EBUSY", piece.path)  # the pieces are of two files


async def get(remote: Remote, path: str, *, file_only: bool) -> AsyncGenerator[bytes]:
    root, *below = await remote.walk(path, 0 if file_only else MAX_DEPTH + 1, None, MAX_LISTING + 1, follow=True)
    if root.kind == "other" or (root.kind == "directory" and file_only):
        raise in_sandbox("ENXIO" if root.kind == "other" else "EISDIR", path)
    if len(below) > MAX_LISTING:
        raise invalid(f"{path!r} holds more than {MAX_LISTING:,} entries; download an archive", "too_many_entries")
    if any(node.below.count("/") >= MAX_DEPTH for node in below):
        raise in_sandbox("EMLINK", path)
    encoder = TreeEncoder()
    for batch in _batches([root, *in_order(below)], path):
        pieces = [_first_piece(node, path) for node in batch if node.kind == "file"]
        firsts = zip(pieces, await remote.read(pieces) if pieces else [], strict=True)
        for node in batch:
            depth, name = node.below.count("/") + bool(node.below), raw(posixpath.basename(node.below))
            yield encoder.entry(Entry(node.kind, depth, name, node.mode, node.mtime_ns, raw(node.target)))
            if node.kind == "file":
                async for data in _contents(remote, node, *next(firsts)):
                    if data:
                        yield encoder.contents(data)
                yield encoder.end_file()[0]
    yield encoder.end()
