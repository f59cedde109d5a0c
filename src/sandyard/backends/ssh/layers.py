"""Images on the remote machine. Each layer is sent once, and becomes a whole tree that shares the files below it."""

import errno
from pathlib import Path

from sandyard.backends.contract import BackendError
from sandyard.backends.local.facts import Facts
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.layers import FIRST_IDS, MOUNT_POINTS, WRITTEN, numbers_of
from sandyard.backends.local.plan import Plan, Setup
from sandyard.backends.local.rootfs import RootFs
from sandyard.backends.ssh import launcher, trees
from sandyard.backends.ssh.sandboxes import Sandboxes
from sandyard.backends.ssh.session import Session, Vitals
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
        (plan := Plan()).first("describe", store)
        free = Vitals.of((await launcher.run(session.link, plan)).items[str(store)]).free_disk
        blob = blob_path(self._blobs, layer.digest)
        changes = trees.layer_changes(blob, FIRST_IDS[setup.ids], free, is_first=not index)
        try:
            below = chain[index - 1] if index else None
            await trees.make(session.link, setup.ids, setup.facts, store / chain[index], changes, below)
        except (BadLayerError, LaunchError, OSError, *DAMAGE) as error:
            if isinstance(error, LaunchError):
                if error.errno in _NOT_ITS_FAULT or not error.step.startswith("entry "):
                    raise
            elif isinstance(error, OSError) and error.errno:
                raise
            message, native = f"layer {layer.digest} cannot be unpacked: {error}", {"message": str(error)}
            raise BackendError(FailureCategory.IMAGE_FAILURE, message, {**native}, effect="none") from None

    async def _count(self, session: Session, store: Path, chain: list[str]) -> int:
        """How many of its layers need not be sent."""
        plan = Plan()
        for name in ("dev", "proc", "sys"):
            plan.first("mkdir", store / MOUNT_POINTS / name)
        for name in chain:
            plan.first("show", store / name, 0)
        there = (await launcher.run(session.link, plan)).items
        return max((index + 1 for index, name in enumerate(chain) if str(store / name) in there), default=0)

    async def root_of(self, session: Session, setup: Setup, image: Image) -> RootFs:
        """Sends what is not there."""
        store, chain = session.folder / "layers" / setup.ids, image.chain()
        if await self._count(session, store, chain) < len(chain):
            async with self._locks(chain[0]):  # images that share any layer share their first
                for index in range(await self._count(session, store, chain), len(chain)):
                    await self._send(session, setup, store, image, index)
        only_user = 0, 0
        if setup.ids == IdMode.SINGLE and chain and image.user not in ("", "0", "root"):
            tables, plan = [str(store / chain[-1] / "etc" / name) for name in ("passwd", "group")], Plan()
            for path in tables:
                plan.first("survey", path, 0, "files")
            items = (await launcher.run(session.link, plan)).items
            only_user = numbers_of(image.user, *(items[path].text if path in items else "" for path in tables))
        return RootFs(
            store,
            [MOUNT_POINTS, *chain[-1:]],
            image.env,
            user=image.user,
            workdir=image.workdir,
            files=WRITTEN,
            only_user=only_user,
            uses=[store / name for name in chain[-1:]],
        )

    async def keep_only(self, session: Session, facts: Facts, images: list[Image]) -> None:
        wanted = {MOUNT_POINTS, *(name for image in images for name in image.chain())}
        in_use = Sandboxes(session).in_use
        for name in await launcher.names_in(session.link, folder := session.folder / "layers"):
            if name in set(IdMode):
                await trees.keep_only(session.link, IdMode(name), facts, folder / name, wanted, in_use)
