"""Keeps secrets, sealed with a key that lies outside the store."""

import base64
import binascii
import hmac
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from secrets import token_bytes
from typing import TYPE_CHECKING

from sqlalchemy import Connection

from sandyard.admission.applicant import Applicant
from sandyard.lifecycle.admitting import Admission
from sandyard.lifecycle.requests import Change
from sandyard.lifecycle.router import Fleet
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.request import SandboxRequest
from sandyard.model.secrets import MAX_SECRET, SecretInfo, SecretValue, as_line
from sandyard.store import secrets
from sandyard.store.database import Database, announce
from sandyard.store.secrets import SecretRecord

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

MOST_SECRETS = 200  # of one tenant

_KEY_SIZE, _NONCE_SIZE = 32, 12
_MOST_VERSIONS = 8


def _decode(given: SecretValue) -> bytes:
    try:
        value = base64.b64decode(given.value_base64, validate=True)
    except (binascii.Error, ValueError):
        raise invalid("value_base64 is not base64") from None
    if not as_line(value) or len(value) > MAX_SECRET:
        raise invalid("a secret cannot be empty, or larger than the limit of 64 KiB")
    if given.host and not re.fullmatch(rb"[ -~]{1,8000}", as_line(value)):
        raise invalid("a brokered secret goes into a header, so it must be one line of up to 8,000 ASCII characters")
    return value


def _bound_to(tenant: str, name: str, host: str | None, header: str | None) -> bytes:
    """Whoever can change the store, but lacks the key, cannot send a secret elsewhere."""
    return to_json([tenant, name, host, header]).encode()


@dataclass(frozen=True)
class _Held:
    tenant: str
    records: list[SecretRecord]


def _publish(db: Connection, tenant: str) -> None:
    announce(db, _Held(tenant, secrets.of_tenant(db, tenant)))


class Vault:
    def __init__(self, database: Database, key_file: Path) -> None:
        self._database, self._key_file = database, key_file
        self._key = b""
        self._records: dict[str, dict[str, SecretRecord]] = {}
        self._retired: dict[str, list[SecretRecord]] = {}
        database.observers.append(self._follow)

    async def load(self) -> None:
        records = await self._database.run(secrets.everything)
        for tenant in {*self._records, *(record.tenant for record in records)}:
            self._follow(_Held(tenant, [record for record in records if record.tenant == tenant]))

    def _follow(self, news: object) -> None:
        if isinstance(news, _Held):
            self._records[news.tenant] = {each.name: each for each in news.records if not each.retired_at}
            self._retired[news.tenant] = sorted(
                (each for each in news.records if each.retired_at), key=lambda each: each.retired_at
            )

    async def tidy(self) -> None:
        def forget(db: Connection, tenant: str) -> None:
            secrets.forget_retired(db)
            _publish(db, tenant)

        for tenant in [tenant for tenant, retired in self._retired.items() if retired]:
            await self._database.run(forget, tenant)

    def entered(self, tenant: str, name: str, since: float) -> list[SecretRecord]:
        """The values that a boot or a command which began then may have been given."""
        earlier = [each for each in self._retired.get(tenant, ()) if each.name == name and each.retired_at >= since]
        return [each for each in (*earlier, self.of(tenant).get(name)) if each and not each.host][:_MOST_VERSIONS]

    def any_entered(self, tenant: str) -> bool:
        return bool(self._retired.get(tenant)) or any(not each.host for each in self.of(tenant).values())

    def _load_key(self) -> bytes:
        try:
            if not os.path.lexists(self._key_file):
                with open(os.open(new := f"{self._key_file}.new", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(token_bytes(_KEY_SIZE))
                    file.flush()
                    os.fsync(file.fileno())
                os.replace(new, self._key_file)
            if len(key := self._key_file.read_bytes()) >= _KEY_SIZE:
                return key
            why = f"it has fewer than {_KEY_SIZE} bytes"
        except OSError as error:
            why = str(error.strerror)
        raise SandyardError(ErrorCode.UNAVAILABLE, "secrets_key", f"the server cannot use its secrets.key ({why})")

    def derive(self, *purpose: str) -> bytes:
        self._key = self._key or self._load_key()
        return hmac.digest(self._key, to_json(purpose).encode(), "sha256")

    def _cipher(self) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        return AESGCM(self.derive("sealing"))

    def of(self, tenant: str) -> dict[str, SecretRecord]:
        return self._records.get(tenant, {})

    def find(self, tenant: str, name: str) -> SecretRecord:
        if record := self.of(tenant).get(name):
            return record
        shown = f"secret {name}" if name.isupper() or len(name) < 16 else "such secret"  # it may be a value
        hint = Hint(action="list", command="sandyard secret list")
        raise SandyardError(ErrorCode.NOT_FOUND, "secret_not_found", f"there is no {shown}; set it first", hint=hint)

    def value(self, record: SecretRecord) -> bytes:
        from cryptography.exceptions import InvalidTag

        bound = _bound_to(record.tenant, record.name, record.host, record.header)
        try:
            return self._cipher().decrypt(record.sealed[:_NONCE_SIZE], record.sealed[_NONCE_SIZE:], bound)
        except InvalidTag:
            message = f"secret {record.name} was sealed with another secrets.key; put that back, or set it again"
            raise SandyardError(ErrorCode.CONFLICT, "secret_unreadable", message) from None

    def variables(self, tenant: str, names: list[str]) -> dict[str, str]:
        found = {}
        for record in (self.find(tenant, name) for name in names):
            if record.host:
                raise invalid(f"{record.name} is brokered, and never enters a sandbox; name it when you create one")
            if b"\0" in (value := as_line(self.value(record))):
                raise invalid(f"{record.name} holds a NUL byte, and so can only be a file; name it on create")
            found[record.name] = os.fsdecode(value)
        return found

    def vet(self, applicant: Applicant, request: SandboxRequest) -> None:
        for name in request.secrets:
            if host := self.find(applicant.tenancy.name, name).host:
                applicant.check_brokered(host, is_new=False)

    async def set(self, change: Change, name: str, given: SecretValue, fleet: Fleet) -> SecretInfo:
        caller, value, nonce = change.caller, _decode(given), token_bytes(_NONCE_SIZE)
        old = self.of(caller.tenant).get(name)
        kept = old.header if old and old.host == given.host else None
        header = given.header or kept or (given.host and "Authorization: Bearer {}")
        # A plain hash would let whoever has the store try guesses.
        intent = change.intent("secret set", name, given.host, given.header, self.derive("request", value.hex()).hex())
        sealed = nonce + self._cipher().encrypt(nonce, value, _bound_to(caller.tenant, name, given.host, header))
        record = SecretRecord(caller.tenant, name, sealed, given.host, header, caller.owner, time.time())

        def put(db: Connection) -> SecretInfo:
            if earlier := intent.earlier(db):
                return SecretInfo.model_validate(earlier.result).model_copy(update={"replayed": True})
            if given.host:
                Applicant.of(caller, fleet.tenants[caller.tenant]).check_brokered(given.host, is_new=True)
            current = {each.name: each for each in secrets.of_tenant(db, caller.tenant) if not each.retired_at}
            if name in current and (host := current[name].host) and not given.host:
                message = f"{name} is brokered, and would now enter sandboxes; give --host {host}, or delete it first"
                raise SandyardError(ErrorCode.CONFLICT, "secret_brokered", message)
            others = {other.lower(): other for other in current if other != name}
            if name.lower() in others:
                raise invalid(f"there is a secret {others[name.lower()]}, and names must differ by more than case")
            if len(others) >= MOST_SECRETS:
                message = f"tenant {caller.tenant} has {MOST_SECRETS} secrets, which is the limit; delete one"
                raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "secrets", message, retryable=True)
            secrets.put(db, record)
            _publish(db, record.tenant)
            intent.record(db, None, "done", result=record.info().model_dump(mode="json"))
            return record.info()

        return await Admission(change, intent).run(self._database, put)

    async def delete(self, change: Change, name: str) -> SecretInfo:
        intent = change.intent("secret delete", name)

        def remove(db: Connection) -> SecretInfo:
            if earlier := intent.earlier(db):
                return SecretInfo.model_validate(earlier.result).model_copy(update={"replayed": True})
            record = self.find(intent.tenant, name)
            secrets.retire(db, intent.tenant, name, time.time())
            _publish(db, intent.tenant)
            intent.record(db, None, "done", result=record.info().model_dump(mode="json"))
            return record.info()

        return await self._database.run(remove)
