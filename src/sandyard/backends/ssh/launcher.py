"""Runs plans on the remote machine. native/launcher/remote_steps.c describes what comes back."""

import errno
import os
import stat
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.steps import Plan, Step
from sandyard.backends.ssh.link import MAX_PLAN, Link, Stream
from sandyard.model.units import MIB

MAX_SHOWN = 4 * MIB
_MAX_ANSWER = 64 * MIB


@dataclass(frozen=True)
class Item:
    own_mode: int
    mode: int  # of what a link leads to
    writable: bool
    modified: float
    data: bytes

    @property
    def text(self) -> str:
        return os.fsdecode(self.data)

    @property
    def names(self) -> list[str]:
        return self.text.split("\0")[:-1]

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.own_mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.own_mode)


@dataclass(frozen=True)
class Answer:
    alive: bool  # the plan started a sandbox, or asked one
    items: dict[str, Item]


async def _read_answer(link: Link, stream: Stream) -> Answer:
    """Read the launcher's answer. After a failure, wait for it to clean up and exit."""
    items: dict[str, Item] = {}
    failures: list[LaunchError] = []
    total = 0
    with suppress(EOFError, ValueError):
        while total < _MAX_ANSWER:
            word, _, rest = os.fsdecode(await stream.readline()).rstrip("\n").partition(" ")
            if word in ("done", "ready", "alive") and not failures:
                return Answer(word != "done", items)
            if word == "failed":
                number, _, step = rest.partition(" ")
                failures.append(LaunchError(int(number), step[:600]))
            elif word == "item":
                own_mode, mode, writable, modified, path_size, size = map(int, rest.split())
                path = os.fsdecode(await stream.readexactly(path_size))
                items[path] = Item(own_mode, mode, bool(writable), modified / 1000, await stream.readexactly(size))
                total += path_size + size
            total += 100 + len(rest)
    link.check()
    raise failures[0] if failures else LaunchError(stream.errno or errno.ECHILD, "the launcher gave no answer")


async def run(link: Link, plan: Plan, feed: AsyncGenerator[bytes] | None = None) -> Answer:
    if len(encoded := plan.encode()) > MAX_PLAN:
        raise LaunchError(errno.E2BIG, "its plan takes more than 1 MiB")
    with closing(link.launch(encoded)) as stream:
        if feed:
            async with aclosing(feed):
                async for piece in feed:
                    stream.write(piece)
                    await stream.drain()
                    if stream.ended:
                        break
        return await _read_answer(link, stream)


async def ask(link: Link, *steps: Step) -> dict[str, Item]:
    """Run steps of a plan's first phase, and return what they show, by path."""
    return (await run(link, Plan().first(*steps))).items


async def show(link: Link, paths: Iterable[Path | str], maximum: int = 0) -> dict[str, Item]:
    """Fetch the paths that exist, each with up to `maximum` bytes."""
    return await ask(link, *(("show", path, maximum) for path in paths))


async def names_in(link: Link, folder: Path) -> list[str]:
    return [name for item in (await show(link, [folder], MAX_SHOWN)).values() for name in item.names]
