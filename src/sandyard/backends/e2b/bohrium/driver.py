"""Creates and finds Bohrium's sandboxes, and puts the driver's features together."""

import os
import time
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import ClassVar

from e2b.api.client.models import NewSandbox
from pydantic import JsonValue

from sandyard.backends.contained import ID_LABEL, INSTALLATION_LABEL
from sandyard.backends.contract import BackendError, Billing, Installation, Resizing, failed, refused
from sandyard.backends.e2b.api import Api, Remote, post, read
from sandyard.backends.e2b.base import GUEST_RISKS, ProviderDriver
from sandyard.backends.e2b.bohrium import disks, mounts, rows, sizes
from sandyard.backends.e2b.bohrium.account import WORK, Account
from sandyard.backends.e2b.bohrium.disks import USUAL_DISK, Disks
from sandyard.backends.e2b.bohrium.images import BohriumImages, template_of
from sandyard.backends.e2b.bohrium.options import KEY_VARIABLE, BohriumOptions
from sandyard.backends.e2b.bohrium.sizes import Choice, Template
from sandyard.backends.e2b.bohrium.templates import Templates
from sandyard.backends.e2b.control import ControlPlane
from sandyard.backends.envd import guests
from sandyard.backends.envd.client import Envd
from sandyard.backends.hosted.calls import CallError, as_backend_error, only_reading
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check, MachineSize, Steps
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits
from sandyard.model.units import GIB, format_size

_LBG_KEY = "BOHRIUM_ACCESS_KEY"
_OTHER_IMAGE = "e2b.agents.kruise.io/image"
_MAX_REMEMBERED = 10_000
_CREATE_TIMEOUT = 600
_SURVEY_EVERY = 60


def _mounts_of(instance: Instance) -> list[str]:
    found = instance.handle.get("mounts")
    return [str(each) for each in found] if isinstance(found, list) else []


def _check_size(choice: Choice, limits: Limits) -> None:
    """Check that it is no smaller than its SKU. Bohrium reports some more memory than a SKU names."""
    if (size := choice.size) and ((limits.cpus or 0) < size.cpus or (limits.memory or 0) < size.memory):
        got = f"{limits.cpus or 0:g} CPUs and {format_size(limits.memory or 0)}"
        raise failed(f"Bohrium reports {got} for it, though it lists its template {choice.template} for {size}")


class BohriumDriver(ProviderDriver, Billing, Resizing):
    Options = BohriumOptions
    late_create = 900  # a pull goes on after the gateway has given up
    repeats_create = False
    plane_class = mounts.Plane
    default_limits = Limits(disk=USUAL_DISK)
    networks: ClassVar[list[Network]] = [Network.OPEN]
    tested_against = (
        "Sandyard's own E2B API on loopback, through the e2b SDK 2.68, "
        "behind a stand-in for Bohrium's REST calls that is checked against its client lbg 4.0.0b74"
    )

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, BohriumOptions)
        headers = {"X-PROJECT-ID": str(options.project_id)} if options.project_id else {}
        api = Api(options.url + WORK, options.api_key_env, headers)
        super().__init__(installation, options, ControlPlane(api, options.sandbox_url))
        self._options = options
        self._account = Account(self._api, options.url)
        self._templates = Templates(self._account, offers_all="templates" not in options.model_fields_set)
        self._disks = Disks(self._account, options.resize_timeout)
        self._labels_of: dict[str, dict[str, str]] = {}  # by Bohrium's ID; they never change
        self.billing = self.resizing = self
        if options.project_id:  # which pays for keeping an image
            parts = self._account, self._templates, self._disks
            self.provider_images = BohriumImages(options, *parts, self._reach_envd, self._sku_of)

    @classmethod
    def pin(cls, options: dict[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
        """Accept the other name that Bohrium's own client has for the key's variable."""
        return (
            {"api_key_env": _LBG_KEY, **options}
            if _LBG_KEY in os.environ and KEY_VARIABLE not in os.environ
            else options
        )

    async def _reach(self) -> Check:
        await self._account.quota()
        return Check(name="provider", ok=True, detail=f"{self._options.url} accepts the key")

    async def _survey(self, *, refresh: bool) -> None:
        """Wait for the first list of templates. Later ones are fetched in the background, since every request asks."""
        if refresh or (surveyed_at := self._templates.surveyed_at) is None:
            await self._templates.survey(unless_within=0 if refresh else _SURVEY_EVERY)
        elif time.monotonic() > surveyed_at + _SURVEY_EVERY:
            self._tasks.spawn(self._templates.survey(unless_within=_SURVEY_EVERY))

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        can = await self._capabilities(Isolation.CONTAINER, refresh=refresh)
        if can.problem or not (quota := self._account.last_quota):
            return can
        await self._survey(refresh=refresh)
        slots = quota.running_sandboxes
        room = Check(name="quota", ok=not slots.full, required=False, detail=f"when last asked, {quota.occupancy}")
        largest = sizes.largest(self._templates.profiles)
        disk_sizes = Steps(least=USUAL_DISK, most=USUAL_DISK + quota.extra_gib * GIB, step=GIB)
        templates = [*can.templates, *self._templates.offered]
        return can.model_copy(
            update={
                "templates": templates,
                "max_limits": largest.model_copy(update={"disk": disk_sizes.most}),
                "sizes": [size for name in templates for size in self._sizes_of(name)],
                "disk_sizes": disk_sizes,
                "max_sandboxes": slots.limit if slots.limit > 0 else None,
                "checks": [*can.checks, room, self._templates.check],
            }
        )

    def _sizes_of(self, template: str) -> list[MachineSize]:
        source = self._templates.last_listed.get(self._options.template if template == "base" else template)
        return sizes.offered(template, source, self._templates.profiles) if source else []

    def _note(self, provider_id: str, metadata: Mapping[str, str]) -> None:
        ours = INSTALLATION_LABEL, ID_LABEL
        self._labels_of[provider_id] = {name: metadata[name] for name in ours if name in metadata}
        if len(self._labels_of) > _MAX_REMEMBERED:
            del self._labels_of[next(iter(self._labels_of))]

    async def _list(self, sandbox_id: str | None) -> list[Remote]:
        """List sandboxes. Rows have no metadata and the list no filter, so each is described when first seen."""
        found, wanted = [], self._labels(sandbox_id).items()
        for row in await rows.active(self._account):
            labels = self._labels_of.get(row.sandbox_id)
            if row.status in rows.OVER or (labels is not None and not wanted <= labels.items()):
                continue
            remote, state = await self._control.describe(row.sandbox_id), rows.STATES.get(row.status)
            if remote and not labels and (remote.metadata or state != "pending"):  # which may have none yet
                self._note(remote.id, labels := remote.metadata or {})
            if labels:  # even one that cannot be described holds its place in the quota until its row has gone
                remote = remote or read(Remote, {"sandboxID": row.sandbox_id})
                found.append(remote.model_copy(update={"state": state or remote.state, "metadata": labels}))
        return found

    async def _sku_of(self, provider_id: str) -> str | None:
        return next((row.sku_name for row in await rows.active(self._account) if row.sandbox_id == provider_id), None)

    async def _reach_envd(self, provider_id: str) -> Envd:
        held = (each.envd for each in self._known.values() if each.id == provider_id)
        return next(held, None) or await self._control.open_envd(await self._control.require(provider_id))

    async def _check_room(self, native: JsonValue = None) -> None:
        if (quota := await self._account.quota()).running_sandboxes.full:
            message = f"Bohrium's quota is used up: {quota.occupancy}"
            raise BackendError(FailureCategory.CAPACITY_UNAVAILABLE, message, native, effect="none")

    async def _send_create(self, asked: NewSandbox) -> object:
        """Send the create only once, since Bohrium cannot tell a second try from a second sandbox."""
        with only_reading():
            await self._check_room()
        try:
            return await self._api.once(post("/sandboxes", asked.to_dict(), timeout=_CREATE_TIMEOUT))
        except CallError as error:
            if error.status == 400:  # which is also its answer to one that has lost the race for the last place
                with suppress(CallError):
                    await self._check_room(str(error))
            raise

    async def _make(self, sandbox_id: str, choice: Choice, seconds: int) -> Remote:
        metadata = self._labels(sandbox_id) | mounts.metadata_for(self._options)
        metadata |= {_OTHER_IMAGE: choice.image} if choice.image else {}
        asked = NewSandbox(template_id=choice.template, timeout=seconds, secure=True, metadata=metadata)
        made = await self._make_once(sandbox_id, partial(self._send_create, asked))
        self._note(made.id, self._labels(sandbox_id))
        return made

    async def _source(self, request: SandboxRequest, image: Image | str | None) -> Template:
        if isinstance(image, Image) and image.at_provider:
            return template_of(image.at_provider.key, image.at_provider.handle)
        name = self._options.template if request.template in (None, "base") else str(request.template)
        listed = await self._templates.listed() if request.cpus or request.memory else {}
        return listed.get(name, Template(name=name))

    async def _disk_of(self, provider_id: str, envd: Envd, wanted: int | None, *, exactly: bool) -> int | None:
        """Return the size of a new sandbox's disk, after growing it to what is `wanted`."""
        if not wanted:
            with suppress(CallError):  # the sandbox works, though its disk's size is not known
                return (await self._disks.inspect(provider_id)).size
            return None
        size = (await self._disks.inspect(provider_id)).size or 0
        if size > wanted and exactly:
            message = f"its template has a disk of {format_size(size)}, which cannot shrink; ask for that, or for none"
            raise failed(message, FailureCategory.POLICY_DENIED)
        if size < wanted:
            try:
                await self._disks.grow(provider_id, envd, wanted)
            except BackendError as error:  # whatever effect the resize had, the sandbox exists
                raise BackendError.of(error.failure) from None
        return max(size, wanted)

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        await self.capabilities()  # a create that follows a crash may come before any request has asked
        with as_backend_error(made=False), only_reading():
            choice = sizes.choose(request, await self._source(request, image), self._templates.profiles)
            disk = disks.wanted_by(request, (await self._account.quota()).extra_gib) if request.disk else None
        boot = await self._make_and_open(sandbox_id, request, partial(self._make, sandbox_id, choice))
        remote, envd = boot.remote, boot.envd
        _check_size(choice, remote.limits)
        with as_backend_error():
            mounted = await mounts.checked(envd, self._options)
            disk = await self._disk_of(remote.id, envd, disk, exactly=request.limits == "required")
            if image:  # a commit holds the guest's folder, with its key
                await guests.remove(envd, self._tasks)
        instance = await self._start_guest(sandbox_id, request, choice.template, boot)
        handle, limits = {**instance.handle, "mounts": mounted}, instance.limits.model_copy(update={"disk": disk})
        return instance.model_copy(update={"handle": handle, "limits": limits})

    async def connect(self, sandbox_id: str, instance: Instance) -> guests.Plane:
        plane = await super().connect(sandbox_id, instance)
        assert isinstance(plane, mounts.Plane)
        plane.mounts = _mounts_of(instance)
        return plane

    async def grow_disk(self, sandbox_id: str, size: int) -> int:
        with as_backend_error(made=False), only_reading():
            if not (found := await self._labelled(sandbox_id)):
                raise refused("the provider no longer has it")
            envd = await self._reach_envd(found[0].id)
        return await self._disks.grow(found[0].id, envd, size) * 99 // 100  # the figure moves as files are written

    async def bill(self, sandbox_id: str) -> tuple[Decimal, str] | None:
        """Look the cost up. A deleted sandbox cannot be described, so only a server that has seen it knows its row."""
        if not (names := [name for name, labels in self._labels_of.items() if labels == self._labels(sandbox_id)]):
            return None
        with as_backend_error():
            return await rows.final_cost(self._account, names[0])

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        risks = [*GUEST_RISKS, "its network is open, and its ports may be reachable from outside"]
        if mounted := " and ".join(_mounts_of(instance)):
            risks.append(
                f"it can read, change and delete the account's network storage at {mounted}, "
                "which other sandboxes share, and which no snapshot holds"
            )
        storage = f"the account's {mounted}" if mounted else "none of the account's storage"
        return Assurances(
            boundary=f"a container at Bohrium, with {storage} mounted",
            reaping="Bohrium destroys it at its timeout",
            risks=risks,
        )
