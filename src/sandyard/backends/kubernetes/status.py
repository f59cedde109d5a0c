"""Interprets a pod's status, with no I/O."""

import re
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from sandyard.backends.contract import Ended
from sandyard.backends.kubernetes.pod import DESCRIBE, DESCRIPTION, KEEP_UNTIL, SANDBOX, START_BY, WORKSPACE
from sandyard.guest.protocol import EXIT_BAD_IMAGE, EXIT_DEADLINE
from sandyard.model.base import printable
from sandyard.model.sandbox import Failure, FailureCategory

_Pod = Mapping[str, Any]
_CAPACITY = FailureCategory.CAPACITY_UNAVAILABLE
_IMAGE = FailureCategory.IMAGE_FAILURE
_BROKEN = FailureCategory.INFRASTRUCTURE_ERROR
_NOT_PULLED = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "RegistryUnavailable"}
_NOT_MADE = {"CreateContainerError", "CreateContainerConfigError", "ImageInspectError", "SignatureValidationFailed"}
# A node gives its runtime's error only as text. These are the errors that its next try would meet again.
_LASTING_PULL_ERROR = re.compile(
    r"not ?found|(manifest|name) unknown|does not exist|denied|unauthorized|forbidden|authentication required"
    r"|authorization failed|no basic auth|no match(ing manifest)? for|no image found|no such host|x509"
    r"|HTTP response to HTTPS|schema ?1|media ?type",
    re.IGNORECASE,
)
_THROTTLED = re.compile(r"too ?many ?requests|rate limit|QPS exceeded", re.IGNORECASE)
_NODE_IS_BUSY = re.compile(r"deadline exceeded|timed out|is reserved|code = Unavailable")
_NO_HANDLER = re.compile(r"no runtime for \S+ is configured|failed to find runtime handler")
_NOT_CUT_OFF = "taking the pod's network down"  # the guest's words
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
    words = "" if words.startswith("state ") else words  # the guest's results
    native = {"reason": said.get("reason"), "message": words[:4000], "node": pod["spec"].get("nodeName")}
    told = f"{message}: {printable(words[:400])}" if words else message
    return Failure(category=category, message=told, native=native | {"exit_code": said.get("exitCode")})


def _condition(pod: _Pod, kind: str, status: str) -> Mapping[str, Any]:
    conditions = pod["status"].get("conditions") or []
    return next((each for each in conditions if (each["type"], each["status"]) == (kind, status)), {})


def _containers(pod: _Pod) -> dict[str, Mapping[str, Any]]:
    """Return the containers' statuses by name, in the order in which they start."""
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


def is_node_lost(pod: _Pod) -> bool:
    """Return whether the pod's node is lost. With no readiness probe, nothing else makes a running pod unready."""
    return is_running(pod) and bool(_condition(pod, "Ready", "False"))


def unscheduled(pod: _Pod) -> Failure | None:
    """Say why no node can take the pod. Waiting for its volume, or for another pod to make way, is no failure."""
    said = _condition(pod, "PodScheduled", "False")
    on_its_way = "unbound immediate" in said.get("message", "") or pod["status"].get("nominatedNodeName")
    if said.get("reason") != "Unschedulable" or on_its_way:
        return None
    return _failure(_CAPACITY, "no node can take its pod", pod, said)


def is_unscheduled(failure: Failure) -> bool:
    return isinstance(failure.native, dict) and failure.native.get("reason") == "Unschedulable"


def promises_node(event: _Pod) -> bool:
    """Return whether an autoscaler is adding a node. The reasons are the cluster autoscaler's and Karpenter's."""
    return event.get("reason") in ("TriggeredScaleUp", "Nominated")


def no_volume(event: _Pod) -> Failure | None:
    """Return a failure if the event says that no volume can be made, however long one waits."""
    if not re.fullmatch(r"storageclass\S* \S+ not found", event.get("message", "")):
        return None
    return _failure(_CAPACITY, "no volume of its storage_class is free, and none can be made", {"spec": {}}, event)


@dataclass(frozen=True)
class StartProblem:
    """Says why a container has not started. Its node retries for ever, which is useless if the cause is `lasting`."""

    failure: Failure
    lasting: bool


def _pull_error_lasts(reason: str, words: str) -> bool:
    if reason in ("ErrImageNeverPull", "InvalidImageName"):
        return True
    unnamed = re.sub(r"[^\s\"]*/[^\s\"]*", "", words)  # an image's name or a URL can hold any word
    return not _THROTTLED.search(unnamed) and bool(_LASTING_PULL_ERROR.search(unnamed))


def start_problem(pod: _Pod, earlier: StartProblem | None) -> StartProblem | None:
    """Find why a container waits. Between pulls, a node before 1.32 omits the cause, so the `earlier` one stands."""
    for name, container in _containers(pod).items():
        said, image = _state(pod, name, "waiting") or {}, container["image"]
        reason, words = said.get("reason"), str(said.get("message") or "").replace(f'"{image}"', "")
        if reason == "ImagePullBackOff" and earlier and ":" not in words:
            return earlier
        if reason in _NOT_PULLED:
            failure = _failure(_IMAGE, f"the cluster cannot pull the image {image}", pod, said)
            return StartProblem(failure, _pull_error_lasts(reason, words))
        if reason in _NOT_MADE:
            failure = _failure(_IMAGE, f"no container can be made of the image {image}", pod, said)
            return StartProblem(failure, not _NODE_IS_BUSY.search(words))
    return None


def no_runtime(event: _Pod) -> Failure | None:
    """Return a failure if the event says that the node cannot set the pod up, however long one waits."""
    if not _NO_HANDLER.search(event.get("message", "")):
        return None
    return _failure(_BROKEN, "its node lacks the handler of its runtime_class", {"spec": {}}, event)


def is_about_runtime(failure: Failure) -> bool:
    """Return whether a pod failed for what its node's runtime cannot do, as the next one would."""
    words = failure.message
    return failure.category == _BROKEN and (_NOT_CUT_OFF in words or bool(_NO_HANDLER.search(words)))


def _disruption(pod: _Pod) -> Failure | None:
    """Say why the cluster ended the pod, if it did. A condition alone says only that an eviction is intended."""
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


def end_of(pod: _Pod) -> Ended | None:
    """Say how the pod ended, if it has. A deletion cannot be undone, so it counts; only `delete` says it is gone."""
    if (_state(pod, SANDBOX, "terminated") or {}).get("exitCode") == EXIT_DEADLINE:
        return Ended(None, None)
    if failure := _disruption(pod) or _exit(pod):
        return Ended(None, failure)
    if (phase := pod["status"].get("phase")) in ("Failed", "Succeeded"):
        return Ended(None, _failure(_BROKEN, "its pod has ended", pod, pod["status"]))
    if phase == "Pending" and time.time() > _noted(pod, START_BY) + _CLOCKS_DIFFER:
        return Ended(None, _failure(FailureCategory.STARTUP_TIMEOUT, "its pod never started", pod, {}))
    return None


def results_of(pod: _Pod) -> bytes:
    """Return the results only if the guest ended by itself. Otherwise they would be the workload's."""
    said = _state(pod, SANDBOX, "terminated") or {}
    return str(said.get("message") or "").encode() + b"\n" if said.get("exitCode") == EXIT_DEADLINE else b""


def was_interrupted(pod: _Pod | None) -> bool:
    """Return whether the pod was deleted, evicted, given up with its node, or ended by its node's restart."""
    if not pod:
        return True
    said = _state(pod, SANDBOX, "terminated") or {}
    return bool(_disruption(pod)) or (said.get("exitCode") in (137, 255) and said.get("reason") != "OOMKilled")


def kept(ended: Ended | None, claim: _Pod) -> Ended:
    """Return the state of a sandbox whose claim remains. A stopped one looks like one whose pod was deleted."""
    failure = ended.failure if ended else Failure(category=_BROKEN, message="its pod was deleted")
    return Ended(None, failure, _noted(claim, KEEP_UNTIL), only_files=not ended)


def image_id(pod: _Pod) -> str:
    return str(_containers(pod)[SANDBOX].get("imageID") or "")


@dataclass(frozen=True)
class Description:
    """Holds what the guest said of an image. `text` is how a pod's annotation holds it."""

    text: str
    image_id: str
    user: str
    fills_workspace: bool
    workdir: str

    @classmethod
    def of(cls, pod: _Pod, default_workdir: str | None) -> Self | None:
        text = (pod["metadata"].get("annotations") or {}).get(DESCRIPTION, "")
        if said := _state(pod, DESCRIBE, "terminated"):
            text = f"{_containers(pod)[DESCRIBE].get('imageID') or ''}\n{said.get('message')}"
        if not (found := re.fullmatch(r"([^\n]*)\n([0-9:]{1,21})\n([01])\n(/[^\0]*)", text, re.DOTALL)):
            return None
        return cls(
            text, found[1], found[2], found[3] == "1", default_workdir or WORKSPACE if found[4] == "/" else found[4]
        )
