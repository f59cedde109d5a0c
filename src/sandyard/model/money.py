"""Prices and costs. They are decimals, each with its unit, and two units are never added."""

from decimal import Context, Decimal
from typing import Annotated

from pydantic import Field

from sandyard.model.base import Input, Model
from sandyard.model.validation import Label

Amount = Annotated[Decimal, Field(ge=0, le=10**12, allow_inf_nan=False)]
Unit = Annotated[Label, Field(min_length=1)]

_SMALLEST, _ROOMY = Decimal("1e-9"), Context(prec=60)


def format_amount(amount: Decimal) -> str:
    return f"{amount.quantize(_SMALLEST, context=_ROOMY).normalize() + 0:f}"


def cost_of(per_hour: Decimal, seconds: float) -> Decimal:
    return (per_hour * Decimal(f"{seconds:.3f}") / 3600).quantize(_SMALLEST, context=_ROOMY)


class Cost(Model):
    amount: str
    unit: str
    settled: bool = Field(description="It will not change any more")


class Price(Input):
    per_hour: Amount
    unit: Unit

    def of(self, seconds: float) -> Decimal:
        return cost_of(self.per_hour, seconds)

    def at_most(self, seconds: float) -> Cost:
        return Cost(amount=format_amount(self.of(seconds)), unit=self.unit, settled=False)

    def __str__(self) -> str:
        return f"{self.per_hour:f} {self.unit} an hour"


def cost_in_words(cost: Cost | None, *, billable: bool) -> str:
    if not cost:
        return "unknown" if billable else "not billed"
    return f"{cost.amount} {cost.unit}" + " so far" * (not cost.settled)
