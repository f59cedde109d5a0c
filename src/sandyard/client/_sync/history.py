# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Reads past events, and follows new ones."""

from collections.abc import Generator

from sandyard.model.base import Page
from sandyard.model.sandbox import Cleanup, Event

from .transport import Transport


def history(
    transport: Transport, sandbox: str | None, task_id: str | None, *, commands: bool, follow: bool
) -> Generator[Event]:
    after = 0
    while True:
        query: dict[str, object] = {"sandbox": sandbox, "task_id": task_id, "commands": commands, "page": after}
        query["wait"] = transport.long_poll if follow else 0.0
        page = transport.call(Page[Event], "GET", "/events", query=query)
        for event in page.items:
            yield event
            after = event.event_id
            if sandbox:
                sandbox = event.sandbox_id  # its name may pass to another
                follow = follow and event.cleanup != Cleanup.CONFIRMED
        if not (follow or page.next_page):
            return
