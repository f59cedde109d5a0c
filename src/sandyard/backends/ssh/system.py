"""The remote machine, as the `local` driver's probes ask about it."""

import asyncio
import errno
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.plan import Plan
from sandyard.backends.local.system import System
from sandyard.backends.ssh import launcher
from sandyard.backends.ssh.launcher import MOST_SHOWN, Item
from sandyard.backends.ssh.session import Session


class RemoteSystem(System):
    """Made on the event loop, and used from another thread. What it has seen it keeps until its next write."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._seen: dict[tuple[str, bool], Item | None] = {}

    def run(self, plan: Plan) -> dict[str, Item]:
        try:
            return asyncio.run_coroutine_threadsafe(launcher.run(self._session.link, plan), self._loop).result().items
        except LaunchError as error:
            raise OSError(error.errno, str(error)) from None

    def _fetch(self, paths: list[str], *, contents: bool) -> None:
        plan = Plan()
        for path in (new := [path for path in paths if (path, contents) not in self._seen]):
            plan.first("?show", path, MOST_SHOWN * contents)
        found = self.run(plan) if new else {}
        self._seen |= {(path, contents): found.get(path) for path in new}

    def expect(self, paths: Iterable[Path | str], *, contents: bool = True) -> None:
        self._fetch([*map(str, paths)], contents=contents)

    def item(self, path: Path | str, *, contents: bool = False) -> Item | None:
        if known := self._seen.get((str(path), True)):
            return known
        self._fetch([str(path)], contents=contents)
        return self._seen[str(path), contents]

    def _step(self, *words: str | Path) -> dict[str, Item]:
        (plan := Plan()).first(*words)
        return self.run(plan)

    def arch(self) -> str:
        return self._session.site.arch

    def ids(self) -> tuple[int, int]:
        return self._session.vitals.uid, self._session.vitals.gid

    def user_name(self) -> str:
        return self._session.user

    def pid(self) -> None:
        return None

    def cpus(self) -> int:
        return self._session.vitals.cpus

    def memory(self) -> int:
        return self._session.vitals.memory

    def read(self, path: Path | str) -> str:
        if not (item := self.item(path, contents=True)):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return item.text

    def attribute(self, path: Path, name: str) -> bytes:
        return self._step("attribute", path, name)[str(path)].data

    def exists(self, path: Path | str) -> bool:
        return bool(self.item(path))

    def is_folder(self, path: Path) -> bool:
        return bool((item := self.item(path)) and item.is_folder)

    def is_writable(self, path: Path) -> bool:
        return bool((item := self.item(path)) and item.writable)

    def is_program(self, path: Path) -> bool:
        return bool((item := self.item(path)) and stat.S_ISREG(item.mode) and item.mode & stat.S_IXOTH)

    def write(self, path: Path, text: str) -> None:
        self.forget_below(path.parent)
        self._step("write", path, text)

    def make_folder(self, path: Path) -> None:
        self.forget_below(path)
        self._step("mkdir", path)

    def forget_below(self, folder: Path) -> None:
        self._seen = {key: item for key, item in self._seen.items() if not Path(key[0]).is_relative_to(folder)}

    def text_of(self, path: Path | str) -> str:
        with suppress(FileNotFoundError):
            return self.read(path)
        return ""
