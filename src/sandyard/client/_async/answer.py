"""What the transport needs of an HTTP client."""

from collections.abc import AsyncGenerator, AsyncIterable
from typing import Protocol

from sandyard.client.wire import Head


class Answer(Protocol):
    status: int

    def pieces(self) -> AsyncGenerator[bytes]: ...

    async def aclose(self) -> None: ...


class Wire(Protocol):
    async def send(self, head: Head, content: bytes | AsyncIterable[bytes]) -> Answer:
        """Returns once the answer's headers have come."""

    async def aclose(self) -> None:
        """Closes the idle connections. A later call opens new ones."""
