"""The `quota`, `usage` and `pricing` commands."""

import os
import sys
from typing import Annotated

from sandyard.cli.options import client, command
from sandyard.cli.output import out, plain, table
from sandyard.cli.parser import Option
from sandyard.client.sending import local_errors
from sandyard.model.accounts import Quota, Usage
from sandyard.model.errors import invalid
from sandyard.model.money import cost_in_words
from sandyard.model.units import format_count, format_duration


def _show_quota(quota: Quota) -> None:
    plan = f"; its plan ends {plain(quota.plan_ends)}" if quota.plan_ends else ""
    print(f"tenant {quota.tenant}, in the cycle from {plain(quota.cycle_start)} to {plain(quota.cycle_end)}{plan}\n")
    rows = []
    for line in quota.items:
        amounts = line.limit, line.used, line.reserved, line.remaining
        rows.append((line.name, *(None if amount is None else line.show(amount) for amount in amounts)))
    table(("QUOTA", "LIMIT", "USED", "RESERVED", "REMAINING"), rows)
    for line in quota.items:
        if line.name == "storage" and line.used and line.parts:
            print("\nstorage:", ", ".join(f"{kind} {line.show(size)}" for kind, size in line.parts.items() if size))


@command("sandyard quota", "sandyard quota --tenant acme -o json")
def quota() -> None:
    """Show a tenant's limits, what it uses and what remains. A dash is no limit."""
    out.done(client().quota(), _show_quota)


def _show_usage(usage: Usage) -> None:
    rows = []
    for row in usage.items:
        cost = cost_in_words(row.cost, billable=row.billable)
        rows.append((*row.group.values(), row.sandboxes, format_duration(row.usage_seconds), cost))
    table((*(name if ":" in name else name.upper() for name in usage.by), "SANDBOXES", "TIME", "COST"), rows)


def _export(usage: Usage, path: str) -> None:
    with local_errors(path), open(os.path.expanduser(path), "wb") as file:
        file.write(usage.to_csv().encode("utf-8-sig"))  # without the mark, Excel would take it for another encoding
    out.status(f"wrote {format_count(len(usage.items), 'row')} to {path}")


@command("sandyard usage --by task,backend", "sandyard usage --by label:team --since 2026-12-01 --csv dec.csv")
def usage(
    by: Annotated[
        list[str] | None,
        Option("GROUP", "tenant (default), owner, task, backend, sandbox, label:KEY.", "--by", "--group-by"),
    ] = None,
    since: Annotated[str | None, Option("DATE", "Such as 2026-12-01; UTC unless it says.")] = None,
    until: Annotated[str | None, Option("DATE", "Up to, and not including.")] = None,
    csv: Annotated[str | None, Option("FILE", "Write it as CSV; - is stdout.")] = None,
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
    out.done(found, None if csv else _show_usage)


@command("sandyard pricing")
def pricing() -> None:
    """Show what each backend costs while a sandbox is up."""
    items = client().pricing()
    rows = [(item.backend, (item.price or "unknown") if item.billable else "not billed") for item in items]
    out.listed(items, ("BACKEND", "PRICE"), rows)
