"""Holds a change against its tenant's quota. It runs in the transaction that records the change, and so is exact."""

import time

from sqlalchemy import Connection

from sandyard.admission import quota
from sandyard.admission.tenants import Tenancy
from sandyard.store import ledger
from sandyard.store.ledger import Held, Run
from sandyard.store.records import Placement


def check_time(db: Connection, tenancy: Tenancy, placement: Placement, start: float, end: float, but: str = "") -> None:
    price, now = placement.price if placement.billable else None, time.time()
    asked = Run(start, end, str(price.per_hour), price.unit) if price else Run(start, end)
    quota.check_plan(tenancy, asked)
    if quota.limits_time(tenancy):
        closed = ledger.tallied(db, tenancy.name, *tenancy.settings.cycle_at(now))
        if not quota.fits_anyhow(tenancy, closed, [asked, *ledger.reserved(db, tenancy.name, but)]):
            quota.check_time(tenancy, closed, ledger.runs(db, tenancy.name, now, but), asked, now)


def check_start(db: Connection, tenancy: Tenancy, placement: Placement, ttl: float, but: str = "") -> None:
    """For one that is to come up. `but` is its ID, if it holds something already."""
    if quota.limits_size(tenancy):
        size = placement.size
        asked = Held(1, size.cpus or 0, size.memory or 0, size.disk or 0)
        quota.check_size(tenancy, ledger.held(db, tenancy.name, but), asked)
    check_time(db, tenancy, placement, now := time.time(), now + ttl, but)
