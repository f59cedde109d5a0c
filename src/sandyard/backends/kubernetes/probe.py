"""What a cluster can give: from its nodes, its RuntimeClass, and whether it would admit a sandbox's pod."""

import re
import shlex
import sys
from collections import Counter
from dataclasses import dataclass, field

from sandyard.backends.contained import isolation_of
from sandyard.backends.contract import BackendError
from sandyard.backends.kubernetes.api import FORBIDDEN, GONE, Api, ApiError, Json
from sandyard.backends.kubernetes.options import KubernetesOptions
from sandyard.backends.kubernetes.pod import ARCH_LABEL, REGION_LABEL, Plan, node_selector
from sandyard.backends.kubernetes.pods import Pods
from sandyard.binaries import binary, host_arch
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits
from sandyard.model.validation import normalize_arch

_MOST_NODES = 500
_FACTORS = {"m": 1e-3, "": 1} | {
    suffix: base**power
    for power, letter in enumerate("KMGTPE", 1)
    for suffix, base in ((f"{letter}i", 1024), (letter.replace("K", "k"), 1000))
}
_ROLE = "deploy/kubernetes/rbac.yaml"


def quantity(text: str) -> float:
    found = re.fullmatch(r"([0-9]+\.?[0-9]*(?:[eE][0-9]+)?)([A-Za-z]*)", text)
    return float(found[1]) * _FACTORS.get(found[2], 0) if found else 0


@dataclass
class _Findings:
    isolation: Isolation | None = None
    nodes: list[Json] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    def labels(self, name: str) -> Counter[str]:
        return Counter(node["metadata"]["labels"].get(name, "") for node in self.nodes)

    def most(self, resource: str) -> float:
        return max(
            (quantity(node["status"].get("allocatable", {}).get(resource, "")) for node in self.nodes), default=0
        )


def _capabilities(options: KubernetesOptions, found: _Findings) -> Capabilities:
    isolation, regions = found.isolation or Isolation.CONTAINER, found.labels(REGION_LABEL)
    gateway = options.gateway and isolation != Isolation.USER_KERNEL  # gVisor has no nftables
    return Capabilities(
        isolation=isolation,
        isolation_is_probed=found.isolation is not None,
        arch=options.arch or normalize_arch(next(iter(found.labels(ARCH_LABEL)), host_arch())),
        region=options.node_region or (len(regions) == 1 and next(iter(regions))) or None,
        images=True,
        stored_images=False,
        base_image=options.base_image,
        networks=[*Network] if gateway else [Network.NONE],
        gateway=gateway,
        ports=True,
        secrets=True,
        max_limits=Limits(
            cpus=options.max_cpus or found.most("cpu") or options.default_cpus,
            memory=options.max_memory or int(found.most("memory")) or options.default_memory,
        ),
        max_gpus=int(found.most(options.gpu_resource)) if options.gpus is None else options.gpus,
        users=True,
        shm_size=isolation == Isolation.CONTAINER,
        stop=options.storage_class is not None,
        pause=True,
        terminals=isolation != Isolation.USER_KERNEL,
        maturity="supported" if isolation == Isolation.CONTAINER else "preview",
        checks=found.checks,
    )


async def identity(api: Api, options: KubernetesOptions) -> str:
    path = f"/api/v1/namespaces/{options.namespace}"
    return str((await api.call(f"the namespace {options.namespace} could not be read", "GET", path))["metadata"]["uid"])


async def _look_at_nodes(api: Api, options: KubernetesOptions, found: _Findings, also: dict[str, str]) -> None:
    """A pool that has been scaled to nothing is no fault. Of several architectures, the commonest is taken."""
    labels = also | node_selector(options, options.arch, options.node_region)
    selector = ",".join(f"{name}={value}" for name, value in labels.items())
    try:
        listed = await api.call(
            "its nodes could not be listed", "GET", "/api/v1/nodes", labelSelector=selector, limit=str(_MOST_NODES)
        )
        found.nodes = listed["items"]
        detail = f"{len(found.nodes) or 'none'} of its nodes match {selector}"
    except ApiError as error:
        if error.status != FORBIDDEN:
            raise
        detail = "its nodes may not be listed"
    for arch, _ in found.labels(ARCH_LABEL).most_common(1):
        found.nodes = [node for node in found.nodes if node["metadata"]["labels"].get(ARCH_LABEL, "") == arch]
    ok = bool(found.nodes or (options.arch and options.max_cpus and options.max_memory))
    advice = "" if ok else "; state arch, max_cpus and max_memory in the config"
    found.checks.append(Check(name="nodes", ok=ok, required=False, detail=detail + advice))


async def _look_at_storage(api: Api, name: str, found: _Findings) -> None:
    """Not required, since volumes that were made by hand can name a class that does not exist."""
    try:
        ok = bool(await api.get("its StorageClass could not be read", f"/apis/storage.k8s.io/v1/storageclasses/{name}"))
    except ApiError as error:
        if error.status != FORBIDDEN:
            raise
        return
    lack = f"the cluster has no StorageClass {name}, so a sandbox starts only while a volume of that class is free"
    detail, remedy = (f"the cluster has the StorageClass {name}", None) if ok else (lack, "kubectl get storageclasses")
    found.checks.append(Check(name="storage", ok=ok, required=False, detail=detail, remedy=remedy))


async def _look(api: Api, pods: Pods, options: KubernetesOptions, found: _Findings) -> Check:
    await identity(api, options)
    runtime = {}
    if name := options.runtime_class:
        path = f"/apis/node.k8s.io/v1/runtimeclasses/{name}"
        if not (runtime := await api.get("its RuntimeClass could not be read", path) or {}):
            detail = f"the cluster has no RuntimeClass {name}"
            return Check(name="cluster", ok=False, detail=detail, remedy="kubectl get runtimeclasses")
    found.isolation = isolation_of(runtime.get("handler", ""))  # not by the class's own name
    await _look_at_nodes(api, options, found, (runtime.get("scheduling") or {}).get("nodeSelector") or {})
    if options.storage_class:
        await _look_at_storage(api, options.storage_class, found)
    can = _capabilities(options, found)
    if not binary("guest", can.arch).exists():
        detail = f"its nodes run {can.arch}, and this installation has no guest for that"
        install = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall ."
        return Check(
            name="cluster", ok=False, detail=detail, remedy=f"SANDYARD_ARCHES={shlex.quote(can.arch)} {install}"
        )
    limits = Limits(cpus=options.default_cpus, memory=options.default_memory)
    plan = Plan(options, "probe", "probe", SandboxRequest(), options.base_image, limits, can.arch, None, True, False)
    try:
        admitted = await api.call("a sandbox's pod would be refused", "POST", "pods", plan.pod(None), dryRun="All")
        if shared := [name for name in ("hostNetwork", "hostPID", "hostIPC") if admitted["spec"].get(name)]:
            return Check(name="cluster", ok=False, detail=f"the cluster would give a sandbox's pod {shared[0]}")
    except ApiError as error:
        if error.failure.category != FailureCategory.CAPACITY_UNAVAILABLE:
            raise
    await pods.deliver_guest(can.arch)
    return Check(name="cluster", ok=True, detail=f"{api.address} admits pods to the namespace {options.namespace}")


def _remedy(error: BackendError, namespace: str) -> str | None:
    """None where the cluster has refused a value of the config, which it then names."""
    if not isinstance(error, ApiError) or error.status not in (400, FORBIDDEN, GONE, 422):
        return "kubectl cluster-info"
    if "PodSecurity" in str(error):
        return f"kubectl label --overwrite ns {namespace} pod-security.kubernetes.io/enforce=privileged"
    if "PriorityClass" in str(error):
        return "kubectl get priorityclasses"
    if error.status != GONE and not re.search(r"cannot \w+ resource", str(error)):
        return None
    if namespace == "sandyard":
        return f"kubectl apply -f {_ROLE}"
    return f"sed 's/sandyard/{namespace}/g' {_ROLE} | kubectl apply -f -"


async def capabilities_of(api: Api, pods: Pods, options: KubernetesOptions) -> Capabilities:
    found = _Findings(None if options.runtime_class else Isolation.CONTAINER)
    try:
        check = await _look(api, pods, options, found)
    except BackendError as error:
        api.log_out()
        check = Check(name="cluster", ok=False, detail=str(error), remedy=_remedy(error, options.namespace))
    found.checks.insert(0, check)
    return _capabilities(options, found)
