"""Everything that a running server is made of."""

import asyncio
import getpass
import os
import time

from sandyard.backends.registry import Drivers
from sandyard.execution.changes import Changes
from sandyard.execution.files import Files
from sandyard.execution.processes import Processes
from sandyard.home import Home
from sandyard.lifecycle.reconciler import Reconciler
from sandyard.lifecycle.requests import Requests
from sandyard.lifecycle.service import Lifecycle
from sandyard.model.request import Caller
from sandyard.server.config import ConfigFile
from sandyard.store.database import Database


def _own_name() -> str:
    try:
        return getpass.getuser().encode(errors="replace").decode()
    except (KeyError, OSError):
        return f"uid-{os.geteuid()}"


class Services:
    def __init__(self, home: Home, *, private: bool) -> None:
        self.home = home
        self.private = private
        self.local_caller = Caller(tenant="default", owner=_own_name())
        self.config = ConfigFile(home.config, home.path / "config.toml")
        self.database = Database(home.database)
        self.drivers = Drivers(self.database.mark, home.path)
        self.reconciler = Reconciler(self.database, self.drivers)
        self.requests = Requests(self.database)
        self.lifecycle = Lifecycle(self.database, self.drivers, self.reconciler)
        changes = Changes(self.lifecycle, self.requests)
        self.processes = Processes(self.database, self.lifecycle, changes)
        self.files = Files(self.lifecycle, changes)
        self.reconciler.on_reconnect.append(self.processes.resume)

        self.requests_in_flight = 0
        self.last_busy = time.monotonic()
        self.stopping = asyncio.Event()

    async def close(self, *, end_sandboxes: bool) -> None:
        await self.processes.close()
        await self.reconciler.close(end_sandboxes=end_sandboxes)
        await self.drivers.close()
        self.database.close()
