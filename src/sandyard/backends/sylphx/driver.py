"""Makes a sandbox of a lease. Sylphx keeps the record of a lease that has ended, and with it the lease's name, so
a sandbox's leases are named by its ID and a number. Only the last of them can be live."""

import asyncio
import itertools
import math
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated

from pydantic import AfterValidator, Field

from sandyard.backends.contained import isolation_of
from sandyard.backends.contract import Alive, BackendError, Billing, Ended, Installation, Pausing, failed
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.envd import guests
from sandyard.backends.envd.client import Envd
from sandyard.backends.envd.transport import CALL_TIMEOUT
from sandyard.backends.hosted.calls import CallError, Url, as_backend_error, only_reading, with_retries
from sandyard.backends.hosted.driver import HostedDriver
from sandyard.backends.sylphx.api import FULL, Api
from sandyard.backends.sylphx.attaching import SylphxAttaching, assurances
from sandyard.backends.sylphx.leases import ID_LABEL, INSTALLATION_LABEL, SHORTEST_TTL, Leases, suppress_codes
from sandyard.backends.sylphx.messages import ENVIRONMENT, SEGMENT, Lease, Shape
from sandyard.binaries import binary
from sandyard.concurrency import Tasks
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory
from sandyard.model.validation import Arch, Label

_TIME_TO_START = 120  # a lease's ttl runs while it boots, and Sylphx has no call that shortens it afterwards
_MAX_REMEMBERED = 10_000
_RESULTS = f"{guests.FOLDER}/results"  # the guest writes it at its deadline, and not when it is killed
_EGRESS = {Network.NONE: "deny", Network.OPEN: "allow"}
_REFUSALS = {
    "no_capacity": FailureCategory.CAPACITY_UNAVAILABLE,
    "no_matching_cell": FailureCategory.CAPACITY_UNAVAILABLE,
    "image_not_found": FailureCategory.IMAGE_FAILURE,
    "shape_not_entitled": FailureCategory.POLICY_DENIED,
    "abuse_hold": FailureCategory.POLICY_DENIED,
}


def _check_environment(name: str) -> str:
    if not re.fullmatch(ENVIRONMENT, name):
        raise ValueError("give its whole name, as in orgs/ORG_ID/projects/PROJECT_ID/envs/ENV_ID")
    return name


def _check_image(image: str) -> str:
    if not re.fullmatch(r"template:[!-~]+|[!-~]*sha256:[0-9a-f]{64}", image):
        raise ValueError("give template:NAME, or an image with its digest, as in NAME@sha256:DIGEST")
    return image


_Image = Annotated[Label, AfterValidator(_check_image)]


class SylphxOptions(Input):
    api_key_env: KeyVariable = "SYLPHX_API_KEY"
    url: Url = "https://api.sylphx.com"
    environment: Annotated[Label, AfterValidator(_check_environment)]
    shape: Annotated[Label, Field(pattern=f"^{SEGMENT}$")] = "linux-s"  # only one, since a backend has one price
    image: _Image = "template:base"  # what `base` stands for
    templates: dict[Label, _Image] = {}
    lease_region: Label | None = None
    arch: Arch = "x86_64"


@dataclass
class _Known:
    """Holds what this server remembers of a sandbox. Any other server finds it out again."""

    plane: guests.Plane | None = None
    is_unused: bool = False  # `create` opened the plane, and `connect` has yet to hand it over
    ended: Ended | None = None  # its guest has exited, and its lease may live on


def _number(lease: Lease) -> int:
    found = re.search(r"-([0-9]{1,9})$", lease.name)
    return int(found[1]) if found else -1


def _dollars(micros: int) -> Decimal:
    return Decimal(micros) / 1_000_000


class SylphxDriver(HostedDriver, Pausing, Billing):
    """It has no `stopping`: a lease's disk ends with its ttl, and a pause at Sylphx may not hold that off."""

    Options = SylphxOptions
    forgets_ended = True  # it does not say how long it keeps their records

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, SylphxOptions)
        super().__init__(installation, options.url, options.api_key_env)
        self._options = options
        self._api = Api(options.url, options.api_key_env)
        self._leases = Leases(self._api, options.environment)
        self._guest = binary("guest", options.arch)
        self._shape: Shape | None = None
        self._known: dict[str, _Known] = {}
        self._tasks = Tasks()
        self.pausing = self.billing = self
        self.attaching = SylphxAttaching(self._leases, self._guest, options.arch, self._tasks)

    async def _reach(self) -> Check:
        name, shape = self._options.shape, None
        await self._leases.check_permissions()
        with suppress_codes("RESOURCE_NOT_FOUND"):
            shape = await self._leases.shape(name)
        if not (shape and shape.offered and shape.os == "linux"):
            detail = f"Sylphx offers no shape {name} with Linux; set this backend's shape to one in its catalog"
            return Check(name="provider", ok=False, detail=detail)
        self._shape, self.default_limits = shape, shape.limits
        hourly = _dollars(shape.price_micros_per_second * 3600)
        price = f"a list price of {hourly:f} USD an hour" if hourly else "no list price"
        return Check(name="provider", ok=True, detail=f"{self._url} accepts the key, and {name} has {price}")

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        options, checks = self._options, await self._checks(refresh=refresh)
        if not self._guest.exists():
            detail = f"this installation has no guest for Linux on {options.arch}; run the server on such a machine"
            checks = [*checks, Check(name="guest", ok=False, detail=detail)]
        return Capabilities(
            isolation=isolation_of(self._shape.capability) if self._shape else Isolation.VM,
            isolation_is_probed=bool(self._shape),
            arch=options.arch,
            templates=[*dict.fromkeys(["base", *options.templates])],
            networks=[*_EGRESS],
            ports=True,
            users=True,
            terminals=True,
            region=options.lease_region,
            placement="hosted",
            max_lifetime=(self._shape and self._shape.max_lease_duration) or None,
            cost_class="L4",
            maturity="preview",
            tested_against="a stand-in on loopback, written from the generated types of Sylphx's clients",
            checks=checks,
        )

    def _labels(self, sandbox_id: str | None = None) -> dict[str, str]:
        return {INSTALLATION_LABEL: self._installation_id} | ({ID_LABEL: sandbox_id} if sandbox_id else {})

    def _remember(self, sandbox_id: str) -> _Known:
        if sandbox_id not in self._known and len(self._known) >= _MAX_REMEMBERED:
            del self._known[next(iter(self._known))]
        return self._known.setdefault(sandbox_id, _Known())

    async def _history(self, sandbox_id: str) -> list[Lease]:
        """Return the sandbox's leases, a live one last. The list may lag, so the latest are read by their names."""
        found = {lease.name: lease for lease in await self._leases.labelled(ID_LABEL, sandbox_id)}
        for number in itertools.count(max([0, *map(_number, found.values())])):
            if not (lease := await self._leases.get(f"{self._leases.collection}/{sandbox_id}-{number}")):
                break
            found[lease.name] = lease
            if not lease.is_over or _number(lease) != number:
                break
        ours = [lease for lease in found.values() if self._labels(sandbox_id).items() <= lease.meta.labels.items()]
        return sorted(ours, key=lambda lease: (not lease.is_over, _number(lease)))

    async def _lease(self, sandbox_id: str, request: SandboxRequest, shape: Shape) -> Lease:
        """Return the sandbox's live lease, which is a new one unless an earlier create has left one."""
        with only_reading():
            earlier = await self._history(sandbox_id)
        if earlier and not earlier[-1].is_over:
            return earlier[-1]
        options = self._options
        ttl = max(request.ttl, min(request.startup_timeout, _TIME_TO_START), shape.min_lease_duration, SHORTEST_TTL)
        spec = {
            "shape": options.shape,
            "image": options.templates.get(request.template or "base", options.image),
            "ttl": f"{math.ceil(min(ttl, shape.max_lease_duration or ttl))}s",
            "network": {"egress": _EGRESS[request.network or Network.NONE]},
            **({"region": options.lease_region} if options.lease_region else {}),
        }
        number = max([-1, *map(_number, earlier)]) + 1
        try:
            return await self._leases.create(f"{sandbox_id}-{number}", self._labels(sandbox_id), spec)
        except CallError as error:
            if error.in_doubt or error.code not in (*FULL, "RESOURCE_NOT_FOUND"):
                raise
            category = FailureCategory.CAPACITY_UNAVAILABLE if error.code in FULL else FailureCategory.IMAGE_FAILURE
            raise BackendError(category, str(error), error.native, effect="none") from None

    def _check_as_requested(self, request: SandboxRequest, lease: Lease) -> None:
        status = lease.status
        if status.state == "refused":
            category = _REFUSALS.get(status.refusal, FailureCategory.INFRASTRUCTURE_ERROR)
            raise BackendError(category, f"its lease at Sylphx is {lease.condition}", effect="none")
        if status.state != "ready":
            raise failed(f"its lease at Sylphx is {lease.condition}, and was never ready")
        network = request.network or Network.NONE
        if (status.network.egress or "allow") != _EGRESS[network]:
            raise failed(f"Sylphx does not confirm that its network is {network}", FailureCategory.POLICY_DENIED)

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        began = time.time()
        self._known.pop(sandbox_id, None)
        with as_backend_error(made=False):
            with only_reading():
                shape = self._shape or await self._leases.shape(self._options.shape)
            lease = await self._lease(sandbox_id, request, shape)
        lifetime = str(round((request.ttl + request.startup_timeout) * 1000))
        arguments = ["--workdir", guests.WORKDIR, "--owner", "root", "--lifetime", lifetime]
        arguments += ["--results", _RESULTS, "--results-output", "0"]
        with as_backend_error():
            self._check_as_requested(request, lease := await self._leases.started(lease))
            envd = await self._leases.envd(lease)
            env = await guests.install(envd, self._guest, self._options.arch, arguments=arguments)
            await self._join(sandbox_id, envd)
            granted = min(began, lease.status.grant_time.timestamp()) if lease.status.grant_time else began
            ends_by = granted + shape.max_lease_duration if shape.max_lease_duration else None
            instance = Instance(
                handle={"version": 1, "lease": lease.name},
                expires_at=min(time.time() + request.ttl, ends_by or math.inf),
                ends_by=ends_by,
                limits=shape.limits,
                env=envd.without_secrets(env),
                user="root",
                workdir=guests.WORKDIR,
            )
        await self._live_until(sandbox_id, instance, lease, instance.expires_at)
        self._remember(sandbox_id).is_unused = True
        return instance

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        with as_backend_error():
            if not (leases := await self._history(sandbox_id)):
                return None
        if (known := self._known.get(sandbox_id)) and known.ended:
            return known.ended
        lease = leases[-1]
        if not lease.is_over and lease.status.state != "paused":
            return Alive()
        if lease.status.end_reason == "expired":
            return Ended(None, None)
        message = f"its lease at Sylphx is {lease.condition}"
        return Ended(None, Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message))

    async def _join(self, sandbox_id: str, envd: Envd) -> guests.Plane:
        known = self._remember(sandbox_id)
        try:
            known.plane = await guests.join(envd, self._tasks, lambda: self.delete(sandbox_id))
        except guests.NoGuestError as error:
            has_results = ["/bin/sh", "-c", f"test -e {_RESULTS}"]
            has_expired = (await with_retries(lambda: envd.run(has_results), repeatable=True))[0]
            known.ended = Ended(None, None if has_expired else error.failure)
            raise
        return known.plane

    async def connect(self, sandbox_id: str, instance: Instance) -> guests.Plane:
        known = self._remember(sandbox_id)
        was_unused, known.is_unused = known.is_unused, False
        if was_unused and known.plane and not known.plane.closed:
            return known.plane
        with as_backend_error():
            envd = await self._leases.envd(await self._leases.running(str(instance.handle["lease"])))
            await guests.close_other_connections(envd)
            return await self._join(sandbox_id, envd)

    async def _tell_guest(
        self, sandbox_id: str, instance: Instance, send: Callable[[guests.Plane], Awaitable[None]]
    ) -> None:
        async with guests.using(self._remember(sandbox_id).plane, lambda: self.connect(sandbox_id, instance)) as plane:
            await asyncio.wait_for(send(plane), CALL_TIMEOUT)

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        """Have the guest pause. Sylphx's own pause would end the processes."""
        await self._tell_guest(sandbox_id, instance, lambda plane: plane.set_paused(paused))

    async def _live_until(self, sandbox_id: str, instance: Instance, lease: Lease, deadline: float) -> None:
        """The guest has the exact deadline, since a lease cannot be as short as a ttl can."""
        with as_backend_error():
            await self._leases.keep_until(lease, deadline)
        await self._tell_guest(sandbox_id, instance, lambda plane: plane.live_for(deadline - time.time()))

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        with as_backend_error():
            lease = await self._leases.running(str(instance.handle["lease"]))
        await self._live_until(sandbox_id, instance, lease, deadline)

    async def delete(self, sandbox_id: str) -> bool:
        with as_backend_error():
            left = [lease for lease in await self._history(sandbox_id) if not lease.is_gone]
            for lease in left:
                await self._leases.release(lease.name)
        if (known := self._known.pop(sandbox_id, None)) and known.plane:
            known.plane.close()
        return bool(left)

    async def owned(self) -> list[str]:
        with as_backend_error():
            leases = await self._leases.remaining(INSTALLATION_LABEL, self._installation_id)
        names = {lease.meta.labels.get(ID_LABEL, "") for lease in leases}
        return sorted(name for name in names if re.fullmatch(SEGMENT, name))

    async def bill(self, sandbox_id: str) -> tuple[Decimal, str] | None:
        """Return the list price of its leases. Sylphx says 0 for a shape that has none, which need not be free."""
        with as_backend_error():
            leases = await self._history(sandbox_id)
        micros = sum(lease.status.usage.cost_micros for lease in leases)
        return (_dollars(micros), "USD") if micros and all(lease.is_gone for lease in leases) else None

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return assurances(isolation, "its guest ends its commands, and Sylphx then ends its lease")

    async def close(self) -> None:
        await self._tasks.close()
        await self._api.close()
