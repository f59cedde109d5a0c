"""Puts a sandbox's secrets and its key into each of its boots, and keeps them out of its output."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from sandyard.backends.contract import DataPlane, Driver
from sandyard.execution.vault import Vault
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.provisioning import FurnishError
from sandyard.model.access import KEY_PREFIX
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.plane import Context, Instance
from sandyard.model.sandbox import INJECTION_FAILED, FailureCategory
from sandyard.model.secrets import API_HOST, FOLDER, KEY_FILE, broker_host
from sandyard.model.tree import Entry, TreeEncoder
from sandyard.store.records import SandboxRecord

_SLACK = 5  # seconds between reading a value and recording what it went into


async def _one_file(data: bytes) -> AsyncIterator[bytes]:
    encoder = TreeEncoder()
    yield encoder.entry(Entry("file", mode=0o400)) + encoder.contents(data) + encoder.end_file()[0] + encoder.end()


class Injector:
    """`register` makes a key valid for a sandbox."""

    def __init__(self, vault: Vault, register: Callable[[SandboxRecord, str], Awaitable[None]]) -> None:
        self._vault, self._register = vault, register

    def _key(self, record: SandboxRecord, plane: DataPlane) -> str:
        """It is derived, so that a later server can still mask it."""
        return KEY_PREFIX + self._vault.derive("key", record.id, plane.boot_id).hex()

    async def furnish(self, record: SandboxRecord, _: Driver, instance: Instance, plane: DataPlane) -> None:
        assert record.placement
        try:
            wanted = [self._vault.find(record.tenant, name) for name in record.request.secrets]
            if any(each.host for each in wanted) and "gateway" not in record.placement.features:
                raise invalid(f"backend {record.placement.backend} has no gateway to broker a secret")
            files = {f"{FOLDER}/{each.name}": self._vault.value(each) for each in wanted if not each.host}
            if record.request.inherit_auth:
                await self._register(record, key := self._key(record, plane))
                files[KEY_FILE] = key.encode()
            for path, data in files.items():
                await plane.put(Context(instance.user, "/"), path, _one_file(data))
        except SandyardError as error:
            message = f"its {'key' if record.request.inherit_auth else 'secrets'} could not be put in: {error.message}"
            raise FurnishError(FailureCategory.INFRASTRUCTURE_ERROR, message, INJECTION_FAILED) from None

    def _values(self, tenant: str, names: list[str], since: float) -> list[bytes]:
        values = []
        for record in (each for name in names for each in self._vault.entered(tenant, name, since - _SLACK)):
            with suppress(SandyardError):
                values.append(self._vault.value(record))
        return values

    def hold(self, live: Live) -> None:
        record, request = live.record, live.record.request
        own = self._values(record.tenant, request.secrets, record.up_since or 0)
        for secret in filter(None, map(self._vault.of(record.tenant).get, request.secrets)):
            live.env |= {f"{secret.name}_URL": f"http://{broker_host(secret.name)}"} if secret.host else {}
        if request.inherit_auth:
            live.env |= {"SANDYARD_URL": f"http://{API_HOST}", "SANDYARD_API_KEY_FILE": KEY_FILE}
            with suppress(SandyardError):
                own.append(self._key(record, live.plane).encode())
        live.hidden = lambda process: own + self._values(record.tenant, process.secrets, process.created_at)
