"""Keeps secrets, sealed with a key that lies outside the store."""

import base64
import os
import re
import time
from dataclasses import dataclass
from secrets import token_bytes
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from sandyard.model.access import KEY_PREFIX
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.sandbox import Selection
from sandyard.model.secrets import MAX_SECRET, SecretInfo, SecretValue, as_line
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.control.admitting import Admission
from sandyard.server.control.config import Fleet
from sandyard.server.control.errors import not_found
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.store import sandboxes, secrets
from sandyard.server.store.database import Database, announce
from sandyard.server.store.secrets import SecretRecord
from sandyard.server.store.secrets_key import SecretsKey

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

MAX_SECRETS = 200  # of one tenant

_NONCE_SIZE = 12
_MAX_VERSIONS = 8


def secret_bytes(given: SecretValue) -> bytes:
    try:
        value = base64.b64decode(given.value_base64, validate=True)
    except ValueError:
        raise invalid("value_base64 is not base64") from None
    if not as_line(value) or len(value) > MAX_SECRET:
        raise invalid("a secret cannot be empty, or larger than the limit of 64 KiB")
    if given.host and not re.fullmatch(rb"[ -~]{1,8000}", as_line(value)):
        raise invalid("a brokered secret goes into a header, so it must be one line of up to 8,000 ASCII characters")
    return value


def _bound_to(tenant: str, name: str, host: str | None, header: str | None) -> list[str | None]:
    """Return what a secret is sealed to, so that editing the store cannot send it elsewhere."""
    return [tenant, name, host, header]


@dataclass(frozen=True)
class _SecretsChanged:
    tenant: str
    records: list[SecretRecord]


def _publish(db: Connection, tenant: str) -> None:
    announce(db, _SecretsChanged(tenant, secrets.find(db, tenant=tenant)))


def _backends_of_holders(db: Connection, tenancy: Tenancy, secret: str) -> list[str]:
    """Return the backends with a policy on which a live sandbox has this secret. One that is starting may get any."""
    if not tenancy.backend_policies:
        return []
    live = sandboxes.search(db, tenancy.name, Selection(), before=None, limit=1_000_000).items
    holders = [info for info in live if secret in info.secrets]
    return [name for name in tenancy.backend_policies if any(i.state.starting or i.backend == name for i in holders)]


class Vault:
    def __init__(self, database: Database, key: SecretsKey) -> None:
        self._database = database
        self._key = key
        self._records: dict[str, dict[str, SecretRecord]] = {}
        self._retired: dict[str, list[SecretRecord]] = {}
        database.subscribe(self._on_announcement)

    async def load(self) -> None:
        records = await self._database.run(secrets.find)
        for tenant in {*self._records, *(record.tenant for record in records)}:
            self._on_announcement(_SecretsChanged(tenant, [record for record in records if record.tenant == tenant]))

    def _on_announcement(self, announcement: object) -> None:
        if isinstance(announcement, _SecretsChanged):
            records = announcement.records
            self._records[announcement.tenant] = {each.name: each for each in records if not each.retired_at}
            retired = [each for each in records if each.retired_at]
            self._retired[announcement.tenant] = sorted(retired, key=lambda each: each.retired_at)

    async def tidy(self) -> None:
        def forget(db: Connection, tenant: str) -> None:
            secrets.forget_retired(db)
            _publish(db, tenant)

        for tenant in [tenant for tenant, retired in self._retired.items() if retired]:
            await self._database.run(forget, tenant)

    def injected_values(self, tenant: str, name: str, since: float) -> list[SecretRecord]:
        """Return the values that a boot or a command which began at `since` may have been given."""
        earlier = [each for each in self._retired.get(tenant, ()) if each.name == name and each.retired_at >= since]
        return [each for each in (*earlier, self.of(tenant).get(name)) if each and not each.host][:_MAX_VERSIONS]

    def brokered(self, tenant: str, names: list[str]) -> list[str]:
        """Return those of the named secrets that the gateway adds to requests, and that never enter a sandbox."""
        known = self.of(tenant)
        return [name for name in names if name in known and known[name].host]

    def any_injected(self, tenant: str) -> bool:
        return bool(self._retired.get(tenant)) or any(not each.host for each in self.of(tenant).values())

    def inherited_key(self, sandbox_id: str, boot_id: str) -> str:
        """Return the API key of one boot. It is derived, so that a later server can still mask it."""
        return KEY_PREFIX + self._key.derive("key", sandbox_id, boot_id).hex()

    def fingerprint(self, text: str) -> str:
        """Return a hash of a secret for its request's record. A plain one would let the store's reader try guesses."""
        return self._key.derive("request", text).hex()

    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(self._key.derive("sealing"))

    def seal(self, value: bytes, bound_to: list[str | None]) -> bytes:
        nonce = token_bytes(_NONCE_SIZE)
        return nonce + self._cipher().encrypt(nonce, value, to_json(bound_to).encode())

    def unseal(self, sealed: bytes, bound_to: list[str | None]) -> bytes | None:
        """Decrypt a value. Return None if it was sealed with another key, or bound to something else."""
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher().decrypt(sealed[:_NONCE_SIZE], sealed[_NONCE_SIZE:], to_json(bound_to).encode())
        except InvalidTag:
            return None

    def of(self, tenant: str) -> dict[str, SecretRecord]:
        return self._records.get(tenant, {})

    def find(self, tenant: str, name: str) -> SecretRecord:
        if record := self.of(tenant).get(name):
            return record
        shown = f"secret {name}" if name.isupper() or len(name) < 16 else "such secret"  # it may be a value
        raise not_found("secret_not_found", f"there is no {shown}; set it first", "sandyard secret list")

    def value(self, record: SecretRecord) -> bytes:
        value = self.unseal(record.sealed, _bound_to(record.tenant, record.name, record.host, record.header))
        if value is None:
            message = f"secret {record.name} was sealed with another secrets.key; put that back, or set it again"
            raise SandyardError(ErrorCode.CONFLICT, "secret_unreadable", message)
        return value

    def variables(self, tenant: str, names: list[str]) -> dict[str, str]:
        found = {}
        for record in (self.find(tenant, name) for name in names):
            if record.host:
                raise invalid(f"{record.name} is brokered, and never enters a sandbox; name it when you create one")
            if b"\0" in (value := as_line(self.value(record))):
                raise invalid(f"{record.name} holds a NUL byte, and so can only be a file; name it on create")
            found[record.name] = os.fsdecode(value)
        return found

    def brokered_hosts(self, tenant: str, names: list[str]) -> list[str]:
        return [host for name in names if (host := self.find(tenant, name).host)]

    async def set(self, context: RequestContext, name: str, given: SecretValue, fleet: Fleet) -> SecretInfo:
        caller, value = context.caller, secret_bytes(given)
        old = self.of(caller.tenant).get(name)
        kept = old.header if old and old.host == given.host else None
        header = given.header or kept or (given.host and "Authorization: Bearer {}")
        sealed = self.seal(value, _bound_to(caller.tenant, name, given.host, header))
        record = SecretRecord(caller.tenant, name, sealed, given.host, header, caller.owner, time.time())

        def put(db: Connection) -> SecretInfo:
            if given.host:
                entitlements = Entitlements.of(caller, fleet.tenants[caller.tenant])
                entitlements.check_brokered(given.host, is_new=True)
                if not (old and old.host == given.host):  # a live sandbox's next request goes to the new host
                    for backend in _backends_of_holders(db, entitlements.tenancy, name):
                        entitlements.on(backend).check_brokered(given.host, is_new=True)
            current = {each.name: each for each in secrets.find(db, tenant=caller.tenant) if not each.retired_at}
            if name in current and (host := current[name].host) and not given.host:
                message = f"{name} is brokered, and would now enter sandboxes; give --host {host}, or delete it first"
                raise SandyardError(ErrorCode.CONFLICT, "secret_brokered", message)
            others = {other.lower(): other for other in current if other != name}
            if name.lower() in others:
                raise invalid(f"there is a secret {others[name.lower()]}, and names must differ by more than case")
            if len(others) >= MAX_SECRETS:
                message = f"tenant {caller.tenant} has {MAX_SECRETS} secrets, which is the limit; delete one"
                raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "secrets", message, retryable=True)
            secrets.put(db, record)
            _publish(db, record.tenant)
            return context.finish(db, record.info())

        return await Admission(context).run(put)

    async def delete(self, context: RequestContext, name: str) -> SecretInfo:
        def remove(db: Connection) -> SecretInfo:
            record = self.find(context.tenant, name)
            secrets.retire(db, context.tenant, name, time.time())
            _publish(db, context.tenant)
            return context.finish(db, record.info())

        return await self._database.run(remove)
