"""The models of a tenant's quotas, usage and prices."""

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
    """One quota and its use. Sizes are in bytes, times in seconds, and amounts of money are decimal strings."""

    name: str = Field(description="What is limited, such as `sandboxes`, `memory` or `spend`")
    unit: str | None = Field(default=None, description="The currency or credit unit, for `spend`")
    limit: Quantity | None = Field(description="The quota, or null if there is none")
    used: Quantity
    reserved: Quantity | None = Field(default=None, description="What is set aside for live sandboxes' remaining ttl")
    remaining: Quantity | None
    parts: dict[str, int] | None = Field(default=None, description="For `storage` and `image_store`, bytes by kind")

    def show(self, value: Quantity | None) -> str:
        if isinstance(value, str) or value is None:
            return f"{value} {self.unit}"
        if self.name in ("memory", "disk", "storage", "image_store"):
            return format_size(int(value))
        return format_duration(value) if self.name == "runtime" else f"{value:,.10g}"


class Quota(Model):
    """A tenant's quotas, and how much of each it has used."""

    tenant: str
    cycle_start: datetime = Field(description="The start of the period in which `runtime` and `spend` are counted")
    cycle_end: datetime
    plan_ends: datetime | None = Field(description="When the tenant's plan ends; no sandbox may run past it")
    items: list[QuotaLine]


class Pricing(Model):
    """The price of a sandbox on one backend."""

    backend: str
    billable: bool
    price: Price | None = Field(description="Null if the backend is not billable, or its price is not known")


class UsageRow(Model):
    """The usage of one group of sandboxes.

    A group has a row for each unit of cost, one for usage with no known cost, and one for usage that is not billed.
    """

    group: dict[str, str | None] = Field(description="The group's value for each key in `by`")
    sandboxes: int = Field(description="How many sandboxes the row counts")
    usage_seconds: float
    billable: bool
    cost: Cost | None


def _as_text(cell: str | None) -> str:
    """Escape a cell that a spreadsheet would run as a formula, also after a semicolon, where some split a line."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])", r"\1'", cell or "")


class Usage(Model):
    """A report of running time and cost over a period."""

    by: list[str] = Field(description="The keys that the rows are grouped by")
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
    """The durations of the operations that began in one interval. Percentiles count only those that finished."""

    count: int
    p50: float | None = Field(description="The median, in seconds")
    p95: float | None = Field(description="The 95th percentile, in seconds")


class Step(Model):
    """The usage, cost and latency in one interval of a time series."""

    start: datetime
    usage_seconds: dict[str, float] = Field(description="The sandboxes' running time, by backend")
    cost: dict[str, str] = Field(description="The amount spent, by unit")
    unpriced_seconds: float = Field(description="Billable running time whose cost is not known")
    starts: Latency = Field(description="The time from a sandbox's request until it was ready")
    commands: Latency = Field(description="The time from a command's request until its end")


class Series(Model):
    """A time series of usage, cost and latency."""

    step: int = Field(description="The length of each interval, in seconds")
    items: list[Step]
    total: Step = Field(description="The figures for all the intervals together")
    truncated: bool = Field(description="Whether only the server's newest 100,000 starts or commands were counted")
