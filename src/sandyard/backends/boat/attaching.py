"""Attaches a machine that Sandyard did not make. It keeps its name and its labels, and is never stopped or resumed.

Boat's own auto-stop is the owner's, so a small process in the machine ends the sandbox's commands at the ttl.
"""

import math
import re
import time

from boat_sdk.models.command_request import CommandRequest
from boat_sdk.models.sandbox import Sandbox

from sandyard.backends.boat import notes
from sandyard.backends.boat.account import LONGEST_TTL, Account, limits_of
from sandyard.backends.boat.machine import READY, Machine
from sandyard.backends.boat.shell import HOME, STATE, library, quoted
from sandyard.backends.contained import ID_LABEL, INSTALLATION_LABEL
from sandyard.backends.contract import Alive, Attaching, DataPlane, Ended, failed, not_attachable
from sandyard.backends.hosted.calls import as_backend_error, polls
from sandyard.backends.hosted.plane import HostedPlane
from sandyard.model.capabilities import Assurances
from sandyard.model.plane import Instance, Resource
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory

_MACHINE_ID = re.compile(r"bx_[a-z0-9]{8}")
_GRACE = 60  # a machine outlives the sandbox by up to this, so that it can still be cleaned up
_WATCHER_TIMEOUT = 30


def _state(sandbox_id: str) -> str:
    return f"{STATE}-{sandbox_id}"


def _watcher(sandbox_id: str) -> str:
    return f"SANDYARD_WATCHES={sandbox_id}"


def _script(sandbox_id: str, calls: str) -> str:
    variables = f"DIR={quoted(_state(sandbox_id))}\nWATCHER={quoted(_watcher(sandbox_id))}\n"
    return f"{library('process.sh')}{library('attached.sh')}{variables}{calls}"


def _release(sandbox_id: str) -> str:
    return _script(sandbox_id, 'release "$WATCHER"')


def _why_not(found: Sandbox) -> str | None:
    if {INSTALLATION_LABEL, ID_LABEL} & (found.labels or {}).keys():
        return "it is a sandbox that Sandyard made"
    if found.state not in READY:
        return f"its state at Boat is {found.state}; attach it once it runs"
    if found.stop and found.stop.status in ("pending", "failing"):
        return "Boat is stopping it; resume it first"
    if found.access == "view":
        return "it is private to another member of the organization, who must share it first"
    if found.monitoring is False:
        return "its monitoring is off, and without Boat's command history a command could run twice"
    return None


class _AttachedMachine(Machine):
    def __init__(self, account: Account, machine: str, sandbox_id: str, history_delay: float) -> None:
        super().__init__(account.api, machine, _state(sandbox_id), history_delay)
        self._sandbox_id = sandbox_id

    async def look(self) -> None:
        """The machine may have been stopped and resumed since the last look."""
        await super().look()
        if not self.gone.is_set() and (await self.run(_script(self._sandbox_id, "is_watched"))).exit_code:
            self.gone.set()

    async def end(self) -> None:
        await self.run(_release(self._sandbox_id))


class AttachedMachines(Attaching):
    def __init__(self, account: Account, history_delay: float) -> None:
        self._account = account
        self._history_delay = history_delay

    async def look_up(self, native_id: str) -> Resource | None:
        if not _MACHINE_ID.fullmatch(native_id):
            raise not_attachable(native_id, "give the machine's ID at Boat, such as bx_23456789")
        with as_backend_error():
            if not (found := await self._account.get(native_id)):
                return None
        if why := _why_not(found):
            raise not_attachable(native_id, why)
        why_kept = "it belongs to another member of the organization" if found.access == "use" else None
        limits = limits_of(found)
        return Resource(id=found.id, isolation=Isolation.VM, network=Network.OPEN, limits=limits, why_kept=why_kept)

    async def _is_watched(self, sandbox_id: str, machine: str) -> bool:
        return not (await self._account.run(machine, _script(sandbox_id, "is_watched"))).exit_code

    async def _start_watcher(self, sandbox_id: str, machine: str) -> None:
        """A second one, after an answer that was lost, does no harm."""
        line = "exec " + quoted("env", _watcher(sandbox_id), "bash", "-c", _script(sandbox_id, "watch"))
        api = self._account.api
        await api.call(api.sdk.command, machine, CommandRequest(command=line, detached=True))
        async for _ in polls(_WATCHER_TIMEOUT):
            if await self._is_watched(sandbox_id, machine):
                return
        raise failed("the process that would end its commands at the ttl did not start")

    async def adopt(self, sandbox_id: str, resource: Resource, request: SandboxRequest) -> Instance:
        state = _state(sandbox_id)
        with as_backend_error():
            begin = f'mkdir -p -m 700 "$DIR" && live_for {math.ceil(request.ttl) + _WATCHER_TIMEOUT} exactly'
            await self._account.prepare(resource.id, _script(sandbox_id, begin))
            await self._start_watcher(sandbox_id, resource.id)
            expires_at = time.time() + request.ttl
            await self._live_until(sandbox_id, resource.id, expires_at, first=True)
        return Instance(
            handle={"version": 2, "machine": resource.id, "state": state},
            expires_at=expires_at,
            limits=resource.limits,
            env={},
            user="user",
            workdir=HOME,
            other_users=False,
        )

    async def _live_until(self, sandbox_id: str, machine: str, deadline: float, *, first: bool = False) -> None:
        if not (found := await self._account.get(machine)) or found.state not in READY:
            raise failed(f"{machine} no longer runs at Boat")
        # The margin between the two keeps a clock that is a little off from shortening its life.
        if found.archive_after and found.archive_after.timestamp() < deadline + _GRACE / 2:
            await self._account.stop_at(machine, max(min(deadline + _GRACE, time.time() + LONGEST_TTL), deadline))
        call = f"is_watched && live_for {math.ceil(deadline - time.time())}{' exactly' if first else ''}"
        if (await self._account.run(machine, _script(sandbox_id, call))).exit_code:
            raise failed(f"its deadline could not be written to {_state(sandbox_id)}")

    async def extend(self, sandbox_id: str, resource: Resource, instance: Instance, deadline: float) -> None:
        with as_backend_error():
            await self._live_until(sandbox_id, resource.id, deadline)

    async def find(self, sandbox_id: str, resource: Resource) -> Alive | Ended | None:
        with as_backend_error():
            if not (found := await self._account.get(resource.id)):
                return None
            if found.state not in READY:
                why = f"{resource.id} no longer runs at Boat: {(found.error or f'its state is {found.state}')[:500]}"
            elif await self._is_watched(sandbox_id, resource.id):
                return Alive()
            else:
                why = f"{resource.id} was restarted, or Sandyard's process or folder in it was removed"
        return Ended(None, Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=why))

    async def connect(self, sandbox_id: str, resource: Resource, instance: Instance) -> DataPlane:
        return HostedPlane(_AttachedMachine(self._account, resource.id, sandbox_id, self._history_delay), sandbox_id)

    async def release(self, sandbox_id: str, resource: Resource) -> None:
        with as_backend_error():
            if not (found := await self._account.get(resource.id)) or found.state in notes.OVER:
                return  # its commands have ended, and to resume it for a folder would cost its owner money
            if (done := await self._account.run(resource.id, _release(sandbox_id))).exit_code:
                raise failed(f"{resource.id} could not be cleaned up: {done.stderr.strip()[-300:]}")

    async def destroy(self, resource: Resource) -> None:
        with as_backend_error():
            if operation := await self._account.begin_deletion(resource.id):
                await self._account.await_deletion(operation)
            if await self._account.get(resource.id):
                raise failed(f"Boat still has {resource.id}")

    def assurances(self, resource: Resource) -> Assurances:
        return Assurances(
            boundary=f"the virtual machine {resource.id} at Boat, which it shares with all else that runs there",
            reaping="a process in the machine ends its commands and removes its state; Boat goes on charging for it",
            risks=[
                "the machine may hold the account's secrets and logins, and its commands can read them",
                "its network is open, and Boat offers no way to restrict that",
                "its user has sudo, and can outlast its timeouts and its ttl",
                "Boat's history and monitoring keep names of files, processes and output",
            ],
        )
