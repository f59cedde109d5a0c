"""Changes a sandbox's pod into that of a stack's service."""

from typing import Any

from sandyard.backends import wiring
from sandyard.backends.contained import STACK_LABEL
from sandyard.model import privileges
from sandyard.model.container import Member, StackMount

FILLERS_CAPABILITIES = "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID"

_SHARES_LABEL, _NODE_LABEL = "sandyard.shares-volumes", "kubernetes.io/hostname"
_TO_FILL = "/.sandyard-volumes"


def _mount(member: Member, volume: StackMount) -> dict[str, Any]:
    """Each volume is a folder in one of two: the stack's claim, or a folder that ends with the pod."""
    return {"name": "shared" if volume.name in member.shared_volumes else "own", "subPath": volume.name}


def _add_volumes(pod: dict[str, Any], member: Member, filler: dict[str, Any], claim: str) -> None:
    spec, volumes = pod["spec"], member.container.stack_volumes
    for number, each in enumerate(volumes):
        mount = _mount(member, each)
        spec["containers"][0]["volumeMounts"].append(mount | {"mountPath": each.path, "readOnly": each.mode == "read"})
        filler["volumeMounts"].append(mount | {"mountPath": f"{_TO_FILL}/{number}"})
        filler["command"] += [f"{_TO_FILL}/{number}", "" if each.nocopy else each.path.replace("$", "$$")]
    spec["initContainers"].append(filler)
    spec["volumes"].append({"name": "own", "emptyDir": {}})
    if member.shared_volumes:  # most storage can be mounted on only one node at a time
        spec["volumes"].append({"name": "shared", "persistentVolumeClaim": {"claimName": claim}})
        pod["metadata"]["labels"][_SHARES_LABEL] = member.stack_id
        together = {"labelSelector": {"matchLabels": {_SHARES_LABEL: member.stack_id}}, "topologyKey": _NODE_LABEL}
        spec["affinity"] = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [together]}}


def adapt(pod: dict[str, Any], member: Member, filler: dict[str, Any], claim: str) -> None:
    """Change the manifest in place. `filler` is a container of its image, which gives its volumes their first files."""
    spec, container = pod["spec"], member.container
    sandbox = spec["containers"][0]
    security = sandbox["securityContext"]
    added = security["capabilities"]["add"]
    added += sorted({"NET_RAW", *container.cap_add} - {*added})  # the guest needs the first to relay frames
    usual = {name: number for name, number in privileges.DOCKERS.items() if name in added}
    named = member.model_copy(update={"container": container.model_copy(update={"hostname": member.host_label})})
    sandbox["command"] += [*wiring.guest_arguments(member, usual), "--hosts", named.hosts_file]
    security["readOnlyRootFilesystem"] = container.read_only
    spec["hostname"] = member.host_label
    spec["securityContext"]["sysctls"] = [{"name": name, "value": value} for name, value in container.sysctls.items()]
    pod["metadata"]["labels"][STACK_LABEL] = member.stack_id
    if container.stack_volumes:
        _add_volumes(pod, member, filler, claim)
