"""Whether a tenant has room for more, and how much it has left."""

import math
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from sandyard.admission.tenants import Tenancy
from sandyard.model.accounts import Quantity, QuotaLine
from sandyard.model.errors import ErrorCode, Hint, RefusalError
from sandyard.model.money import cost_of, format_amount
from sandyard.model.sandbox import moment
from sandyard.model.units import format_duration
from sandyard.store.ledger import Held, Run, Tally

_HINT = Hint(action="inspect", command="sandyard quota")


def _plain(value: float | Decimal) -> Quantity:
    return format_amount(value) if isinstance(value, Decimal) else round(value, 3)


def _line(
    name: str,
    limit: float | Decimal | None,
    used: float | Decimal,
    reserved: float | Decimal | None = None,
    unit: str = "",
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
    reserved = f", {show(line.reserved)} reserved" * (line.reserved is not None)
    message = (
        f"tenant {tenancy.name} has no room in its quota of {line.name}: the limit is {show(line.limit)}, "
        f"with {show(line.used)} used{reserved} and {show(line.remaining)} left, and this needs {show(asked)}; {advice}"
    )
    details = line.model_dump(exclude={"name"}) | {"quota": line.name, "requested": asked}
    more = {"retryable": retryable, "hint": _HINT, "details": details}
    rule = tenancy.key(f"max_{line.name}")
    return RefusalError(ErrorCode.QUOTA_EXCEEDED, line.name, message, rule, "quota_exceeded", **more)


def limits_size(tenancy: Tenancy) -> bool:
    return any(getattr(tenancy.settings, f"max_{name}") is not None for name in Held.__annotations__)


def check_size(tenancy: Tenancy, held: Held, asked: Held) -> None:
    """One that no retry can pass is named first."""
    over = [
        (more <= limit, name, limit, more)
        for name, more in vars(asked).items()
        if more and (limit := getattr(tenancy.settings, f"max_{name}")) is not None
        if round(getattr(held, name) + more, 6) > limit
    ]
    if over:
        fits, name, limit, more = min(over, key=lambda each: each[0])
        freeing = "deleted" if name == "disk" else "deleted or stopped"
        less = "ask the operator for more" if name == "sandboxes" else f"state a smaller {name} in the request"
        advice = f"a retry can help once a sandbox is {freeing}" if fits else f"no retry can help, so {less}"
        raise exceeded(tenancy, _line(name, limit, getattr(held, name)), more, advice, retryable=fits)


def check_templates(tenancy: Tenancy, count: int) -> None:
    """`count` includes the new one."""
    if (limit := tenancy.settings.max_templates) is not None and count > limit:
        advice = (
            "a retry can help once a template, or an image that was not pulled, is deleted"
            if limit
            else "no retry can help"
        )
        raise exceeded(tenancy, _line("templates", limit, count - 1), 1, advice, retryable=bool(limit))


def between(runs: Iterable[Run], start: float, end: float, base: Tally | None = None) -> Tally:
    by_price: dict[tuple[str | None, str | None], float] = defaultdict(float)
    for run in runs:
        by_price[run.rate, run.unit] += max(min(run.end, end) - max(run.start, start), 0)
    total = Tally(base.seconds, base.amounts.copy()) if base else Tally()
    for (rate, unit), seconds in by_price.items():
        total.seconds += seconds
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


def check_plan(tenancy: Tenancy, asked: Run) -> None:
    if (ends := tenancy.settings.plan_ends) and asked.end > ends.timestamp():
        left = ends.timestamp() - asked.start
        advice = f"ask for at most {format_duration(left)}" if left >= 1 else "ask the operator to renew it"
        message = (
            f"tenant {tenancy.name}'s plan ends at {ends:%Y-%m-%d %H:%M} UTC, and this would run until "
            f"{moment(asked.end):%Y-%m-%d %H:%M} UTC; no retry can help, so {advice}"
        )
        rule = tenancy.key("plan_ends")
        raise RefusalError(ErrorCode.QUOTA_EXCEEDED, "plan", message, rule, "quota_exceeded", hint=_HINT)


def fits_anyhow(tenancy: Tenancy, closed: Tally, runs: list[Run]) -> bool:
    """Even if all of every run fell into this cycle."""
    settings, total = tenancy.settings, between(runs, -math.inf, math.inf, closed)
    spends = (total.amounts[unit] <= limit for unit, limit in (settings.max_spend or {}).items())
    return all(spends) and (settings.max_runtime is None or total.seconds <= settings.max_runtime)


def check_time(tenancy: Tenancy, closed: Tally, runs: list[Run], asked: Run, now: float) -> None:
    """Each cycle that `asked` reaches into must have room for its part. `closed` is what is over in this one."""
    start, end = tenancy.settings.cycle_at(now)
    while start < asked.end:
        used, more = between(runs, start, min(now, end), closed), between([asked], start, end)
        for line in _time_lines(tenancy, used, between(runs, max(now, start), end)):
            needs = _plain(more.amounts[line.unit] if line.unit else more.seconds)
            if line.limit is not None and Decimal(needs) > Decimal(line.remaining or 0):
                soon = Decimal(needs) <= Decimal(line.limit) - Decimal(line.used)
                until = f"no retry can help before the cycle ends at {moment(end):%Y-%m-%d %H:%M} UTC"
                until = "no retry can help" if Decimal(needs) > Decimal(line.limit) else until
                advice = "a retry can help if another sandbox ends early" if soon else until
                raise exceeded(tenancy, line, needs, f"{advice}; a shorter ttl needs less", retryable=soon)
        runs, closed = [run for run in runs if run.end > end], Tally()
        start, end = tenancy.settings.cycle_at(end)


def statement(
    tenancy: Tenancy, held: Held, templates: int, closed: Tally, runs: list[Run], now: float
) -> list[QuotaLine]:
    start, end = tenancy.settings.cycle_at(now)
    sizes = vars(held) | {"templates": templates}
    return [
        *(_line(name, getattr(tenancy.settings, f"max_{name}"), used) for name, used in sizes.items()),
        *_time_lines(tenancy, between(runs, start, now, closed), between(runs, now, end)),
    ]
