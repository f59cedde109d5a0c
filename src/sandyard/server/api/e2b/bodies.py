"""Reads the files in an upload's body. No file is held whole, and a body that is cut short raises."""

import asyncio
import zlib
from collections import deque
from collections.abc import AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from sandyard.model.errors import SandyardError, invalid
from sandyard.model.units import KIB
from sandyard.model.validation import unraw

MOST_PARTS = 100_000

_LONGEST_HEAD = 16 * KIB
_PIECE = 256 * KIB


def _cut_short() -> SandyardError:
    return invalid("the body ends in the middle of a file", "body_cut_short")


async def gunzipped(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = zlib.decompressobj(wbits=31)
    try:
        async for piece in pieces:
            left = piece
            while left:
                if inflater.eof:  # another member follows
                    inflater = zlib.decompressobj(wbits=31)
                yield inflater.decompress(left, _PIECE)
                await asyncio.sleep(0)  # one piece can hold a thousand times its size, and others must get their turn
                left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise invalid(f"the body is not valid gzip ({error})") from None
    if not inflater.eof:
        raise _cut_short()


def _file_name(head: str) -> str | None:
    """Return the file name in a part's head, or None if the part is not named `file`."""
    for line in head.split("\n"):
        if line.lower().startswith("content-disposition"):
            _, options = parse_options_header(line[len("content-disposition") :])
            if options.get(b"name") == b"file":
                name = unraw(options.get(b"filename", b""))
                return name.replace("%22", '"').replace("%0A", "\n").replace("%0D", "\r")  # as forms escape them
    return None


class Form:
    """Reads a multipart body. For each file, call `next_file`, and then read `contents` to its end."""

    def __init__(self, content_type: str, pieces: AsyncIterator[bytes]) -> None:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary or len(boundary) > 200:
            raise invalid("a multipart body needs a boundary, of at most 200 bytes, in its Content-Type")
        self._pieces = pieces
        self._head = bytearray()
        self._ended = False
        self._parts = 0
        self._items: deque[str | bytes | None] = deque()  # a part's head, its contents, and None at its end
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_head,
                "on_header_value": self._add_to_head,
                "on_header_end": lambda: self._head.extend(b"\n"),
                "on_headers_finished": self._end_head,
                "on_part_data": lambda data, start, end: self._items.append(bytes(data[start:end])),
                "on_part_end": lambda: self._items.append(None),
                "on_end": lambda: setattr(self, "_ended", True),
            },
        )

    def _add_to_head(self, data: bytes, start: int, end: int) -> None:
        self._head += data[start:end]
        if len(self._head) > _LONGEST_HEAD:
            raise invalid("a part's headers are longer than the limit of 16 KiB")

    def _end_head(self) -> None:
        self._parts += 1
        if self._parts > MOST_PARTS:
            raise invalid(f"the body has more than the limit of {MOST_PARTS:,} parts; upload the rest in another")
        self._items.append(self._head.decode("latin-1"))
        self._head.clear()

    async def _has_more(self) -> bool:
        while not (self._items or self._ended):
            piece = await anext(self._pieces, None)
            if piece is None:
                raise _cut_short()
            try:
                self._parser.write(piece)
            except FormParserError as error:
                raise invalid(f"the body is not valid multipart ({error})") from None
        return bool(self._items)

    async def next_file(self) -> str | None:
        """Move on to the next file, and return its name, which may be empty. Return None at the end."""
        while await self._has_more():
            item = self._items.popleft()
            name = _file_name(item) if isinstance(item, str) else None
            if name is not None:
                return name
        return None

    async def contents(self) -> AsyncIterator[bytes]:
        while await self._has_more() and isinstance(item := self._items.popleft(), bytes):
            yield item
