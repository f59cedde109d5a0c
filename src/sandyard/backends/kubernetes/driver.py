"""Implements the driver contract for `kubernetes`."""

import asyncio
import importlib.util
import os
import time
from collections.abc import Mapping

from pydantic import JsonValue

from sandyard.backends.contained import ID_LABEL, INSTALLATION_LABEL, ProbeCache, with_effect
from sandyard.backends.contract import (
    Alive,
    BackendError,
    Driver,
    Ended,
    Gateway,
    Images,
    Installation,
    Stopping,
    failed,
    refused,
)
from sandyard.backends.kubernetes import probe, status
from sandyard.backends.kubernetes.api import Api
from sandyard.backends.kubernetes.attaching import AttachedPods
from sandyard.backends.kubernetes.guests import Guests
from sandyard.backends.kubernetes.options import KubernetesOptions, locate
from sandyard.backends.kubernetes.pod import WORKSPACE, PodPlan
from sandyard.backends.kubernetes.pods import CLAIMS, PODS, Pods
from sandyard.backends.kubernetes.stacks import PodStacks
from sandyard.backends.kubernetes.switch import Switch
from sandyard.backends.limits import granted
from sandyard.guest.client import GuestPlane
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.container import Member
from sandyard.model.image import Image, Reference
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits

if not importlib.util.find_spec("kubernetes_asyncio"):  # it is loaded later, and a missing extra is named now
    raise ModuleNotFoundError(name="kubernetes_asyncio")

_ONLY_STORED = "is in Sandyard's store, which a cluster cannot read; push it to a registry, and ask for it by that name"


class KubernetesDriver(Driver, Stopping):
    Options = KubernetesOptions
    late_create = 120  # the API server gives a request up after a minute
    host_bound = False

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, KubernetesOptions)
        self._mark = installation.mark
        self._options = options
        self.default_limits = Limits(cpus=options.default_cpus, memory=options.default_memory)
        self._api = Api(options)
        self.pausing = self._guests = Guests(self._api)
        self._pods = Pods(self._api, self._guests, options)
        self._kinds = [PODS, CLAIMS] if options.storage_class else [PODS]
        self._probing = asyncio.Lock()
        self._probed = ProbeCache(lambda: probe.capabilities_of(self._api, self._pods, options))
        self._runtime_failure: Failure | None = None  # until a pod starts again
        self.stopping: Stopping = self
        self.stopping.available = options.storage_class is not None
        self.images = _Images()
        self.gateway: Gateway = _Gateway()
        self.attaching: AttachedPods = AttachedPods(self._api, options.namespace, self.host)
        self.stacks: PodStacks = PodStacks(
            self._api, self._pods, self._mark, self.create, has_storage=self.stopping.available
        )
        self._switch = Switch()

    @classmethod
    def pin(cls, options: dict[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
        return options | locate(options, {**os.environ, **environment})

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        async with self._probing:
            found = await self._probed.get(refresh=refresh)
        self.gateway.available = Network.OPEN in found.networks
        self.stacks.available = found.isolation != Isolation.USER_KERNEL  # gVisor has no veth
        return probe.with_runtime_failure(found, self._runtime_failure) if self._runtime_failure else found

    async def host(self) -> str | None:
        with with_effect("none"):
            return await probe.identity(self._api, self._options)

    async def _plan(
        self, sandbox_id: str, request: SandboxRequest, image: str, member: Member | None = None
    ) -> PodPlan:
        can, options = await self.capabilities(), self._options
        if problem := can.problem:
            raise refused(problem.detail)
        limits = granted(request, self.default_limits, can.max_limits)
        gateway, has_claim = self.gateway.available, self.stopping.available and not member
        return PodPlan(
            options, self._mark, sandbox_id, request, image, limits, can.arch, can.region, gateway, has_claim, member
        )

    async def _start(self, plan: PodPlan, host: str | None) -> Instance:
        ends_by = time.time() + plan.active_deadline - 1  # a node counts in whole seconds
        try:
            instance = await self._pods.start(plan)
        except BackendError as error:
            if status.is_about_runtime(error.failure):
                self._runtime_failure = error.failure
            raise
        self._runtime_failure = None
        return instance.model_copy(update={"ends_by": ends_by, "host": host})

    async def create(
        self, sandbox_id: str, request: SandboxRequest, image: Image | str | None, member: Member | None = None
    ) -> Instance:
        """Start a pod. An image that is in the store too is asked for by digest, which works only if it was pulled."""
        assert image
        name = Reference.parse(image if isinstance(image, str) else request.image or self._options.base_image)
        wanted = str(name) if isinstance(image, str) else f"{name.name}@{image.digest}"
        plan, host = await self._plan(sandbox_id, request, wanted, member), await self.host()
        if plan.claim_id:
            await self._pods.add_claim(plan)
        try:
            return await self._start(plan, host)
        except BackendError as error:
            if plan.has_claim and error.effect == "none":
                error.effect = "applied"
            if isinstance(image, Image) and "cannot pull" in str(error):
                message = f"image {name} {_ONLY_STORED}. If it is there already: {error}"
                raise BackendError(FailureCategory.IMAGE_FAILURE, message, error.failure.native) from error
            raise

    async def stop(self, sandbox_id: str) -> bool:
        """Remove the pod. A node unmounts a pod's volumes, and so syncs them, before it lets the pod go."""
        await self._pods.remove(PODS, sandbox_id)
        claim = await self._pods.get(CLAIMS, sandbox_id)
        return claim is not None and "deletionTimestamp" not in claim["metadata"]

    async def keep_files(self, sandbox_id: str) -> None:
        """Do nothing, since a volume claim outlives its pod until it is removed."""

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        """Start a new pod from the same image, if that came from a registry, whatever its name means now."""
        image, was = str(instance.handle["image"]), str(instance.handle["image_id"])
        name = Reference.parse(image).name
        if was.partition("@")[0].endswith(name) and instance.image_digest:
            image = f"{name}@{instance.image_digest}"
        if instance.host != await self.host():
            raise failed("it is in another cluster than the one that its backend leads to now")
        plan = await self._plan(sandbox_id, request, image)
        await self._pods.renew_claim(plan)
        return await self._start(plan, instance.host)

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        options = self._options
        runtime = f"the RuntimeClass {options.runtime_class}" if options.runtime_class else "its default runtime"
        risks = [f"whoever may exec into the pods of the namespace {options.namespace} can enter it"]
        risks += ["its root is its node's"] if isolation == Isolation.CONTAINER else []
        risks += [f"a stop keeps only {WORKSPACE}"] if options.storage_class else []
        return Assurances(
            boundary=f"a pod on {instance.handle.get('node')}, under {runtime}, with no token and its network down",
            reaping="its guest exits, or its node ends it at activeDeadlineSeconds; the next server removes the pod",
            risks=risks,
        )

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        return await self._pods.find(sandbox_id)

    async def results(self, sandbox_id: str) -> bytes:
        return status.results_of(pod) if (pod := await self._pods.get(PODS, sandbox_id)) else b""

    async def connect(self, sandbox_id: str, instance: Instance) -> GuestPlane:
        plane = await self._guests.connect(sandbox_id)
        if attachments := instance.handle.get("attachments"):
            await self._switch.plug_in(plane, attachments)
        return plane

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        """Send the deadline as a duration, since the node's clock may differ from ours."""
        if instance.ends_by and deadline > instance.ends_by:
            raise BackendError(FailureCategory.POLICY_DENIED, "that is past its pod's deadline", effect="none")
        async with self._guests.of(sandbox_id) as plane:
            await plane.live_for(deadline - time.time())

    async def delete(self, sandbox_id: str) -> bool:
        return any([await self._pods.remove(kind, sandbox_id) for kind in self._kinds])

    async def owned(self) -> list[str]:
        summary, ours = "its pods could not be listed", f"{INSTALLATION_LABEL}={self._mark},{ID_LABEL}"
        found = [each for kind in self._kinds for each in await self._api.names(summary, kind, ours)]
        return list({each["labels"][ID_LABEL] for each in found})

    async def close(self) -> None:
        await self._switch.close()
        await self._guests.close()
        await self.attaching.close()
        await self._api.close()


class _Images(Images):
    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        """Accept any name, since the nodes pull for themselves."""
        return not built_there

    async def prepare_image(self, image: Image) -> None:
        pass

    async def keep_only_images(self, images: list[Image]) -> None:
        pass


class _Gateway(Gateway):
    async def redirect(self, sandbox_id: str) -> None:
        """Do nothing. Every pod redirects its traffic as it starts, since it has no power to do so later."""
