"""Masks secrets in a process's output, wherever its pieces are cut and wherever a reader begins."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, suppress
from dataclasses import replace

from sandyard.model.errors import SandyardError
from sandyard.model.plane import ProcessState
from sandyard.model.process import Chunk, ProcessStatus
from sandyard.model.secrets import Mask
from sandyard.server.control.vault import Vault
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import SandboxRecord

_TIMEOUT = 0.05  # for the rest of what may be a secret
_MAX_WAITING = 64

_SLACK = 5  # seconds between reading a value and recording what it went into

Output = AsyncGenerator[Chunk | ProcessState]
HiddenValues = Callable[[ProcessRecord], list[bytes]]


def hidden_values(vault: Vault, sandbox: SandboxRecord, boot_id: str) -> HiddenValues:
    """Return what gives the values to mask in the output of each process of one boot."""

    def values(names: list[str], since: float) -> list[bytes]:
        found = []
        for name in names:
            for secret in vault.injected_values(sandbox.tenant, name, since - _SLACK):
                with suppress(SandyardError):
                    found.append(vault.value(secret))
        return found

    of_boot = values(sandbox.request.secrets, sandbox.up_since or 0)
    if sandbox.grant.supplies.has_unstored_secrets:  # any byte may be part of one, unless its build says which are
        of_boot += [bytes([number]) for number in range(256)]
    if sandbox.request.inherit_auth:
        with suppress(SandyardError):
            of_boot.append(vault.inherited_key(sandbox.id, boot_id).encode())
    return lambda process: of_boot + values(process.secrets, process.created_at)


class _Queue:
    """Holds each chunk back until all of it is masked, so that it keeps its size and its cursor."""

    def __init__(self, values: list[bytes], cursor: int) -> None:
        self.masks = {"stdout": Mask(values), "stderr": Mask(values)}
        self.waiting: deque[Chunk] = deque()
        self._clear = {name: bytearray() for name in self.masks}
        self._cursor = cursor

    def add(self, chunk: Chunk) -> None:
        if chunk.skipped or len(self.waiting) >= _MAX_WAITING:
            self.release(ended=False)
        self._clear[chunk.stream] += self.masks[chunk.stream].feed(chunk.data, after_gap=bool(chunk.skipped))
        self.waiting.append(chunk)

    def release(self, *, ended: bool) -> None:
        for name, mask in self.masks.items():
            self._clear[name] += mask.release(ended=ended)

    def ready(self) -> Iterator[Chunk]:
        while self.waiting and len(clear := self._clear[self.waiting[0].stream]) >= len(self.waiting[0].data):
            chunk = self.waiting.popleft()
            data = bytes(clear[: len(chunk.data)])
            del clear[: len(data)]
            if (new := chunk.cursor - self._cursor) > 0:
                self._cursor = chunk.cursor
                yield replace(chunk, data=data[-new:], skipped=max(new - len(data), 0))


async def masked(read_from: Callable[[int], Output], cursor: int, values: list[bytes]) -> Output:
    queue = _Queue(values, cursor)
    async with aclosing(read_from(max(cursor - 2 * queue.masks["stdout"].reach, 0))) as items:
        while True:
            coming = asyncio.ensure_future(anext(items))
            try:
                if queue.waiting and not (await asyncio.wait([coming], timeout=_TIMEOUT))[0]:
                    queue.release(ended=False)
                    for chunk in queue.ready():
                        yield chunk
                item = await coming
            finally:
                coming.cancel()
                await asyncio.gather(coming, return_exceptions=True)
            if isinstance(item, Chunk):
                queue.add(item)
            else:
                queue.release(ended=item.status != ProcessStatus.RUNNING and not item.output_open)
            for chunk in queue.ready():
                yield chunk
            if not isinstance(item, Chunk):
                yield item
                return
