"""Chooses the backends to compare, and works out the most that they can cost. Nothing here has side effects."""

from pydantic import JsonValue

from sandyard.client._sync.client import Client
from sandyard.compare.records import Settings
from sandyard.model.base import suggest
from sandyard.model.capabilities import BackendInfo
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.request import RequestOptions
from sandyard.model.units import format_duration

CANCEL_TRIES = 3  # a quick backend can be ready before the cancel arrives
TTL_FACTORS = 1, 5  # a brief ttl can run out before the task begins
_LEAST_BURST, _MOST_BURST = 4, 16  # unless one is asked for


def chosen(client: Client, settings: Settings) -> list[BackendInfo]:
    known = {backend.name: backend for backend in client.backends()}
    for name in settings.backends:
        if name not in known:
            raise invalid(f"there is no backend {name[:80]!r}; {suggest(name, known)}", "unknown_backend")
    return [known[name] for name in dict.fromkeys(settings.backends or known)]


def request_for(backend: BackendInfo, settings: Settings) -> RequestOptions:
    return {
        "backend": backend.name,
        "isolation": backend.capabilities.isolation.value,
        "image": settings.image,
        "cpus": settings.cpus,
        "memory": settings.memory,
        "task_id": "backends-compare",
        "ttl": settings.ttl,
        "queue_timeout": settings.timeout,
        "startup_timeout": settings.timeout,
    }


def obstacle(client: Client, backend: BackendInfo, settings: Settings) -> str | None:
    """Return why a backend cannot take part, if it cannot."""
    if problem := backend.capabilities.problem:
        return f"it is down: {problem.detail}"
    try:
        rules = client.dry_run(**request_for(backend, settings)).needs_approval
    except SandyardError as error:
        if error.code in (ErrorCode.UNAUTHENTICATED, ErrorCode.PERMISSION_DENIED):
            raise
        return error.message
    return f"each sandbox would need an approval, by {', '.join(rules)}" if rules else None


def burst_size(backends: list[BackendInfo]) -> int:
    """Return one burst size for all backends, above each limit that is small enough to fill by default."""
    limits = [limit for backend in backends if (limit := backend.capabilities.max_sandboxes) and limit < _MOST_BURST]
    return min(_MOST_BURST, max([_LEAST_BURST, *(limit + 2 for limit in limits)]))


def most_sandboxes(backend: BackendInfo, rounds: int, burst: int) -> int:
    """Return the most sandboxes that a bench may create, so that the confirmed cost holds."""
    limit = backend.capabilities.max_sandboxes or 0
    warm_up, a_round, network, images = 2, 4 + CANCEL_TRIES + len(TTL_FACTORS) + burst, 3, 3
    capacity = 3 * (limit + 1) + 2 if 0 < limit < burst else 1
    return warm_up + rounds * a_round + network + images + capacity


def unconfirmed(billable: list[BackendInfo], settings: Settings, burst: int) -> SandyardError:
    parts: list[str] = []
    details: dict[str, JsonValue] = {}
    for backend in billable:
        count = most_sandboxes(backend, settings.rounds, burst)
        cost = backend.price and backend.price.at_most(count * settings.ttl)
        terms = f"{backend.price}, so at most {cost.amount} {cost.unit}" if cost else "a price that is not known,"
        parts.append(
            f"backend {backend.name} is billable, at {terms} for up to {count} sandboxes "
            f"with a ttl of {format_duration(settings.ttl)}"
        )
        details[backend.name] = {"sandboxes": count, "ttl": settings.ttl, "max_cost": dict(cost) if cost else None}
    return SandyardError(
        ErrorCode.CONFIRMATION_REQUIRED,
        "billing_resource",
        f"{'; '.join(parts)}; confirm that with --yes, or name only other backends",
        hint=Hint(action="confirm", command="sandyard backends compare --yes"),
        details={"backends": details},
    )
