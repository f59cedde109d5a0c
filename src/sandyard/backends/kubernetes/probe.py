"""Works out what a cluster can give, from its nodes, its RuntimeClass and a dry run of a sandbox's pod."""

import re
import shlex
import sys
from collections import Counter
from dataclasses import dataclass, field

from sandyard.backends.contained import isolation_of
from sandyard.backends.contract import BackendError
from sandyard.backends.kubernetes.api import FORBIDDEN, GONE, Api, ApiError, Json
from sandyard.backends.kubernetes.options import KubernetesOptions
from sandyard.backends.kubernetes.pod import ARCH_LABEL, REGION_LABEL, PodPlan, node_selector
from sandyard.backends.kubernetes.pods import Pods
from sandyard.backends.statuses import suppress_status
from sandyard.binaries import binary, host_arch
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits
from sandyard.model.validation import normalize_arch

_MAX_NODES = 500
_FACTORS = {"m": 1e-3, "": 1} | {
    suffix: base**power
    for power, letter in enumerate("KMGTPE", 1)
    for suffix, base in ((f"{letter}i", 1024), (letter.replace("K", "k"), 1000))
}
_ROLE = "deploy/kubernetes/rbac.yaml"
_WHY_NET_ADMIN = "a pod needs NET_ADMIN to take its own network down, and then gives it up; allow it in the namespace"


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

    def maximum(self, resource: str) -> float:
        amounts = (node["status"].get("allocatable", {}).get(resource, "") for node in self.nodes)
        return max(map(quantity, amounts), default=0)


def _capabilities(options: KubernetesOptions, found: _Findings) -> Capabilities:
    isolation, regions = found.isolation or Isolation.CONTAINER, found.labels(REGION_LABEL)
    gateway = options.gateway and isolation != Isolation.USER_KERNEL  # gVisor has no nftables
    return Capabilities(
        isolation=isolation,
        isolation_is_probed=found.isolation is not None,
        arch=options.arch or normalize_arch(next(iter(found.labels(ARCH_LABEL)), host_arch())),
        region=options.node_region or (len(regions) == 1 and next(iter(regions))) or None,
        stored_images=False,
        base_image=options.base_image,
        networks=[*Network] if gateway else [Network.NONE],
        ports=True,
        secrets=True,
        max_limits=Limits(
            cpus=options.max_cpus or found.maximum("cpu") or options.default_cpus,
            memory=options.max_memory or int(found.maximum("memory")) or options.default_memory,
        ),
        max_gpus=int(found.maximum(options.gpu_resource)) if options.gpus is None else options.gpus,
        users=True,
        shm_size=isolation == Isolation.CONTAINER,
        no_new_privileges=True,
        entrypoints=False,
        refused_keys=["cap_add", "hostname", *([] if options.storage_class else ["volumes"])],
        stops_services=False,  # a pod's files end with it
        terminals=isolation != Isolation.USER_KERNEL,
        maturity="supported" if isolation == Isolation.CONTAINER else "preview",
        checks=found.checks,
    )


async def identity(api: Api, options: KubernetesOptions) -> str:
    path = f"/api/v1/namespaces/{options.namespace}"
    return str((await api.call(f"the namespace {options.namespace} could not be read", "GET", path))["metadata"]["uid"])


async def _look_at_nodes(api: Api, options: KubernetesOptions, found: _Findings, also: dict[str, str]) -> None:
    """Check the nodes. A pool that is scaled to zero is no fault. Of several architectures, take the commonest."""
    labels = also | node_selector(options, options.arch, options.node_region)
    selector = ",".join(f"{name}={value}" for name, value in labels.items())
    summary, detail = "its nodes could not be listed", "its nodes may not be listed"
    with suppress_status(FORBIDDEN):
        listed = await api.call(summary, "GET", "/api/v1/nodes", labelSelector=selector, limit=str(_MAX_NODES))
        found.nodes = listed["items"]
        detail = f"{len(found.nodes) or 'none'} of its nodes match {selector}"
    for arch, _ in found.labels(ARCH_LABEL).most_common(1):
        found.nodes = [node for node in found.nodes if node["metadata"]["labels"].get(ARCH_LABEL, "") == arch]
    ok = bool(found.nodes or (options.arch and options.max_cpus and options.max_memory))
    advice = "" if ok else "; state arch, max_cpus and max_memory in the config"
    found.checks.append(Check(name="nodes", ok=ok, required=False, detail=detail + advice))


async def _look_at_storage(api: Api, name: str, found: _Findings) -> None:
    """Check the StorageClass. It is not required, since hand-made volumes can name one that does not exist."""
    path = f"/apis/storage.k8s.io/v1/storageclasses/{name}"
    ok = bool(await api.if_found("its StorageClass could not be read", "GET", path))
    lack = f"the cluster has no StorageClass {name}, so a sandbox starts only while a volume of that class is free"
    detail, remedy = (f"the cluster has the StorageClass {name}", None) if ok else (lack, "kubectl get storageclasses")
    found.checks.append(Check(name="storage", ok=ok, required=False, detail=detail, remedy=remedy))


def _lacks_handler(nodes: list[Json], handler: str) -> bool:
    """Return whether no node has the handler. Nodes may list them since 1.30; with no list, only a pod can tell."""
    listed = [node["status"].get("runtimeHandlers") for node in nodes]
    return bool(nodes) and all(each and handler not in [entry.get("name") for entry in each] for each in listed)


def with_runtime_failure(capabilities: Capabilities, failure: Failure) -> Capabilities:
    """Add what a real pod has shown and a dry run cannot. Other nodes may differ, so the backend is still tried."""
    detail = f"the latest pod could not start under its node's runtime: {failure.message}"
    check = Check(name="runtime", ok=False, required=False, detail=detail, remedy="kubectl describe runtimeclasses")
    return capabilities.model_copy(update={"checks": [*capabilities.checks, check]})


async def _look(api: Api, pods: Pods, options: KubernetesOptions, found: _Findings) -> Check:
    await identity(api, options)
    runtime = {}
    if name := options.runtime_class:
        path = f"/apis/node.k8s.io/v1/runtimeclasses/{name}"
        if not (runtime := await api.if_found("its RuntimeClass could not be read", "GET", path) or {}):
            detail = f"the cluster has no RuntimeClass {name}"
            return Check(name="cluster", ok=False, detail=detail, remedy="kubectl get runtimeclasses")
    found.isolation = isolation_of(runtime.get("handler", ""))  # not by the class's own name
    await _look_at_nodes(api, options, found, (runtime.get("scheduling") or {}).get("nodeSelector") or {})
    if runtime and _lacks_handler(found.nodes, runtime["handler"]):
        detail = f"none of its nodes has the handler {runtime['handler']}, which the RuntimeClass {name} names"
        return Check(name="cluster", ok=False, detail=detail, remedy=f"kubectl describe runtimeclass {name}")
    if options.storage_class:
        with suppress_status(FORBIDDEN):
            await _look_at_storage(api, options.storage_class, found)
    can = _capabilities(options, found)
    if not binary("guest", can.arch).exists():
        detail = f"its nodes run {can.arch}, and this installation has no guest for that"
        install = f"{shlex.quote(sys.executable)} -m pip install --force-reinstall ."
        remedy = f"SANDYARD_ARCHES={shlex.quote(can.arch)} {install}"
        return Check(name="cluster", ok=False, detail=detail, remedy=remedy)
    limits = Limits(cpus=options.default_cpus, memory=options.default_memory)
    plan = PodPlan(options, "probe", "probe", SandboxRequest(), options.base_image, limits, can.arch, None, True, False)
    try:
        admitted = await api.call("a sandbox's pod would be refused", "POST", "pods", plan.pod(None), dryRun="All")
        if shared := [name for name in ("hostNetwork", "hostPID", "hostIPC") if admitted["spec"].get(name)]:
            return Check(name="cluster", ok=False, detail=f"the cluster would give a sandbox's pod {shared[0]}")
    except ApiError as error:
        if error.failure.category != FailureCategory.CAPACITY_UNAVAILABLE:
            raise
    await pods.deliver_guest(can.arch)
    return Check(name="cluster", ok=True, detail=f"{api.address} admits pods to the namespace {options.namespace}")


def _refuses_net_admin(error: BackendError) -> bool:
    return isinstance(error, ApiError) and "NET_ADMIN" in error.words


def _allow_net_admin_on_autopilot(context: str | None) -> str:
    """Return the gcloud command for that. gcloud names a context for its cluster's project, location and name."""
    named = re.fullmatch(r"gke_([a-z0-9:.-]+)_([a-z0-9-]+)_([a-z0-9-]+)", context or "")
    cluster = f"{named[3]} --location {named[2]} --project {named[1]}" if named else "CLUSTER --location LOCATION"
    return f"gcloud container clusters update {cluster} --workload-policies=allow-net-admin"


def _remedy(error: BackendError, options: KubernetesOptions) -> str | None:
    """Suggest a command, or none if the cluster has refused a value of the config, which it then names."""
    namespace = options.namespace
    if not isinstance(error, ApiError) or error.status not in (400, FORBIDDEN, GONE, 422):
        return "kubectl cluster-info"
    if _refuses_net_admin(error) and re.search("autogke-|Autopilot", error.words):
        return _allow_net_admin_on_autopilot(options.context)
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
        why = f"; {_WHY_NET_ADMIN} {options.namespace}" if _refuses_net_admin(error) else ""
        check = Check(name="cluster", ok=False, detail=f"{error}{why}", remedy=_remedy(error, options))
    found.checks.insert(0, check)
    return _capabilities(options, found)
