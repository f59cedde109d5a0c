"""All that `control` asks of `node`. It records a change first, and then has the node carry that out."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from sandyard.model.image import Progress
from sandyard.model.stack import Copy
from sandyard.server.control.router import Route
from sandyard.server.store.records import SandboxRecord


class LocalNode(Protocol):
    def pool_key(self, route: Route) -> str | None:
        """Return the key of the pooled sandboxes that would do for this route, if there may be any."""

    def adopt(self, record: SandboxRecord) -> None:
        """Begin to start a sandbox that this server has just recorded."""

    def adopt_stack(self, records: list[SandboxRecord], copies: Mapping[str, Sequence[Copy]]) -> None:
        """Begin to start a stack that this server has just recorded. Its `copies`, by service, are on no record."""

    def progress(self, sandbox_id: str) -> Progress | None:
        """Return how far the pull that a sandbox waits for has come."""

    async def advance(self, sandbox_id: str, wait: float) -> SandboxRecord:
        """Carry out what is on record. Return the record when that is done, or as it is after `wait` seconds."""

    async def current(self, record: SandboxRecord) -> SandboxRecord:
        """Return the record once it shows what has happened unseen, such as the end of its time."""

    async def caught_up(self) -> None:
        """Wait, after the server's start, until the records show what happened while no server ran."""

    async def drain(self, sandbox_id: str) -> None:
        """Save the results and output of a sandbox's processes, before its end is recorded."""

    def interrupt(self, sandbox_id: str) -> None:
        """Abandon the start of a sandbox whose end has been recorded."""

    def deleted_first(self, record: SandboxRecord) -> AbstractAsyncContextManager[None]:
        """Delete a sandbox ahead of its record, which the block then writes. This is only for a full disk."""
