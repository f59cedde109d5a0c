"""Prices and costs. They are decimals, each with its unit, and two units are never added."""

from decimal import Context, Decimal
from typing import Annotated

from pydantic import AfterValidator, Field

from sandyard.model.base import Input, Model
from sandyard.model.validation import Label

_MOST_DECIMALS = 60


def _check_decimals(amount: Decimal) -> Decimal:
    """Refuse an extreme exponent. Written out, 1e-999999999 would take a gigabyte."""
    if abs(int(amount.as_tuple().exponent)) > _MOST_DECIMALS:
        raise ValueError(f"it has more than the limit of {_MOST_DECIMALS} decimal places")
    return amount


Amount = Annotated[Decimal, Field(ge=0, le=10**12, allow_inf_nan=False), AfterValidator(_check_decimals)]
Unit = Annotated[Label, Field(min_length=1)]

_SMALLEST, _ROOMY = Decimal("1e-9"), Context(prec=60)


def format_amount(amount: Decimal) -> str:
    return f"{amount.quantize(_SMALLEST, context=_ROOMY).normalize() + 0:f}"


def cost_of(per_hour: Decimal, seconds: float) -> Decimal:
    return (per_hour * Decimal(f"{seconds:.3f}") / 3600).quantize(_SMALLEST, context=_ROOMY)


class Cost(Model):
    """An amount of money or credits."""

    amount: str = Field(description="A decimal number")
    unit: str = Field(description="The currency or credit unit, such as USD")
    settled: bool = Field(description="Whether the amount is final")


class Price(Input):
    """The price of running one sandbox for an hour."""

    per_hour: Amount
    unit: Unit = Field(description="The currency or credit unit, such as USD")

    def of(self, seconds: float) -> Decimal:
        return cost_of(self.per_hour, seconds)

    def at_most(self, seconds: float) -> Cost:
        return Cost(amount=format_amount(self.of(seconds)), unit=self.unit, settled=False)

    def __str__(self) -> str:
        return f"{self.per_hour:f} {self.unit} an hour"


def cost_in_words(cost: Cost | None, *, billable: bool) -> str:
    if not cost:
        return "unknown" if billable else "not billed"
    return f"{cost.amount} {cost.unit}{'' if cost.settled else ' so far'}"
