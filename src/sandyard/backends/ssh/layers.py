"""Sends images to the remote machine. Each layer goes once, and becomes a whole tree that shares the files below."""

import errno
from pathlib import Path

from sandyard.backends.contract import BackendError
from sandyard.backends.linux.ids import ROOT_OWNERS, IdMode
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.layers import FIRST_IDS, MOUNT_POINTS, image_root, numbers_of
from sandyard.backends.linux.spec import RootFs, Setup
from sandyard.backends.ssh import launcher, trees
from sandyard.backends.ssh.sandboxes import Sandboxes
from sandyard.backends.ssh.session import MachineInfo, Session
from sandyard.backends.ssh.system import known_facts
from sandyard.concurrency import KeyedLock
from sandyard.images.archives import DAMAGE
from sandyard.images.blobs import blob_path
from sandyard.images.unpack import BadLayerError
from sandyard.model.image import Image
from sandyard.model.sandbox import FailureCategory

_NOT_ITS_FAULT = {errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EIO, errno.EROFS, errno.EPIPE}


class Layers:
    def __init__(self, blobs: Path) -> None:
        self._blobs = blobs
        self._locks = KeyedLock()

    async def _send(self, session: Session, setup: Setup, store: Path, image: Image, index: int) -> None:
        chain, layer = image.chain(), image.layers[index]
        free = MachineInfo.of((await launcher.ask(session.link, ("describe", store)))[str(store)]).free_disk
        blob = blob_path(self._blobs, layer.digest)
        changes = trees.layer_changes(blob, FIRST_IDS[setup.ids], setup.ids.id_count, free, is_first=not index)
        try:
            below = chain[index - 1] if index else None
            await trees.make(session.link, setup.ids, setup.facts, store / chain[index], changes, below)
        except (BadLayerError, LaunchError, OSError, *DAMAGE) as error:
            if isinstance(error, LaunchError):
                if error.errno in _NOT_ITS_FAULT or not error.step.startswith("entry "):
                    raise
            elif isinstance(error, OSError) and error.errno:
                raise
            message = f"layer {layer.digest} cannot be unpacked: {error}"
            raise BackendError(FailureCategory.IMAGE_FAILURE, message, {"message": str(error)}, effect="none") from None

    async def _count(self, session: Session, store: Path, chain: list[str]) -> int:
        """Count the image's layers that need not be sent."""
        points = [("mkdir", store / MOUNT_POINTS / name) for name in ("dev", "proc", "sys")]
        there = await launcher.ask(session.link, *points, *(("show", store / name, 0) for name in chain))
        return max((index + 1 for index, name in enumerate(chain) if str(store / name) in there), default=0)

    async def root_of(self, session: Session, setup: Setup, image: Image) -> RootFs:
        """Send the layers that are missing, and describe the image's root."""
        store, chain = session.folder / "layers" / setup.ids, image.chain()
        if await self._count(session, store, chain) < len(chain):
            async with self._locks(chain[0]):  # images that share any layer share their first
                for index in range(await self._count(session, store, chain), len(chain)):
                    await self._send(session, setup, store, image, index)
        user_ids = 0, 0
        if setup.ids not in ROOT_OWNERS and chain and image.user not in ("", "0", "root"):
            tables = [str(store / chain[-1] / "etc" / name) for name in ("passwd", "group")]
            items = await launcher.ask(session.link, *(("survey", path, 0, "files") for path in tables))
            user_ids = numbers_of(image.user, *(items[path].text if path in items else "" for path in tables))
        return image_root(image, store, chain[-1:], chain[-1:], user_ids)

    async def keep_only(self, sandboxes: Sandboxes, images: list[Image]) -> None:
        wanted = {MOUNT_POINTS, *(name for image in images for name in image.chain())}
        session, facts = sandboxes.session, await known_facts(sandboxes.session)
        for name in await launcher.names_in(session.link, folder := session.folder / "layers"):
            if name in set(IdMode):
                await trees.keep_only(session.link, IdMode(name), facts, folder / name, wanted, sandboxes.in_use)
