"""Changes in a sandbox that it cannot deduplicate by itself."""

from collections.abc import Awaitable, Callable

from pydantic import JsonValue

from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.requests import Change, Requests
from sandyard.lifecycle.service import Lifecycle
from sandyard.model.errors import SandyardError, outcome_unknown
from sandyard.model.plane import PlaneLostError


class Changes:
    def __init__(self, lifecycle: Lifecycle, requests: Requests) -> None:
        self._lifecycle = lifecycle
        self._requests = requests

    async def apply(
        self,
        change: Change,
        reference: str,
        kind: str,
        body: object,
        effect: Callable[[Live], Awaitable[JsonValue]],
        *,
        process_id: str | None = None,
    ) -> tuple[JsonValue, bool]:
        """Runs `effect` at most once for this request ID. Returns its result, and whether this is a replay."""
        sandbox_id = (await self._lifecycle.resolve(change.caller, reference)).id

        async def attempt() -> JsonValue:
            live = await self._lifecycle.attach(change.caller, sandbox_id)
            try:
                with live.in_use(), live.writing():
                    return await effect(live)
            except PlaneLostError as loss:
                error = await self._lifecycle.explain_loss(sandbox_id, str(loss))
                if error.retryable:
                    message = f"the connection to the sandbox broke during this {kind}; look before repeating it"
                    error = outcome_unknown("connection_lost", message, change.request_id)
                error.effect = "unknown"
                raise error from loss

        try:
            intent = change.intent(kind, reference, process_id, body)
            return await self._requests.once(intent, sandbox_id, attempt, process_id=process_id)
        except SandyardError as error:
            raise error.about(sandbox_id=sandbox_id, process_id=process_id) from None
