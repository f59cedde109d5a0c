"""A download and a connection through the gateway, next to the same straight over the loopback."""

import multiprocessing
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from sandyard import Client
from sandyard.testing.target import peak_growth

SIZE = 2 << 30

# Both print a time in seconds. They take a host, a port and how much to ask for.
DOWNLOAD = """
import socket, sys, time
room, began = bytearray(1 << 20), time.perf_counter()
with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as link:
    link.sendall(b"%20d" % (left := int(sys.argv[3])))
    while count := link.recv_into(room):
        left -= count
assert left == 0
print(time.perf_counter() - began)
"""
CONNECT = """
import socket, statistics, sys, time
times = []
for _ in range(200):
    began = time.perf_counter()
    with socket.create_connection((sys.argv[1], int(sys.argv[2]))) as link:
        link.sendall(b"%20d" % 1)
        assert link.recv(1)
        times.append(time.perf_counter() - began)
print(statistics.median(times))
"""


def serve(listener: socket.socket) -> None:
    piece = memoryview(bytes(1 << 20))
    while True:
        with listener.accept()[0] as link:
            for left in range(int(link.recv(20, socket.MSG_WAITALL)), 0, -len(piece)):
                link.sendall(piece[:left])


def main(client: Client, port: int) -> None:
    def both(script: str, rounds: int) -> list[float]:
        def here() -> str:
            return subprocess.check_output([sys.executable, "-c", script, "127.0.0.1", str(port), str(SIZE)], text=True)

        inside = ["python3", "-c", script, "files.internal", str(port), str(SIZE)]
        times = [(float(box.exec(inside, check=True).stdout), float(here())) for _ in range(rounds)]
        return [statistics.median(each) for each in zip(*times, strict=True)]

    with client.create(allow="files.internal") as box:
        ours, direct = (1000 * seconds for seconds in both(CONNECT, 7))
        print(f"a look-up, a connection and its first byte: {ours:.2f} ms against {direct:.2f} ms")
        print(f"it adds {ours - direct:.2f} ms (target: under 2)")
        with peak_growth(client.server_status().pid or 0) as growth:
            ours, direct = (SIZE / seconds / 1e6 for seconds in both(DOWNLOAD, 7))
            print(
                f"a download: {ours:.0f} against {direct:.0f} MB/s, ratio {ours / direct:.2f} (target: at least 0.33)"
            )
            print(f"the server grew by {growth() / 1e6:.1f} MB")


with tempfile.TemporaryDirectory(dir="/var/tmp") as home, socket.create_server(("127.0.0.1", 0)) as origin:
    Path(home, "config.toml").write_text('[network]\nhosts = { "files.internal" = "127.0.0.1" }')
    multiprocessing.get_context("fork").Process(target=serve, args=[origin], daemon=True).start()
    with Client(home=home) as own:
        try:
            main(own, origin.getsockname()[1])
        finally:
            own.stop_server()
