"""Runs a command as Harbor's `docker compose exec` does."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from sandyard import AsyncProcess

OnLine = Callable[[str], Awaitable[None]]


async def output_of(process: AsyncProcess, timeout: float | None, on_line: OnLine | None) -> str:
    """Wait for the process to end, and return its stdout and stderr as one text.

    A timeout or a cancellation leaves it running, as on Docker. A server that an agent started before it ran out of
    time must still be there for the verifier.
    """
    output = bytearray()
    reported = 0
    try:
        async with asyncio.timeout(timeout or None) as clock, aclosing(process.stream(allow_gaps=True)) as chunks:
            async for chunk in chunks:
                if chunk.skipped:
                    output += f"\n[sandyard: {chunk.skipped:,} bytes left out]\n".encode()
                searched = len(output)
                output += chunk.data
                while on_line and (searched := output.find(b"\n", searched) + 1):
                    await on_line(output[reported:searched].decode(errors="replace"))
                    reported = searched
    except TimeoutError:
        if not clock.expired():
            raise
        # Harbor would take a TimeoutError for that of the whole phase.
        raise RuntimeError(f"Command timed out after {timeout} seconds") from None
    if on_line and output[reported:]:
        await on_line(output[reported:].decode(errors="replace"))
    return output.decode(errors="replace")
