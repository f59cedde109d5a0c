"""Describes a sandbox as an E2B client expects. A limit that is not enforced is given as 0."""

import math
from datetime import datetime, timedelta

from sandyard.model.network import Network
from sandyard.model.sandbox import Limits, SandboxInfo, SandboxLoad, State
from sandyard.model.units import MIB
from sandyard.server.api.e2b import labels
from sandyard.server.api.e2b.pausing import PAUSED_STATES

ENVD_VERSION = "0.6.4"  # the SDKs switch their features on by this


def timestamp(when: datetime) -> str:
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def template_of(info: SandboxInfo) -> str:
    return info.labels.get(labels.TEMPLATE) or info.template or info.snapshot or info.image or "base"


def brief(info: SandboxInfo, domain: str | None) -> dict[str, object]:
    limits = info.limits or Limits()
    return {
        "sandboxID": info.id,
        "templateID": template_of(info),
        "alias": template_of(info),
        "clientID": "sandyard",
        "envdVersion": ENVD_VERSION,
        "domain": domain,
        "cpuCount": math.ceil(limits.cpus or 0),
        "memoryMB": (limits.memory or 0) // MIB,
        "diskSizeMB": (limits.disk or 0) // MIB,
    }


def listed(info: SandboxInfo, domain: str | None) -> dict[str, object]:
    retain = timedelta(seconds=info.retain or 0)
    kept_until = info.retained_until
    if info.state == State.PAUSED and info.expires_at:
        kept_until = info.expires_at + retain if info.on_expiry == "stop" else info.expires_at
    stopped_at = info.retained_until - retain if info.retained_until else None
    return brief(info, domain) | {
        "state": "paused" if info.state in PAUSED_STATES else "running",
        "startedAt": timestamp(info.ready_at or info.created_at),
        "endAt": timestamp(info.expires_at or stopped_at or info.created_at),
        "pausedRetentionSeconds": int(retain.total_seconds()),
        "expiresAt": timestamp(kept_until) if kept_until else None,
        "metadata": {key: value for key, value in info.labels.items() if not key.startswith(labels.PREFIX)},
        "volumeMounts": [{"name": mount.name, "path": mount.path} for mount in info.mounts],
    }


def detailed(info: SandboxInfo, domain: str | None) -> dict[str, object]:
    """Describe a sandbox in full. The network is the one in force, however it was asked for."""
    is_open = info.network == Network.OPEN
    network = {
        "allowOut": info.allow,
        "denyOut": info.deny if is_open else ["0.0.0.0/0"],
        "allowPublicTraffic": labels.PUBLIC in info.labels,
        "exposeLocalhostPorts": True,
        "httpsPorts": [int(port) for port in info.labels.get(labels.HTTPS_PORTS, "").split() if port.isdecimal()],
    }
    if labels.HOST_MASK in info.labels:
        network["maskRequestHost"] = info.labels[labels.HOST_MASK]
    on_timeout = "pause" if info.initial_on_expiry == "stop" else "kill"
    view = listed(info, domain) | {
        "allowInternetAccess": is_open,
        "network": network,
        "lifecycle": {"onTimeout": on_timeout, "autoResume": labels.AUTO_RESUME in info.labels},
    }
    if info.state in PAUSED_STATES:
        view["pauseMode"] = "full" if info.state == State.PAUSED else "filesystem"
    return view


def second_of(load: SandboxLoad) -> int:
    return int(load.measured_at.timestamp())


def metrics(load: SandboxLoad) -> dict[str, object]:
    return {
        "timestamp": timestamp(load.measured_at),
        "timestampUnix": second_of(load),
        "cpuCount": math.ceil(load.cpus),
        "cpuUsedPct": load.cpu_percent,
        "memUsed": load.memory_used,
        "memCache": load.memory_mapped,
        "memTotal": load.memory_total,
        "diskUsed": load.disk_used,
        "diskTotal": load.disk_total,
    }
