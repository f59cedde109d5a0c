"""Sets up a machine that has started, and stops and resumes it. Boat saves its disk, and restores it to a new one."""

import secrets
import time

from boat_sdk.models.resume_request import ResumeRequest
from boat_sdk.models.sandbox import Sandbox
from boat_sdk.models.update_sandbox_request import UpdateSandboxRequest

from sandyard.backends.boat import notes
from sandyard.backends.boat.account import Account, first_ttl, limits_of
from sandyard.backends.boat.shell import HOME, STATE
from sandyard.backends.contract import Stopping, failed
from sandyard.backends.hosted.calls import CallError, as_backend_error, polls
from sandyard.backends.statuses import suppress_status
from sandyard.model.plane import Instance
from sandyard.model.request import SandboxRequest

_WORKDIR = f"{HOME}/workspace"
_STOP_TIMEOUT = 20  # of one try; Boat goes on saving, and the server asks again


class Boots(Stopping):
    def __init__(self, account: Account) -> None:
        self._account = account
        self._api = account.api

    async def set_up(self, sandbox_id: str, machine: str, request: SandboxRequest, *, resumed: bool) -> Instance:
        """Give the boot a state folder of its own, so that no claim or history of another boot is taken for its own.

        A copy must hold nothing of its source's commands, so it waits for all its files, and fails if those stay.
        A resume does neither, since that could keep a sandbox from its own files for good. For the same reason,
        neither fails on what a command has put in the working folder's place.
        """
        found = await self._account.await_ready(machine, whole=not resumed)
        state = f"{STATE}/boot-{secrets.token_hex(8)}"
        clear = f"rm -rf {STATE} {'2>/dev/null;' if resumed else '&&'}"
        script = f"mkdir -p {_WORKDIR} 2>/dev/null; {clear} mkdir -p -m 700 {STATE} {state}"
        await self._account.prepare(machine, script)
        expires_at = time.time() + request.ttl
        name = notes.name_for(sandbox_id, expires_at, kept=resumed or request.on_expiry == "stop")
        await self._account.stop_at(machine, expires_at, name)
        return Instance(
            handle={"version": 2, "machine": machine, "state": state},
            expires_at=expires_at,
            limits=limits_of(found),
            env={},
            user="user",
            workdir=_WORKDIR,
            other_users=False,
        )

    async def _mark_kept(self, sandbox_id: str, found: Sandbox) -> None:
        if found.state not in notes.OVER and not notes.is_kept(found):
            name = notes.name_for(sandbox_id, notes.deadline_of(found) or time.time(), kept=True)
            await self._api.call(self._api.sdk.update, found.id, UpdateSandboxRequest(name=name))

    async def keep_files(self, sandbox_id: str) -> None:
        with as_backend_error():
            for found in await self._account.machines(sandbox_id):
                await self._mark_kept(sandbox_id, found)

    async def _stop(self, found: Sandbox, within: float) -> bool:
        """Never force it, which would lose what was written since Boat last saved the disk."""
        if found.state == "archived":
            return notes.has_files(found)
        try:
            await self._api.call(self._api.sdk.stop, found.id)
        except CallError:  # it may have stopped meanwhile, or by a try whose answer was lost
            if (now := await self._account.get(found.id)) and now.state not in notes.OVER:
                raise
        async for _ in polls(within):
            if not (now := await self._account.get(found.id)):
                return False
            if now.state in notes.OVER - {"archiving"}:
                return notes.has_files(now)
            if now.stop and now.stop.status == "failing":
                raise failed(f"Boat cannot save its disk, and goes on trying: {(now.stop.error or '')[:500]}")
        raise failed("Boat is still saving its disk")

    async def stop(self, sandbox_id: str) -> bool:
        with as_backend_error():
            for found in await self._account.machines(sandbox_id):
                with suppress_status(404, 409):  # it has just ended
                    await self._mark_kept(sandbox_id, found)
                return await self._stop(found, _STOP_TIMEOUT)
        return False

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        machine = str(instance.handle["machine"])
        asked = ResumeRequest(noEnv=True, ttlSeconds=first_ttl(request))
        with as_backend_error():
            if not ((found := await self._account.get(machine)) and await self._stop(found, request.startup_timeout)):
                raise failed("Boat no longer has its disk")
            try:
                await self._api.call(self._api.sdk.resume, machine, asked)
            except CallError as error:  # a resume has no idempotency key, so the repeat of one that worked is refused
                if not (error.in_doubt and (found := await self._account.get(machine))) or found.state in notes.OVER:
                    raise
            return await self.set_up(sandbox_id, machine, request, resumed=True)
