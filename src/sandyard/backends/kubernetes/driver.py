"""The `kubernetes` driver."""

import asyncio
import importlib.util
import os
import re
import time
from collections.abc import Mapping

from pydantic import JsonValue

from sandyard.backends.contained import Probed, with_effect
from sandyard.backends.contract import Alive, BackendError, DataPlane, Driver, Ended, Installation
from sandyard.backends.kubernetes import probe
from sandyard.backends.kubernetes.api import Api
from sandyard.backends.kubernetes.options import KubernetesOptions, locate
from sandyard.backends.kubernetes.pod import WORKSPACE, Plan
from sandyard.backends.kubernetes.pods import Pods
from sandyard.backends.limits import granted
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.image import DIGEST, Image, Reference
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits

if not importlib.util.find_spec("kubernetes_asyncio"):  # it is loaded later, and a missing extra is named now
    raise ModuleNotFoundError(name="kubernetes_asyncio")

_ONLY_STORED = "is in Sandyard's store, which a cluster cannot read; push it to a registry, and ask for it by that name"


class KubernetesDriver(Driver):
    Options = KubernetesOptions
    late_create = 120  # the API server gives a request up after a minute
    host_bound = False

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, KubernetesOptions)
        self._mark = installation.mark
        self._options = options
        self.default_limits = Limits(cpus=options.default_cpus, memory=options.default_memory)
        self._api = Api(options)
        self._pods = Pods(self._api, options, installation.mark)
        self._probing = asyncio.Lock()
        self._probed = Probed(lambda: probe.capabilities_of(self._api, self._pods, options))

    @classmethod
    def pin(cls, options: dict[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
        return options | locate(options, {**os.environ, **environment})

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        async with self._probing:
            return await self._probed.get(refresh=refresh)

    async def host(self) -> str | None:
        with with_effect("none"):
            return await probe.identity(self._api, self._options)

    async def _plan(self, sandbox_id: str, request: SandboxRequest, image: str) -> Plan:
        can, options = await self.capabilities(), self._options
        if problem := can.problem:
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, problem.detail, effect="none")
        limits = granted(request, self.default_limits, can.max_limits)
        return Plan(
            options, self._mark, sandbox_id, request, image, limits, can.arch, can.region, can.gateway, can.stop
        )

    async def _start(self, plan: Plan, host: str | None) -> Instance:
        ends_by = time.time() + plan.ceiling - 1  # a node counts in whole seconds
        boot = await self._pods.start(plan)
        about, digest = boot.pod["metadata"], re.search(f"{DIGEST}$", boot.image.image_id)
        return Instance(
            handle={
                "version": 1,
                "namespace": about["namespace"],
                "pod": about["name"],
                "node": boot.pod["spec"]["nodeName"],
                "image": plan.image,
                "image_id": boot.image.image_id,
            },
            expires_at=boot.deadline,
            ends_by=ends_by,
            limits=plan.limits,
            env=boot.env,
            user=boot.image.user,
            workdir=boot.image.workdir,
            image_digest=digest[0] if digest else None,
            host=host,
        )

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        """An image that is in the store too is asked for by its digest, which only finds it if it was pulled."""
        assert image
        name = Reference.parse(image if isinstance(image, str) else request.image or self._options.base_image)
        wanted = str(name) if isinstance(image, str) else f"{name.name}@{image.digest}"
        plan, host = await self._plan(sandbox_id, request, wanted), await self.host()
        if plan.has_claim:
            await self._pods.add_claim(plan)
        try:
            return await self._start(plan, host)
        except BackendError as error:
            if plan.has_claim and error.effect == "none":
                error.effect = "applied"
            if isinstance(image, Image) and "cannot pull" in str(error):
                message = f"image {name} {_ONLY_STORED}"
                raise BackendError(FailureCategory.IMAGE_FAILURE, message, error.failure.native) from error
            raise

    async def stop(self, sandbox_id: str) -> bool:
        return await self._pods.stop(sandbox_id)

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        """From the same image, where that came from a registry, whatever its name means now."""
        image, was = str(instance.handle["image"]), str(instance.handle["image_id"])
        name = Reference.parse(image).name
        if was.partition("@")[0].endswith(name) and instance.image_digest:
            image = f"{name}@{instance.image_digest}"
        if instance.host != await self.host():
            message = "it is in another cluster than the one that its backend leads to now"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message)
        plan = await self._plan(sandbox_id, request, image)
        await self._pods.renew_claim(plan)
        return await self._start(plan, instance.host)

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        await self._pods.tell(sandbox_id, lambda plane: plane.set_paused(paused))

    async def divert(self, sandbox_id: str) -> None:
        """Every pod does that as it starts, since it has no power to later."""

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

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        return await self._pods.connect(sandbox_id)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        """As a span of time, since the node's clock may differ from ours."""
        if instance.ends_by and deadline > instance.ends_by:
            raise BackendError(FailureCategory.POLICY_DENIED, "that is past its pod's deadline", effect="none")
        await self._pods.tell(sandbox_id, lambda plane: plane.live_for(deadline - time.time()))

    async def delete(self, sandbox_id: str) -> bool:
        return await self._pods.remove(sandbox_id)

    async def owned(self) -> list[str]:
        return await self._pods.ids()

    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        """Its nodes pull for themselves, so any name may do."""
        return not built_there

    async def prepare_image(self, image: Image) -> None:
        pass

    async def keep_only_images(self, images: list[Image]) -> None:
        pass

    async def close(self) -> None:
        await self._pods.close()
        await self._api.close()
