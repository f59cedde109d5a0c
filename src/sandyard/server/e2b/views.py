"""A sandbox, as an E2B client expects to see it. A limit that does not hold is 0."""

import math
from datetime import UTC, datetime

from sandyard.model.network import Network
from sandyard.model.sandbox import Limits, State
from sandyard.model.units import MIB
from sandyard.server.e2b import terms
from sandyard.store.records import SandboxRecord

ENVD_VERSION = "0.6.4"  # the SDKs switch their features on by this
AT_REST = State.PAUSED, State.STOPPED


def stamp(moment: float | datetime) -> str:
    when = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    return when.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def template_of(record: SandboxRecord) -> str:
    info = record.info()
    return record.request.labels.get(terms.TEMPLATE) or info.template or info.snapshot or info.image or "base"


def identity(record: SandboxRecord, domain: str | None) -> dict[str, object]:
    limits, template = record.instance.limits if record.instance else Limits(), template_of(record)
    return {
        "sandboxID": record.id,
        "templateID": template,
        "alias": template,
        "clientID": "sandyard",
        "envdVersion": ENVD_VERSION,
        "domain": domain,
        "cpuCount": math.ceil(limits.cpus or 0),
        "memoryMB": (limits.memory or 0) // MIB,
        "diskSizeMB": (limits.disk or 0) // MIB,
    }


def listed(record: SandboxRecord, domain: str | None) -> dict[str, object]:
    request, kept_until = record.request, record.retained_until
    if record.state == State.PAUSED and record.expires_at:
        kept_until = record.expires_at + request.retain * (request.on_expiry == "stop")
    return identity(record, domain) | {
        "state": "paused" if record.state in AT_REST else "running",
        "startedAt": stamp(record.ready_at or record.created_at),
        "endAt": stamp(record.expires_at or (kept_until or 0) - request.retain),
        "pausedRetentionSeconds": int(request.retain),
        "expiresAt": kept_until and stamp(kept_until),
        "metadata": {key: value for key, value in request.labels.items() if not key.startswith(terms.OURS)},
        "volumeMounts": [{"name": mount.name, "path": mount.path} for mount in record.mounts],
    }


def detailed(record: SandboxRecord, domain: str | None) -> dict[str, object]:
    """Its network is the one that holds, however it was asked for."""
    request, labels = record.request, record.request.labels
    is_open = request.network == Network.OPEN
    network = {
        "allowOut": request.allow or [],
        "denyOut": request.deny if is_open else ["0.0.0.0/0"],
        "allowPublicTraffic": terms.PUBLIC in labels,
        "exposeLocalhostPorts": True,
        "httpsPorts": [int(port) for port in labels.get(terms.HTTPS_PORTS, "").split() if port.isdecimal()],
        **({"maskRequestHost": labels[terms.HOST_MASK]} if terms.HOST_MASK in labels else {}),
    }
    on_timeout = "pause" if record.asked.on_expiry == "stop" else "kill"
    return listed(record, domain) | {
        "allowInternetAccess": is_open,
        "network": network,
        "lifecycle": {"onTimeout": on_timeout, "autoResume": terms.AUTO_RESUME in labels},
        **({"pauseMode": "full" if record.state == State.PAUSED else "filesystem"} if record.state in AT_REST else {}),
    }
