"""What a tenant may use, what it has used, and at what prices."""

import csv
import io
import re
from datetime import datetime

from pydantic import Field

from sandyard.model.base import Model
from sandyard.model.money import Cost, Price
from sandyard.model.units import format_duration, format_size

Quantity = int | float | str


class QuotaLine(Model):
    """Sizes are in bytes, times in seconds, and amounts are decimals in text. A null `limit` is none."""

    name: str
    unit: str | None = Field(default=None, description="Of `spend`")
    limit: Quantity | None
    used: Quantity
    reserved: Quantity | None = Field(default=None, description="For the rest of each live sandbox's ttl")
    remaining: Quantity | None

    def show(self, value: Quantity | None) -> str:
        if isinstance(value, str) or value is None:
            return f"{value} {self.unit}"
        if self.name in ("memory", "disk"):
            return format_size(int(value))
        return format_duration(value) if self.name == "runtime" else f"{value:,.10g}"


class Quota(Model):
    tenant: str
    cycle_start: datetime
    cycle_end: datetime
    plan_ends: datetime | None
    items: list[QuotaLine]


class Pricing(Model):
    backend: str
    billable: bool
    price: Price | None = Field(description="Null for a billable backend means that it is not known")


class UsageRow(Model):
    """A group has a row for each unit, one for what has no known cost, and one for what is not billed."""

    group: dict[str, str | None]
    sandboxes: int
    usage_seconds: float
    billable: bool
    cost: Cost | None


def _as_text(cell: str | None) -> str:
    """A spreadsheet would run it if it looked like a formula, also after a semicolon, where some split a line."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])", r"\1'", cell or "")


class Usage(Model):
    by: list[str]
    since: datetime | None
    until: datetime | None
    items: list[UsageRow]

    def to_csv(self) -> str:
        writer = csv.writer(text := io.StringIO())
        writer.writerow([*map(_as_text, self.by), "sandboxes", "usage_seconds", "cost", "unit", "status"])
        for row in self.items:
            cost = ["", "", "unknown" if row.billable else "not billed"]
            if row.cost:
                cost = [row.cost.amount, _as_text(row.cost.unit), "settled" if row.cost.settled else "so far"]
            names = (_as_text(row.group[name]) for name in self.by)
            writer.writerow([*names, row.sandboxes, f"{row.usage_seconds:.3f}", *cost])
        return text.getvalue()


class Latency(Model):
    """Of those that began in a step. The seconds are of those among them that have finished."""

    count: int
    p50: float | None
    p95: float | None


class Step(Model):
    start: datetime
    usage_seconds: dict[str, float] = Field(description="By backend")
    cost: dict[str, str] = Field(description="By unit")
    unpriced_seconds: float = Field(description="Billable, at a cost that is not known")
    starts: Latency = Field(description="From a sandbox's request until it was ready")
    commands: Latency = Field(description="From a command's request until its end")


class Series(Model):
    step: int
    items: list[Step]
    total: Step
    truncated: bool = Field(description="Only the server's newest 100,000 starts or commands were counted")
