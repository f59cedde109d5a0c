"""A whole run: the warm-up, the rounds, the checks, and the sweep."""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from ipaddress import ip_address
from urllib.parse import urlsplit

from sandyard.client._sync.client import Client
from sandyard.client.endpoint import Endpoint
from sandyard.compare import capacity, planning, results, workloads
from sandyard.compare.bench import LABEL, Bench, glances
from sandyard.compare.images import ImageChecks
from sandyard.compare.listener import Listener, listening
from sandyard.compare.network import NetworkChecks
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
    """The backends take turns at each workload, and another goes first in each round."""
    for number in range(rounds + 1):
        say(f"round {number} of {rounds}" if number else "warming up")
        first = number % len(benches)
        for workload in workloads.ALL if number else workloads.WARM_UP:
            for bench in benches[first:] + benches[:first]:
                bench.round = number
                bench.attempt(workload.__name__, workload, on_error="failed")


def _check(bench: Bench, network: NetworkChecks, images: ImageChecks, killed: capacity.KilledClient) -> None:
    bench.round = None
    bench.attempt("network_none", network.none)
    bench.attempt("network_allow", network.allow)
    bench.attempt("image_identity", images.identity)
    bench.attempt("image_unusable", images.unusable)
    bench.attempt("image_policy", images.policy)
    bench.attempt("capacity_success", capacity.after_success)
    bench.attempt("capacity_failure", capacity.after_failure)
    bench.attempt("capacity_killed", killed.capacity_returns)
    if not bench.findings["killed_client"]:
        bench.attempt("killed_client", killed.sandbox_ends)


class _Run:
    def __init__(self, client: Client, settings: Settings, say: Say) -> None:
        self.id = secrets.token_hex(8)
        self.images = ImageChecks(client, self.id)
        self.label = f"{LABEL}={self.id}"
        self._client, self._settings, self._say = client, settings, say

    def work(
        self, benches: list[Bench], server: Mapping[str, str | None], listeners: tuple[Listener, Listener], near: bool
    ) -> None:
        self._say(f"comparing {', '.join(bench.backend.name for bench in benches)}, with the label {self.label}")
        _measure(benches, self._settings.rounds, self._say)
        for bench in benches:
            self._say(f"checking {bench.backend.name}")
            _check(bench, NetworkChecks(bench, *listeners, near=near), self.images, capacity.KilledClient(server))

    def sweep(self) -> list[str]:
        """Ends all that has the run's label, and removes its images. Gives what is still there."""
        labels, left = {LABEL: self.id}, []
        self._say("making sure that nothing is left")
        for _ in glances(self._settings.timeout):
            infos = self._client.list(labels=labels, include_ended=True)
            if not (left := [info.id for info in infos if info.cleanup != Cleanup.CONFIRMED]):
                break
            if not all(info.state.final for info in infos):
                self._client.delete_all(labels=labels, wait=False)
        return left + self.images.remove()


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
    """What goes wrong on a backend is in the result, and is not raised. Interrupting this deletes its sandboxes.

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
        run = _Run(client, settings, on_progress)
        benches = {backend.name: Bench(client, backend, settings, run.id, burst) for backend in able}
        try:
            if benches:
                run.work(list(benches.values()), server, (first, second), _is_near(Endpoint(url, api_key, home)))
            left = run.sweep()
            found = [
                results.skipped(each, why) if (why := obstacles[each.name]) else results.result_of(benches[each.name])
                for each in backends
            ]
        except BaseException as error:
            fate = f"its sandboxes are left to their ttl, or to `sandyard delete --label {run.label} --yes`"
            with suppress(SandyardError, KeyboardInterrupt):
                left = run.sweep()
                fate = f"the removal of {', '.join(left)} is not confirmed" if left else "nothing of the run is left"
            error.add_note(fate)
            if isinstance(error, SandyardError):
                error.after_acting().message += f"; {fate}"
            raise
    images = [f"The image {name} could not be removed." for name in left if "/" in name]
    return Comparison(
        run_id=run.id,
        label=run.label,
        sandyard=__version__,
        started_at=started_at,
        seconds=round(time.monotonic() - began, 3),
        settings=settings.model_copy(update={"burst": burst}),
        notes=results.notes_on(found, settings) + images,
        backends=found,
    )
