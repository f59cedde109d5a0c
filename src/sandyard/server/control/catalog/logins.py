"""Keeps each tenant's registry logins, sealed as its secrets are."""

import time

from sqlalchemy import Connection

from sandyard.images.credentials import Login
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.image import ImageError, LoginInfo, LoginRequest
from sandyard.server.control.errors import not_found
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.control.vault import Vault
from sandyard.server.store import logins
from sandyard.server.store.database import Database
from sandyard.server.store.logins import LoginRecord

MAX_LOGINS = 200  # of one tenant


def _bound_to(tenant: str, registry: str, username: str) -> list[str | None]:
    """Return what a password is sealed to, so that editing the store cannot send it to another registry."""
    return [tenant, registry, username]


class RegistryLogins:
    def __init__(self, database: Database, vault: Vault) -> None:
        self._database, self._vault = database, vault

    async def set(self, context: RequestContext, registry: str, given: LoginRequest) -> LoginInfo:
        caller = context.caller
        sealed = self._vault.seal(given.password.encode(), _bound_to(caller.tenant, registry, given.username))
        record = LoginRecord(caller.tenant, registry, given.username, sealed, caller.owner, time.time())

        def put(db: Connection) -> LoginInfo:
            if sum(each.registry != registry for each in logins.find(db, tenant=caller.tenant)) >= MAX_LOGINS:
                message = f"tenant {caller.tenant} has {MAX_LOGINS} registry logins, which is the limit; remove one"
                raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "too_many", message, retryable=True)
            logins.put(db, record)
            return context.finish(db, record.info())

        return await self._database.run(put)

    async def delete(self, context: RequestContext, registry: str) -> LoginInfo:
        def remove(db: Connection) -> LoginInfo:
            if not (found := logins.find(db, tenant=context.tenant, registry=registry)):
                raise not_found("login_not_found", f"there is no login for {registry}", "sandyard image logins")
            logins.remove(db, context.tenant, registry)
            return context.finish(db, found[0].info())

        return await self._database.run(remove)

    async def search(self, tenant: str) -> list[LoginInfo]:
        return [record.info() for record in await self._database.run(logins.find, tenant=tenant)]

    async def find(self, tenant: str, registry: str) -> Login | None:
        """Return a tenant's login for a pull, or raise `ImageError` if it cannot be read."""
        if not (found := await self._database.run(logins.find, tenant=tenant, registry=registry)):
            return None
        try:
            password = self._vault.unseal(found[0].sealed, _bound_to(tenant, registry, found[0].username))
        except SandyardError as error:
            raise ImageError("denied", f"the login for {registry} cannot be read: {error.message}") from None
        if password is None:
            message = f"the login for {registry} was sealed with another secrets.key; put that back, or log in again"
            raise ImageError("denied", message)
        return Login(found[0].username, password.decode())
