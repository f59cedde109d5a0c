"""A sandbox's provisioning record, in words."""

from sandyard.model.capabilities import Assurances, Report
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import PREVIEW_ADVICE, Cleanup, SandboxInfo, State
from sandyard.model.units import format_duration
from sandyard.server.store.records import SandboxRecord

_NETWORKS = {
    Network.NONE: "none: it has only its own loopback",
    Network.RESTRICTED: "restricted: it reaches only the hosts that are allowed",
    Network.OPEN: "open: it reaches every public address; with no isolation, all that its host does",
}
_RISKS = {
    Isolation.NONE: "its commands can do all that the server's user can",
    Isolation.CONTAINER: "it shares its host's kernel, so a kernel bug is a way out",
    Isolation.USER_KERNEL: "a bug in its own kernel, or a side channel, is a way out",
    Isolation.VM: "a bug in the hypervisor, or a side channel, is a way out",
}
_NOTHING = Assurances(boundary="none: it has not started", reaping="")


def _reaping(record: SandboxRecord, info: SandboxInfo, by_backend: str) -> str:
    request = record.request
    if info.state.final:
        return f"it has ended ({info.state}), and its cleanup is {info.cleanup}"
    if info.state == State.STOPPED:
        return "the server removes its files when retain runs out; if none is running then, the next one does"
    if not info.state.up:
        start = f"a start of {format_duration(request.startup_timeout)}"
        if record.grant.elastic_start:
            start += ", not counting the time for getting its image"
        return f"the server gives it up after its queue_timeout, or {start}"
    then = f"kept for {format_duration(request.retain)}" if request.on_expiry == "stop" else "deleted"
    timeout = request.idle_timeout
    idle = f"; a running server also ends it after {format_duration(timeout)} idle" if timeout else ""
    if info.attached:
        then = "deleted by a server" if info.attached.on_end == "delete" else "left as it is"
        return f"at its ttl, {by_backend}{idle}; {info.attached.native_id} is then {then}"
    return f"at its ttl, even with no server, {by_backend}{idle}; its files are then {then}"


def report_of(record: SandboxRecord, assurances: Assurances | None) -> Report:
    info, instance = record.info(), record.instance
    said = assurances or _NOTHING
    risks = [_RISKS[info.isolation]] if info.isolation in _RISKS else []
    if info.limits and (unlimited := info.limits.not_enforced):
        watched = "; its memory is watched instead" if info.limits.watched_memory else ""
        risks.append(f"nothing limits its {', '.join(unlimited)}{watched}")
    if info.network == Network.OPEN:
        risks.append("it can send whatever it can read to any host that it reaches")
    if info.allow:
        risks.append("it can send whatever it can read to the hosts that are allowed")
    if info.secrets or info.inherit_auth:
        usable = [*info.secrets, "a key for this API"] if info.inherit_auth else info.secrets
        risks.append(f"its commands can use {', '.join(usable)}")
    if info.maturity == "preview":
        risks.append(f"backend {info.backend} is a preview: {PREVIEW_ADVICE}")
    if info.attached:
        risks.append("Sandyard did not make it, and knows nothing of its files, credentials or other processes")
    if info.fallback:
        risks.append(f"it is of the fallback class {info.environment_class}, not of the one that was asked for")
    risks = [] if info.state.final else risks + said.risks
    if info.state.final and info.cleanup != Cleanup.CONFIRMED:
        risks.append("it may still be there, since its cleanup is not confirmed")
    network = _NETWORKS[info.network] + (f" ({', '.join(info.allow)})" if info.allow else "")
    if info.attached and info.network == Network.OPEN:
        network = "open: it keeps the network that it had, which Sandyard does not restrict"
    return Report(
        sandbox=info,
        driver=record.placement.driver if record.placement else None,
        handle=instance.handle if instance else None,
        boundary=said.boundary,
        network_policy=network,
        reaping=_reaping(record, info, said.reaping),
        risks=risks,
    )
