"""What one server holds, and what PostgreSQL and a second server cost. Needs root on Debian 12."""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from measuring import compare, timed
from sqlalchemy import update

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from sandyard import Client
from sandyard.server.store import nodes, tables
from sandyard.server.store.postgres import Postgres
from support import postgres
from support.harness import Served, installation
from support.servers import two_servers

HELD = int(os.environ.get("SANDBOXES", "2000"))
CONFIG = '[tenants."*"]\nmax_requests_per_second = 100000\n'
MB = 1e6


def rate(client: Client, work: str, seconds: float = 8, callers: int = 8) -> float:
    def repeat(_: int) -> int:
        count = 0
        with client.create() as box:
            while time.monotonic() < deadline:
                box.exec(["true"], check=True) if work == "commands" else client.create().delete()
                count += 1
        return count

    deadline = time.monotonic() + seconds
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(repeat, range(callers))) / seconds


def what_one_holds(folder: Path) -> None:
    with installation(folder / "one") as own:
        client, box = own.client, own.client.create(ttl="1h")

        def look(count: int) -> None:
            server = own.server()
            command = statistics.median(timed(lambda: box.exec(["true"])) for _ in range(200))
            life = statistics.median(timed(lambda: client.create().delete()) for _ in range(50))
            print(
                f"with {count} live: a command {command * 1000:.1f} ms, create and delete {life * 1000:.1f} ms, "
                f"{server.memory_info().rss / MB:.0f} MB, {server.num_fds()} descriptors, "
                f"idle at {server.cpu_percent(20):.1f}% of a core"
            )

        look(1)
        with ThreadPoolExecutor(8) as pool:
            boxes = list(pool.map(lambda _: client.create(ttl="1h"), range(HELD - 1)))
            look(HELD)
            own.kill_server()
            back = timed(lambda: list(pool.map(lambda each: each.exec(["true"], check=True), boxes)))
            print(f"from a kill of the server until each has run a command: {back:.1f} s")
            print(f"deleting them: {timed(lambda: list(pool.map(lambda each: each.delete(), boxes))):.1f} s")


def what_sharing_costs(folder: Path, database: str) -> None:
    with installation(folder / "alone") as own, two_servers(folder, database, CONFIG) as (first, second):
        own.configure(CONFIG)
        with Served(own) as served:
            alone = served.client()
            boxes = [alone.create(), near := first.client.create(), second.client.connect(near.id)]
            plain, shared, passed_on = (lambda box=box: timed(lambda: box.exec(["true"])) for box in boxes)
            compare("a command on PostgreSQL, against SQLite", shared, plain)
            compare("the same through the other server, against its own", passed_on, shared)
            for work in ("commands", "creates and deletes"):
                print(
                    f"{work} a second: {rate(alone, work):.0f} on SQLite, {rate(first.client, work):.0f} on PostgreSQL"
                )


def write_for(url: str, number: int, seconds: float) -> int:
    async def keep_writing(database: Postgres) -> int:
        profile, count, deadline = nodes.Profile(str(number), None, None, "", "", 10), 0, time.monotonic() + seconds
        await database.run(nodes.join, profile)
        while time.monotonic() < deadline:
            await database.run(lambda db: db.execute(update(tables.nodes).values(version=str(time.time()))).rowcount)
            count += 1
        return count

    with closing(Postgres(url, f"{number:016}")) as database:
        return asyncio.run(keep_writing(database))


def main() -> None:
    postgres.install()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        with postgres.running_postgres() as server, ProcessPoolExecutor(2) as pool:
            counts = pool.map(write_for, [server.new_database()] * 2, range(2), [8] * 2)
            print(f"the smallest writing transactions, of two servers: {sum(counts) / 8:.0f} a second")
            what_sharing_costs(Path(folder), server.new_database())
        what_one_holds(Path(folder))


if __name__ == "__main__":
    main()
