"""The calls about whole machines that the driver and its features share."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from boat_sdk.models.command_response import CommandResponse
from boat_sdk.models.sandbox import Sandbox
from boat_sdk.models.update_sandbox_request import UpdateSandboxRequest

from sandyard.backends.boat import notes
from sandyard.backends.boat.api import Api
from sandyard.backends.boat.machine import READY
from sandyard.backends.boat.shell import STATE, Shell
from sandyard.backends.contract import failed
from sandyard.backends.hosted.calls import polls
from sandyard.backends.statuses import suppress_status
from sandyard.model.errors import SandyardError
from sandyard.model.plane import PlaneLostError
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits
from sandyard.model.units import GIB

LONGEST_TTL = 30 * 86400
_DELETE_TIMEOUT = 20
_TOOLS = "base64 cat dd env find grep gzip head ln mkfifo readlink sha256sum stat tail timeout touch"


def first_ttl(request: SandboxRequest) -> int:
    """Return the seconds that a machine gets as it starts. Its real deadline is set once it is ready."""
    return min(math.ceil(request.ttl + request.startup_timeout), LONGEST_TTL)


def limits_of(found: Sandbox) -> Limits:
    return Limits(cpus=found.vcpu, memory=found.memory_gb and found.memory_gb * GIB)


@dataclass
class Account:
    """Its methods raise `CallError` or `BackendError`."""

    api: Api
    org: str | None
    arch: str
    labels: Callable[[str | None], dict[str, str]]

    async def machines(self, sandbox_id: str | None = None) -> list[Sandbox]:
        """Return this installation's machines, or those of one sandbox."""
        wanted = self.labels(sandbox_id)
        labels, cursor = [f"{name}={value}" for name, value in wanted.items()], None
        found: list[Sandbox] = []
        while True:
            page = await self.api.call(self.api.sdk.sandboxes, org=self.org, label=labels, cursor=cursor)
            found += [each for each in page.sandboxes if wanted.items() <= (each.labels or {}).items()]
            if not (page.page_info and page.page_info.has_more) or page.page_info.next_cursor in (None, cursor):
                return found
            cursor = page.page_info.next_cursor

    async def get(self, machine: str) -> Sandbox | None:
        with suppress_status(404):
            return (await self.api.call(self.api.sdk.get, machine)).sandbox
        return None

    async def await_ready(self, machine: str, *, whole: bool) -> Sandbox:
        """A restored machine is ready while its files are still being copied in. With `whole`, wait for those too."""
        async for _ in polls():
            if not (found := await self.get(machine)):
                break
            if found.state in notes.OVER:
                raise failed(f"Boat could not start it: {(found.error or found.state)[:500]}")
            if found.state in READY and not (whole and found.hydrated is False):
                return found
        raise failed("Boat found no machine for it", FailureCategory.CAPACITY_UNAVAILABLE)

    async def run(self, machine: str, script: str) -> CommandResponse:
        try:
            return await Shell(self.api, machine, STATE).run(script)
        except (PlaneLostError, SandyardError) as error:
            raise failed(str(error)) from None

    async def prepare(self, machine: str, script: str) -> None:
        """Run a script that sets a boot up, and check that the machine has what the driver needs."""
        done = await self.run(machine, f"{script} && hash {_TOOLS} && uname -m")
        if done.exit_code:
            raise failed(f"its machine could not be set up for the driver: {done.stderr.strip()[-300:]}")
        if (arch := done.stdout.strip()[:40]) != self.arch:
            raise failed(f"Boat gave it {arch!r}, not {self.arch}; set this backend's `arch`")

    async def stop_at(self, machine: str, deadline: float, name: str | None = None) -> None:
        """Have Boat stop the machine at `deadline`, whether that is earlier or later than before."""
        if (seconds := max(math.ceil(deadline - time.time()), 1)) > LONGEST_TTL:
            raise failed("Boat keeps a sandbox for at most 30 days from now")
        answer = await self.api.call(self.api.sdk.update, machine, UpdateSandboxRequest(name=name, ttlSeconds=seconds))
        if answer.gift_limit_notice:
            raise failed(f"Boat shortened its ttl: {answer.gift_limit_notice[:500]}", FailureCategory.POLICY_DENIED)

    async def begin_deletion(self, machine: str) -> str | None:
        """Return the operation's ID, or None if the machine is gone, as after a try whose answer was lost."""
        with suppress_status(404):
            begun = await self.api.call(self.api.sdk.delete_sandbox, sandbox_id=machine, x_ascii_confirm_delete=machine)
            return str(begun.operation.id)
        return None

    async def await_deletion(self, operation: str) -> None:
        async for _ in polls(_DELETE_TIMEOUT):
            at = (await self.api.call(self.api.sdk.get_deletion_operation, operation)).operation
            # At that stage Boat only waits for addresses of its own to expire, and then erases the rest by itself.
            if at.status == "completed" or at.stage == "waiting_for_uploads":
                return
            if at.status == "blocked":
                break
        raise failed(f"Boat has accepted its deletion, which is still {at.status} ({operation})")
