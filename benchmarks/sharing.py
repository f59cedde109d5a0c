"""What admission adds to a request, and what 100,000 past sandboxes add to `list` and `quota`."""

import sqlite3
import statistics
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path

import httpx2
from measuring import compare, timed

from sandyard import Client

PAST, LIVE = 100_000, 1000

CONFIG = """
[backends.local]
driver = "local"
region = "eu"
price = { per_hour = "0.05", unit = "USD" }

[tenants.ruled]
verified = true
billing_enrolled = true
max_sandboxes = 10000
max_cpus = 10000
max_memory = "100T"
max_runtime = "100000h"
max_spend = { USD = 100000 }
plan_ends = 2100-01-01
max_requests_per_second = 100000

[tenants.ruled.policy]
images = ["python:3.*", "ghcr.io/acme/*"]
max_ttl = "12h"
min_isolation = "container"
networks = ["none"]
regions = ["eu"]
unless_approved = { max_ttl = "2h", max_gpus = 0 }
"""

# With each table, the values that tell copy n from the others.
COPIES = {
    "sandboxes": {"serial": "NULL", "id": "'sbx-' || n"},
    "labels": {"sandbox_id": "'sbx-' || n"},
    "events": {"serial": "NULL", "sandbox_id": "'sbx-' || n"},
    "intervals": {"serial": "NULL", "sandbox_id": "'sbx-' || n"},
    "operations": {"request_id": "request_id || n", "sandbox_id": "'sbx-' || n"},
    "tallies": {"day": "day - n"},
}


def start(folder: Path, closers: ExitStack, past: int) -> Client:
    """The past is one real sandbox's rows, copied; and a year of tallies."""
    folder.mkdir()
    (folder / "config.toml").write_text(CONFIG)
    client = closers.enter_context(Client(home=folder, tenant="ruled"))
    closers.callback(client.stop_server)
    closers.callback(client.delete_all, everything=True)
    if past:
        client.create(confirm=True, labels={"team": "evals"}).delete()
        client.stop_server()
        with closing(sqlite3.connect(folder / "store/sandyard.db")) as db, db:
            for table, own in COPIES.items():
                columns = [own.get(row[1], f'"{row[1]}"') for row in db.execute(f"PRAGMA table_info({table})")]
                numbers = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?)"
                count = 365 if table == "tallies" else past - 1
                db.execute(f"{numbers} INSERT INTO {table} SELECT {', '.join(columns)} FROM numbers, {table}", [count])
    return client


def admission(folder: Path, key: str, title: str) -> None:
    """A dry run is all of admission with no backend's work. Both go over the socket, the one with a key."""
    transport = httpx2.HTTPTransport(uds=str(folder / "server.sock"))
    with httpx2.Client(transport=transport, base_url="http://sandyard") as http:

        def dry_run(**headers: str) -> float:
            return timed(lambda: http.post("/v1/dry-run", json={"ttl": 600}, headers=headers).raise_for_status())

        rounds = [(dry_run(Authorization=f"Bearer {key}"), dry_run()) for _ in range(1100)][100:]
    ruled, plain = (statistics.median(times) * 1000 for times in zip(*rounds, strict=True))
    print(f"admission, {title}: {ruled:.2f} ms against {plain:.2f} ms, ratio {ruled / plain:.2f}")
    print(f"it adds {ruled - plain:.2f} ms (target: under 1)")


def main(folder: Path, closers: ExitStack) -> None:
    empty, full = start(folder / "empty", closers, 0), start(folder / "full", closers, PAST)
    began = time.perf_counter()
    assert full.usage().items[0].sandboxes == PAST
    print(f"usage over {PAST:,} sandboxes, with the server's start: {time.perf_counter() - began:.1f} s")
    for name, call in {
        "list": Client.list,
        "list by label": lambda client: client.list(labels={"team": "evals"}),
        "quota": Client.quota,
    }.items():
        compare(name, lambda: timed(lambda: call(full)), lambda: timed(lambda: call(empty)), 2, 1000)  # noqa: B023
    key = str(full.keys.create().key)
    admission(folder / "full", key, "no live sandbox")
    for _ in range(LIVE):
        full.create(confirm=True)
    admission(folder / "full", key, f"{LIVE:,} live sandboxes")


with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, ExitStack() as stack:
    main(Path(scratch), stack)
