"""Request IDs: a repeated request gets the outcome of the first, and never acts again.

A change is recorded under its request ID in the transaction that makes it. `RequestContext.record` refuses an ID that
is on record already, which undoes that transaction. The operation then answers as its `Replay` says. A handler that
returns without having recorded its request is reported as a bug.
"""

import hashlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

from pydantic import BaseModel, JsonValue
from sqlalchemy import Connection

from sandyard.concurrency import KeyedLock
from sandyard.model.access import Caller
from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, ErrorInfo, Hint, SandyardError, error_from, outcome_unknown, reconcile_hint
from sandyard.model.sandbox import Receipt, moment
from sandyard.server.store import erasing, idempotency, processes, sandboxes
from sandyard.server.store.database import Database, own_node
from sandyard.server.store.idempotency import IdempotencyRecord, Status
from sandyard.server.store.secrets_key import SecretsKey

_M = TypeVar("_M", bound=Model)

BULK_DELETE = "delete by filter"


def _as_json(value: object) -> object:
    return value.model_dump(exclude_defaults=True) if isinstance(value, BaseModel) else str(value)


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(8)


class RepeatedRequestError(Exception):
    """The same request was made before, under the same ID."""

    def __init__(self, earlier: IdempotencyRecord) -> None:
        self.earlier = earlier


class RequestContext:
    """Who asks for a change, under which request ID, and what makes it this request and no other."""

    def __init__(
        self, database: Database, key: SecretsKey, locks: KeyedLock, caller: Caller, request_id: str, kind: str
    ) -> None:
        self.database = database
        self.caller = caller
        self.request_id = request_id
        self.kind = kind
        self.fingerprint = ""  # empty until `identify` is called
        self._key = key
        self._locks = locks
        self._held: AsyncExitStack | None = None
        self._has_variables = False
        self._recorded_at: float | None = None  # tells this request's own record from that of a twin

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    @property
    def has_recorded(self) -> bool:
        return self._recorded_at is not None

    def identify(self, *parts: object) -> None:
        """Set what another request must have in common with this one to count as its repeat."""
        # Defaults are left out, so that a field that a later version adds does not change the hash.
        text = json.dumps(parts, sort_keys=True, default=_as_json)
        self._has_variables = any(key in text for key in ('"env": {', '"build_args": {', '"copies": ['))
        self.fingerprint = hashlib.sha256(text.encode()).hexdigest()

    def step(self, kind: str) -> "RequestContext":
        """Return the context of a change that the server makes for this request, under a new ID."""
        return RequestContext(self.database, self._key, self._locks, self.caller, new_id("req_"), kind)

    def take_over(self, earlier: IdempotencyRecord) -> None:
        """Treat the first request's record as this one's, so that a repeat can finish what was cut short."""
        self._recorded_at = earlier.created_at

    @property
    def stored_fingerprint(self) -> str:
        return erasing.keyed(self._key, self.fingerprint) if self._has_variables else self.fingerprint

    def conflict(self, earlier_kind: str) -> SandyardError:
        return SandyardError(
            ErrorCode.CONFLICT,
            "request_id_reused",
            f"request ID {self.request_id} was used for a different request ({earlier_kind}); give this one a new ID",
            hint=Hint(action="inspect", command=f"sandyard describe --request-id {self.request_id}"),
        )

    def stored(self, db: Connection) -> IdempotencyRecord | None:
        """Return what is on record under this request ID, whichever request wrote it."""
        return idempotency.get(db, self.tenant, self.request_id)

    def check(self, db: Connection) -> IdempotencyRecord | None:
        """Return this request's own record, if it has one. Raise if another request has used its ID."""
        found = self.stored(db)
        if not found or found.created_at == self._recorded_at:
            return found
        if not self.fingerprint:  # its body has yet to be read
            return None
        is_keyed = found.body_hash.startswith(erasing.KEYED)
        expected = erasing.keyed(self._key, self.fingerprint) if is_keyed else self.fingerprint
        if (found.kind, found.body_hash) != (self.kind, expected):
            raise self.conflict(found.kind).about(sandbox_id=found.sandbox_id)
        raise RepeatedRequestError(found)

    async def claim(self) -> None:
        """Wait for a twin of this request that is under way, and raise if that has made this one a repeat.

        A handler that must read a stream to `identify` its request calls this afterwards. Were the ID held during that,
        an upload that has stalled would hold up its own retry.
        """
        if self._held:
            await self._held.enter_async_context(self._locks((self.tenant, self.request_id)))
        await self.database.run(self.check)

    @asynccontextmanager
    async def first_time(self, *, records_first: bool) -> AsyncIterator[None]:
        """Guard a request's handler, and raise `RepeatedRequestError` if the request turns out to be a repeat.

        If the handler's first effect is to record the request, that finds a repeat. Any other must not begin twice, so
        its repeats wait until it has ended.
        """
        async with AsyncExitStack() as self._held:
            if self.fingerprint and not records_first:
                await self.claim()
            try:
                yield
            except SandyardError as error:
                # A repeat gets its answer even where a new request is refused, as for the name that the first took.
                if self.fingerprint and error.subtype != "database":
                    await self.database.run(self.check)
                raise
        if self.fingerprint and not self.has_recorded:
            raise RuntimeError(f"the handler of {self.kind!r} did not record its request, so a repeat would act again")

    def record(
        self,
        db: Connection,
        sandbox_id: str | None = None,
        status: Status = "done",
        *,
        process_id: str | None = None,
        result: JsonValue = None,
    ) -> None:
        """Put this request on record, or update its record. Call it in the transaction that makes the change."""
        if self.check(db):
            idempotency.settle(db, self.tenant, self.request_id, status, result)
            return
        self._recorded_at = time.time()
        key = self.tenant, self.request_id, self.kind, self.stored_fingerprint
        outcome = sandbox_id, process_id, status, result
        idempotency.add(db, IdempotencyRecord(*key, *outcome, self._recorded_at, own_node(db)))

    def finish(self, db: Connection, answer: _M) -> _M:
        """Record this request as done, with the answer that a repeat gets."""
        self.record(db, result=answer.model_dump(mode="json"))
        return answer

    def fail(self, db: Connection, error: SandyardError) -> None:
        """Record the error that a repeat gets, if this request is on record as pending."""
        own = self.stored(db)
        if own and (own.status, own.created_at) == ("pending", self._recorded_at):
            idempotency.settle(db, self.tenant, self.request_id, "failed", error.info().model_dump(mode="json"))

    def release(self, db: Connection) -> None:
        """Give the ID back. A request that was refused with no effect does not use it up."""
        idempotency.remove(db, self.tenant, self.request_id)

    async def at_most_once(
        self, sandbox_id: str, effect: Callable[[], Awaitable[JsonValue]], *, process_id: str | None = None
    ) -> JsonValue:
        """Run an effect that is no transaction: record it as pending, run it, and record how it went."""
        await self.database.run(self.record, sandbox_id, "pending", process_id=process_id)
        try:
            result = await effect()
        except SandyardError as error:
            if error.effect == "none":
                await self.database.run(self.release)
            else:
                error.about(request_id=self.request_id, sandbox_id=sandbox_id, process_id=process_id)
                await self.database.run(self.fail, error)
            raise
        await self.database.run(idempotency.settle, self.tenant, self.request_id, "done", result)
        return result


def error_of(failed: IdempotencyRecord) -> SandyardError:
    return error_from(ErrorInfo.model_validate(failed.result))


def result_of(earlier: IdempotencyRecord) -> JsonValue:
    """Return the result of an earlier request that has ended, or raise its error."""
    if earlier.status == "failed":
        raise error_of(earlier)
    if earlier.status == "pending":
        message = f"the server stopped in the middle of this {earlier.kind}; look at the sandbox before repeating it"
        error = outcome_unknown("interrupted", message, earlier.request_id)
        raise error.about(sandbox_id=earlier.sandbox_id, process_id=earlier.process_id)
    return earlier.result


def _receipt(db: Connection, tenant: str, request_id: str) -> Receipt:
    record = idempotency.get(db, tenant, request_id)
    if not record:
        message = (
            f"no request with the ID {request_id} has had any effect so far, but it may still be on its way; "
            f"it is safe to send it again only under the same ID, so repeat its command with --request-id {request_id}"
        )
        raise SandyardError(ErrorCode.NOT_FOUND, "request_not_found", message, hint=reconcile_hint(request_id))
    sandbox = sandboxes.get(db, record.sandbox_id) if record.sandbox_id else None
    process = processes.get(db, record.process_id) if record.process_id else None
    deleted = record.result if record.kind == BULK_DELETE and isinstance(record.result, list) else []
    return Receipt(
        request_id=request_id,
        kind=record.kind,
        status=record.status,
        created_at=moment(record.created_at),
        sandbox_id=record.sandbox_id,
        process_id=record.process_id,
        sandbox_ids=[str(each) for each in deleted],
        sandbox=sandbox.info() if sandbox else None,
        process=process.info() if process else None,
        error=ErrorInfo.model_validate(record.result) if record.status == "failed" else None,
    )


class Requests:
    """Makes request contexts, and says what became of a request ID."""

    def __init__(self, database: Database, key: SecretsKey) -> None:
        self._database = database
        self._key = key
        self._locks = KeyedLock()

    def context(self, caller: Caller, kind: str, request_id: str | None = None) -> RequestContext:
        return RequestContext(self._database, self._key, self._locks, caller, request_id or new_id("req_"), kind)

    async def receipt(self, caller: Caller, request_id: str) -> Receipt:
        return await self._database.run(_receipt, caller.tenant, request_id)
