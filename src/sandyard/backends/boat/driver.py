"""Runs sandboxes as Boat machines. Labels say whose each is, and its name carries its deadline."""

from contextlib import suppress
from decimal import Decimal
from typing import Literal

from boat_sdk.models.create_sandbox_request import CreateSandboxRequest
from boat_sdk.models.data_retention_policy_response import DataRetentionPolicyResponse
from boat_sdk.models.sandbox import Sandbox

from sandyard.backends.boat import notes
from sandyard.backends.boat.account import LONGEST_TTL, Account, first_ttl
from sandyard.backends.boat.api import Api
from sandyard.backends.boat.attaching import AttachedMachines
from sandyard.backends.boat.boots import Boots
from sandyard.backends.boat.machine import Machine
from sandyard.backends.boat.shell import STATE
from sandyard.backends.boat.snapshots import SavedSnapshots
from sandyard.backends.contained import ID_LABEL
from sandyard.backends.contract import Alive, Billing, DataPlane, Ended, Installation, failed, refused
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.hosted.calls import CallError, Url, as_backend_error
from sandyard.backends.hosted.driver import HostedDriver
from sandyard.backends.hosted.plane import HostedPlane
from sandyard.backends.statuses import suppress_status
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import Duration
from sandyard.model.validation import Arch, Label

_LONGEST_RETAIN = 14 * 86400  # Boat then deletes a stopped machine's disk
_MAX_REMEMBERED = 10_000
_TESTED_AGAINST = "a local stand-in that runs real commands, and checks each message with the models of boat-sdk 1.13"


class BoatOptions(Input):
    api_key_env: KeyVariable = "BOAT_API_KEY"
    url: Url = "https://boat.dev/api/v1"
    machine: Literal["small", "default", "large", "xlarge"] = "default"
    org: Label | None = None
    arch: Arch = "x86_64"
    history_delay: Duration = 30.0
    snapshots: bool = True


class BoatDriver(HostedDriver, Billing):
    Options = BoatOptions

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, BoatOptions)
        super().__init__(installation, options.url, options.api_key_env)
        self._options = options
        self._api = Api(options.url, options.api_key_env)
        self._sdk = self._api.sdk
        # Boat lists nothing that is being deleted, so only this server knows these.
        self._deletions: dict[str, set[str]] = {}
        self._meters: dict[str, str | Decimal] = {}  # by sandbox: its machine's ID, or its final cost
        self._account = Account(self._api, options.org, options.arch, self._labels)
        self.stopping = self._boots = Boots(self._account)
        self.provider_images = self._saved = SavedSnapshots(self._account)
        self._boots.available = self._saved.available = options.snapshots
        self.attaching = AttachedMachines(self._account, options.history_delay)
        self.billing = self

    async def _retention(self) -> DataRetentionPolicyResponse | None:
        with suppress_status(401, 403):  # not every key may read that
            return await self._api.call(self._sdk.get_data_retention)
        return None

    async def _reach(self) -> Check:
        await self._api.call(self._sdk.sandboxes, org=self._options.org, limit=1)
        policy = await self._retention()
        if policy and policy.monitoring_off:
            detail = "the account's monitoring is off, and the driver needs its command history; turn it on at Boat"
            return Check(name="provider", ok=False, detail=detail, remedy="sandyard backends --refresh")
        keeps_disks = not (policy and (policy.enabled or policy.snapshots_off))
        self._boots.available = self._saved.available = self._options.snapshots and keeps_disks
        detail = f"{self._options.url} accepts the key"
        if not keeps_disks:
            detail += "; the account's data retention keeps no disks, so there is no stop, snapshot or fork"
        return Check(name="provider", ok=True, detail=detail)

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        checks = await self._checks(refresh=refresh)
        return Capabilities(
            isolation=Isolation.VM,
            arch=self._options.arch,
            networks=[Network.OPEN],
            interactive=False,
            watches=False,
            placement="hosted",
            max_lifetime=LONGEST_TTL,
            max_retain=_LONGEST_RETAIN if self._boots.available else None,
            cost_class="L4",
            maturity="preview",
            tested_against=_TESTED_AGAINST,
            checks=checks,
        )

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        self._meters.pop(sandbox_id, None)
        await self._checks(refresh=False)  # a repeat by another server must send the same request
        asked = CreateSandboxRequest(
            type=self._options.machine,
            name=sandbox_id,
            labels=self._labels(sandbox_id) | {notes.RETAIN_LABEL: str(request.retain)},
            ttlSeconds=first_ttl(request),
            noEnv=True,  # or else it gets the account's secrets
            environment=None,  # or else the SDK names `base`, which the account may have renamed
            snapshots=self._boots.available,  # which cannot be turned on later, for a stop or a fork
            monitoring=True,  # which keeps the command history
            visibility="private",
            org=self._options.org,
        )
        if isinstance(image, Image) and image.at_provider:
            asked.var_from, asked.env = str(image.at_provider.handle["snapshot"]), {}
        with as_backend_error(made=False):
            try:
                key = f"{self._installation_id}-{sandbox_id}"
                answer = await self._api.call(self._sdk.create, idempotency_key=key, create_sandbox_request=asked)
            except CallError as error:
                if error.status != 404 or error.in_doubt or not asked.var_from:
                    raise
                message = f"Boat no longer has the saved snapshot {asked.var_from}; save the sandbox again"
                raise refused(message, FailureCategory.IMAGE_FAILURE) from None
        with as_backend_error():
            return await self._boots.set_up(sandbox_id, answer.sandbox.id, request, resumed=False)

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        with as_backend_error():
            found = await self._account.machines(sandbox_id)
        if any(each.state not in notes.OVER for each in found):
            return Alive()
        return notes.ended(found[0]) if found else None

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        machine, state = str(instance.handle["machine"]), instance.handle.get("state")
        boot_id = str(state).rpartition("/")[2] if state else machine  # version 1 of the handle has one boot
        return HostedPlane(Machine(self._api, machine, str(state or STATE), self._options.history_delay), boot_id)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        with as_backend_error():
            found = await self._account.get(str(instance.handle["machine"]))
            if not found or found.state in notes.OVER:
                raise failed("Boat has ended it")
            deadline = max(deadline, notes.deadline_of(found) or 0)
            name = notes.name_for(sandbox_id, deadline, kept=notes.is_kept(found))
            await self._account.stop_at(found.id, deadline, name)

    async def _final_figure(self, machine: str) -> Decimal | None:
        """Return a stopped machine's cost over all its boots. Its `seconds` are multiplied by its size."""
        with suppress(CallError):
            usage = await self._api.call(self._sdk.usage, machine)
            return None if usage.running else Decimal(str(usage.dollars))
        return None

    async def _begin_deletion(self, sandbox_id: str, found: Sandbox) -> None:
        figure = await self._final_figure(found.id) if found.state in notes.OVER else None
        self._meters[sandbox_id] = found.id if figure is None else figure
        if len(self._meters) > _MAX_REMEMBERED:
            del self._meters[next(iter(self._meters))]
        if operation := await self._account.begin_deletion(found.id):
            self._deletions.setdefault(sandbox_id, set()).add(operation)

    async def delete(self, sandbox_id: str) -> bool:
        with as_backend_error():
            for found in await self._account.machines(sandbox_id):
                await self._begin_deletion(sandbox_id, found)
            for operation in self._deletions.get(sandbox_id, ()):
                await self._account.await_deletion(operation)
            self._deletions.pop(sandbox_id, None)
            if sandbox_id in self._meters and await self._account.machines(sandbox_id):
                raise failed("Boat still lists it")
        return sandbox_id in self._meters

    async def owned(self) -> list[str]:
        with as_backend_error():
            return sorted(
                {name for each in await self._account.machines() if (name := (each.labels or {}).get(ID_LABEL))}
            )

    async def bill(self, sandbox_id: str) -> tuple[Decimal, str] | None:
        meter = self._meters.get(sandbox_id)
        figure = await self._final_figure(meter) if isinstance(meter, str) else meter
        return None if figure is None else (figure, "USD")

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        reaping = "Boat stops it and erases its disk; its entry stays in the account until a server deletes that"
        if self._boots.available:
            reaping = "Boat stops it, and keeps its disk until a server deletes it, or for 14 days at most"
        return Assurances(
            boundary="a virtual machine at Boat, made with noEnv, so that it has none of the account's secrets",
            reaping=reaping,
            risks=[
                "its network is open, and Boat offers no way to restrict that",
                "its user has sudo, and can tamper with its own commands' timeouts and output",
                "Boat's history and monitoring keep names of files, processes and output",
            ],
        )

    async def close(self) -> None:
        self._api.close()
