"""Large files, long output and trees of small files, against the same work with no sandbox."""

import os
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from measuring import race, timed, verdict

from sandyard import Client, Sandbox

MB, GIB = 1_000_000, 1 << 30


@contextmanager
def growth(server: psutil.Process) -> Iterator[dict[str, int]]:
    """The most that each process's resident memory rose. One that is new counts in full."""

    def sizes() -> Iterator[tuple[psutil.Process, int]]:
        for process in (psutil.Process(), server, *server.children(recursive=True)):
            try:
                yield process, process.memory_info().rss
            except psutil.NoSuchProcess:
                continue

    def sample() -> None:
        while not done.wait(0.05):
            for process, size in sizes():
                name = {os.getpid(): "client", server.pid: "server"}.get(process.pid, "sandbox")
                grown[name] = max(grown.get(name, 0), size - before.get(process, 0))

    before, grown, done = dict(sizes()), {}, threading.Event()
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield grown
    finally:
        done.set()
        sampler.join()


def shell(script: str, folder: Path) -> None:
    subprocess.run(["sh", "-ec", script], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def fresh(clear: Callable[[], object], work: Callable[[], object]) -> Callable[[], float]:
    """Each begins with its destination gone, and with nothing of an earlier one waiting for the disk."""

    def measure() -> float:
        took = timed(work)
        clear()
        os.sync()
        return took

    return measure


def read_output(box: Sandbox) -> None:
    chunks = box.spawn(["cat", "large"], stdin=b"", max_output=GIB).stream()
    assert sum(len(chunk.data) for chunk in chunks) == GIB


def large(client: Client, folder: Path) -> None:
    source, copy = folder / "large", folder / "copy"
    with source.open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(GIB >> 20))
    with client.create() as box:
        ours = {
            "a file up": fresh(lambda: box.files.move("copy", "large"), lambda: box.files.upload(source, "copy")),
            "a file down": fresh(copy.unlink, lambda: box.files.download("large", copy)),
            "output": fresh(lambda: None, lambda: read_output(box)),
        }
        rises = {}
        for name, work in ours.items():  # first, while nothing has grown yet
            with growth(psutil.Process(client.server_status().pid)) as grown:
                work()
            rises[name] = max(grown.values()) / MB
        peer = fresh(copy.unlink, lambda: shell("cp large copy; sha256sum copy", folder))
        found = race("1 GiB", {**ours, "cp and sha256sum": peer}, 3, warm_up=0)
    least = min(300, GIB / MB / found["cp and sha256sum"] / 2)
    for name, rise in rises.items():
        speed = GIB / MB / found[name]
        print(f"  {name}: {speed:.0f} MB/s {verdict(speed, least=least)}")
        print(f"    the most that any process grows: {rise:.1f} MB {verdict(rise, most=64)}")
    source.unlink()


def trees(client: Client, folder: Path) -> None:
    source, copy = folder / "tree", folder / "copy"
    for number in range(10_000):
        (source / f"d{number // 100}").mkdir(parents=True, exist_ok=True)
        (source / f"d{number // 100}/f{number}.txt").write_bytes(os.urandom(200 + number % 2000))
    with client.create() as box:
        box.files.upload(source, "tree")
        os.sync()
        # Each goes to a new name: ext4 is slow to hand out inodes that were freed within the last seconds.
        copy.mkdir()
        names = map(str, range(1000))

        def piped() -> None:
            shell(f"mkdir copy/{(name := next(names))}; tar -C tree -c . | tar -C copy/{name} -x", folder)

        contenders = {
            "up": fresh(lambda: None, lambda: box.files.upload(source, next(names))),
            "down": fresh(lambda: None, lambda: box.files.download("tree", copy / next(names))),
            "tar piped to tar": fresh(lambda: None, piped),
        }
        found = race("a tree of 10,000 files of 0.2 to 2 KB", contenders, 7, warm_up=1)
    for name in ("up", "down"):
        found.ratio(name, "tar piped to tar", 3)
    for path in (source, copy):
        shutil.rmtree(path)
