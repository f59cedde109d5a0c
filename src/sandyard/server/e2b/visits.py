"""Who acts in a sandbox and where, as E2B would have it; and what this server remembers of each boot."""

import asyncio
import base64
import binascii
import posixpath
from collections import deque
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from sandyard.backends.contract import DataPlane
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.requests import Change
from sandyard.model.access import Caller, Permission
from sandyard.model.errors import FileError, SandyardError, invalid
from sandyard.model.files import PathRequest
from sandyard.model.plane import Context
from sandyard.model.process import Command
from sandyard.model.units import MIB
from sandyard.model.validation import parse
from sandyard.server.e2b import pausing, terms
from sandyard.server.e2b.calls import E2bCall
from sandyard.server.services import Services

if TYPE_CHECKING:
    from sandyard.server.e2b.processes import Started
    from sandyard.server.e2b.watching import Watcher

USER = "user"
BASH = "/bin/bash"


@dataclass
class Boot:
    """It goes with its data plane, and so with a restart of this server."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_prepared: bool = False
    has_bash: bool = True
    has_one_id: bool = False  # then `user` is only a home
    homes: dict[str, str] = field(default_factory=dict)
    users: dict[str, str] = field(default_factory=dict)  # names by ID
    groups: dict[str, str] = field(default_factory=dict)
    started: dict[int, "Started"] = field(default_factory=dict)  # by PID
    watchers: dict[str, "Watcher"] = field(default_factory=dict)
    samples: deque[dict[str, float | str]] = field(default_factory=lambda: deque(maxlen=720))


@dataclass(frozen=True)
class Visit:
    """With no `user`, it is the image's own."""

    live: Live
    boot: Boot
    user: str | None
    home: str

    @property
    def id(self) -> str:
        return self.live.record.id

    @property
    def context(self) -> Context:
        return Context(self.live.instance.user_for(self.user), self.home)

    def absolute(self, path: str) -> str:
        path = self.home + path[1:] if path == "~" or path.startswith("~/") else posixpath.join(self.home, path)
        return "/" + posixpath.normpath(path).lstrip("/")

    def target(self, path: str) -> PathRequest:
        return parse(PathRequest, {"path": self.absolute(path), "user": self.user})


@cache
def _preparation(*, is_base: bool) -> Command:
    script, sudo = (files(__package__).joinpath("inside", name).read_text() for name in ("prepare.sh", "sudo.py"))
    stdin = base64.b64encode(f"{script}{sudo}END_OF_SUDO\n".encode()).decode()
    argv = ["/bin/sh", "-s", "prepare-for-e2b", "base" if is_base else "other"]
    return Command(command=argv, stdin_base64=stdin, user="0", cwd="/", timeout=60)


def _named_user(call: E2bCall) -> str | None:
    if call.scope["path"].endswith("/files"):  # a URL's signature covers no header
        return call.exact("username")
    scheme, _, login = call.headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(login).decode().split(":")[0] if scheme == "Basic" else None
    except (binascii.Error, ValueError):
        raise invalid("the Authorization header names no user") from None


class Visits:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._boots: WeakKeyDictionary[DataPlane, Boot] = WeakKeyDictionary()

    def boot_of(self, live: Live) -> Boot:
        return self._boots.get(live.plane) or self._boots.setdefault(live.plane, Boot())

    async def _table(self, caller: Caller, live: Live, path: str) -> list[list[str]]:
        text = b""
        with suppress(FileError):
            async with aclosing(self._services.files.read(caller, live.record.id, PathRequest(path=path))) as pieces:
                async for piece in pieces:
                    if len(text := text + piece) > MIB:
                        break
        return [[*line.split(":"), *[""] * 5] for line in reversed(text.decode(errors="replace").splitlines())]

    async def read_accounts(self, caller: Caller, live: Live) -> None:
        boot = self.boot_of(live)
        users, groups = await self._table(caller, live, "/etc/passwd"), await self._table(caller, live, "/etc/group")
        boot.homes = {row[0]: row[5] or "/" for row in users}
        boot.users, boot.groups = ({row[2]: row[0] for row in table} for table in (users, groups))

    async def _furnish(self, caller: Caller, live: Live) -> None:
        """Its request ID makes it happen once in each boot, whichever server is asked."""
        processes, info = self._services.processes, live.record.info()
        if terms.TEMPLATE not in info.labels or Permission.EXEC not in caller.permissions:
            return
        if not live.instance.other_users:  # as on `host`, whose root and /etc are the machine's own
            return
        change = Change(caller, f"e2b-prepare-{info.id}-{live.plane.boot_id}")
        is_base = not (live.record.grant.supplies.origin or live.record.request.image)  # or it goes back to that
        record, _ = await processes.start(change, info.id, _preparation(is_base=is_base))
        await processes.describe(caller, info.id, record.id, 60)

    async def _prepare(self, caller: Caller, live: Live, boot: Boot) -> None:
        try:
            await self._furnish(caller, live)
        except SandyardError as error:
            if error.subtype not in ("user_unavailable", "request_id_reused"):
                raise
        await self.read_accounts(caller, live)
        try:
            await self._services.files.stat(caller, live.record.id, PathRequest(path=BASH))
        except FileError:
            boot.has_bash = False
        try:
            if USER in boot.homes:
                await self._services.files.stat(caller, live.record.id, PathRequest(path="/", user=USER))
        except SandyardError as error:
            if error.subtype != "user_unavailable":
                raise
            boot.has_one_id = True
        boot.is_prepared = True

    async def enter(self, call: E2bCall, sandbox_id: str) -> Visit:
        caller, name = call.caller, _named_user(call) or USER
        await pausing.awake(self._services, caller, sandbox_id)
        live = await self._services.lifecycle.attach(caller, sandbox_id)
        async with (boot := self.boot_of(live)).lock:
            if not boot.is_prepared:
                await self._prepare(caller, live, boot)
        if name not in boot.homes and name != USER:
            await self.read_accounts(caller, live)
        is_default = name == USER and (boot.has_one_id or USER not in boot.homes)
        return Visit(live, boot, None if is_default else name, boot.homes.get(name, live.instance.workdir))
