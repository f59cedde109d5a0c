"""Attaches a lease that Sandyard did not make."""

import re
from pathlib import Path

from sandyard.backends.contained import isolation_of
from sandyard.backends.contract import not_attachable
from sandyard.backends.envd.attaching import EnvdAttaching
from sandyard.backends.envd.client import Envd
from sandyard.backends.hosted.calls import as_backend_error
from sandyard.backends.sylphx.leases import INSTALLATION_LABEL, Leases
from sandyard.backends.sylphx.messages import SEGMENT
from sandyard.concurrency import Tasks
from sandyard.model.capabilities import Assurances
from sandyard.model.plane import Resource
from sandyard.model.request import Isolation, Network


def assurances(isolation: Isolation, reaping: str) -> Assurances:
    is_vm = isolation == Isolation.VM
    return Assurances(
        boundary="a Kata virtual machine, by Sylphx's own account" if is_vm else "a machine at Sylphx of no known kind",
        reaping=reaping,
        risks=[
            "its root can tamper with the guest, and so forge results and outlast timeouts, though not its lease",
            "Sylphx sees every command and file, and any key that may run commands in its environment can enter it",
            "Sylphx enforces its network, which passes no gateway of Sandyard's, and such a key may change it",
        ],
    )


class SylphxAttaching(EnvdAttaching):
    def __init__(self, leases: Leases, guest: Path, arch: str, tasks: Tasks) -> None:
        super().__init__(guest, arch, tasks)
        self._leases = leases

    async def look_up(self, native_id: str) -> Resource | None:
        collection = self._leases.collection
        if not re.fullmatch(SEGMENT, lease_id := native_id.removeprefix(f"{collection}/")):
            raise not_attachable(native_id, f"give the ID or the whole name of a lease in {collection}")
        with as_backend_error():
            if not (lease := await self._leases.get(f"{collection}/{lease_id}")):
                return None
            if INSTALLATION_LABEL in lease.meta.labels:
                raise not_attachable(native_id, "it is a sandbox that Sandyard made")
            if lease.status.state != "ready":
                raise not_attachable(native_id, f"it is {lease.condition}, and not ready")
            if (shape := await self._leases.shape(lease.spec.shape)).os != "linux":
                raise not_attachable(native_id, "it does not run Linux")
        network = Network.NONE if lease.status.network.egress == "deny" else Network.OPEN
        return Resource(id=lease.name, isolation=isolation_of(shape.capability), network=network, limits=shape.limits)

    async def _envd(self, resource: Resource) -> Envd | None:
        lease = await self._leases.get(resource.id)
        return await self._leases.envd(lease) if lease and lease.status.state == "ready" else None

    async def _keep_until(self, resource: Resource, deadline: float) -> None:
        if (lease := await self._leases.running(resource.id)).ends < deadline:  # its owner's terms stay if they can
            await self._leases.keep_until(lease, deadline)

    async def destroy(self, resource: Resource) -> None:
        with as_backend_error():
            await self._leases.release(resource.id)

    def assurances(self, resource: Resource) -> Assurances:
        return assurances(resource.isolation, "its guest ends its commands, and the lease keeps its own end")
