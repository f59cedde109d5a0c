"""Keeps secrets, sealed with a key that lies outside the store."""

import base64
import binascii
import hmac
import os
import re
import time
from collections import defaultdict
from dataclasses import replace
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


class Vault:
    def __init__(self, database: Database, key_file: Path) -> None:
        self._database, self._key_file = database, key_file
        self._key = b""
        self._records: dict[str, dict[str, SecretRecord]] = defaultdict(dict)
        database.observers.append(self._follow)

    async def load(self) -> None:
        for record in await self._database.run(secrets.everything):
            self._follow(record)

    def _follow(self, news: object) -> None:
        """One with nothing sealed in it has been deleted."""
        if isinstance(news, SecretRecord) and news.sealed:
            self._records[news.tenant][news.name] = news
        elif isinstance(news, SecretRecord):
            self._records[news.tenant].pop(news.name, None)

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
        header = given.header or (given.host and "Authorization: Bearer {}")
        # A plain hash would let whoever has the store try guesses.
        intent = change.intent("secret set", name, given.host, header, self.derive("request", value.hex()).hex())
        sealed = nonce + self._cipher().encrypt(nonce, value, _bound_to(caller.tenant, name, given.host, header))
        record = SecretRecord(caller.tenant, name, sealed, given.host, header, caller.owner, time.time())

        def put(db: Connection) -> SecretInfo:
            if earlier := intent.earlier(db):
                return SecretInfo.model_validate(earlier.result).model_copy(update={"replayed": True})
            if given.host:
                Applicant.of(caller, fleet.tenants[caller.tenant]).check_brokered(given.host, is_new=True)
            others = {other.lower(): other for other in secrets.names(db, caller.tenant) if other != name}
            if name.lower() in others:
                raise invalid(f"there is a secret {others[name.lower()]}, and names must differ by more than case")
            if len(others) >= MOST_SECRETS:
                message = f"tenant {caller.tenant} has {MOST_SECRETS} secrets, which is the limit; delete one"
                raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "secrets", message, retryable=True)
            secrets.put(db, record)
            announce(db, record)
            intent.record(db, None, "done", result=record.info().model_dump(mode="json"))
            return record.info()

        return await Admission(change, intent).run(self._database, put)

    async def delete(self, change: Change, name: str) -> SecretInfo:
        intent = change.intent("secret delete", name)

        def remove(db: Connection) -> SecretInfo:
            if earlier := intent.earlier(db):
                return SecretInfo.model_validate(earlier.result).model_copy(update={"replayed": True})
            record = self.find(intent.tenant, name)
            secrets.remove(db, intent.tenant, name)
            announce(db, replace(record, sealed=b""))
            intent.record(db, None, "done", result=record.info().model_dump(mode="json"))
            return record.info()

        return await self._database.run(remove)
