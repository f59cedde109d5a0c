"""Builds a task's image once, however many trials need it."""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack
from weakref import WeakValueDictionary

import anyio
import anyio.to_thread

from sandyard import AsyncClient
from sandyard.model.catalog import BuildOptions
from sandyard.model.image import Reference


@dataclass(frozen=True)
class Build:
    """What `docker build` would be given."""

    context: Path
    dockerfile: Path
    args: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None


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


class Builder:
    """Remembers the images that this process has built.

    A process's first use of a task always goes to the server, whose cache of steps knows whether a base image has
    changed. Later uses need no call, until a file of the task changes.
    """

    def __init__(self) -> None:
        self._built: dict[str, tuple[str, str]] = {}  # by name: the fingerprint, and the image by its digest
        self._locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def image(
        self,
        client: AsyncClient,
        name: str,
        build: Build,
        *,
        on_log: Callable[[str], object] | None = None,
        confirm: bool = False,
        **options: Unpack[BuildOptions],
    ) -> str:
        """Return the image by its digest, so that no later build under the same name can take its place."""
        options = options | {"build_args": dict(build.args) or None, "target": build.target}
        async with self._locks.setdefault(name, anyio.Lock()):
            fingerprint = f"{await anyio.to_thread.run_sync(_fingerprint, build)} {options!a}"
            known, image = self._built.get(name, (None, ""))
            if known != fingerprint:
                info = await client.images.build(
                    build.context, name, file=build.dockerfile, on_log=on_log, confirm=confirm, **options
                )
                image = f"{Reference.parse(name).name}@{info.digest}"
                self._built[name] = fingerprint, image
            return image

    def forget(self, image: str) -> bool:
        """Have an image built again at its next use. Return whether this builder had built it."""
        names = [name for name, (_, built) in self._built.items() if built == image]
        for name in names:
            del self._built[name]
        return bool(names)
