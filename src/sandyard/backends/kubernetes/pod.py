"""A sandbox as a pod: what is asked of the cluster. No I/O but reading the guest."""

import base64
import hashlib
import math
import secrets
import time
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from sandyard.backends import diversion
from sandyard.backends.contained import CAPABILITIES, GUEST, GUEST_FOLDER, ID_LABEL, MARK_LABEL, guest_arguments
from sandyard.backends.kubernetes.options import KubernetesOptions
from sandyard.binaries import binary
from sandyard.model.image import Reference
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.secrets import FOLDER as SECRETS_FOLDER
from sandyard.model.units import MIB
from sandyard.model.validation import go_arch

SANDBOX, CUT_OFF, DESCRIBE = "sandbox", "cut-off", "describe"  # its containers
DESCRIPTION, START_BY, KEEP_UNTIL = "sandyard.image", "sandyard.start-by", "sandyard.keep-until"  # its annotations
ARCH_LABEL, REGION_LABEL, OS_LABEL = "kubernetes.io/arch", "topology.kubernetes.io/region", "kubernetes.io/os"
WORKSPACE = "/workspace"

_LAST_WORDS = "/dev/termination-log"
_NOT_THE_IMAGES = ("SANDYARD_GUEST_", "KUBERNETES_SERVICE_", "KUBERNETES_PORT", "HOSTNAME=", "NVIDIA_VISIBLE_DEVICES=")
_NODE_TROUBLES = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")


def name_of(sandbox_id: str) -> str:
    return "sandyard-" + sandbox_id.replace("_", "-").lower()


@cache
def guest_map(arch: str) -> dict[str, Any]:
    """Named for what it holds, so that all servers of one version share it, and none changes another's."""
    program = binary("guest", arch).read_bytes()
    return {
        "metadata": {"name": f"sandyard-guest-{hashlib.sha256(program).hexdigest()[:20]}"},
        "immutable": True,
        "binaryData": {"guest": base64.b64encode(program).decode()},
    }


def images_variables(entries: list[str]) -> list[str]:
    return [entry for entry in entries if not entry.startswith(_NOT_THE_IMAGES)]


def node_selector(options: KubernetesOptions, arch: str | None, region: str | None) -> dict[str, str]:
    chosen = {OS_LABEL: "linux", ARCH_LABEL: arch and go_arch(arch), REGION_LABEL: region}
    return options.node_selector | {label: value for label, value in chosen.items() if value}


def _security(*capabilities: str, as_root: bool = True) -> dict[str, Any]:
    return {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"], "add": [*capabilities]},
        **({"runAsUser": 0, "runAsGroup": 0} if as_root else {}),
    }


@dataclass(frozen=True)
class Plan:
    """One boot."""

    options: KubernetesOptions
    mark: str
    sandbox_id: str
    request: SandboxRequest
    image: str
    limits: Limits
    arch: str
    region: str | None
    gateway: bool
    has_claim: bool

    @property
    def ceiling(self) -> int:
        """`activeDeadlineSeconds` can only be lowered, so it leaves room to extend. The guest keeps the ttl."""
        return math.ceil(self.request.startup_timeout + self.request.ttl + self.options.max_extension)

    @property
    def trusted(self) -> bool:
        """An image can lay links that make the guest's path lead to a program of its own. So only the operator's may
        start with a network, and with the power to change it."""
        return self.image == self._base or any(fnmatchcase(self.image, each) for each in self.options.trusted_images)

    @property
    def _base(self) -> str:
        return str(Reference.parse(self.options.base_image))

    def _metadata(self, annotations: dict[str, str]) -> dict[str, Any]:
        labels = {MARK_LABEL: self.mark, ID_LABEL: self.sandbox_id}
        return {"name": name_of(self.sandbox_id), "labels": labels, "annotations": annotations}

    def claim(self) -> dict[str, Any]:
        return {
            "metadata": self._metadata({KEEP_UNTIL: str(round(time.time() + self.ceiling + self.request.retain))}),
            "spec": {
                "accessModes": ["ReadWriteOnce"],
                "storageClassName": self.options.storage_class,
                "resources": {"requests": {"storage": str(self.options.storage_size)}},
            },
        }

    def _resources(self) -> dict[str, dict[str, str]]:
        """What a request states is set aside for it. What it leaves open is only a limit."""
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
        """By where the sandbox has them."""
        shared_memory = self.request.shm_size or (self.limits.memory or self.options.default_memory) // 2
        volumes: dict[str, dict[str, Any]] = {
            "/dev/shm": {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": str(shared_memory)}}
        }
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
        """With no `description` of its image, a container that starts as the image says gives one."""
        options, volumes, first = self.options, self._volumes(), []
        cut_off = ["--cut-off", *(word for step in diversion.steps() if self.gateway for word in step)]
        arguments, powers = ["--pod", "1", *guest_arguments(self.request.ttl)], [*CAPABILITIES, "SETPCAP"]
        if self.trusted:
            arguments, powers = cut_off + arguments, [*powers, "NET_ADMIN"]
        else:
            first.append(self._container(CUT_OFF, self._base, cut_off, _security("NET_ADMIN")))
        if not description:
            first.append(self._container(DESCRIBE, self.image, ["--describe", _LAST_WORDS], _security(as_root=False)))
        sandbox = self._container(SANDBOX, self.image, arguments, _security(*powers))
        sandbox["env"].append({"name": "SANDYARD_GUEST_KEY", "value": secrets.token_hex(16)})
        sandbox["volumeMounts"] += [{"name": volume["name"], "mountPath": path} for path, volume in volumes.items()]
        if self.request.gpus:
            sandbox["resources"]["limits"][options.gpu_resource] = str(self.request.gpus)
        guest = {"name": guest_map(self.arch)["metadata"]["name"], "defaultMode": 0o711}
        annotations = {START_BY: str(math.ceil(time.time() + self.request.startup_timeout))}
        return {
            "metadata": self._metadata(annotations | ({DESCRIPTION: description} if description else {})),
            "spec": {
                "initContainers": first,
                "containers": [sandbox],
                "volumes": [{"name": "guest", "configMap": guest}, *volumes.values()],
                "restartPolicy": "Never",
                "activeDeadlineSeconds": self.ceiling,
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
