"""Runs a comparison: the warm-up, the rounds, the checks and the cleanup."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from ipaddress import ip_address
from urllib.parse import urlsplit

from sandyard.client._sync.client import Client
from sandyard.client.endpoint import Endpoint
from sandyard.compare import capacity, planning, results, workloads
from sandyard.compare.bench import LABEL, Bench, polling
from sandyard.compare.images import ImageChecks
from sandyard.compare.network import NetworkChecks, listening
from sandyard.compare.records import Comparison, Settings
from sandyard.model.errors import SandyardError
from sandyard.model.sandbox import Cleanup
from sandyard.version import __version__

Say = Callable[[str], object]


def _is_near(endpoint: Endpoint) -> bool:
    host = urlsplit(endpoint.base).hostname or ""
    with suppress(ValueError):
        return ip_address(host).is_loopback
    return bool(endpoint.home) or host == "localhost"


def _measure(benches: list[Bench], rounds: int, say: Say) -> None:
    """Run the workloads. The backends take turns at each, and a different one goes first in each round."""
    for number in range(rounds + 1):
        say(f"round {number} of {rounds}" if number else "warming up")
        first = number % len(benches)
        for workload in workloads.ALL if number else workloads.WARM_UP:
            for bench in benches[first:] + benches[:first]:
                bench.round = number
                bench.attempt(workload.__name__, workload, on_error="failed")


def _check(bench: Bench, network: NetworkChecks, images: ImageChecks, server: capacity.Server) -> None:
    bench.round = None
    bench.attempt("network_none", network.none)
    bench.attempt("network_allow", network.allow)
    bench.attempt("image_identity", images.identity)
    bench.attempt("image_unusable", images.unusable)
    bench.attempt("image_policy", images.policy)
    bench.attempt("capacity_success", capacity.after_success)
    bench.attempt("capacity_failure", capacity.after_failure)
    bench.attempt("capacity_killed", partial(capacity.after_kill, server=server))
    if not bench.findings["killed_client"]:
        bench.attempt("killed_client", partial(capacity.killed_client, server=server))


def _sweep(client: Client, run_id: str, images: ImageChecks, timeout: float, say: Say) -> list[str]:
    """Delete the run's sandboxes and images, and return those that remain."""
    labels, left = {LABEL: run_id}, []
    say("making sure that nothing is left")
    for _ in polling(timeout):
        infos = client.list(labels=labels, include_ended=True)
        if not (left := [info.id for info in infos if info.cleanup != Cleanup.CONFIRMED]):
            break
        if not all(info.state.final for info in infos):
            client.delete_all(labels=labels, wait=False)
    return left + images.remove()


def compare(
    settings: Settings | None = None,
    *,
    confirm: bool = False,
    on_progress: Say = lambda message: None,
    url: str | None = None,
    api_key: str | None = None,
    home: str | os.PathLike[str] | None = None,
    tenant: str | None = None,
) -> Comparison:
    """Compare backends. A backend's failures are in the result, not raised. An interrupt deletes the sandboxes.

    `confirm` accepts what billable backends cost. The server is named as for `Client`, since a second process must
    find it too.
    """
    settings, began, started_at = settings or Settings(), time.monotonic(), datetime.now(UTC)
    server = {"url": url, "api_key": api_key, "home": os.fspath(home) if home else None, "tenant": tenant}
    with (
        listening(settings.listen) as first,
        listening(settings.listen) as second,
        Client(url, api_key, home=home, tenant=tenant) as client,
    ):
        backends = planning.chosen(client, settings)
        obstacles = {backend.name: planning.obstacle(client, backend, settings) for backend in backends}
        able = [backend for backend in backends if not obstacles[backend.name]]
        burst = settings.burst or planning.burst_size(able)
        if (billable := [backend for backend in able if backend.billable]) and not confirm:
            raise planning.unconfirmed(billable, settings, burst)
        run_id, near = secrets.token_hex(8), _is_near(Endpoint(url, api_key, home))
        label, images = f"{LABEL}={run_id}", ImageChecks(client, run_id)
        benches = {backend.name: Bench(client, backend, settings, run_id, burst) for backend in able}
        try:
            if benches:
                on_progress(f"comparing {', '.join(benches)}, with the label {label}")
                _measure(list(benches.values()), settings.rounds, on_progress)
            for name, bench in benches.items():
                on_progress(f"checking {name}")
                _check(bench, NetworkChecks(bench, first, second, near=near), images, server)
            left = _sweep(client, run_id, images, settings.timeout, on_progress)
            found = [
                results.skipped(each, why) if (why := obstacles[each.name]) else results.result_of(benches[each.name])
                for each in backends
            ]
        except BaseException as error:
            fate = f"its sandboxes are left to their ttl, or to `sandyard delete --label {label} --yes`"
            with suppress(SandyardError, KeyboardInterrupt):
                left = _sweep(client, run_id, images, settings.timeout, on_progress)
                fate = f"the removal of {', '.join(left)} is not confirmed" if left else "nothing of the run is left"
            error.add_note(fate)
            if isinstance(error, SandyardError):
                error.after_acting().message += f"; {fate}"
            raise
    unremoved = [f"The image {name} could not be removed." for name in left if "/" in name]
    return Comparison(
        run_id=run_id,
        label=label,
        sandyard=__version__,
        started_at=started_at,
        seconds=round(time.monotonic() - began, 3),
        settings=settings.model_copy(update={"burst": burst}),
        notes=results.notes_on(found, settings) + unremoved,
        backends=found,
    )
