"""Runs short commands in a container. Each answers with one line, since not every engine's API gives an exit code."""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sandyard.backends.contract import BackendError, failed
from sandyard.guest.client import GuestPlane
from sandyard.model.base import printable

if TYPE_CHECKING:
    from sandyard.backends.attachment import Attachment

TIMEOUT = 30
_MARK = b"sandyard: "
_MAX_OUTPUT = 16384
_PIECE = 32768
# A runtime says only in words that it could not start a program. It uses the same ones for a missing working folder.
_CANNOT_RUN = re.compile(
    r"no such file or directory|executable file .*not found|permission denied|exec format error|not a directory",
    re.IGNORECASE,
)


class CannotRunError(BackendError):
    """The container has no such program, or may not run it."""


def _unanswered(words: str) -> BackendError:
    error = failed(f"a command in its container gave no answer: {printable(words.strip()[:400]) or 'it was silent'}")
    cannot_run = _CANNOT_RUN.search(words) and "chdir" not in words
    return CannotRunError(error.failure.category, str(error)) if cannot_run else error


@dataclass(frozen=True)
class Folder:
    """The folder of a sandbox's guest."""

    path: str
    of_root: bool = False  # if true, the container's own user may be unable to remove it

    def command(self, action: str) -> list[str]:
        return [f"{self.path}/guest", action, self.path]


@dataclass(frozen=True)
class Conversation:
    streams: "Attachment"

    def send(self, data: bytes) -> None:
        for start in range(0, len(data), _PIECE):
            self.streams.write(data[start : start + _PIECE])

    async def answer(self) -> str:
        output = bytearray()
        with suppress(EOFError, OSError):
            while len(output) < _MAX_OUTPUT:
                output += await self.streams.readexactly(1)
                if output.endswith(b"\n") and _MARK in output:
                    return output.partition(_MARK)[2][:-1].decode(errors="surrogateescape")
        raise _unanswered((output + self.streams.stderr).decode(errors="replace"))


class Container(ABC):
    """A running container, as its driver reaches it."""

    scratch: Sequence[str] = ()
    """The mount points of its own that may take the guest, if none of the usual folders does."""

    last_stop: str | None = None
    """When it last stopped, if it has been restarted, as an ISO 8601 time."""

    @abstractmethod
    async def execute(self, command: Sequence[str], *, as_root: bool = False, in_workdir: bool = False) -> "Attachment":
        """Start a command with the container's variables, and by default as its user."""

    @abstractmethod
    async def arch(self) -> str: ...

    async def copy_in(self, name: str, program: bytes) -> Folder | None:
        """Put the guest there with no help from the container's programs, or return None if that cannot be done."""
        return None

    async def copies(self, name: str) -> list[Folder]:
        """Return the folders that `copy_in` has made."""
        return []

    def watch(self, plane: GuestPlane, streams: "Attachment") -> None:  # noqa: B027
        """Look after a lasting connection, if the engine's API would not tell of its loss."""

    @asynccontextmanager
    async def talking(
        self, command: Sequence[str], *, as_root: bool = False, in_workdir: bool = False
    ) -> AsyncIterator[Conversation]:
        try:
            async with asyncio.timeout(TIMEOUT):
                try:
                    streams = await self.execute(command, as_root=as_root, in_workdir=in_workdir)
                except BackendError as error:
                    was_refused = getattr(error, "status", None) is not None
                    if was_refused and isinstance(cause := _unanswered(str(error)), CannotRunError):
                        raise cause from error
                    raise
                with closing(streams):
                    yield Conversation(streams)
        except TimeoutError:
            raise _unanswered(f"it took over {TIMEOUT} seconds") from None

    async def ask(self, command: Sequence[str], *, as_root: bool = False, in_workdir: bool = False) -> str:
        async with self.talking(command, as_root=as_root, in_workdir=in_workdir) as conversation:
            return await conversation.answer()


def script(text: str, *arguments: str) -> list[str]:
    return ["sh", "-c", text, "sandyard", *arguments]
