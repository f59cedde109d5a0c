"""Builds the manifests of a sandbox's pod and claim. Its only I/O is reading the guest."""

import base64
import hashlib
import math
import secrets
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from sandyard.backends import netlink, redirect, wiring
from sandyard.backends.contained import GUEST, GUEST_FOLDER, ID_LABEL, INSTALLATION_LABEL, STACK_LABEL, guest_arguments
from sandyard.backends.kubernetes import service_pod
from sandyard.backends.kubernetes.options import KubernetesOptions
from sandyard.binaries import binary
from sandyard.model import privileges
from sandyard.model.container import Member
from sandyard.model.image import Reference, variables_of
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.secrets import FOLDER as SECRETS_FOLDER
from sandyard.model.units import MIB
from sandyard.model.validation import go_arch

SANDBOX, CUT_OFF, DESCRIBE, FILL = "sandbox", "cut-off", "describe", "fill"  # its containers
DESCRIPTION, START_BY, KEEP_UNTIL = "sandyard.image", "sandyard.start-by", "sandyard.keep-until"  # its annotations
ARCH_LABEL, REGION_LABEL, OS_LABEL = "kubernetes.io/arch", "topology.kubernetes.io/region", "kubernetes.io/os"
WORKSPACE = "/workspace"

_TERMINATION_LOG = "/dev/termination-log"
_NOT_THE_IMAGES = ("SANDYARD_GUEST_", "KUBERNETES_SERVICE_", "KUBERNETES_PORT", "HOSTNAME=", "NVIDIA_VISIBLE_DEVICES=")
_NODE_TROUBLES = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
_GKE_SPOT_LABEL = "cloud.google.com/gke-spot"


def name_of(sandbox_id: str) -> str:
    return "sandyard-" + sandbox_id.replace("_", "-").lower()


def named(sandbox_id: str) -> str:
    """Return the field selector of a sandbox's pod or claim."""
    return f"metadata.name={name_of(sandbox_id)}"


@cache
def guest_map(arch: str) -> dict[str, Any]:
    """Return the guest's ConfigMap. It is named by its hash, so one version's servers share it and none changes it."""
    program = binary("guest", arch).read_bytes()
    return {
        "metadata": {"name": f"sandyard-guest-{hashlib.sha256(program).hexdigest()[:20]}"},
        "immutable": True,
        "binaryData": {"guest": base64.b64encode(program).decode()},
    }


def images_variables(entries: list[str]) -> dict[str, str]:
    return variables_of([entry for entry in entries if not entry.startswith(_NOT_THE_IMAGES)])


def node_selector(options: KubernetesOptions, arch: str | None, region: str | None) -> dict[str, str]:
    chosen = {OS_LABEL: "linux", ARCH_LABEL: arch and go_arch(arch), REGION_LABEL: region}
    return options.node_selector | {label: value for label, value in chosen.items() if value}


def _against_eviction(options: KubernetesOptions) -> dict[str, str]:
    """Return the annotations that keep autoscalers from moving a pod, which would end its sandbox."""
    annotations = {"karpenter.sh/do-not-disrupt": "true"}
    if options.node_selector.get(_GKE_SPOT_LABEL) != "true":  # Autopilot adds no Spot node for a pod with this
        annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false"
    return annotations


def _security(*capabilities: str, as_root: bool = True, may_gain: bool = False) -> dict[str, Any]:
    return {
        "allowPrivilegeEscalation": may_gain,
        "capabilities": {"drop": ["ALL"], "add": [*capabilities]},
        **({"runAsUser": 0, "runAsGroup": 0} if as_root else {}),
    }


@dataclass(frozen=True)
class PodPlan:
    """Describes one boot of a sandbox."""

    options: KubernetesOptions
    installation_id: str
    sandbox_id: str
    request: SandboxRequest
    image: str
    limits: Limits
    arch: str
    region: str | None
    gateway: bool
    has_claim: bool  # of its own, for /workspace
    member: Member | None = None

    @property
    def claim_id(self) -> str | None:
        """Return the ID of the sandbox or the stack whose claim it mounts, if any."""
        if self.member and self.member.shared_volumes:
            return self.member.stack_id
        return self.sandbox_id if self.has_claim else None

    @property
    def active_deadline(self) -> int:
        """Return `activeDeadlineSeconds`, with room to extend since it can only be lowered. The guest keeps the ttl."""
        return math.ceil(self.request.startup_timeout + self.request.ttl + self.options.max_extension)

    @property
    def trusted(self) -> bool:
        """Return whether the image may start with a network, and the power to change it. Only the operator's may, since
        an image can hold links that make the guest's path lead to a program of its own. So can a volume."""
        if self.member and self.member.container.stack_volumes:
            return False
        return self.image == self._base or any(fnmatchcase(self.image, each) for each in self.options.trusted_images)

    @property
    def _base(self) -> str:
        return str(Reference.parse(self.options.base_image))

    def _metadata(self, annotations: dict[str, str], labels: dict[str, str]) -> dict[str, Any]:
        labels = labels | {INSTALLATION_LABEL: self.installation_id, ID_LABEL: self.sandbox_id}
        return {"name": name_of(self.sandbox_id), "labels": labels, "annotations": annotations}

    def claim(self) -> dict[str, Any]:
        keep_until = round(time.time() + self.active_deadline + self.request.retain)
        metadata = self._metadata({KEEP_UNTIL: str(keep_until)}, {})
        if self.member:
            labels = {INSTALLATION_LABEL: self.installation_id, STACK_LABEL: self.member.stack_id}
            metadata = {"name": name_of(self.member.stack_id), "labels": labels}
        return {
            "metadata": metadata,
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self.options.storage_class,
                "resources": {"requests": {"storage": str(self.options.storage_size)}},
            },
        }

    def _resources(self) -> dict[str, dict[str, str]]:
        """Reserve what the request states. What it leaves open is only a limit."""
        options, request = self.options, self.request
        cpus, memory = self.limits.cpus or options.default_cpus, self.limits.memory or options.default_memory
        limits = {"cpu": f"{round(cpus * 1000)}m", "memory": str(memory)}
        reserved = {
            "cpu": f"{round(min(request.cpus or options.reserved_cpus, cpus) * 1000)}m",
            "memory": str(min(request.memory or options.reserved_memory, memory)),
        }
        if options.ephemeral_storage:
            limits["ephemeral-storage"], reserved["ephemeral-storage"] = str(options.ephemeral_storage), str(MIB)
        return {"limits": limits, "requests": reserved}

    def _container(self, name: str, image: str, arguments: list[str], security: dict[str, Any]) -> dict[str, Any]:
        addresses = {"SANDYARD_GUEST_POD": "status.podIP", "SANDYARD_GUEST_NODE": "status.hostIP"}
        env: list[object] = [{"name": k, "valueFrom": {"fieldRef": {"fieldPath": v}}} for k, v in addresses.items()]
        if name != SANDBOX or not self.request.gpus:  # an image's own `all` would get it every GPU of its node
            env.append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
        return {
            "name": name,
            "image": image,
            "imagePullPolicy": self.options.image_pull_policy,
            "command": [GUEST, *arguments],
            **({} if name == DESCRIBE else {"workingDir": "/"}),
            "env": env,
            "securityContext": security,
            "resources": self._resources(),
            "volumeMounts": [{"name": "guest", "mountPath": GUEST_FOLDER, "readOnly": True}],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }

    def _volumes(self) -> dict[str, dict[str, Any]]:
        """Return the volumes by their mount points."""
        half = (self.limits.memory or self.options.default_memory) // 2
        volumes: dict[str, dict[str, Any]] = {
            "/dev/shm": {
                "name": "shm",
                "emptyDir": {"medium": "Memory", "sizeLimit": str(self.request.shm_size or half)},
            }
        }
        for number, each in enumerate(self.member.tmpfs if self.member else ()):
            folder = {"medium": "Memory", "sizeLimit": str(each.size or half)}
            volumes[each.path] = {"name": f"tmpfs{number}", "emptyDir": folder}
        if self.request.holds_secrets:
            volumes[SECRETS_FOLDER] = {"name": "secrets", "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}}
        if self.has_claim:
            volumes[WORKSPACE] = {"name": "kept", "persistentVolumeClaim": {"claimName": name_of(self.sandbox_id)}}
        return volumes

    def _tolerations(self) -> list[dict[str, Any]]:
        own = [
            each.model_dump(exclude_none=True) | {"operator": "Equal" if each.value else "Exists"}
            for each in self.options.tolerations
        ]
        waiting = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": round(self.options.node_patience)}
        return own + [{"key": key, **waiting} for key in _NODE_TROUBLES]

    def pod(self, description: str | None) -> dict[str, Any]:
        """Return the manifest. With no `description` of the image, an init container of that image gives one."""
        options, member = self.options, self.member
        volumes = self._volumes()
        first = []
        steps = [(str(netlink.ROUTE), each) for each in wiring.relayed_messages(member)] if member else []
        steps += redirect.steps(member.subnets if member else ()) if self.gateway else []
        cut_off = ["--cut-off", *(word for step in steps for word in step)]
        arguments, powers = ["--pod", "1", *guest_arguments(self.request.ttl)], [*privileges.FEW, "SETPCAP"]
        arguments += ["--results", _TERMINATION_LOG, "--results-output", "0"]  # whoever can list pods can read this
        if self.trusted:
            arguments, powers = cut_off + arguments, [*powers, "NET_ADMIN"]
        else:
            first.append(self._container(CUT_OFF, self._base, cut_off, _security("NET_ADMIN")))
        if not description:
            describe = ["--describe", _TERMINATION_LOG]
            first.append(self._container(DESCRIBE, self.image, describe, _security(as_root=False)))
        may_gain = self.request.no_new_privileges is False  # never by default, since its root can be the node's
        if may_gain:  # and not NET_RAW, which the baseline Pod Security Standard refuses
            powers += ["AUDIT_WRITE", "MKNOD", "SETFCAP"]
        sandbox = self._container(SANDBOX, self.image, arguments, _security(*powers, may_gain=may_gain))
        sandbox["env"].append({"name": "SANDYARD_GUEST_KEY", "value": secrets.token_hex(16)})
        sandbox["volumeMounts"] += [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
        if self.request.gpus:
            sandbox["resources"]["limits"][options.gpu_resource] = str(self.request.gpus)
        guest = {"name": guest_map(self.arch)["metadata"]["name"], "defaultMode": 0o711}
        annotations = _against_eviction(options) | options.pod_annotations
        annotations[START_BY] = str(math.ceil(time.time() + self.request.startup_timeout))
        if description:
            annotations[DESCRIPTION] = description
        manifest = {
            "metadata": self._metadata(annotations, options.pod_labels),
            "spec": {
                "initContainers": first,
                "containers": [sandbox],
                "volumes": [{"name": "guest", "configMap": guest}, *volumes.values()],
                "restartPolicy": "Never",
                "activeDeadlineSeconds": self.active_deadline,
                "terminationGracePeriodSeconds": 1,  # with 0, a pod is forgotten before its node has ended it
                "automountServiceAccountToken": False,
                "enableServiceLinks": False,
                "hostname": "sandbox",
                "dnsPolicy": "None",
                "dnsConfig": {"nameservers": ["127.0.0.53"]},
                "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
                "nodeSelector": node_selector(options, self.arch, self.region),
                "tolerations": self._tolerations(),
                "imagePullSecrets": [{"name": name} for name in options.image_pull_secrets],
                "runtimeClassName": options.runtime_class,
                "priorityClassName": options.priority_class,
            },
        }
        if member:
            filler = self._container(FILL, self.image, ["--fill"], _security(*service_pod.FILLERS_CAPABILITIES))
            service_pod.adapt(manifest, member, filler, name_of(member.stack_id))
        return manifest
