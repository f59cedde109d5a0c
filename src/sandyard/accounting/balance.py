"""Where a tenant stands now."""

import math
import time

from sqlalchemy import Connection

from sandyard.admission import quota
from sandyard.admission.tenants import Tenancy
from sandyard.model.accounts import Quota
from sandyard.model.sandbox import moment
from sandyard.store import catalog, ledger
from sandyard.store.ledger import Tally


def quota_of(db: Connection, tenancy: Tenancy) -> Quota:
    tenant, now = tenancy.name, time.time()
    start, end = tenancy.settings.cycle_at(now)
    closed, runs = ledger.tallied(db, tenant, start, end), ledger.runs(db, tenant, now)
    return Quota(
        tenant=tenant,
        cycle_start=moment(start),
        cycle_end=moment(end),
        plan_ends=tenancy.settings.plan_ends,
        items=quota.statement(tenancy, ledger.held(db, tenant), catalog.count_kept(db, tenant), closed, runs, now),
    )


def total(db: Connection, tenant: str) -> Tally:
    """All that it has ever used."""
    now = time.time()
    closed = ledger.tallied(db, tenant, 0, now + ledger.DAY)
    return quota.between(ledger.runs(db, tenant, now), -math.inf, now, closed)
