"""What a pod's status means. No I/O."""

import re
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from sandyard.backends.contract import Alive, Ended
from sandyard.backends.kubernetes.pod import DESCRIBE, DESCRIPTION, KEEP_UNTIL, SANDBOX, START_BY, WORKSPACE
from sandyard.guest.protocol import EXIT_BAD_IMAGE, EXIT_DEADLINE
from sandyard.model.base import printable
from sandyard.model.sandbox import Failure, FailureCategory

_Pod = Mapping[str, Any]
_CAPACITY, _IMAGE, _BROKEN = (
    FailureCategory.CAPACITY_UNAVAILABLE,
    FailureCategory.IMAGE_FAILURE,
    FailureCategory.INFRASTRUCTURE_ERROR,
)
_NOT_PULLED = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "RegistryUnavailable"}
_NOT_MADE = {"CreateContainerError", "CreateContainerConfigError", "ImageInspectError", "SignatureValidationFailed"}
_CLOCKS_DIFFER = 300
_ASKED_TO_END = 128 + signal.SIGTERM

# By the reason of the pod's phase, or of its condition DisruptionTarget.
_DISRUPTIONS = {
    "DeletionByTaintManager": (_BROKEN, "its node {node} was lost, and the cluster gave its pod up"),
    "DeletionByPodGC": (_BROKEN, "its node {node} was lost, and has been removed from the cluster"),
    "EvictionByEvictionAPI": (_BROKEN, "its pod was evicted from {node}, as when a node is drained"),
    "PreemptionByScheduler": (_CAPACITY, "its pod was evicted from {node}, for one of a higher priority"),
    "Evicted": (_CAPACITY, "its pod was evicted from {node}"),
    "DeadlineExceeded": (_BROKEN, "its node {node} ended its pod, at its activeDeadlineSeconds"),
    "TerminationByKubelet": (_BROKEN, "its node {node} ended its pod"),
    "UnexpectedAdmissionError": (_CAPACITY, "its node {node} could not give it its devices"),
}


def _failure(category: FailureCategory, message: str, pod: _Pod, said: Mapping[str, Any]) -> Failure:
    words = str(said.get("message") or "").strip()
    native = {"reason": said.get("reason"), "message": words[:4000], "node": pod["spec"].get("nodeName")}
    told = f"{message}: {printable(words[:400])}" if words else message
    return Failure(category=category, message=told, native=native | {"exit_code": said.get("exitCode")})


def _condition(pod: _Pod, kind: str, status: str) -> Mapping[str, Any]:
    conditions = pod["status"].get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), {})


def _containers(pod: _Pod) -> dict[str, Mapping[str, Any]]:
    """In the order in which they start."""
    listed = (pod["status"].get(kind) or [] for kind in ("initContainerStatuses", "containerStatuses"))
    return {each["name"]: each for statuses in listed for each in statuses}


def _state(pod: _Pod, container: str, state: str) -> Mapping[str, Any] | None:
    return (_containers(pod).get(container, {}).get("state") or {}).get(state)


def _noted(thing: _Pod, name: str) -> float:
    with suppress(LookupError, ValueError):
        return float(thing["metadata"]["annotations"][name])
    return 0


def is_running(pod: _Pod) -> bool:
    return _state(pod, SANDBOX, "running") is not None


def is_out_of_touch(pod: _Pod) -> bool:
    """With no readiness probe, only the loss of its node makes a running pod unready."""
    return is_running(pod) and bool(_condition(pod, "Ready", "False"))


def unscheduled(pod: _Pod) -> Failure | None:
    """One that only waits for its volume to be made, or for another pod to make way, is on its way."""
    said = _condition(pod, "PodScheduled", "False")
    on_its_way = "unbound immediate" in said.get("message", "") or pod["status"].get("nominatedNodeName")
    if said.get("reason") != "Unschedulable" or on_its_way:
        return None
    return _failure(_CAPACITY, "no node can take its pod", pod, said)


def no_volume(event: _Pod) -> Failure | None:
    """Of the reasons why a volume is not made, the one that waiting does not mend."""
    if not re.fullmatch(r"storageclass\S* \S+ not found", event.get("message", "")):
        return None
    return _failure(_CAPACITY, "no volume of its storage_class is free, and none can be made", {"spec": {}}, event)


def cannot_start(pod: _Pod) -> Failure | None:
    """The node would try again, for ever."""
    for name, container in _containers(pod).items():
        said = _state(pod, name, "waiting") or {}
        if said.get("reason") in _NOT_PULLED:
            return _failure(_IMAGE, f"the cluster cannot pull the image {container['image']}", pod, said)
        if said.get("reason") in _NOT_MADE:
            return _failure(_IMAGE, f"no container can be made of the image {container['image']}", pod, said)
    return None


def _disruption(pod: _Pod) -> Failure | None:
    """A condition alone says only that an eviction is meant."""
    status, node = pod["status"], pod["spec"].get("nodeName")
    if "deletionTimestamp" not in pod["metadata"] and status.get("phase") != "Failed":
        return None
    for said in (status, _condition(pod, "DisruptionTarget", "True")):
        if known := _DISRUPTIONS.get(reason := said.get("reason", "")):
            return _failure(known[0], known[1].format(node=node), pod, said)
        if reason.startswith("OutOf"):
            return _failure(_CAPACITY, f"its node {node} had no room for it", pod, said)
    if "deletionTimestamp" in pod["metadata"]:
        return _failure(_BROKEN, "its pod was deleted", pod, {"reason": "Deleted"})
    return _failure(_BROKEN, "its pod failed", pod, status) if status.get("reason") else None


def _exit(pod: _Pod) -> Failure | None:
    for name in _containers(pod):
        if not (said := _state(pod, name, "terminated")) or (name != SANDBOX and not said["exitCode"]):
            continue
        if said["exitCode"] == _ASKED_TO_END and pod["status"].get("phase") != "Failed":
            return None  # its node says why with the phase
        if said["exitCode"] == EXIT_BAD_IMAGE or name == DESCRIBE:
            return _failure(_IMAGE, "its image cannot be used", pod, said)
        if said.get("reason") == "OOMKilled":
            return _failure(_BROKEN, "its container was killed, after reaching its memory limit", pod, said)
        return _failure(_BROKEN, f"its container {name} ended with code {said['exitCode']}", pod, said)
    return None


def state_of(pod: _Pod) -> Alive | Ended:
    """A pod that is being deleted has ended, since nothing can take that back. Only `delete` says that it is gone."""
    if (_state(pod, SANDBOX, "terminated") or {}).get("exitCode") == EXIT_DEADLINE:
        return Ended(None, None)
    if failure := _disruption(pod) or _exit(pod):
        return Ended(None, failure)
    if (phase := pod["status"].get("phase")) in ("Failed", "Succeeded"):
        return Ended(None, _failure(_BROKEN, "its pod has ended", pod, pod["status"]))
    if phase == "Pending" and time.time() > _noted(pod, START_BY) + _CLOCKS_DIFFER:
        return Ended(None, _failure(FailureCategory.STARTUP_TIMEOUT, "its pod never started", pod, {}))
    return Alive()


def kept(ended: Ended | None, claim: _Pod) -> Ended:
    """One that was stopped looks like one whose pod was deleted."""
    failure = ended.failure if ended else Failure(category=_BROKEN, message="its pod was deleted")
    return Ended(None, failure, _noted(claim, KEEP_UNTIL), only_files=not ended)


def image_id(pod: _Pod) -> str:
    return str(_containers(pod)[SANDBOX].get("imageID") or "")


@dataclass(frozen=True)
class Description:
    """What the guest said of an image. `text` is how a pod's annotation holds it."""

    text: str
    image_id: str
    user: str
    fills_workspace: bool
    workdir: str

    @classmethod
    def of(cls, pod: _Pod) -> Self | None:
        text = (pod["metadata"].get("annotations") or {}).get(DESCRIPTION, "")
        if said := _state(pod, DESCRIBE, "terminated"):
            text = f"{_containers(pod)[DESCRIBE].get('imageID') or ''}\n{said.get('message')}"
        if not (found := re.fullmatch(r"([^\n]*)\n([0-9:]{1,21})\n([01])\n(/[^\0]*)", text, re.DOTALL)):
            return None
        return cls(text, found[1], found[2], found[3] == "1", WORKSPACE if found[4] == "/" else found[4])
