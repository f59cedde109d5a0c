"""Where a tenant stands now."""

import math
import time

from sqlalchemy import Connection

from sandyard.model.accounts import Quota, QuotaLine
from sandyard.model.sandbox import moment
from sandyard.server.control.admission import quota
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.store import catalog, ledger
from sandyard.server.store.ledger import Tally


def quota_of(db: Connection, tenancy: Tenancy, storage: list[QuotaLine]) -> Quota:
    tenant, now = tenancy.name, time.time()
    start, end = tenancy.settings.cycle_at(now)
    closed, spans = ledger.tallied(db, tenant, start, end), ledger.spans(db, tenant, now)
    lines = quota.statement(tenancy, ledger.held(db, tenant), catalog.count_kept(db, tenant), closed, spans, now)
    return Quota(
        tenant=tenant,
        cycle_start=moment(start),
        cycle_end=moment(end),
        plan_ends=tenancy.settings.plan_ends,
        items=[*lines, *storage],
    )


def total(db: Connection, tenant: str) -> Tally:
    """Return all the time and money that a tenant has ever used."""
    now = time.time()
    closed = ledger.tallied(db, tenant, 0, now + ledger.DAY)
    return quota.between(ledger.spans(db, tenant, now), -math.inf, now, closed)
