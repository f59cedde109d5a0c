"""Sandboxes as Boat machines. Two labels say whose each is, and its name carries its deadline."""

import asyncio
import math
import time
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import Literal

from boat_sdk.models.create_sandbox_request import CreateSandboxRequest
from boat_sdk.models.sandbox import Sandbox
from boat_sdk.models.update_sandbox_request import UpdateSandboxRequest

from sandyard.backends.boat.api import Api
from sandyard.backends.boat.machine import READY, Machine
from sandyard.backends.boat.shell import HOME, STATE
from sandyard.backends.contained import ID_LABEL, MARK_LABEL
from sandyard.backends.contract import Alive, DataPlane, Driver, Ended, Installation, failed
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.hosted.calls import CallError, Url, as_backend_error
from sandyard.backends.hosted.plane import HostedPlane
from sandyard.backends.hosted.probe import Probe
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.errors import SandyardError
from sandyard.model.image import Image
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits, moment
from sandyard.model.units import GIB, Duration
from sandyard.model.validation import Arch, Label

_WORKDIR = f"{HOME}/workspace"
_LONGEST_TTL = 30 * 86400
_OVER = {"archiving", "archived", "error", "cancelled"}
_DELETE_PATIENCE = 20
_CLOCK_SKEW = 10
_MOST_REMEMBERED = 10_000
_TOOLS = "base64 cat dd env find grep gzip head ln mkfifo readlink sha256sum stat tail timeout touch"
_TESTED_AGAINST = "a local stand-in that runs real commands, and checks each message with the models of boat-sdk 1.13"


class BoatOptions(Input):
    api_key_env: KeyVariable = "BOAT_API_KEY"
    url: Url = "https://boat.dev/api/v1"
    machine: Literal["small", "default", "large", "xlarge"] = "default"
    org: Label | None = None
    arch: Arch = "x86_64"
    history_delay: Duration = 30.0


def _deadline(found: Sandbox) -> float | None:
    with suppress(ValueError):
        return datetime.fromisoformat(found.name.partition(" until ")[2]).timestamp()
    return found.archive_after.timestamp() if found.archive_after else None


def _ended(found: Sandbox) -> Ended:
    at, deadline = found.stopped_at.timestamp() if found.stopped_at else time.time(), _deadline(found)
    if found.state.startswith("archiv") and deadline and at > deadline - _CLOCK_SKEW:
        return Ended(min(at, deadline, time.time()), None)
    message = f"Boat ended it before its ttl: {(found.error or f'its state is {found.state}')[:500]}"
    failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message, native={"state": found.state})
    return Ended(min(at, time.time()), failure)


class BoatDriver(Driver):
    Options = BoatOptions
    host_bound = False
    billable = True

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, BoatOptions)
        self._mark = installation.mark
        self._options = options
        self._api = Api(options.url, options.api_key_env)
        self._sdk = self._api.sdk
        self._probe = Probe(options.api_key_env, options.url, self._reach)
        # Boat lists nothing that is being deleted, so only this server knows these.
        self._deletions: dict[str, set[str]] = {}
        self._meters: dict[str, str | Decimal] = {}  # its machine, or its final figure

    async def _reach(self) -> Check:
        await self._api.call(self._sdk.sandboxes, org=self._options.org, limit=1)
        return Check(name="provider", ok=True, detail=f"{self._options.url} accepts the key")

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        return Capabilities(
            isolation=Isolation.VM,
            arch=self._options.arch,
            networks=[Network.OPEN],
            interactive=False,
            watches=False,
            placement="hosted",
            cost_class="L4",
            maturity="preview",
            tested_against=_TESTED_AGAINST,
            checks=await self._probe.checks(refresh=refresh),
        )

    async def _list(self, sandbox_id: str | None = None) -> list[Sandbox]:
        wanted = {MARK_LABEL: self._mark} | ({ID_LABEL: sandbox_id} if sandbox_id else {})
        labels, cursor = [f"{name}={value}" for name, value in wanted.items()], None
        found: list[Sandbox] = []
        while True:
            page = await self._api.call(self._sdk.sandboxes, org=self._options.org, label=labels, cursor=cursor)
            found += [each for each in page.sandboxes if wanted.items() <= (each.labels or {}).items()]
            if not (page.page_info and page.page_info.has_more) or page.page_info.next_cursor in (None, cursor):
                return found
            cursor = page.page_info.next_cursor

    async def _await_ready(self, found: Sandbox) -> Sandbox:
        pause = 0.02
        while found.state not in READY:
            if found.state in _OVER:
                raise failed(f"Boat could not start it: {(found.error or found.state)[:500]}")
            await asyncio.sleep(pause := min(pause * 2, 2))
            try:
                found = (await self._api.call(self._sdk.get, found.id)).sandbox
            except CallError as error:
                if error.status != 404:
                    raise
                raise failed("Boat found no machine for it", FailureCategory.CAPACITY_UNAVAILABLE) from None
        return found

    async def _furnish(self, machine: str) -> None:
        script = f"mkdir -p {_WORKDIR} && mkdir -p -m 700 {STATE} && hash {_TOOLS} && uname -m"
        try:
            done = await Machine(self._api, machine, 0).run(script)
        except (PlaneLostError, SandyardError) as error:
            raise failed(str(error)) from None
        if done.exit_code:
            raise failed(f"its machine lacks what the driver needs: {done.stderr.strip()[-300:]}")
        if (arch := done.stdout.strip()[:40]) != self._options.arch:
            raise failed(f"Boat gave it {arch!r}, not {self._options.arch}; set this backend's `arch`")

    async def _live_until(self, sandbox_id: str, machine: str, deadline: float) -> None:
        if (seconds := max(math.ceil(deadline - time.time()), 1)) > _LONGEST_TTL:
            raise failed("Boat keeps a sandbox for at most 30 days from now")
        name = f"{sandbox_id} until {moment(deadline).isoformat(timespec='milliseconds')}"
        answer = await self._api.call(self._sdk.update, machine, UpdateSandboxRequest(name=name, ttlSeconds=seconds))
        if answer.gift_limit_notice:
            raise failed(f"Boat shortened its ttl: {answer.gift_limit_notice[:500]}", FailureCategory.POLICY_DENIED)

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        self._meters.pop(sandbox_id, None)
        asked = CreateSandboxRequest(
            type=self._options.machine,
            name=sandbox_id,
            labels={MARK_LABEL: self._mark, ID_LABEL: sandbox_id},
            ttlSeconds=min(math.ceil(request.ttl + request.startup_timeout), _LONGEST_TTL),  # until it is ready
            noEnv=True,  # or else it gets the account's secrets
            snapshots=False,  # so its disk is erased at its ttl
            monitoring=True,  # which keeps the command history
            visibility="private",
            org=self._options.org,
        )
        with as_backend_error(made=False):
            key = f"{self._mark}-{sandbox_id}"
            answer = await self._api.call(self._sdk.create, idempotency_key=key, create_sandbox_request=asked)
        with as_backend_error():
            found = await self._await_ready(answer.sandbox)
            await self._furnish(found.id)
            await self._live_until(sandbox_id, found.id, expires_at := time.time() + request.ttl)
        return Instance(
            handle={"version": 1, "machine": found.id},
            expires_at=expires_at,
            limits=Limits(cpus=found.vcpu, memory=found.memory_gb and found.memory_gb * GIB),
            env={},
            user="user",
            workdir=_WORKDIR,
            other_users=False,
        )

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        with as_backend_error():
            found = await self._list(sandbox_id)
        if any(each.state not in _OVER for each in found):
            return Alive()
        return _ended(found[0]) if found else None

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        machine = str(instance.handle["machine"])
        return HostedPlane(Machine(self._api, machine, self._options.history_delay), machine)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        with as_backend_error():
            found = (await self._api.call(self._sdk.get, str(instance.handle["machine"]))).sandbox
            if found.state in _OVER:
                raise failed("Boat has ended it")
            await self._live_until(sandbox_id, found.id, max(deadline, _deadline(found) or 0))

    async def _final_figure(self, machine: str) -> Decimal | None:
        """Its `seconds` are multiplied by the machine's size, and so say nothing of time."""
        with suppress(CallError):
            usage = await self._api.call(self._sdk.usage, machine)
            return None if usage.running else Decimal(str(usage.dollars))
        return None

    async def _begin_deletion(self, sandbox_id: str, found: Sandbox) -> None:
        figure = await self._final_figure(found.id) if found.state in _OVER else None
        self._meters[sandbox_id] = found.id if figure is None else figure
        if len(self._meters) > _MOST_REMEMBERED:
            del self._meters[next(iter(self._meters))]
        try:
            answer = await self._api.call(
                self._sdk.delete_sandbox, sandbox_id=found.id, x_ascii_confirm_delete=found.id
            )
            self._deletions.setdefault(sandbox_id, set()).add(answer.operation.id)
        except CallError as error:
            if error.status != 404:  # which follows a try whose answer was lost
                raise

    async def _await_deletion(self, operation: str) -> None:
        until, pause = time.monotonic() + _DELETE_PATIENCE, 0.02
        while (
            at := (await self._api.call(self._sdk.get_deletion_operation, operation)).operation
        ).status != "completed":
            if at.status == "blocked" or time.monotonic() > until:
                raise failed(f"Boat has accepted its deletion, which is still {at.status} ({operation})")
            await asyncio.sleep(pause := min(pause * 2, 2))

    async def delete(self, sandbox_id: str) -> bool:
        with as_backend_error():
            for found in await self._list(sandbox_id):
                await self._begin_deletion(sandbox_id, found)
            for operation in self._deletions.get(sandbox_id, ()):
                await self._await_deletion(operation)
            self._deletions.pop(sandbox_id, None)
            if sandbox_id in self._meters and await self._list(sandbox_id):
                raise failed("Boat still lists it")
        return sandbox_id in self._meters

    async def owned(self) -> list[str]:
        with as_backend_error():
            return sorted({name for each in await self._list() if (name := (each.labels or {}).get(ID_LABEL))})

    async def bill(self, sandbox_id: str) -> tuple[Decimal, str] | None:
        meter = self._meters.get(sandbox_id)
        figure = await self._final_figure(meter) if isinstance(meter, str) else meter
        return None if figure is None else (figure, "USD")

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return Assurances(
            boundary="a virtual machine at Boat, made with noEnv, so that it has none of the account's secrets",
            reaping="Boat stops it and erases its disk; its entry stays in the account until a server deletes that",
            risks=[
                "its network is open, and Boat offers no way to restrict that",
                "its user has sudo, and can tamper with its own commands' timeouts and output",
                "Boat's history and monitoring keep names of files, processes and output",
            ],
        )

    async def close(self) -> None:
        self._api.close()
