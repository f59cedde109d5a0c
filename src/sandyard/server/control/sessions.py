"""Tickets and sessions. Each stands for the key that got it, or for the home's own user.

A session has two halves: a cookie, which no script can read, and a secret, which no other origin can. The store holds
neither. Both are derived from the session's ID with secrets.key, so every server of a database knows them.
"""

import hmac
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Literal

from sqlalchemy import Connection

from sandyard.model.access import Caller
from sandyard.server.control.keyring import Keyring, OpenCalls, unauthenticated
from sandyard.server.store import sessions
from sandyard.server.store.database import Database
from sandyard.server.store.secrets_key import SecretsKey
from sandyard.server.store.sessions import Session as Session

TICKET_TTL, SESSION_TTL = 120, 12 * 3600
_LINGER = 150  # a ticket lasts two minutes, and a browser lets a hidden tab call once a minute

Kind = Literal["ticket", "cookie", "secret"]

_AGAIN = "run `sandyard console` again, or sign in with a key"


class Sessions:
    def __init__(self, database: Database, key: SecretsKey, keyring: Keyring, local_caller: Caller) -> None:
        self._database = database
        self._key = key
        self._keyring = keyring
        self._local_caller = local_caller
        self._run = secrets.token_hex(16)
        self._open = OpenCalls()
        self._used_until = 0.0

    @property
    def in_use(self) -> bool:
        """Whether a browser may be watching, so that a private server must not exit as idle."""
        return time.monotonic() < self._used_until

    def _token(self, kind: Kind, session_id: str, *, keyless: bool) -> str:
        """Derive a token. A keyless one ends with this process, since anything may listen on its port afterwards."""
        signature = self._key.derive("console", kind, session_id, self._run if keyless else "")
        return f"{session_id}.{signature.hex()}"

    def token(self, kind: Kind, session: Session) -> str:
        return self._token(kind, session.id, keyless=not session.key_id)

    def _id_in(self, kind: Kind, token: str, *, local: bool) -> str | None:
        """Return a genuine token's session ID, at no cost to the store. Only `local` calls may be keyless."""
        session_id = token.partition(".")[0][:64]
        wanted = (self._token(kind, session_id, keyless=keyless) for keyless in {False, local})
        genuine = token.isascii() and any(hmac.compare_digest(token, each) for each in wanted)
        return session_id if genuine else None

    def caller(self, session: Session) -> Caller:
        self._used_until = time.monotonic() + _LINGER
        return self._keyring.holder_of(session.key_id) if session.key_id else self._local_caller

    async def add(self, caller: Caller, *, ticket: bool) -> Session:
        until = time.time() + (TICKET_TTL if ticket else SESSION_TTL)
        session = Session(secrets.token_hex(12), caller.key_id, caller.tenant, ticket, until)
        await self._database.run(sessions.add, session)
        self._used_until = time.monotonic() + _LINGER
        return session

    async def redeem(self, ticket: str, *, local: bool) -> Session:
        def exchange(db: Connection, ticket_id: str) -> Session | None:
            if not (found := sessions.get(db, ticket_id)):
                return None
            sessions.remove(db, ticket_id)
            made = replace(found, id=secrets.token_hex(12), is_ticket=False, expires_at=time.time() + SESSION_TTL)
            sessions.add(db, made)
            return made

        ticket_id = self._id_in("ticket", ticket, local=local)
        session = await self._database.run(exchange, ticket_id) if ticket_id else None
        if not session:
            raise unauthenticated("bad_ticket", f"this link has been used, or is over two minutes old; {_AGAIN}")
        return session

    async def find(self, secret: str, cookies: Sequence[str], *, local: bool) -> Session:
        """Find a session by its two halves. A page on another port can add cookies of the same name, so try each."""
        session_id = self._id_in("secret", secret, local=local)
        is_whole = session_id and any(self._id_in("cookie", each, local=local) == session_id for each in cookies)
        session = await self._database.run(sessions.get, session_id) if session_id and is_whole else None
        if not session:
            raise unauthenticated("no_session", f"you are not signed in; {_AGAIN}")
        return session

    async def end(self, session: Session) -> None:
        await self._database.run(sessions.remove, session.id)
        self._used_until = 0
        self._open.cut_off(session.id)

    def while_open(self, session: Session, cut: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `cut` if the session ends on this server, or expires, within the block."""
        return self._open.watch(session.id, session.expires_at, cut)
