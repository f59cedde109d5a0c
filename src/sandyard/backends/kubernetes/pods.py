"""Starts the pods and claims of a namespace, and removes them."""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import replace

from sandyard.backends.contained import guest_unreachable, with_effect
from sandyard.backends.contract import Alive, BackendError, Ended, failed
from sandyard.backends.kubernetes import status
from sandyard.backends.kubernetes.api import CONFLICT, LOOKING, Api, ApiError, Json
from sandyard.backends.kubernetes.guests import STATUS_LAG, Guests
from sandyard.backends.kubernetes.options import KubernetesOptions
from sandyard.backends.kubernetes.pod import SANDBOX, WORKSPACE, PodPlan, guest_map, images_variables, name_of, named
from sandyard.backends.kubernetes.switch import Attachments
from sandyard.model.image import DIGEST
from sandyard.model.plane import Instance
from sandyard.model.sandbox import Failure, FailureCategory
from sandyard.retrying import Backoff

PODS, CLAIMS = "pods", "persistentvolumeclaims"
_REMOVAL_TIMEOUT = 20
_ON_CONFLICT = Backoff(first=0.01, longest=0.1, tries=5)
_MAX_DESCRIPTIONS = 1000
_REPORT_MARGIN = 15  # retries are given up this long before startup_timeout, whose own error would name no cause


def _about(thing: Json) -> str:
    """Return the field selector of an object's events."""
    return f"involvedObject.uid={thing['metadata']['uid']}"


def _why(ended: Ended) -> BackendError:
    return BackendError.of(ended.failure) if ended.failure else guest_unreachable("its time ran out")


class Pods:
    def __init__(self, api: Api, guests: Guests, options: KubernetesOptions) -> None:
        self._api = api
        self._options = options
        self._guests = guests
        self._descriptions: dict[str, str] = {}  # by the image's name; only ever a way to save a second

    async def deliver_guest(self, arch: str) -> None:
        summary, wanted = "the guest could not be put into a ConfigMap", guest_map(arch)
        if not await self._api.if_found(summary, "GET", f"configmaps/{wanted['metadata']['name']}", metadata_only=True):
            await self._add(summary, "configmaps", wanted)

    async def _add(self, summary: str, kind: str, body: Json) -> bool:
        """Create an object, or return False if it exists. Two creates that change a quota's count at once conflict."""
        retrying = _ON_CONFLICT.retrying(
            ApiError, only_if=lambda error: error.status == CONFLICT and error.reason != "AlreadyExists"
        )
        try:
            await retrying(self._api.call, summary, "POST", kind, body)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
            return False
        return True

    async def get(self, kind: str, sandbox_id: str) -> Json | None:
        return await self._api.if_found(LOOKING, "GET", f"{kind}/{name_of(sandbox_id)}")

    async def add_claim(self, plan: PodPlan) -> None:
        await self._add("its volume could not be claimed", CLAIMS, plan.claim())

    async def renew_claim(self, plan: PodPlan) -> None:
        path, change = f"{CLAIMS}/{name_of(plan.sandbox_id)}", {"metadata": plan.claim()["metadata"]}
        await self._api.call("its volume could not be found", "PATCH", path, change)

    async def _add_pod(self, plan: PodPlan, description: str | None) -> bool:
        return await self._add("its pod could not be made", PODS, plan.pod(description))

    async def start(self, plan: PodPlan) -> Instance:
        """Start the pod, or adopt a live one: a server that has lost its lease must not replace one in use."""
        made = await self._add_pod(plan, self._descriptions.get(plan.image))
        with with_effect("applied"):
            usable = made or isinstance(await self.find(plan.sandbox_id), Alive)
            if usable and (instance := await self._boot(plan)):
                return instance
            await self.remove(PODS, plan.sandbox_id)
        await self._add_pod(plan, None)
        with with_effect("applied"):
            if instance := await self._boot(plan):
                return instance
        raise BackendError(FailureCategory.IMAGE_FAILURE, f"the image {plan.image} changed while its pod started")

    async def _join_early(self, sandbox_id: str, pod: Json, joining: asyncio.Event) -> None:
        """Connect on the node's event, which comes up to a second before the pod's status does, or never."""
        fields = f"{_about(pod)},involvedObject.fieldPath=spec.containers{{{SANDBOX}}},reason=Started"
        with suppress(BackendError):
            await self._api.until("", "events", fields, bool)
            joining.set()
            await self._guests.join(sandbox_id)

    async def _node_is_coming(self, sandbox_id: str) -> bool:
        with suppress(BackendError):
            if pod := await self.get(PODS, sandbox_id):
                events = await self._api.call(LOOKING, "GET", "events", fieldSelector=_about(pod))
                return any(map(status.promises_node, events["items"]))
        return False

    async def _started(self, plan: PodPlan) -> Json:
        """Wait for the pod to run. Unless the config says how long, wait on for a node that an autoscaler is adding."""
        now = asyncio.get_running_loop().time
        options = self._options
        timeout = plan.request.startup_timeout
        retries_end = now() + max(timeout - _REPORT_MARGIN, timeout / 2)
        try:
            return await self._running(plan.sandbox_id, options.schedule_patience, retries_end)
        except BackendError as error:
            may_wait = status.is_unscheduled(error.failure) and "schedule_patience" not in options.model_fields_set
            if not (may_wait and await self._node_is_coming(plan.sandbox_id)):
                raise
        return await self._running(plan.sandbox_id, retries_end - now(), retries_end)

    async def _running(self, sandbox_id: str, schedule_patience: float, retries_end: float) -> Json:
        now = asyncio.get_running_loop().time
        obstacle = start_problem = schedule_ends = None
        early, joining = None, asyncio.Event()
        self._guests.drop(sandbox_id)
        pods = self._api.follow("its pod did not start", PODS, named(sandbox_id))
        try:
            async with asyncio.timeout(None) as timeout, aclosing(pods):
                async for pod in pods:
                    if not pod:
                        break
                    if ended := status.end_of(pod):
                        raise _why(ended)
                    if (start_problem := status.start_problem(pod, start_problem)) and start_problem.lasting:
                        raise BackendError.of(start_problem.failure)
                    if status.is_running(pod):
                        timeout.reschedule(None)
                        if early and joining.is_set():
                            await early
                        return pod
                    early = early or asyncio.create_task(self._join_early(sandbox_id, pod, joining))
                    if obstacle := status.unscheduled(pod):
                        timeout.reschedule(schedule_ends := schedule_ends or now() + schedule_patience)
                    else:
                        obstacle, schedule_ends = start_problem.failure if start_problem else None, None
                        timeout.reschedule(retries_end if start_problem else None)
        except TimeoutError:
            assert obstacle
            raise BackendError.of(obstacle) from None
        finally:
            if early:
                early.cancel()
        raise failed("its pod was deleted as it started")

    async def _lasting_lack(
        self, kind: str, sandbox_id: str, delay: float, reason: str, failure_in: Callable[[Json], Failure | None]
    ) -> Failure | None:
        """After `delay`, watch the events of a pod, or of a claim that has no volume yet, for one that is a failure."""
        await asyncio.sleep(delay)
        with suppress(BackendError):
            if (thing := await self.get(kind, sandbox_id)) and not thing["spec"].get("volumeName"):
                fields = f"{_about(thing)},reason={reason}"
                event = await self._api.until("", "events", fields, lambda event: event and failure_in(event))
                return failure_in(event or {})
        return None

    async def _wait_for_start(self, plan: PodPlan) -> Json:
        """Wait for the pod. It stays pending if its volume will never be made or its runtime is missing, and only
        events tell that from a slow start."""
        sandbox_id, patience, lacks = plan.sandbox_id, self._options.schedule_patience, []
        if plan.claim_id:
            lacks.append(self._lasting_lack(CLAIMS, plan.claim_id, patience, "ProvisioningFailed", status.no_volume))
        if self._options.runtime_class:
            lacks.append(self._lasting_lack(PODS, sandbox_id, STATUS_LAG, "FailedCreatePodSandBox", status.no_runtime))
        started = asyncio.create_task(self._started(plan))
        tasks: list[asyncio.Task[object]] = [started, *map(asyncio.create_task, lacks)]
        try:
            for next_outcome in asyncio.as_completed(tasks):
                outcome = await next_outcome
                if started.done():
                    break
                if isinstance(outcome, Failure):
                    raise BackendError.of(outcome)
            return started.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _boot(self, plan: PodPlan) -> Instance | None:
        """Wait for the pod, and set its guest up. Return None if the image has changed since it was described."""
        pod, _ = await asyncio.gather(self._wait_for_start(plan), self._redeliver_guest(plan.arch))
        self._descriptions.pop(plan.image, None)
        if not (image := status.Description.of(pod, plan.request.default_workdir)):
            raise BackendError(FailureCategory.IMAGE_FAILURE, f"the image {plan.image} hides its USER and WORKDIR")
        if image.image_id != status.image_id(pod):
            return None
        self._descriptions[plan.image] = image.text
        if len(self._descriptions) > _MAX_DESCRIPTIONS:
            del self._descriptions[next(iter(self._descriptions))]
        if plan.has_claim and (image.fills_workspace or not f"{image.workdir}/".startswith(f"{WORKSPACE}/")):
            clash = "has files there" if image.fills_workspace else f"works in {image.workdir}"
            message = f"this backend keeps {WORKSPACE} on a volume, and the image {plan.image} {clash}"
            raise BackendError(FailureCategory.IMAGE_FAILURE, f"{message}; use a backend with no storage_class")
        try:
            if not self._guests.held(plan.sandbox_id):
                await self._guests.join(plan.sandbox_id)
            return await self._set_up(plan, pod, image)
        except BackendError as error:
            if ended := await self._guests.end_of(plan.sandbox_id):
                raise _why(ended) from error
        return await self._set_up(plan, pod, image)  # the helper may have come before the guest was listening

    async def _set_up(self, plan: PodPlan, pod: Json, image: status.Description) -> Instance:
        if member := plan.member:
            stated = member.container
            image = replace(image, user=stated.user or image.user, workdir=stated.working_dir or image.workdir)
        async with self._guests.of(plan.sandbox_id) as plane:
            entries = await plane.prepare_workdir(image.workdir, image.user)
            for each in member.tmpfs if member else ():
                await plane.set_access(each.path, each.mode, each.uid, each.gid)
            deadline = time.time() + plan.request.ttl
            await plane.live_for(plan.request.ttl)
        about, digest = pod["metadata"], re.search(f"{DIGEST}$", image.image_id)
        where = {"namespace": about["namespace"], "pod": about["name"], "node": pod["spec"]["nodeName"]}
        where |= {"attachments": Attachments.of(member)} if member else {}
        return Instance(
            handle={"version": 1, **where, "image": plan.image, "image_id": image.image_id},
            expires_at=deadline,
            limits=plan.limits,
            env=images_variables(entries),
            user=image.user,
            workdir=image.workdir,
            image_digest=digest[0] if digest else None,
        )

    async def _redeliver_guest(self, arch: str) -> None:
        """Deliver the guest again, since somebody may have removed it since the probe."""
        with suppress(BackendError):
            await self.deliver_guest(arch)

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        pod = await self.get(PODS, sandbox_id)
        ended = status.end_of(pod) if pod else None
        if pod and not ended:
            return Alive()
        if self._options.storage_class and (claim := await self.get(CLAIMS, sandbox_id)):
            return replace(status.kept(ended, claim), interrupted=status.was_interrupted(pod))
        return ended

    async def remove(self, kind: str, sandbox_id: str) -> bool:
        """Delete an object, never by force: a pod leaves the API only once its node says that it has ended."""
        self._guests.drop(sandbox_id)
        summary, name = "it could not be removed", name_of(sandbox_id)
        if (last := await self._api.if_found(summary, "DELETE", f"{kind}/{name}")) is None:
            return False
        with suppress(TimeoutError):
            async with asyncio.timeout(_REMOVAL_TIMEOUT):
                await self._api.until(summary, kind, named(sandbox_id), lambda state: not state)
                return True
        node = last.get("spec", {}).get("nodeName")
        message = f"its node {node} has not confirmed that its pod has ended, so that may still run"
        raise failed(message if node else f"{kind}/{name} is still there")
