"""An upload's body, as the files in it. Nothing is held whole, and one that is cut short raises."""

import zlib
from collections import deque
from collections.abc import AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from sandyard.model.errors import SandyardError, invalid
from sandyard.model.units import KIB, MIB
from sandyard.model.validation import unraw

_LONGEST_HEAD = 16 * KIB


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
                yield inflater.decompress(left, MIB)
                left = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
        yield inflater.flush()
    except zlib.error as error:
        raise invalid(f"the body is not valid gzip ({error})") from None
    if not inflater.eof:
        raise _cut_short()


class Form:
    """Call `next_file`, read its `contents` to their end, and so on."""

    def __init__(self, content_type: str, pieces: AsyncIterator[bytes]) -> None:
        if not (boundary := parse_options_header(content_type)[1].get(b"boundary")) or len(boundary) > 200:
            raise invalid("a multipart body needs a boundary, of at most 200 bytes, in its Content-Type")
        self._pieces, self._head, self._ended = pieces, bytearray(), False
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
        self._items.append(self._head.decode("latin-1"))
        self._head.clear()

    async def _has_more(self) -> bool:
        while not (self._items or self._ended):
            if (piece := await anext(self._pieces, None)) is None:
                raise _cut_short()
            try:
                self._parser.write(piece)
            except FormParserError as error:
                raise invalid(f"the body is not valid multipart ({error})") from None
        return bool(self._items)

    async def next_file(self) -> str | None:
        """Its name, which may be empty."""
        while await self._has_more():
            head = self._items.popleft()
            for line in head.split("\n") if isinstance(head, str) else ():
                if line.lower().startswith("content-disposition"):
                    options = parse_options_header(line[len("content-disposition") :])[1]
                    if options.get(b"name") == b"file":
                        name = unraw(options.get(b"filename", b""))
                        return (
                            name.replace("%22", '"').replace("%0A", "\n").replace("%0D", "\r")
                        )  # as forms escape them
        return None

    async def contents(self) -> AsyncIterator[bytes]:
        while await self._has_more() and isinstance(item := self._items.popleft(), bytes):
            yield item
