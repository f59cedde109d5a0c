"""Reads the account's list of sandboxes, and the costs in their history."""

from collections.abc import AsyncIterator
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from sandyard.backends.contract import failed
from sandyard.backends.e2b.api import ProviderId, read
from sandyard.backends.e2b.bohrium.account import REST, Account
from sandyard.model.base import Model

STATES = {1: "pending", 2: "running", 7: "paused", 8: "destroying"}
OVER = 4, 5, 6  # stopped, deleted and failed
_PAGE, _MAX_PAGES = 100, 100

_Figure = Annotated[
    Annotated[Decimal, Field(ge=0, allow_inf_nan=False)] | None,
    BeforeValidator(lambda value: None if value == "" else value),
]


class Charge(Model):
    payment_type: int | None = Field(default=None, alias="paymentType")
    cost: _Figure = None
    photon_cost: _Figure = Field(default=None, alias="photonCost")

    def amount(self) -> tuple[Decimal, str] | None:
        """Return the cost and its unit. A missing figure, or one in an unknown unit, gives None and not zero."""
        if self.payment_type == 1:
            figure = self.cost if self.photon_cost is None else self.photon_cost
            return None if figure is None else (figure, "photons")
        return None if self.payment_type or self.cost is None else (self.cost, "CNY")


class Row(Model):
    sandbox_id: ProviderId
    status: int
    sku_name: str | None = None


class _Rows(Model):
    rows: list[dict[str, Any]] | None = Field(default=None, alias="list")


async def active(account: Account) -> list[Row]:
    return [read(Row, each) for each in read(_Rows, {"list": await account.get(f"{REST}/sandboxes")}).rows or []]


async def _history(account: Account) -> AsyncIterator[dict[str, Any]]:
    for page in range(1, _MAX_PAGES + 1):
        rows = read(_Rows, await account.get(f"{REST}/sandboxes/page", query="all", page=page, page_size=_PAGE)).rows
        if not rows:
            return
        for row in rows:
            yield row
    raise failed(f"it is not among the account's last {_PAGE * _MAX_PAGES:,} sandboxes")


async def final_cost(account: Account, provider_id: str) -> tuple[Decimal, str] | None:
    async for row in _history(account):
        if row.get("sandbox_id") == provider_id:
            return read(Charge, row).amount() if row.get("status") in OVER else None
    return None
