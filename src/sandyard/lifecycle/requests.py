"""Request IDs: what makes a repeated request attach to the first instead of acting again."""

import hashlib
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.concurrency import KeyedLock
from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, ErrorInfo, Hint, SandyardError, error_from, outcome_unknown
from sandyard.model.sandbox import Receipt, moment
from sandyard.store import operations, processes, sandboxes
from sandyard.store.database import Database, own_node
from sandyard.store.operations import Operation, Status

BULK_DELETE = "delete by filter"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(8)


@dataclass(frozen=True)
class Change:
    """Who asks for a change, and under which request ID."""

    caller: Caller
    request_id: str

    def intent(self, kind: str, *body: object) -> "Intent":
        # Defaults are left out, so that a field that a later version adds does not change the hash.
        text = json.dumps(body, sort_keys=True, default=lambda model: model.model_dump(exclude_defaults=True))
        return Intent(self.caller.tenant, self.request_id, kind, hashlib.sha256(text.encode()).hexdigest())


@dataclass(frozen=True)
class Intent:
    tenant: str
    request_id: str
    kind: str
    body_hash: str

    def conflict(self, earlier_kind: str) -> SandyardError:
        return SandyardError(
            ErrorCode.CONFLICT,
            "request_id_reused",
            f"request ID {self.request_id} was used for a different request ({earlier_kind}); give this one a new ID",
            hint=Hint(action="inspect", command=f"sandyard describe --request-id {self.request_id}"),
        )

    def earlier(self, db: Connection) -> Operation | None:
        """The same request, if it was made before. Raises if the ID was used for another."""
        operation = operations.get(db, self.tenant, self.request_id)
        if operation and (operation.kind, operation.body_hash) != (self.kind, self.body_hash):
            raise self.conflict(operation.kind).about(sandbox_id=operation.sandbox_id)
        return operation

    def record(
        self,
        db: Connection,
        sandbox_id: str | None,
        status: Status,
        *,
        process_id: str | None = None,
        result: JsonValue = None,
    ) -> None:
        key = self.tenant, self.request_id, self.kind, self.body_hash
        operations.add(db, Operation(*key, sandbox_id, process_id, status, result, time.time(), own_node(db)))

    def settle(self, db: Connection, status: Status, result: JsonValue) -> None:
        operations.settle(db, self.tenant, self.request_id, status, result)

    def release(self, db: Connection) -> None:
        """For a request that was refused with no effect, which does not use its ID up."""
        operations.remove(db, self.tenant, self.request_id)


class Requests:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._locks = KeyedLock()

    async def once(
        self,
        intent: Intent,
        sandbox_id: str | None,
        effect: Callable[[], Awaitable[JsonValue]],
        *,
        process_id: str | None = None,
    ) -> tuple[JsonValue, bool]:
        """For effects that the sandbox cannot deduplicate. Returns the result, and whether it is a replay."""

        def begin(db: Connection) -> Operation | None:
            if not (earlier := intent.earlier(db)):
                intent.record(db, sandbox_id, "pending", process_id=process_id)
            return earlier

        async with self._locks((intent.tenant, intent.request_id)):
            if earlier := await self._database.run(begin):
                return _replay(earlier), True
            try:
                result = await effect()
            except SandyardError as error:
                if error.effect == "none":
                    await self._database.run(intent.release)
                else:
                    error.about(request_id=intent.request_id, sandbox_id=sandbox_id, process_id=process_id)
                    await self._database.run(intent.settle, "failed", error.info().model_dump(mode="json"))
                raise
            await self._database.run(intent.settle, "done", result)
            return result, False

    async def receipt(self, caller: Caller, request_id: str) -> Receipt:
        return await self._database.run(_receipt, caller.tenant, request_id)


def _replay(operation: Operation) -> JsonValue:
    if operation.status == "failed":
        raise error_from(ErrorInfo.model_validate(operation.result))
    if operation.status == "pending":
        message = f"the server stopped in the middle of this {operation.kind}; look at the sandbox before repeating it"
        raise outcome_unknown("interrupted", message, operation.request_id).about(sandbox_id=operation.sandbox_id)
    return operation.result


def _receipt(db: Connection, tenant: str, request_id: str) -> Receipt:
    operation = operations.get(db, tenant, request_id)
    if not operation:
        message = f"no request with the ID {request_id} has had any effect; it is safe to send it again"
        raise SandyardError(ErrorCode.NOT_FOUND, "request_not_found", message)
    sandbox = sandboxes.get(db, operation.sandbox_id) if operation.sandbox_id else None
    process = processes.get(db, operation.process_id) if operation.process_id else None
    return Receipt(
        request_id=request_id,
        kind=operation.kind,
        status=operation.status,
        created_at=moment(operation.created_at),
        sandbox_id=operation.sandbox_id,
        process_id=operation.process_id,
        sandbox_ids=[*map(str, operation.result)]
        if operation.kind == BULK_DELETE and isinstance(operation.result, list)
        else [],
        sandbox=sandbox.info() if sandbox else None,
        process=process.info() if process else None,
        error=ErrorInfo.model_validate(operation.result) if operation.status == "failed" else None,
    )
