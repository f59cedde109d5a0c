"""`backends` and `pools`: what each can enforce, and what is kept ready there."""

from typing import Annotated

from sandyard.cli.compare import compare
from sandyard.cli.options import Group, client, command, common_options
from sandyard.cli.output import out, plain, table
from sandyard.cli.parser import Flag
from sandyard.model.base import to_json
from sandyard.model.capabilities import BackendInfo
from sandyard.model.units import format_duration, format_size


def _facts(backend: BackendInfo) -> dict[str, object]:
    can = backend.capabilities
    most = can.max_limits
    return {
        "driver": backend.driver,
        "owner": backend.owner,
        "health": can.health,
        "maturity": can.maturity,
        "isolation": can.isolation,
        "architecture": can.arch,
        "images": can.images,
        "templates": ", ".join(can.templates),
        "most CPUs": most.cpus and f"{most.cpus:g}",
        "most memory": most.memory and format_size(most.memory),
        "most processes": most.max_processes and f"{most.max_processes:,}",
        "most disk": most.disk and format_size(most.disk),
        "longest life": can.max_lifetime and format_duration(can.max_lifetime),
        "GPUs": can.max_gpus,
        "networks": ", ".join(can.networks),
        "traffic": "relayed TCP, no UDP" if can.gateway else None,
        "ports": can.ports,
        "secrets": can.secrets,
        "other users": can.users,
        "snapshots": can.snapshots,
        "attach": can.attach,
        "stop": can.stop,
        "pause": can.pause,
        "terminals": can.terminals,
        "interactive": can.interactive,
        "watches": can.watches,
        "Linux programs": can.linux,
        "region": can.region,
        "placement": can.placement,
        "sandboxes": f"{backend.sandboxes}" + (f" of {can.max_sandboxes}" if can.max_sandboxes is not None else ""),
        "priority": backend.priority,
        "cost class": can.cost_class,
        "price": (backend.price or "unknown") if backend.billable else "not billed",
    }


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value


def _show(backends: list[BackendInfo]) -> None:
    columns = [_facts(backend) for backend in backends]
    rows = [(name, *(_cell(column[name]) for column in columns)) for name in columns[0]]
    table(("BACKEND", *(backend.name for backend in backends)), rows)
    for backend in backends:
        if backend.policy:
            print(f"\n{backend.name}: its policy is {plain(to_json(backend.policy))}")
        if stand_in := backend.capabilities.tested_against:
            print(f"\n{backend.name}: never run against its provider; tested against {plain(stand_in)}")
        for check in backend.capabilities.checks:
            if not check.ok:
                print(f"\n{backend.name}: {plain(check.detail)}")


def _backends(subcommand: str | None, refresh: Annotated[bool, Flag("Probe each again.")] = False) -> int | None:
    if subcommand:
        if refresh:
            client().backends(refresh=True)
        return None
    items = client().backends(refresh=refresh)
    out.done({"items": items}, lambda _: _show(items))
    return 0


group = Group(
    "Show what each backend can enforce, best first, or compare them. A dash is a limit that it cannot enforce.",
    _backends,
    "sandyard backends",
    "sandyard backends -o json",
    setup=common_options,
)
group.command(
    "compare",
    "sandyard backends compare",
    "sandyard backends compare local docker --image busybox:1.37 --cpus 1 --memory 512M --out result",
)(compare)


@command("sandyard pools")
def pools() -> None:
    """Show how many sandboxes each warm pool has ready."""
    if items := client().pools():
        rows = [(pool.name, pool.backend, f"{pool.ready} of {pool.size}", pool.problem) for pool in items]
        out.listed(items, ("POOL", "BACKEND", "READY", "PROBLEM"), rows)
    else:
        out.status("no warm pool is configured; add a [pools.NAME] table with a size to the config")
        out.done({"items": []})
