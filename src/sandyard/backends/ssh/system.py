"""Answers a probe's questions about the remote machine."""

import asyncio
import errno
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.spec import INOTIFY_LIMITS, Facts, facts_of
from sandyard.backends.linux.steps import Step
from sandyard.backends.linux.system import System
from sandyard.backends.ssh import launcher
from sandyard.backends.ssh.launcher import MAX_SHOWN, Item
from sandyard.backends.ssh.session import Session
from sandyard.concurrency import in_thread


class RemoteSystem(System):
    """Make this on the event loop, and use it from another thread. It caches what it reads until its next write."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._seen: dict[tuple[str, bool], Item | None] = {}

    def ask(self, *steps: Step) -> dict[str, Item]:
        try:
            return asyncio.run_coroutine_threadsafe(launcher.ask(self._session.link, *steps), self._loop).result()
        except LaunchError as error:
            raise OSError(error.errno, str(error)) from None

    def expect(self, paths: Iterable[Path | str], *, contents: bool = True) -> None:
        if new := [path for path in map(str, paths) if (path, contents) not in self._seen]:
            found = self.ask(*(("?show", path, MAX_SHOWN if contents else 0) for path in new))
            self._seen |= {(path, contents): found.get(path) for path in new}

    def item(self, path: Path | str, *, contents: bool = False) -> Item | None:
        if known := self._seen.get((str(path), True)):
            return known
        self.expect([path], contents=contents)
        return self._seen[str(path), contents]

    def arch(self) -> str:
        return self._session.site.arch

    def ids(self) -> tuple[int, int]:
        return self._session.machine_info.uid, self._session.machine_info.gid

    def user_name(self) -> str:
        return self._session.user

    def pid(self) -> None:
        return None

    def cpus(self) -> int:
        return self._session.machine_info.cpus

    def memory(self) -> int:
        return self._session.machine_info.memory

    def read(self, path: Path | str) -> str:
        if not (item := self.item(path, contents=True)):
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return item.text

    def attribute(self, path: Path, name: str) -> bytes:
        return self.ask(("attribute", path, name))[str(path)].data

    def exists(self, path: Path | str) -> bool:
        return bool(self.item(path))

    def is_folder(self, path: Path) -> bool:
        return bool((item := self.item(path)) and item.is_folder)

    def entries(self, folder: Path) -> dict[Path, int]:
        listing = self.item(folder, contents=True)
        self.expect(paths := [folder / name for name in (listing.names if listing else [])], contents=False)
        return {path: item.own_mode for path in paths if (item := self.item(path))}

    def is_writable(self, path: Path) -> bool:
        return bool((item := self.item(path)) and item.writable)

    def is_program(self, path: Path) -> bool:
        return bool((item := self.item(path)) and stat.S_ISREG(item.mode) and item.mode & stat.S_IXOTH)

    def write(self, path: Path, text: str) -> None:
        self.forget_below(path.parent)
        self.ask(("write", path, text))

    def make_folder(self, path: Path) -> None:
        self.forget_below(path)
        self.ask(("mkdir", path))

    def forget_below(self, folder: Path) -> None:
        self._seen = {key: item for key, item in self._seen.items() if not Path(key[0]).is_relative_to(folder)}


async def known_facts(session: Session, *, refresh: bool = False) -> Facts:
    if refresh or not session.facts:
        system = RemoteSystem(session)
        await in_thread(lambda: system.expect([*INOTIFY_LIMITS, "/etc/subuid", "/etc/subgid", "/proc/self/mountinfo"]))
        session.facts = await in_thread(lambda: facts_of(system))
    return session.facts
