"""What many sandboxes cost, at once and over time."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from measuring import await_pools, first_command, race, timed, verdict

from sandyard import Client

MB = 1_000_000
FEW, MANY, CYCLES = 10, 1000, int(os.environ.get("CYCLES", "20000"))
STREAMS = 200
IDLE = 30  # seconds, which is two passes of the reconciler


def memory_in_use() -> int:
    """The whole host's, less the page cache: so the kernel's share of a sandbox counts too."""
    time.sleep(3)  # the kernel frees namespaces in the background
    fields = {
        line.split(":")[0]: int(line.split()[1]) * 1024 for line in Path("/proc/meminfo").read_text().splitlines()
    }
    return sum(
        fields[name] for name in ("AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu", "VmallocUsed")
    )


def start_some(client: Client, count: int) -> None:
    for _ in range(count):
        client.create(ttl="1h").exec(["true"], check=True)


def idle_share(processes: list[psutil.Process]) -> float:
    """Of one core, by the scheduler's own count of each thread's time."""

    def used() -> int:
        threads = (path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in threads)

    before = used()
    time.sleep(IDLE)
    return (used() - before) / 1e9 / IDLE


def density(folder: Path, config: str) -> None:
    """It has a server of its own, so that all of that counts."""
    (folder / "many").mkdir()
    (folder / "many/config.toml").write_text(config)
    client = Client(home=folder / "many")
    before = memory_in_use()
    try:
        start_some(client, FEW)
        with_few = costs(client, f"with {FEW} live sandboxes")
        start_some(client, MANY - FEW)
        each = (memory_in_use() - before) / MANY / MB
        server = psutil.Process(client.server_status().pid)
        share = 100 * idle_share([server, *server.children(recursive=True)])
        with_many = costs(client, f"with {MANY:,}")
    finally:
        client.delete_all(everything=True)
        client.stop_server()
    for name, median in with_many.items():
        ratio = median / with_few[name]
        print(f"  {name}, against its time with {FEW}: {ratio:.2f} {verdict(ratio, most=1.5)}")
    print(f"  each, with the whole server's and the kernel's share: {each:.2f} MB {verdict(each, most=2)}")
    print(f"  idle, the server and all their processes: {share:.2f}% of a core {verdict(share, most=2)}")


def costs(client: Client, title: str) -> dict[str, float]:
    box = client.connect(client.list_page(limit=1).items[0].id)
    work = {
        "a start": lambda: first_command(client),
        "a command": lambda: timed(lambda: box.exec(["true"], check=True)),
    }
    return race(title, work)


def traces(home: Path) -> dict[str, int]:
    """Whatever a sandbox could leave on the host."""
    names = [process.info["name"] for process in psutil.process_iter(["name"])]
    return {
        "folders": len([*home.glob("local/sandboxes/*")]),
        "processes": sum(name.startswith("sandyard-") for name in names),
        "cgroups": sum(os.path.basename(path).startswith("sandyard-sbx") for path, _, _ in os.walk("/sys/fs/cgroup")),
        "mounts": len(Path("/proc/self/mountinfo").read_text().splitlines()),
    }


def streams(folder: Path) -> None:
    """It has a server of its own, whose peak is then this work's."""
    size, client = 4 * MB, Client(home=folder / "streams")
    try:
        boxes = [client.create() for _ in range(4)]
        server = psutil.Process(client.server_status().pid)

        def read(number: int) -> None:
            chunks = boxes[number % len(boxes)].spawn(f"head -c {size} /dev/zero").stream()
            assert sum(len(chunk.data) for chunk in chunks) == size

        print(f"rounds of {STREAMS} streams of 4 MB at once, from {server.memory_info().rss >> 20} MiB")
        with ThreadPoolExecutor(STREAMS) as readers:
            for _ in range(5):
                [*readers.map(read, range(STREAMS))]
        time.sleep(3)
        status = dict(line.split(":") for line in Path(f"/proc/{server.pid}/status").read_text().splitlines())
        kept, peak = (int(status[name].split()[0]) >> 10 for name in ("VmRSS", "VmHWM"))
        print(f"  the server keeps {kept} MiB {verdict(kept, most=250)}; its peak was {peak} MiB")
    finally:
        client.delete_all(everything=True)
        client.stop_server()


def soak(client: Client, home: Path) -> None:
    server, before = psutil.Process(client.server_status(start=True).pid), traces(home)
    print(f"{CYCLES:,} cycles of create, exec and delete, from three callers")
    readings, step = [], CYCLES // 10
    with ThreadPoolExecutor(3) as callers:
        for done in range(0, CYCLES + 1, step):
            if done:
                [*callers.map(lambda _: first_command(client), range(step))]
            readings.append((size := server.memory_info().rss / MB, open_ := server.num_fds()))
            print(f"  after {done:,}: the server has {size:.1f} MB and {open_} descriptors", flush=True)
    # The first tenth fills the caches, and opens the callers' connections.
    size, open_ = (last - first for first, last in zip(readings[1], readings[-1], strict=True))
    print(f"  growth since the first tenth: {size:.1f} MB {verdict(size, most=5)}")
    print(f"  and {open_} descriptors {verdict(open_, most=0)}")
    await_pools(client)
    left = {name: count - before[name] for name, count in traces(home).items()}
    left["unconfirmed cleanups"] = sum(info.cleanup != "confirmed" for info in client.list(include_ended=True))
    print("  left:", ", ".join(f"{count} {name}" for name, count in left.items()), verdict(max(left.values()), most=0))
