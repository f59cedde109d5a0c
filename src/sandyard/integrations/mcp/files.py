"""The tools for files in a sandbox, and for copies to and from the host's folders."""

import codecs
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from typing import Annotated

import anyio
from mcp.types import CallToolResult
from pydantic import Field

from sandyard import AsyncSandbox
from sandyard.integrations.mcp import replies
from sandyard.integrations.mcp.replies import MOST_TEXT, Contents, Saved, reply
from sandyard.integrations.mcp.sandboxes import Sandboxes, SandboxName
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.files import Manifest
from sandyard.model.text import encoding_of
from sandyard.model.units import GIB, MIB, format_size

SandboxPath = Annotated[str, Field(description="In the sandbox; a relative one starts in its working folder")]
HostPath = Annotated[str, Field(description="On the user's machine, within a folder that they allowed")]

_LARGEST_EDITED, _LARGEST_DOWNLOAD, _MOST_LISTED = 8 * MIB, GIB, 200


@contextmanager
def _size_limit(path: str, limit: int) -> Iterator[None]:
    """Replace the SDK's advice to raise `max_size`, which a model cannot follow."""
    try:
        yield
    except SandyardError as error:
        if error.subtype == "too_large":
            error.message = f"{path!r} is larger than {format_size(limit)}; change it or split it with a command"
        raise


async def _part(box: AsyncSandbox, path: str, offset: int) -> tuple[bytes, bytes]:
    """Return a file's first bytes, and from `offset` on at least one byte more than can be shown."""
    start, part, seen = b"", b"", 0
    async with aclosing(box.files.stream(path)) as pieces:
        async for piece in pieces:
            start += piece[: 512 - len(start)]
            part, seen = part + piece[max(offset - seen, 0) :], seen + len(piece)
            if len(part) > (replies.LARGEST_PICTURE if replies.picture_type(start) else MOST_TEXT):
                break
    return start, part


async def _listing(box: AsyncSandbox, path: str, offset: int) -> Contents:
    entries = (await box.files.list(path, limit=offset + _MOST_LISTED + 1))[offset:]
    lines = [f"{each.name}/" if each.is_dir else f"{each.name} ({each.size} bytes)" for each in entries[:_MOST_LISTED]]
    while sum(map(len, lines)) > MOST_TEXT:
        lines.pop()
    return _page("folder", "\n".join(lines), offset + len(lines) if len(lines) < len(entries) else None)


def _page(kind: str, text: str, next_offset: int | None) -> Contents:
    more = f"There is more: call this again with offset {next_offset}." if next_offset else None
    return Contents(kind=kind, text=text, next_offset=next_offset, more=more)


def _copied(manifest: Manifest) -> CallToolResult:
    files = sum(item.type == "file" for item in manifest.items)
    named = [f"{path}: {why}"[:300] for path, why in [*manifest.left_out.items()][:20]]
    if more := len(manifest.left_out) - len(named):
        named.append(f"and {more} more")
    return reply(Saved(path=manifest.destination, size=manifest.size, files=files, left_out=named or None))


class FileTools:
    """The file tools. `host` is held from a path's check to the end of its use, so no download can swap in a link."""

    def __init__(self, sandboxes: Sandboxes, host: anyio.Lock) -> None:
        self._sandboxes, self._host, self._editing = sandboxes, host, anyio.Lock()

    async def read_file(
        self, sandbox: SandboxName, path: SandboxPath, offset: Annotated[int, Field(ge=0)] = 0
    ) -> CallToolResult:
        """Read a text file, look at a picture, or list a folder. For a long one, pass `next_offset` as `offset`."""
        box = await self._sandboxes.use(sandbox)
        try:
            start, part = await _part(box, path, offset)
        except IsADirectoryError:
            return reply(await _listing(box, path, offset))
        if kind := replies.picture_type(start):
            if offset or len(part) > replies.LARGEST_PICTURE:
                raise invalid("a picture is read whole, with no offset, up to 3 MiB; scale it down", "too_large")
            return reply(Contents(kind=kind), part)
        if (encoding := encoding_of(start)) == "utf-8" and b"\0" in start:
            return reply(Contents(kind="binary", more="It is not text: look at it with a command, or download it."))
        decoder, is_last = codecs.getincrementaldecoder(encoding)("replace"), len(part) <= MOST_TEXT
        text = decoder.decode(part[:MOST_TEXT], is_last).removeprefix("\ufeff")
        return reply(_page("text", text, None if is_last else offset + MOST_TEXT - len(decoder.getstate()[0])))

    async def write_file(self, sandbox: SandboxName, path: SandboxPath, text: str) -> Annotated[CallToolResult, Saved]:
        """Write a text file, making missing folders and replacing what is there."""
        written = await (await self._sandboxes.use(sandbox)).files.write(path, text)
        return reply(Saved(path=written.path, size=written.size))

    async def edit_file(
        self,
        sandbox: SandboxName,
        path: SandboxPath,
        old: Annotated[str, Field(min_length=1, description="The exact text, which must be there once")],
        new: str,
        replace_all: bool = False,
    ) -> Annotated[CallToolResult, Saved]:
        """Replace a piece of text in a file. Its encoding and line endings are kept."""
        box = await self._sandboxes.use(sandbox)
        async with self._editing:
            with _size_limit(path, _LARGEST_EDITED):
                data = await box.files.read(path, max_size=_LARGEST_EDITED)
            encoding = encoding_of(data)
            errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
            try:
                text = data.decode(encoding, errors)
            except UnicodeError:
                raise invalid(f"{path!r} is not text", "not_text") from None
            if 0 < text.count("\r\n") == text.count("\n"):
                old, new = (each.replace("\r\n", "\n").replace("\n", "\r\n") for each in (old, new))
            if (count := text.count(old)) != 1 and not (count and replace_all):
                advice = "give more of the text around it, or set replace_all" if count else "read the file again"
                raise invalid(
                    f"`old` is in {path!r} {count} times, so nothing was changed; {advice}", "no_single_match"
                )
            written = await box.files.write(path, text.replace(old, new).encode(encoding, errors))
        return reply(Saved(path=written.path, size=written.size))

    async def upload(
        self,
        sandbox: SandboxName,
        host_path: HostPath,
        path: SandboxPath,
        exclude: Annotated[list[str] | None, Field(description="Patterns as in .gitignore")] = None,
    ) -> Annotated[CallToolResult, Saved]:
        """Copy a file or a folder of the user's to exactly `path` in a sandbox."""
        box = await self._sandboxes.use(sandbox)
        async with self._host:
            return _copied(await box.files.upload(self._sandboxes.grants.path(host_path), path, exclude=exclude))

    async def download(
        self, sandbox: SandboxName, path: SandboxPath, host_path: HostPath
    ) -> Annotated[CallToolResult, Saved]:
        """Copy a file or a folder out of a sandbox to exactly `host_path`, replacing files of the same names."""
        box = await self._sandboxes.use(sandbox)
        async with self._host:
            destination = self._sandboxes.grants.path(host_path, write=True)
            with _size_limit(path, _LARGEST_DOWNLOAD):
                return _copied(await box.files.download(path, destination, max_size=_LARGEST_DOWNLOAD))
