"""Shares a backend's `max_sandboxes` among tenants. No I/O."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from sandyard.server.control.admission.tenants import Tenancy

MAX_WAITING = 1000  # requests of one tenant in the queue


def share_of(tenancy: Tenancy, slots: int) -> int:
    """Return how many slots a tenant may hold. A tenth is left for others, unless the operator has chosen."""
    if tenancy.is_owner or tenancy.settings.max_sandboxes is not None:
        return slots
    return max(slots - math.ceil(slots / 10), 1)


def count_ahead(tenant: str, asked_at: float, held: Mapping[str, int], waiting: Iterable[tuple[str, float]]) -> int:
    """Count the `waiting` requests, each a tenant and a time, that come before this one.

    A free slot goes to the tenant that holds the fewest, and among equals to the request that came first.
    """
    counts, queue = Counter(held), []
    for other, since in sorted(waiting, key=lambda request: request[1]):
        if other != tenant or since < asked_at:
            queue.append((counts[other], since))
            counts[other] += 1
    return sum(position < (counts[tenant], asked_at) for position in queue)
