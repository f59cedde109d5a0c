"""Attaches one container of a running pod, in any namespace that the backend's account has the rights for."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from sandyard.backends.attachment import Attachment
from sandyard.backends.contained import isolation_of
from sandyard.backends.contract import Ended, failed, not_attachable
from sandyard.backends.foreign.attaching import MADE_BY_SANDYARD, OUR_LABELS, ContainerAttaching, assurances_of, ended
from sandyard.backends.foreign.container import TIMEOUT, CannotRunError, Container, script
from sandyard.backends.foreign.exposure import has_host_powers, leads_to_host
from sandyard.backends.foreign.folders import lacks_guest
from sandyard.backends.kubernetes.api import CONFLICT, FORBIDDEN, GONE, LOOKING, Api, ApiError, Json
from sandyard.backends.kubernetes.guests import keep_alive
from sandyard.backends.kubernetes.probe import quantity
from sandyard.backends.statuses import suppress_status
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.model.capabilities import Assurances
from sandyard.model.plane import Resource
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Limits
from sandyard.model.validation import normalize_arch

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_ADDRESS = re.compile(rf"(?:({_LABEL})/)?([a-z0-9][a-z0-9.-]{{0,252}})(?::({_LABEL}))?(?:@([0-9a-f-]{{1,64}}))?")
_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"
_REMOVAL_TIMEOUT, _REMOVAL_POLL = 45, 0.25  # a pod has 30 seconds to end, unless it says otherwise


@dataclass(frozen=True)
class _Address:
    namespace: str
    pod: str
    container: str | None
    uid: str | None  # tells the pod from another that is made under its name

    @classmethod
    def parse(cls, text: str, namespace: str) -> Self:
        if not (found := _ADDRESS.fullmatch(text)):
            raise not_attachable(text, "write [NAMESPACE/]POD[:CONTAINER], with the names that `kubectl get` shows")
        return cls(found[1] or namespace, found[2], found[3], found[4])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.pod}:{self.container}@{self.uid}"

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.pod}"


def _reaches_host(spec: Json) -> bool:
    """Judge the pod as a whole, since its containers share namespaces and volumes."""
    containers = [each for kind in ("containers", "ephemeralContainers") for each in spec.get(kind) or []]
    containers += [each for each in spec.get("initContainers") or [] if each.get("restartPolicy") == "Always"]
    contexts = [each.get("securityContext") or {} for each in containers]
    sources = {each["name"]: each["hostPath"]["path"] for each in spec.get("volumes") or [] if "hostPath" in each}
    mounts = [mount for each in containers for mount in each.get("volumeMounts") or [] if mount["name"] in sources]
    return (
        any(spec.get(name) for name in ("hostPID", "hostIPC", "hostNetwork"))
        or any(each.get("privileged") for each in contexts)
        or any(has_host_powers((each.get("capabilities") or {}).get("add") or []) for each in contexts)
        or any(leads_to_host(sources[mount["name"]], writable=not mount.get("readOnly")) for mount in mounts)
    )


def _chosen(pod: Json, asked: str | None, native_id: str) -> Json:
    containers = {each["name"]: each for each in pod["spec"]["containers"]}
    name = asked or (pod["metadata"].get("annotations") or {}).get(_DEFAULT_CONTAINER)
    if not asked and len(containers) == 1:
        name = next(iter(containers))
    if name not in containers:
        raise not_attachable(native_id, f"name one of its containers, as POD:CONTAINER; it has {', '.join(containers)}")
    return dict(containers[name])


def _is_running(pod: Json, container: str | None) -> bool:
    statuses = pod["status"].get("containerStatuses") or []
    is_up = any(each["name"] == container and "running" in (each.get("state") or {}) for each in statuses)
    return is_up and pod["status"].get("phase") not in ("Failed", "Succeeded")


def _last_stop(pod: Json, container: str | None) -> str | None:
    statuses = (each for each in pod["status"].get("containerStatuses") or [] if each["name"] == container)
    ends = ((each.get(which) or {}).get("terminated") for each in statuses for which in ("state", "lastState"))
    return next((end.get("finishedAt") for end in ends if end), None)


async def _pod_at(api: Api, address: _Address) -> Json | None:
    pod = await api.if_found(LOOKING, "GET", address.path)
    return pod if pod and address.uid in (None, pod["metadata"]["uid"]) else None


class _Container(Container):
    def __init__(self, api: Api, tasks: Tasks, address: _Address, pod: Json) -> None:
        self._api = api
        self._tasks = tasks
        self._address = address
        self.last_stop = _last_stop(pod, address.container)
        # Other volumes outlive the pod, and so would our files.
        temporary = {each["name"] for each in pod["spec"].get("volumes") or [] if "emptyDir" in each}
        mounts = _chosen(pod, address.container, str(address)).get("volumeMounts") or []
        self.scratch = [each["mountPath"] for each in mounts if each["name"] in temporary and not each.get("readOnly")]

    async def execute(self, command: Sequence[str], *, as_root: bool = False, in_workdir: bool = False) -> Attachment:
        """Start a command. The API can name neither a user nor a folder, and takes the pod by its name alone."""
        address = self._address
        if not await _pod_at(self._api, address):
            raise failed("its pod is gone")
        summary, container = "it could not be reached", str(address.container)
        return await self._api.execute(summary, address.pod, container, command, TIMEOUT, address.namespace)

    async def arch(self) -> str:
        """Ask the container, since its node need not be one of the backend's."""
        return normalize_arch(await self.ask(script('echo "sandyard: $(uname -m)"')))

    def watch(self, plane: GuestPlane, streams: Attachment) -> None:
        self._tasks.spawn(keep_alive(plane, streams))


class AttachedPods(ContainerAttaching):
    def __init__(self, api: Api, namespace: str, host: Callable[[], Awaitable[str | None]]) -> None:
        self._api = api
        self._namespace = namespace
        self._identify = host
        self._tasks = Tasks()

    async def _isolation(self, spec: Json) -> Isolation:
        """Claim no more than `container` for a RuntimeClass that cannot be read."""
        if _reaches_host(spec):
            return Isolation.NONE
        if name := spec.get("runtimeClassName"):
            with suppress_status(FORBIDDEN, GONE):
                path = f"/apis/node.k8s.io/v1/runtimeclasses/{name}"
                return isolation_of(
                    (await self._api.call("its RuntimeClass could not be read", "GET", path))["handler"]
                )
        return Isolation.CONTAINER

    async def look_up(self, native_id: str) -> Resource | None:
        address = _Address.parse(native_id, self._namespace)
        try:
            return await self._describe(native_id, address)
        except CannotRunError:
            why = "its container has no sh, and a cluster has no other way to copy a program into one"
        except ApiError as error:
            if error.status != FORBIDDEN:
                raise
            why = f"this backend needs `get` on pods, and `get` and `create` on pods/exec, in {address.namespace}"
            why += f", as in deploy/kubernetes/attach.yaml ({error})"
        raise not_attachable(native_id, why)

    async def _describe(self, native_id: str, address: _Address) -> Resource | None:
        if not (pod := await _pod_at(self._api, address)):
            return None
        about = pod["metadata"]
        if OUR_LABELS & (about.get("labels") or {}).keys():
            raise not_attachable(native_id, MADE_BY_SANDYARD)
        container = _chosen(pod, address.container, native_id)
        if "deletionTimestamp" in about:
            raise not_attachable(native_id, "it is being deleted")
        if not _is_running(pod, container["name"]):
            raise not_attachable(native_id, f"its container {container['name']} is not running")
        address = replace(address, container=container["name"], uid=about["uid"])
        if not (arch := await _Container(self._api, self._tasks, address, pod).arch()):
            raise not_attachable(native_id, "its container has no uname, which must say what it runs on")
        if lack := lacks_guest(arch):
            raise not_attachable(native_id, lack)
        limits = (container.get("resources") or {}).get("limits") or {}
        cpus, memory = (quantity(limits.get(name, "")) for name in ("cpu", "memory"))
        return Resource(
            id=str(address),
            isolation=await self._isolation(pod["spec"]),
            network=Network.OPEN,  # a cluster may accept a NetworkPolicy, and not enforce it
            limits=Limits(cpus=round(cpus, 3) or None, memory=int(memory) or None),
        )

    async def _reach(self, resource: Resource) -> Container | Ended | None:
        address = _Address.parse(resource.id, self._namespace)
        if not (pod := await _pod_at(self._api, address)):
            return None
        if _is_running(pod, address.container):
            return _Container(self._api, self._tasks, address, pod)
        if "deletionTimestamp" in pod["metadata"]:
            return None
        return ended("its container stopped", _last_stop(pod, address.container))

    async def _host(self) -> str | None:
        return await self._identify()

    async def destroy(self, resource: Resource) -> None:
        """Delete the pod, with its own grace period. The cluster itself refuses if the UID is another's."""
        address = _Address.parse(resource.id, self._namespace)
        with suppress_status(GONE, CONFLICT):
            only_this = {"preconditions": {"uid": address.uid}}
            await self._api.call("its pod could not be removed", "DELETE", address.path, only_this)
        until = time.monotonic() + _REMOVAL_TIMEOUT
        while await _pod_at(self._api, address):
            if time.monotonic() > until:
                raise failed("its node has not confirmed that its pod has ended, so that may still run")
            await asyncio.sleep(_REMOVAL_POLL)

    def assurances(self, resource: Resource) -> Assurances:
        address = _Address.parse(resource.id, self._namespace)
        what = f"the container {address.container} of the pod {address.namespace}/{address.pod}"
        return assurances_of(resource, what, f"may exec into the pods of the namespace {address.namespace}")

    async def close(self) -> None:
        await self._tasks.close()
