"""Sees to it that erased variables also leave the database's files."""

import asyncio
import logging

from sandyard.concurrency import Tasks
from sandyard.model.errors import SandyardError
from sandyard.server.store import erasing
from sandyard.server.store.database import Database
from sandyard.server.store.output_cap import OutputCap
from sandyard.server.store.secrets_key import SecretsKey

_log = logging.getLogger(__name__)

_INTERVAL = 1.0  # emptying the log takes some milliseconds, for which every other transaction waits


class Scrubber:
    def __init__(self, database: Database, key: SecretsKey, cap: OutputCap, tasks: Tasks) -> None:
        self._key = key
        self._database = database
        self._cap = cap
        self._tasks = tasks
        self._is_due = asyncio.Event()
        database.subscribe(self._on_announcement)

    def _on_announcement(self, announcement: object) -> None:
        if isinstance(announcement, erasing.Erased):
            self._is_due.set()

    async def _keep_scrubbing(self) -> None:
        while await self._is_due.wait():
            self._is_due.clear()
            try:
                if not await self._database.run(self._database.empty_log):
                    self._is_due.set()
            except SandyardError:
                self._is_due.set()
            await asyncio.sleep(_INTERVAL)

    async def load(self) -> None:
        try:
            if await self._database.run(erasing.erase_older, self._key):
                self._is_due.set()
                await self._cap.tidy()  # so that there is less to rewrite, and more room for it
                if await self._database.run(self._database.rewrite):
                    await self._database.run(erasing.note_progress, "file")
        except SandyardError as error:
            _log.warning("the variables of ended sandboxes will be erased at the next start: %s", error)
        self._tasks.spawn(self._keep_scrubbing())
