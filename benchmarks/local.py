"""The local backend through the SDK, side by side with llm-sandbox on bubblewrap. Run it with benchmarks/run."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from llm_sandbox import SandboxBackend, SandboxSession
from measuring import compare, timed

from sandyard import Client, Sandbox

IDLE_SANDBOXES = 200
MB = 1_000_000


def peer_session() -> SandboxSession:
    return SandboxSession(backend=SandboxBackend.BUBBLEWRAP, lang="python", verbose=False, skip_environment_setup=True)


def our_start() -> float:
    start = time.perf_counter()
    with Sandbox.create() as box:
        box.exec(["true"], check=True)
        return time.perf_counter() - start


def peer_start() -> float:
    start = time.perf_counter()
    with peer_session() as session:
        assert session.execute_command("true").exit_code == 0
        return time.perf_counter() - start


def round_trips() -> None:
    with Sandbox.create() as box, peer_session() as session:
        assert session.execute_command("true").exit_code == 0
        compare(
            "a command's round trip",
            lambda: timed(lambda: box.exec(["true"], check=True)),
            lambda: timed(lambda: session.execute_command("true")),
            0.5,
        )


def memory_in_use() -> int:
    """The whole host's, less the page cache: so the kernel's share of a sandbox counts too."""
    time.sleep(3)  # the kernel frees namespaces in the background
    fields = {
        line.split(":")[0]: int(line.split()[1]) * 1024 for line in Path("/proc/meminfo").read_text().splitlines()
    }
    return sum(
        fields[name] for name in ("AnonPages", "Shmem", "Slab", "KernelStack", "PageTables", "Percpu", "VmallocUsed")
    )


def idle_cost(client: Client) -> None:
    before, boxes = memory_in_use(), []
    try:
        for _ in range(IDLE_SANDBOXES):
            boxes.append(client.create())
            boxes[-1].exec(["true"], check=True)
        each = (memory_in_use() - before) / IDLE_SANDBOXES
    finally:
        for box in boxes:
            box.delete()
    print(f"an idle sandbox, with the server's and the kernel's share: {each / MB:.2f} MB (target: at most 2)")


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


def transfer(client: Client, folder: Path) -> None:
    source, size = folder / "large", 1 << 30
    with source.open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(size >> 20))
    with client.create() as box:
        for title, work in {
            "up": lambda: box.files.upload(source, "large"),
            "down": lambda: box.files.download("large", folder / "copy"),
        }.items():
            with growth(psutil.Process(client.server_status().pid)) as grown:
                speed = size / timed(work) / MB
            rises = ", ".join(f"{name} {rise / MB:.1f} MB" for name, rise in grown.items())
            print(f"1 GiB {title}, at {speed:.0f} MB/s, grows: {rises} (target: at most 64 each)")


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.environ["SANDYARD_HOME"] = f"{folder}/home"
        with Client() as client:
            try:
                our_start()
                idle_cost(client)
                compare("create to the end of a first command", our_start, peer_start, 1)
                round_trips()
                transfer(client, Path(folder))
            finally:
                client.stop_server()


if __name__ == "__main__":
    main()
