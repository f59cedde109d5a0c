"""`quota`, `usage` and `pricing`."""

import os
import sys
from typing import Annotated

import typer

from sandyard.cli.options import Group, client
from sandyard.cli.output import out, plain, table
from sandyard.model.accounts import Quota, Usage
from sandyard.model.errors import invalid
from sandyard.model.money import cost_in_words
from sandyard.model.units import format_count, format_duration

group = Group("")


def _show_quota(quota: Quota) -> None:
    plan = f"; its plan ends {plain(quota.plan_ends)}" * bool(quota.plan_ends)
    print(f"tenant {quota.tenant}, in the cycle from {plain(quota.cycle_start)} to {plain(quota.cycle_end)}{plan}\n")
    rows = [
        (
            line.name,
            *(None if n is None else line.show(n) for n in (line.limit, line.used, line.reserved, line.remaining)),
        )
        for line in quota.items
    ]
    table(("QUOTA", "LIMIT", "USED", "RESERVED", "REMAINING"), rows)


@group.action("quota", "sandyard quota", "sandyard quota --tenant acme -o json")
def quota() -> None:
    """Show a tenant's limits, what it uses and what remains. A dash is no limit."""
    found = client().quota()
    out.done(found, lambda: _show_quota(found))


def _show_usage(usage: Usage) -> None:
    rows = [
        (
            *row.group.values(),
            row.sandboxes,
            format_duration(row.usage_seconds),
            cost_in_words(row.cost, billable=row.billable),
        )
        for row in usage.items
    ]
    table((*(name if ":" in name else name.upper() for name in usage.by), "SANDBOXES", "TIME", "COST"), rows)


def _export(usage: Usage, path: str) -> None:
    from sandyard.client.sending import local_errors

    with local_errors(path), open(os.path.expanduser(path), "wb") as file:
        file.write(usage.to_csv().encode("utf-8-sig"))  # without the mark, Excel would take it for another encoding
    out.status(f"wrote {format_count(len(usage.items), 'row')} to {path}")


@group.action(
    "usage", "sandyard usage --by task,backend", "sandyard usage --by label:team --since 2026-12-01 --csv dec.csv"
)
def usage(
    by: Annotated[
        list[str] | None,
        typer.Option(
            "--by", "--group-by", metavar="GROUP", help="tenant (default), owner, task, backend, sandbox, label:KEY."
        ),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="Such as 2026-12-01; UTC unless it says.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Up to, and not including.")] = None,
    csv: Annotated[str | None, typer.Option(metavar="FILE", help="Write it as CSV; - is stdout.")] = None,
) -> None:
    """Add up time and cost. Each unit has a row of its own, and so has unknown cost."""
    if csv == "-" and out.json:
        raise invalid("with -o json, stdout holds only that; give --csv a file")
    groups = [name.strip() for names in by or ["tenant"] for name in names.split(",")]
    found = client().usage(groups, since=since, until=until)
    if csv == "-":
        sys.stdout.buffer.write(found.to_csv().encode())
    elif csv is not None:
        _export(found, csv)
    out.done(found, None if csv else lambda: _show_usage(found))


@group.action("pricing", "sandyard pricing")
def pricing() -> None:
    """Show what each backend costs while a sandbox is up."""
    items = client().pricing()
    rows = [(item.backend, (item.price or "unknown") if item.billable else "not billed") for item in items]
    out.done({"items": items}, lambda: table(("BACKEND", "PRICE"), rows))
