"""Builds a task's image once, however many trials need it."""

import hashlib
import os
import re
import stat
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, Unpack
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

from sandyard import AsyncClient, SandyardError
from sandyard.model.catalog import BuildOptions
from sandyard.model.image import ImageInfo, Reference

_ATTEMPTS = 3

Images = TypeVar("Images", str, dict[str, str])  # one, or one for each service
Made = TypeVar("Made")


@dataclass(frozen=True)
class Build:
    """What `docker build` would be given."""

    context: Path
    dockerfile: Path
    args: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    on_log: Callable[[str], object] | None = None


def image_name(framework: str, task: str, identity: object) -> str:
    """Return a name that is the same for every build of one task, so that a new image replaces the old one.

    It is under `localhost`, so that no public registry is ever asked for it.
    """
    words = "-".join(re.findall(r"[a-z0-9]+", task.lower()))[:100].strip("-") or "task"
    return f"localhost/{framework}/{words}:{hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]}"


def _fingerprint(build: Build) -> str:
    """Return a hash that changes with any write to the Dockerfile or the context, without reading their contents."""
    digest = hashlib.sha256()
    pending = [os.path.realpath(path) for path in (build.context, build.dockerfile, f"{build.dockerfile}.dockerignore")]
    while pending:
        path = pending.pop()
        try:
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode):
                # A folder's own times are left out, since they change with files that come and go.
                facts: tuple[int, ...] = (status.st_mode,)
                pending += sorted(os.path.join(path, name) for name in os.listdir(path))
            else:
                facts = (status.st_mode, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError as error:  # the build reports it, unless .dockerignore leaves the path out
            facts = (-(error.errno or 0),)
        digest.update(ascii((path, facts)).encode())
    return digest.hexdigest()


def _each_of(images: str | dict[str, str]) -> set[str]:
    return {images} if isinstance(images, str) else {*images.values()}


class Builder:
    """Remembers the images that it has built.

    Its first use of a task always goes to the server, whose cache of steps knows whether a base image has changed.
    Later uses need no call. With `watch`, a change to one of the task's files leads to a new build. Without it, every
    use gets the first build's image, or its failure.
    """

    def __init__(self, *, watch: bool) -> None:
        self._watch = watch
        self._built: dict[str, tuple[str, str | SandyardError]] = {}  # by name: the inputs, and what came of them
        self._ours: set[str] = set()
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def image(
        self, client: AsyncClient, name: str, build: Build, *, confirm: bool = False, **options: Unpack[BuildOptions]
    ) -> str:
        """Return the image by its digest, so that no later build under the same name can take its place."""
        options = options | {"build_args": dict(build.args) or None, "target": build.target}
        files = await anyio.to_thread.run_sync(_fingerprint, build) if self._watch else ""

        last_words = ""

        def on_log(text: str) -> None:
            nonlocal last_words
            last_words = (last_words + text)[-2000:]
            if build.on_log:
                build.on_log(text.rstrip())

        async def make() -> ImageInfo:
            try:
                return await client.images.build(
                    build.context, name, file=build.dockerfile, on_log=on_log, confirm=confirm, **options
                )
            except SandyardError as error:
                if error.subtype == "step_failed":
                    error.message += f"; its output ends:\n{last_words.rstrip()}"
                raise

        return await self._once(name, f"{files} {options!a}", make)

    async def _once(self, name: str, inputs: str, make: Callable[[], Awaitable[ImageInfo]]) -> str:
        async with self._locks.setdefault(name, anyio.Lock()):
            known, outcome = self._built.get(name, (None, ""))
            if known != inputs:
                try:
                    outcome = f"{Reference.parse(name).name}@{(await make()).digest}"
                    self._ours.add(outcome)
                except SandyardError as error:
                    if self._watch or error.retryable:
                        raise
                    outcome = error
                self._built[name] = inputs, outcome
        if isinstance(outcome, SandyardError):
            raise outcome.with_traceback(None)
        return outcome

    async def start(self, get: Callable[[], Awaitable[Images]], create: Callable[[Images], Awaitable[Made]]) -> Made:
        """Create a sandbox or a stack from the image or images that `get` gives, and build again if one is gone.

        Someone may have deleted it, or another process may have built the same task and so replaced it.
        """
        attempts_left = _ATTEMPTS
        while True:
            images = await get()
            try:
                return await create(images)
            except SandyardError as error:
                ours = self._ours & _each_of(images)
                attempts_left -= 1
                if not (error.subtype == "image_failure" and ours and attempts_left):
                    raise
                self._built = {name: each for name, each in self._built.items() if each[1] not in ours}
