"""`backends` and `pools`: what each can enforce, and what is kept ready there."""

from typing import Annotated

import typer

from sandyard.cli.compare import compare
from sandyard.cli.options import CarriedError, Group, client, common_options, with_options
from sandyard.cli.output import out, plain, table
from sandyard.model.capabilities import BackendInfo, PoolInfo
from sandyard.model.units import format_size

group = Group("Show what each backend can enforce, best first, or compare them. A dash is a limit that it cannot.")


def _document(backend: BackendInfo) -> dict[str, object]:
    can, most, price = backend.capabilities, backend.capabilities.max_limits, backend.price
    return {
        "driver": backend.driver,
        "health": can.health,
        "maturity": can.maturity,
        "isolation": can.isolation,
        "architecture": can.arch,
        "images": can.images,
        "most CPUs": most.cpus and f"{most.cpus:g}",
        "most memory": most.memory and format_size(most.memory),
        "most processes": most.max_processes and f"{most.max_processes:,}",
        "most disk": most.disk and format_size(most.disk),
        "GPUs": can.max_gpus,
        "networks": ", ".join(can.networks),
        "traffic": "relayed TCP, no UDP" if can.gateway else None,
        "ports": can.ports,
        "secrets": can.secrets,
        "other users": can.users,
        "snapshots": can.snapshots,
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
        "price": (price or "unknown") if backend.billable else "not billed",
    }


def _show(backends: list[BackendInfo]) -> None:
    columns = [_document(backend) for backend in backends]
    rows = [
        (name, *(("no", "yes")[value] if isinstance(value := column[name], bool) else value for column in columns))
        for name in columns[0]
    ]
    table(("BACKEND", *(backend.name for backend in backends)), rows)
    for backend in backends:
        if stand_in := backend.capabilities.tested_against:
            print(f"\n{backend.name}: never run against its provider; tested against {plain(stand_in)}")
        for check in backend.capabilities.checks:
            if not check.ok:
                print(f"\n{backend.name}: {plain(check.detail)}")


@group.callback(invoke_without_command=True, epilog="\b\nExamples:\n  sandyard backends\n  sandyard backends -o json")
@with_options(common_options)
def backends(
    context: typer.Context, refresh: Annotated[bool, typer.Option("--refresh", help="Probe each again.")] = False
) -> None:
    if context.invoked_subcommand and not refresh:
        return
    items = client().backends(refresh=refresh)
    if not context.invoked_subcommand:
        try:
            out.done({"items": items}, lambda: _show(items))
        except BrokenPipeError as error:
            raise CarriedError from error


group.action(
    "compare",
    "sandyard backends compare",
    "sandyard backends compare local docker --image busybox:1.37 --cpus 1 --memory 512M --out result",
)(compare)

top = Group("")


def _show_pools(pools: list[PoolInfo]) -> None:
    if not pools:
        out.status("no warm pool is configured; add a [pools.NAME] table with a size to the config")
        return
    rows = [(pool.name, pool.backend, f"{pool.ready} of {pool.size}", pool.problem) for pool in pools]
    table(("POOL", "BACKEND", "READY", "PROBLEM"), rows)


@top.action("pools", "sandyard pools")
def pools() -> None:
    """Show how many sandboxes each warm pool has ready."""
    items = client().pools()
    out.done({"items": items}, lambda: _show_pools(items))
