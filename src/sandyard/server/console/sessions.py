"""Tickets and sessions. Each stands for the key that got it, or for the home's own user.

A session has two halves: a cookie, which no script can read, and a secret, which no other origin can. The store holds
neither. Both are derived from the session's ID with secrets.key, so every server of a database knows them.
"""

import asyncio
import hmac
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from sqlalchemy import Connection

from sandyard.model.access import Caller
from sandyard.server.keyring import unauthenticated
from sandyard.server.services import Services
from sandyard.store import sessions
from sandyard.store.sessions import Session

TICKET_LASTS, SESSION_LASTS = 120, 12 * 3600

Kind = Literal["ticket", "cookie", "secret"]

_AGAIN = "run `sandyard console` again, or sign in with a key"


class Sessions:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._run = secrets.token_hex(16)
        self._open: dict[str, set[Callable[[], None]]] = defaultdict(set)

    def _token(self, kind: Kind, session_id: str, *, keyless: bool) -> str:
        """One with no key ends with this process, since anything may listen on its port afterwards."""
        return f"{session_id}.{self._services.vault.derive('console', kind, session_id, self._run * keyless).hex()}"

    def token(self, kind: Kind, session: Session) -> str:
        return self._token(kind, session.id, keyless=not session.key_id)

    def _id_in(self, kind: Kind, token: str, *, local: bool) -> str | None:
        """Without the store, so that a stranger's call costs it nothing. Only `local` calls can do without a key."""
        session_id = token.partition(".")[0][:64]
        wanted = (self._token(kind, session_id, keyless=keyless) for keyless in {False, local})
        genuine = token.isascii() and any(hmac.compare_digest(token, each) for each in wanted)
        return session_id if genuine else None

    def caller(self, session: Session) -> Caller:
        return self._services.keyring.holder_of(session.key_id) if session.key_id else self._services.local_caller

    async def add(self, caller: Caller, *, ticket: bool) -> Session:
        until = time.time() + (TICKET_LASTS if ticket else SESSION_LASTS)
        session = Session(secrets.token_hex(12), caller.key_id, caller.tenant, ticket, until)
        await self._services.database.run(sessions.add, session)
        return session

    async def redeem(self, ticket: str, *, local: bool) -> Session:
        def exchange(db: Connection, ticket_id: str) -> Session | None:
            if not (found := sessions.get(db, ticket_id)):
                return None
            sessions.remove(db, ticket_id)
            made = replace(found, id=secrets.token_hex(12), is_ticket=False, expires_at=time.time() + SESSION_LASTS)
            sessions.add(db, made)
            return made

        ticket_id = self._id_in("ticket", ticket, local=local)
        session = await self._services.database.run(exchange, ticket_id) if ticket_id else None
        if not session:
            raise unauthenticated("bad_ticket", f"this link has been used, or is over two minutes old; {_AGAIN}")
        return session

    async def find(self, secret: str, cookies: Sequence[str], *, local: bool) -> Session:
        """A page on another port can add cookies of the same name, so each is tried."""
        session_id = self._id_in("secret", secret, local=local)
        is_whole = session_id and any(self._id_in("cookie", each, local=local) == session_id for each in cookies)
        session = await self._services.database.run(sessions.get, session_id) if session_id and is_whole else None
        if not session:
            raise unauthenticated("no_session", f"you are not signed in; {_AGAIN}")
        return session

    async def end(self, session: Session) -> None:
        await self._services.database.run(sessions.remove, session.id)
        for cut in self._open.pop(session.id, ()):
            cut()

    @contextmanager
    def while_open(self, session: Session, cut: Callable[[], None]) -> Iterator[None]:
        """A call that is open on this server when its session ends is cut off."""
        timer = asyncio.get_running_loop().call_later(session.expires_at - time.time(), cut)
        (calls := self._open[session.id]).add(call := lambda: cut())  # noqa: PLW0108 - one for each call
        try:
            yield
        finally:
            timer.cancel()
            calls.discard(call)
            if not calls:
                self._open.pop(session.id, None)
