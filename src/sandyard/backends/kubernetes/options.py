"""Defines the config keys of a `kubernetes` backend."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, JsonValue

from sandyard.backends.contained import BASE_IMAGE
from sandyard.model.base import Input
from sandyard.model.image import ImageName
from sandyard.model.request import Cpus, Disk, Memory
from sandyard.model.units import GIB, MIB, Duration, parse_duration
from sandyard.model.validation import Arch, Label

_Name = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]
_Timeout = Annotated[float, BeforeValidator(parse_duration)]


def _check_not_ours(entries: dict[str, str]) -> dict[str, str]:
    if ours := next((key for key in entries if key.startswith("sandyard.") and "/" not in key), None):
        raise ValueError(f"{ours[:80]} starts with `sandyard.`, as Sandyard's own keys do; choose another name")
    return entries


# The cluster checks their syntax and size, in the probe's dry run.
_Metadata = Annotated[dict[str, str], AfterValidator(_check_not_ours)]


class Toleration(Input):
    key: Label
    value: Label | None = None  # with none, any
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None


class KubernetesOptions(Input):
    kubeconfig: str | None = None  # with none, the pod that the server runs in says where its cluster is
    context: str | None = None
    namespace: _Name = "sandyard"

    base_image: ImageName = BASE_IMAGE
    trusted_images: list[str] = []
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    image_pull_secrets: list[_Name] = []

    arch: Arch | None = None
    node_region: Label | None = None
    node_selector: dict[str, str] = {}
    tolerations: list[Toleration] = []
    runtime_class: _Name | None = None
    priority_class: _Name | None = None
    pod_labels: _Metadata = {}
    pod_annotations: _Metadata = {}
    gateway: bool = True

    default_cpus: Cpus = 2.0
    default_memory: Memory = 2 * GIB
    reserved_cpus: Cpus = 0.05
    reserved_memory: Memory = 64 * MIB
    max_cpus: Cpus | None = None
    max_memory: Memory | None = None
    gpus: int | None = Field(default=None, ge=0)
    gpu_resource: Label = "nvidia.com/gpu"
    ephemeral_storage: Disk | None = None

    storage_class: _Name | None = None
    storage_size: Disk = 10 * GIB

    schedule_patience: _Timeout = 10
    node_patience: _Timeout = 300
    max_extension: Duration = 7 * 86400.0


def locate(options: Mapping[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
    """Choose the files and the context as kubectl would. The probe reports anything that is wrong with them."""
    files = options.get("kubeconfig") or environment.get("KUBECONFIG")
    if not files and "KUBERNETES_SERVICE_HOST" in environment:
        return {}
    if not isinstance(files := files or "~/.kube/config", str):
        return {}
    paths = [os.path.abspath(os.path.expanduser(path)) for path in files.split(os.pathsep) if path]
    context = options.get("context")
    for path in paths:
        with suppress(OSError, ValueError, AttributeError, yaml.YAMLError):
            context = context or str(yaml.safe_load(Path(path).read_text()).get("current-context") or "")
    return {"kubeconfig": os.pathsep.join(paths), **({"context": context} if context else {})}
