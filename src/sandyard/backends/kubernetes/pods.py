"""The pods and claims of a namespace: starting a sandbox's, reaching its guest, and removing them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import TypeVar

from sandyard.backends.contained import ID_LABEL, MARK_LABEL, silent, with_effect
from sandyard.backends.contract import Alive, BackendError, Ended
from sandyard.backends.kubernetes import status
from sandyard.backends.kubernetes.api import CONFLICT, GONE, Api, ApiError, Json
from sandyard.backends.kubernetes.guests import Guests
from sandyard.backends.kubernetes.options import KubernetesOptions
from sandyard.backends.kubernetes.pod import SANDBOX, WORKSPACE, Plan, guest_map, images_variables, name_of
from sandyard.guest.client import GuestPlane
from sandyard.model.image import variables_of
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import Failure, FailureCategory

_T = TypeVar("_T")
_PODS, _CLAIMS = "pods", "persistentvolumeclaims"
_LOOKING = "it could not be looked up"
_JOIN_PATIENCE, _REMOVAL_PATIENCE = 15, 20
_STATUS_LAG = 3  # a node looks at its containers once a second
_MOST_DESCRIPTIONS = 1000


@dataclass(frozen=True)
class Boot:
    pod: Json
    image: status.Description
    env: dict[str, str]
    deadline: float


def _named(sandbox_id: str) -> str:
    return f"metadata.name={name_of(sandbox_id)}"


def _why(ended: Ended) -> BackendError:
    return BackendError.of(ended.failure) if ended.failure else silent("its time ran out")


class Pods:
    def __init__(self, api: Api, options: KubernetesOptions, mark: str) -> None:
        self._api = api
        self._options = options
        self._mark = mark
        self._guests = Guests(api)
        self._kinds = [_PODS, _CLAIMS] if options.storage_class else [_PODS]
        self._descriptions: dict[str, str] = {}  # by the image's name; only ever a way to save a second

    async def deliver_guest(self, arch: str) -> None:
        doing, wanted = "the guest could not be put into a ConfigMap", guest_map(arch)
        if not await self._api.get(doing, f"configmaps/{wanted['metadata']['name']}", metadata_only=True):
            await self._add(doing, "configmaps", wanted)

    async def _add(self, doing: str, kind: str, body: Json) -> bool:
        """False if it is there already. Two that change a quota's count at once also conflict."""
        tries = 0
        while True:
            try:
                await self._api.call(doing, "POST", kind, body)
                return True
            except ApiError as error:
                if error.reason == "AlreadyExists":
                    return False
                if error.status != CONFLICT or (tries := tries + 1) == 5:
                    raise

    async def _get(self, kind: str, sandbox_id: str) -> Json | None:
        return await self._api.get(_LOOKING, f"{kind}/{name_of(sandbox_id)}")

    async def add_claim(self, plan: Plan) -> None:
        await self._add("its volume could not be claimed", _CLAIMS, plan.claim())

    async def renew_claim(self, plan: Plan) -> None:
        path, change = f"{_CLAIMS}/{name_of(plan.sandbox_id)}", {"metadata": plan.claim()["metadata"]}
        await self._api.call("its volume could not be found", "PATCH", path, change)

    async def _add_pod(self, plan: Plan, description: str | None) -> bool:
        return await self._add("its pod could not be made", _PODS, plan.pod(description))

    async def start(self, plan: Plan) -> Boot:
        """A live pod of that name is taken as it is: a server that has lost its lease must not replace one in use."""
        made = await self._add_pod(plan, self._descriptions.get(plan.image))
        with with_effect("applied"):
            usable = made or isinstance(await self.find(plan.sandbox_id), Alive)
            if usable and (boot := await self._boot(plan)):
                return boot
            await self._remove(_PODS, plan.sandbox_id)
        await self._add_pod(plan, None)
        with with_effect("applied"):
            if boot := await self._boot(plan):
                return boot
        raise BackendError(FailureCategory.IMAGE_FAILURE, f"the image {plan.image} changed while its pod started")

    async def _join_early(self, sandbox_id: str, pod: Json, joining: asyncio.Event) -> None:
        """A node's event comes up to a second before its pod's status does. It may also never come."""
        about = f"involvedObject.uid={pod['metadata']['uid']},involvedObject.fieldPath=spec.containers{{{SANDBOX}}}"
        with suppress(BackendError):
            async with aclosing(self._api.follow("", "events", f"{about},reason=Started")) as events:
                while not await anext(events):
                    pass
            joining.set()
            await self._guests.join(sandbox_id, _JOIN_PATIENCE)

    async def _started(self, sandbox_id: str) -> Json:
        unscheduled, early, joining = None, None, asyncio.Event()
        self._guests.drop(sandbox_id)
        try:
            async with (
                asyncio.timeout(None) as patience,
                aclosing(self._api.follow("its pod did not start", _PODS, _named(sandbox_id))) as pods,
            ):
                async for pod in pods:
                    if not pod:
                        break
                    if isinstance(ended := status.state_of(pod), Ended):
                        raise _why(ended)
                    if failure := status.cannot_start(pod):
                        raise BackendError.of(failure)
                    if status.is_running(pod):
                        patience.reschedule(None)
                        if early and joining.is_set():
                            await early
                        return pod
                    early = early or asyncio.create_task(self._join_early(sandbox_id, pod, joining))
                    until = patience.when() or asyncio.get_running_loop().time() + self._options.schedule_patience
                    patience.reschedule(until if (unscheduled := status.unscheduled(pod)) else None)
        except TimeoutError:
            assert unscheduled
            raise BackendError.of(unscheduled) from None
        finally:
            if early:
                early.cancel()
        raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, "its pod was deleted as it started")

    async def _lack_of_volume(self, sandbox_id: str) -> Failure | None:
        """Its pod does not tell a volume that is being made from one that never will be."""
        await asyncio.sleep(self._options.schedule_patience)
        with suppress(BackendError):
            claim = await self._get(_CLAIMS, sandbox_id)
            if not claim or claim["spec"].get("volumeName"):
                return None
            about = f"involvedObject.uid={claim['metadata']['uid']},reason=ProvisioningFailed"
            async with aclosing(self._api.follow("", "events", about)) as events:
                async for event in events:
                    if event and (failure := status.no_volume(event)):
                        return failure
        return None

    async def _started_with_volume(self, sandbox_id: str) -> Json:
        started = asyncio.create_task(self._started(sandbox_id))
        lack = asyncio.create_task(self._lack_of_volume(sandbox_id))
        try:
            await asyncio.wait([started, lack], return_when=asyncio.FIRST_COMPLETED)
            if not started.done() and (failure := lack.result()):
                raise BackendError.of(failure)
            return await started
        finally:
            started.cancel()
            lack.cancel()

    async def _boot(self, plan: Plan) -> Boot | None:
        """None if its image's name has passed to another since that was described."""
        started = self._started_with_volume if plan.has_claim else self._started
        pod, _ = await asyncio.gather(started(plan.sandbox_id), self._look_after_guest(plan.arch))
        self._descriptions.pop(plan.image, None)
        if not (image := status.Description.of(pod)):
            raise BackendError(FailureCategory.IMAGE_FAILURE, f"the image {plan.image} hides its USER and WORKDIR")
        if image.image_id != status.image_id(pod):
            return None
        self._descriptions[plan.image] = image.text
        if len(self._descriptions) > _MOST_DESCRIPTIONS:
            del self._descriptions[next(iter(self._descriptions))]
        if plan.has_claim and (image.fills_workspace or not f"{image.workdir}/".startswith(f"{WORKSPACE}/")):
            clash = "has files there" if image.fills_workspace else f"works in {image.workdir}"
            message = f"this backend keeps {WORKSPACE} on a volume, and the image {plan.image} {clash}"
            raise BackendError(FailureCategory.IMAGE_FAILURE, f"{message}; use a backend with no storage_class")

        async def begin(plane: GuestPlane) -> Boot:
            entries = await plane.furnish(image.workdir, image.user)
            deadline = time.time() + plan.request.ttl
            await plane.live_for(plan.request.ttl)
            return Boot(pod, image, variables_of(images_variables(entries)), deadline)

        try:
            if not self._guests.held(plan.sandbox_id):
                await self._guests.join(plan.sandbox_id, _JOIN_PATIENCE)
            return await self.tell(plan.sandbox_id, begin)
        except BackendError as error:
            if ended := await self._end_of(plan.sandbox_id):
                raise _why(ended) from error
        return await self.tell(plan.sandbox_id, begin)  # the helper may have come before the guest was listening

    async def _look_after_guest(self, arch: str) -> None:
        """The probe has delivered it, but somebody may have tidied up since."""
        with suppress(BackendError):
            await self.deliver_guest(arch)

    async def _end_of(self, sandbox_id: str) -> Ended | None:
        """For a guest that does not answer: its end, if that shows soon."""
        with suppress(TimeoutError, BackendError):
            async with asyncio.timeout(_STATUS_LAG), aclosing(self._api.follow("", _PODS, _named(sandbox_id))) as pods:
                async for pod in pods:
                    if not pod:
                        break
                    if isinstance(ended := status.state_of(pod), Ended):
                        return ended
        return None

    async def connect(self, sandbox_id: str) -> GuestPlane:
        """A pod can stay unready for a while after its node is back, so that is tried too, briefly."""
        if plane := self._guests.held(sandbox_id):
            return plane
        if not (pod := await self._get(_PODS, sandbox_id)):
            raise silent("its pod is gone")
        if status.is_out_of_touch(pod):
            try:
                return await self._guests.join(sandbox_id, _STATUS_LAG)
            except BackendError as error:
                raise silent(f"the cluster has lost touch with its node {pod['spec']['nodeName']}") from error
        try:
            return await self._guests.join(sandbox_id, _JOIN_PATIENCE)
        except BackendError:
            await self._end_of(sandbox_id)  # so that `find` knows
            raise

    async def tell(self, sandbox_id: str, call: Callable[[GuestPlane], Awaitable[_T]]) -> _T:
        """A stream that falls silent is closed, which bounds this."""
        try:
            return await call(await self.connect(sandbox_id))
        except PlaneLostError as loss:
            raise silent(loss) from loss

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        pod = await self._get(_PODS, sandbox_id)
        found = status.state_of(pod) if pod else None
        if not isinstance(found, Alive) and _CLAIMS in self._kinds and (claim := await self._get(_CLAIMS, sandbox_id)):
            return status.kept(found, claim)
        return found

    async def stop(self, sandbox_id: str) -> bool:
        """A node unmounts a pod's volumes, and so writes them out, before it lets the pod go."""
        await self._remove(_PODS, sandbox_id)
        claim = await self._get(_CLAIMS, sandbox_id)
        return claim is not None and "deletionTimestamp" not in claim["metadata"]

    async def remove(self, sandbox_id: str) -> bool:
        return any([await self._remove(kind, sandbox_id) for kind in self._kinds])

    async def _remove(self, kind: str, sandbox_id: str) -> bool:
        """Never by force: a pod goes from the API only once its node has said that nothing of it runs."""
        self._guests.drop(sandbox_id)
        doing, name = "it could not be removed", name_of(sandbox_id)
        try:
            last = await self._api.call(doing, "DELETE", f"{kind}/{name}")
        except ApiError as error:
            if error.status == GONE and error.reason == "NotFound":
                return False
            raise
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(_REMOVAL_PATIENCE),
                aclosing(self._api.follow(doing, kind, _named(sandbox_id))) as states,
            ):
                async for state in states:
                    if not state:
                        return True
        node = last.get("spec", {}).get("nodeName")
        message = f"its node {node} has not confirmed that its pod has ended, so that may still run"
        raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message if node else f"{kind}/{name} is still there")

    async def ids(self) -> list[str]:
        doing, ours = "its pods could not be listed", f"{MARK_LABEL}={self._mark},{ID_LABEL}"
        return [
            *{each["labels"][ID_LABEL] for kind in self._kinds for each in await self._api.names(doing, kind, ours)}
        ]

    async def close(self) -> None:
        await self._guests.close()
