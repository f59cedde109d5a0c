"""Gives a sandbox its datasets and volumes."""

from sandyard.backends.contract import BackendError, Driver
from sandyard.guest.client import GuestPlane
from sandyard.model.errors import SandyardError
from sandyard.server.control.catalog.mounts import Mounts
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hooks.base import CreateSpec, Hook, SetupError


class MountsHook(Hook):
    def __init__(self, mounts: Mounts) -> None:
        self._mounts = mounts

    async def before_create(self, spec: CreateSpec) -> None:
        try:
            spec.folders = await self._mounts.provide(spec.record)
        except BackendError as error:
            raise SetupError(error.failure.message) from None

    async def before_ready(self, connection: SandboxConnection, driver: Driver) -> None:
        """Give each writable copy of a dataset to the image's USER. Only the sandbox can turn that into numbers."""
        user = connection.instance.user
        if user in ("", "0", "root") or not isinstance(connection.plane, GuestPlane):
            return
        for mount in connection.record.mounts:
            if mount.work:
                try:
                    await connection.plane.give(mount.path, user)
                except SandyardError as error:
                    message = f"dataset {mount.name} cannot be given to the user {user}: {error.message}"
                    raise SetupError(message) from None
