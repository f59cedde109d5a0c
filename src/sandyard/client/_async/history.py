"""Reads past events, and follows new ones."""

from collections.abc import AsyncGenerator

from sandyard.model.base import Page
from sandyard.model.sandbox import Cleanup, Event

from .transport import AsyncTransport


async def history(
    transport: AsyncTransport, sandbox: str | None, task_id: str | None, *, commands: bool, follow: bool
) -> AsyncGenerator[Event]:
    after = 0
    while True:
        query: dict[str, object] = {"sandbox": sandbox, "task_id": task_id, "commands": commands, "page": after}
        query["wait"] = transport.long_poll if follow else 0.0
        page = await transport.call(Page[Event], "GET", "/events", query=query)
        for event in page.items:
            yield event
            after = event.event_id
            if sandbox:
                sandbox = event.sandbox_id  # its name may pass to another
                follow = follow and event.cleanup != Cleanup.CONFIRMED
        if not (follow or page.next_page):
            return
