# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""What the transport needs of an HTTP client."""

from collections.abc import Generator, Iterable
from typing import Protocol

from sandyard.client.wire import Head


class Answer(Protocol):
    status: int

    def pieces(self) -> Generator[bytes]: ...

    def close(self) -> None: ...


class Wire(Protocol):
    def send(self, head: Head, content: bytes | Iterable[bytes]) -> Answer:
        """Returns once the answer's headers have come."""

    def close(self) -> None:
        """Closes the idle connections. A later call opens new ones."""
