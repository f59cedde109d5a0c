"""Replaces the blobs of unpacked layers by thin ones, in the background, so that the store holds each layer once."""

import asyncio
import logging
import os
import sys
from contextlib import suppress
from pathlib import Path

from sandyard.concurrency import Tasks
from sandyard.images import thin, thinning
from sandyard.images.blobs import blob_path
from sandyard.model.image import Image
from sandyard.model.units import MIB

_log = logging.getLogger(__name__)

SMALLEST = 4 * MIB  # a smaller blob is not worth a process
_QUIET_SECONDS = 3  # so that it does not slow the start that follows a pull or a build


def _identity(path: Path) -> tuple[int, int] | None:
    """Return what tells a file or folder from a later one of its name, or None if there is none."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_ctime_ns
    return None


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Thinner:
    def __init__(self, blobs: Path, scratch: Path, tasks: Tasks) -> None:
        self._blobs, self._scratch, self._tasks = blobs, scratch, tasks
        self._due: dict[Path, Path] = {}  # each blob, with the folder of its unpacked files
        self._passed_over: set[Path] = set()
        self._task: asyncio.Task[None] | None = None

    def needed_folders(self) -> set[Path]:
        """Return the folders of files that thin blobs refer to. These must stay, whether or not an image has them."""
        return {thin.folder_of(path) for path in self._blobs.glob(f"*{thin.SUFFIX}")}

    def schedule(self, unpacked: list[tuple[Image, list[Path]]]) -> None:
        """Thin these images in place of any earlier ones. Each comes with the folder that each of its layers has."""
        self._due = {
            blob_path(self._blobs, layer.digest): folder
            for image, folders in unpacked
            for layer, folder in zip(image.layers, folders, strict=True)
            if layer.size >= SMALLEST
        }
        if self._due and not (self._task and not self._task.done()):
            self._task = self._tasks.spawn(self._work())

    async def _work(self) -> None:
        await asyncio.sleep(_QUIET_SECONDS)
        while self._due:
            blob, folder = self._due.popitem()
            if blob in self._passed_over or not (blob.exists() and folder.exists()):
                continue
            try:
                await self._thin(blob, folder)
            except OSError as error:
                _log.info("the layer %s stays stored twice: %s", blob.name, error)
                self._passed_over.add(blob)
            finally:
                self._scratch.unlink(missing_ok=True)

    async def _thin(self, blob: Path, folder: Path) -> None:
        before = _identity(blob), _identity(folder)
        command = sys.executable, "-P", "-m", thinning.__name__, blob, folder, self._scratch
        process = await asyncio.create_subprocess_exec(*command, stderr=asyncio.subprocess.PIPE)
        try:
            _, complaint = await process.communicate()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
        if before != (_identity(blob), _identity(folder)):  # its image was deleted meanwhile
            return
        if process.returncode:
            raise OSError(complaint.decode(errors="replace").strip().rpartition("\n")[2])
        if self._scratch.stat().st_size >= blob.stat().st_size:  # noqa: ASYNC240
            raise OSError("too few of its unpacked files can be read")
        # Nothing is awaited between that check and this, so the folder cannot be removed before it counts as needed.
        written = self._scratch.replace(thin.thin_path(blob))
        await asyncio.to_thread(_sync_folder, self._blobs)
        if written.exists():
            await asyncio.to_thread(blob.replace(self._scratch).unlink)  # noqa: ASYNC240
