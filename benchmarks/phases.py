"""Where the time of a command and of a create goes, from timers around the server's own functions.

As between two contenders of speed.py, each call comes after a pause and finds the processor's caches cold.
"""

import functools
import inspect
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from measuring import await_pools

from sandyard import Client

ROUNDS = 100
CONFIG = 'backends.local.driver = "local"\npools.warm = { size = 1, memory = "1G" }\n'


def serve(home: str) -> None:
    """Prints the seconds that each phase has taken since the last SIGUSR1."""
    from sandyard.backends.linux import launcher
    from sandyard.backends.linux.sandboxes import Sandboxes
    from sandyard.home import Home
    from sandyard.server.daemon import main
    from sandyard.server.node.follower import Follower
    from sandyard.server.store.database import Database
    from sandyard.server.store.sqlite import Sqlite

    spent = Counter()

    def timer(name: str, function: Callable) -> Callable:
        def plain(*arguments, **options):
            began = time.perf_counter()
            try:
                return function(*arguments, **options)
            finally:
                spent[name] += time.perf_counter() - began

        async def awaited(*arguments, **options):
            began, before = time.perf_counter(), spent[name]
            try:
                return await function(*arguments, **options)
            finally:
                spent[name] = before + time.perf_counter() - began  # so a call inside it counts once

        return functools.wraps(function)(awaited if inspect.iscoroutinefunction(function) else plain)

    for owner, function, name in [
        (Database, "run", "store"),
        (Sqlite, "_commit", "commit"),
        (Follower, "_follow_to_end", "following"),
        (Follower, "_record_end", "result"),
        (launcher, "run", "launcher"),
        (Sandboxes, "connect", "launcher"),
        (Sandboxes, "extend", "launcher"),
    ]:
        setattr(owner, function, timer(name, getattr(owner, function)))
    signal.signal(signal.SIGUSR1, lambda *_: (print(json.dumps(spent), flush=True), spent.clear()))
    main.serve(Home.locate(home), private=False, on_ready=lambda: print("{}", flush=True))


def show(title: str, server: subprocess.Popen, client: Client, work: Callable, after: Callable = id) -> None:
    def reading() -> Counter:
        server.send_signal(signal.SIGUSR1)
        return Counter(json.loads(server.stdout.readline()))

    rounds = []
    for _ in range(ROUNDS):
        await_pools(client)
        reading()
        bytes(bytearray(8 << 20))
        time.sleep(0.02)
        began, own = time.perf_counter(), time.thread_time()
        made = work()
        whole, own, spent = time.perf_counter() - began, time.thread_time() - own, reading()
        parts = {
            "the launcher and the guest": spent["launcher"] + spent["following"] - spent["result"],
            "commits": spent["commit"],
            "the rest of the transactions": spent["store"] - spent["commit"],
            "the SDK": own,
        }
        rounds.append(parts | {"the rest of the server": whole - sum(parts.values()), "in all": whole})
        after(made)
    print(title)
    for name in rounds[0]:
        print(f"  {name:<30}{statistics.median(each[name] for each in rounds) * 1000:6.1f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home, Client(home=home) as client:
        Path(home, "config.toml").write_text(CONFIG)
        command = [sys.executable, __file__, home]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
            server.stdout.readline()
            try:
                with client.create() as box:
                    show("a command", server, client, lambda: box.exec(["true"]))
                for title, request in (("a cold create", {}), ("a create from a pool", {"memory": "1G"})):
                    show(title, server, client, functools.partial(client.create, **request), lambda box: box.delete())
            finally:
                server.terminate()


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else main()
