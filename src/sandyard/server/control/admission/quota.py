"""Whether a tenant has room for more, and how much it has left."""

import math
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, cast

from sandyard.model.accounts import Quantity, QuotaLine
from sandyard.model.errors import RefusalError, Subtype
from sandyard.model.money import cost_of, format_amount
from sandyard.model.sandbox import moment
from sandyard.model.storage import over_quota
from sandyard.model.units import MIB, format_duration
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.store.ledger import Allocation, Tally, TimeSpan

_Number = float | Decimal


def _plain(value: _Number) -> Quantity:
    return format_amount(value) if isinstance(value, Decimal) else round(value, 3)


def _line(
    name: str, limit: _Number | None, used: _Number, reserved: _Number | None = None, unit: str = ""
) -> QuotaLine:
    left: Any = limit  # all three are of one type
    remaining = None if limit is None else max(left - used - (reserved or 0), left * 0)
    return QuotaLine(
        name=name,
        unit=unit or None,
        limit=None if limit is None else _plain(limit),
        used=_plain(used),
        reserved=None if reserved is None else _plain(reserved),
        remaining=None if remaining is None else _plain(remaining),
    )


def exceeded(tenancy: Tenancy, line: QuotaLine, asked: Quantity, advice: str, *, retryable: bool) -> RefusalError:
    show = line.show
    reserved = "" if line.reserved is None else f", {show(line.reserved)} reserved"
    message = (
        f"tenant {tenancy.name} has no room in its quota of {line.name}: the limit is {show(line.limit)}, "
        f"with {show(line.used)} used{reserved} and {show(line.remaining)} left, and this needs {show(asked)}; {advice}"
    )
    details = line.model_dump(exclude={"name"}) | {"quota": line.name, "requested": asked}
    rule = tenancy.key(f"max_{line.name}")
    return over_quota(cast(Subtype, line.name), message, rule, retryable=retryable, details=details)


def limits_size(tenancy: Tenancy) -> bool:
    return any(getattr(tenancy.settings, f"max_{name}") is not None for name in Allocation.__annotations__)


def check_size(tenancy: Tenancy, held: Allocation, asked: Allocation) -> None:
    """Raise if `asked` does not fit. A limit that no retry can pass is named first."""
    over = []
    for name, more in vars(asked).items():
        limit = getattr(tenancy.settings, f"max_{name}")
        if more and limit is not None and round(getattr(held, name) + more, 6) > limit:
            over.append((more <= limit, name, limit, more))
    if over:
        fits, name, limit, more = min(over, key=lambda each: each[0])
        freeing = "deleted" if name == "disk" else "deleted or stopped"
        less = "ask the operator for more" if name == "sandboxes" else f"state a smaller {name} in the request"
        advice = f"a retry can help once a sandbox is {freeing}" if fits else f"no retry can help, so {less}"
        raise exceeded(tenancy, _line(name, limit, getattr(held, name)), more, advice, retryable=fits)


def check_templates(tenancy: Tenancy, count: int) -> None:
    """Raise if `count` templates, the new one included, are too many."""
    if (limit := tenancy.settings.max_templates) is not None and count > limit:
        later = "a retry can help once a template, or an image that was not pulled, is deleted"
        advice = later if limit else "no retry can help"
        raise exceeded(tenancy, _line("templates", limit, count - 1), 1, advice, retryable=bool(limit))


def limits_storage(tenancy: Tenancy) -> bool:
    return tenancy.settings.max_storage is not None or not tenancy.is_owner


def default_storage(free: int, own: int, everyones: int) -> int:
    """Return a quarter of the disk's room for stored data, which does not change as other tenants use theirs.

    On a crowded disk it is less: a tenant never gets more than it leaves free, so no number of them can fill it.
    """
    return min((free + everyones) // 4, (free + own) // 2) // MIB * MIB


def between(spans: Iterable[TimeSpan], start: float, end: float, base: Tally | None = None) -> Tally:
    by_price: dict[tuple[str | None, str | None], float] = defaultdict(float)
    total = Tally(base.seconds, base.amounts.copy()) if base else Tally()
    for span in spans:
        seconds = max(min(span.end, end) - max(span.start, start), 0)
        by_price[span.rate, span.unit] += seconds
        total.seconds += seconds * span.count
    for (rate, unit), seconds in by_price.items():
        if rate and unit:
            total.amounts[unit] += cost_of(Decimal(rate), seconds)
    return total


def _time_lines(tenancy: Tenancy, used: Tally, reserved: Tally) -> list[QuotaLine]:
    limits = tenancy.settings.max_spend or {}
    return [
        _line("runtime", tenancy.settings.max_runtime, used.seconds, reserved.seconds),
        *(
            _line("spend", limits.get(unit), used.amounts[unit], reserved.amounts[unit], unit)
            for unit in sorted({*limits, *used.amounts, *reserved.amounts})
        ),
    ]


def limits_time(tenancy: Tenancy) -> bool:
    return tenancy.settings.max_runtime is not None or tenancy.settings.max_spend is not None


def check_plan(tenancy: Tenancy, asked: TimeSpan) -> None:
    if (ends := tenancy.settings.plan_ends) and asked.end > ends.timestamp():
        left = ends.timestamp() - asked.start
        advice = f"ask for at most {format_duration(left)}" if left >= 1 else "ask the operator to renew it"
        message = (
            f"tenant {tenancy.name}'s plan ends at {ends:%Y-%m-%d %H:%M} UTC, and this would run until "
            f"{moment(asked.end):%Y-%m-%d %H:%M} UTC; no retry can help, so {advice}"
        )
        raise over_quota("plan", message, tenancy.key("plan_ends"))


def fits_in_worst_case(tenancy: Tenancy, closed: Tally, spans: list[TimeSpan]) -> bool:
    """Return whether the quota would hold even if all the reserved time fell into this cycle."""
    settings, total = tenancy.settings, between(spans, -math.inf, math.inf, closed)
    spends = (total.amounts[unit] <= limit for unit, limit in (settings.max_spend or {}).items())
    return all(spends) and (settings.max_runtime is None or total.seconds <= settings.max_runtime)


def check_time(tenancy: Tenancy, closed: Tally, spans: list[TimeSpan], asked: TimeSpan, now: float) -> None:
    """Raise unless each cycle that `asked` overlaps has room for its part. `closed` is this cycle's past usage."""
    start, end = tenancy.settings.cycle_at(now)
    while start < asked.end:
        used, more = between(spans, start, min(now, end), closed), between([asked], start, end)
        for line in _time_lines(tenancy, used, between(spans, max(now, start), end)):
            needs = _plain(more.amounts[line.unit] if line.unit else more.seconds)
            if line.limit is not None and Decimal(needs) > Decimal(line.remaining or 0):
                soon = Decimal(needs) <= Decimal(line.limit) - Decimal(line.used)
                until = f"no retry can help before the cycle ends at {moment(end):%Y-%m-%d %H:%M} UTC"
                until = "no retry can help" if Decimal(needs) > Decimal(line.limit) else until
                advice = "a retry can help if another sandbox ends early" if soon else until
                raise exceeded(tenancy, line, needs, f"{advice}; a shorter ttl needs less", retryable=soon)
        spans, closed = [span for span in spans if span.end > end], Tally()
        start, end = tenancy.settings.cycle_at(end)


def statement(
    tenancy: Tenancy, held: Allocation, templates: int, closed: Tally, spans: list[TimeSpan], now: float
) -> list[QuotaLine]:
    start, end = tenancy.settings.cycle_at(now)
    sizes = vars(held) | {"templates": templates}
    return [
        *(_line(name, getattr(tenancy.settings, f"max_{name}"), used) for name, used in sizes.items()),
        *_time_lines(tenancy, between(spans, start, now, closed), between(spans, now, end)),
    ]
