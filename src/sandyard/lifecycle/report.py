"""A sandbox's provisioning record, in words."""

from sandyard.backends.contract import Driver
from sandyard.model.capabilities import Assurances, Report
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Cleanup, SandboxInfo, State
from sandyard.model.units import format_duration
from sandyard.store.records import SandboxRecord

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
        return (
            f"the server gives it up after its queue_timeout, or a start of {format_duration(request.startup_timeout)}"
        )
    then = f"kept for {format_duration(request.retain)}" if request.on_expiry == "stop" else "deleted"
    idle = f"; a running server also ends it after {format_duration(request.idle_timeout or 0)} idle"
    return (
        f"at its ttl, even with no server, {by_backend}{idle * bool(request.idle_timeout)}; its files are then {then}"
    )


def report_of(record: SandboxRecord, driver: Driver | None) -> Report:
    info, instance = record.info(), record.instance
    said = driver.assurances(instance, info.isolation) if driver and instance and info.isolation else _NOTHING
    risks = [_RISKS[info.isolation]] if info.isolation in _RISKS else []
    if info.limits and (unlimited := info.limits.not_enforced):
        risks.append(f"nothing limits its {', '.join(unlimited)}")
    if info.network == Network.OPEN:
        risks.append("it can send whatever it can read to any host that it reaches")
    if info.allow:
        risks.append("it can send whatever it can read to the hosts that are allowed")
    if info.secrets or info.inherit_auth:
        risks.append(f"its commands can use {', '.join(info.secrets + ['a key for this API'] * info.inherit_auth)}")
    if info.fallback:
        risks.append(f"it is of the fallback class {info.environment_class}, not of the one that was asked for")
    risks = [] if info.state.final else risks + said.risks
    if info.state.final and info.cleanup != Cleanup.CONFIRMED:
        risks.append("it may still be there, since its cleanup is not confirmed")
    return Report(
        sandbox=info,
        driver=record.placement.driver if record.placement else None,
        handle=instance.handle if instance else None,
        boundary=said.boundary,
        network_policy=_NETWORKS[info.network] + f" ({', '.join(info.allow)})" * bool(info.allow),
        reaping=_reaping(record, info, said.reaping),
        risks=risks,
    )
