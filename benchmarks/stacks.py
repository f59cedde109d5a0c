"""Stacks on `local`, side by side with `docker compose`."""

import itertools
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import race, timed, verdict
from peers import busybox_root, compose_program, debian_root, run, running_engine

from sandyard import Client, Stack

SMALL, WITH_PYTHON = "localhost/small:1", "localhost/debian:1"
MANY = 100
GIGABYTES = 4
SINK = """import socket
with socket.create_server(('', 5000)) as server:
    while True:
        with server.accept()[0] as peer:
            room = bytearray(1 << 20)
            while peer.recv_into(room): pass
"""
SOURCE = f"""import socket, time
peer, block, began = socket.create_connection(('sink', 5000)), bytes(1 << 20), time.perf_counter()
for _ in range({GIGABYTES} << 10): peer.sendall(block)
peer.shutdown(socket.SHUT_WR); peer.recv(1); print(time.perf_counter() - began)
"""
# With `init`, a container ends at its stop signal, so Docker does not wait ten seconds for it.
SERVER = {"image": SMALL, "init": True, "command": ["sh", "-c", "echo ${WORD:-} >/index.html; exec httpd -f -h /"]}
CHECKED = {"healthcheck": {"test": "wget -qO- 127.0.0.1", "interval": "1s", "retries": 120}}
_numbers = itertools.count()


def project(folder: Path, name: str, services: dict[str, object]) -> Path:
    (path := folder / f"{name}.yaml").write_text(json.dumps({"services": services}))
    return path


class DockerCompose:
    def __init__(self, host: str, file: Path) -> None:
        self._command = [compose_program(), "-f", file, "-p", f"project{next(_numbers)}"]
        self._env = os.environ | {"DOCKER_HOST": host}

    def __call__(self, *arguments: str) -> str:
        return run(*self._command, *arguments, env=self._env)


def whole_life(client: Client, home: Path, host: str, folder: Path) -> None:
    file = project(folder, "three", dict.fromkeys(("a", "b", "c"), SERVER))

    def through_sdk() -> None:
        with client.stacks.up(file) as stack:
            stack["a"].exec(["ping", "-c1", "b"], check=True)

    def through_command_line() -> None:
        for action, *rest in (["up"], ["exec", "a", "--", "ping", "-c1", "b"], ["down"]):
            command = [sys.executable, "-m", "sandyard", "compose", action, "-f", file, *rest]
            run(*command, env=os.environ | {"SANDYARD_HOME": str(home)})

    def on_docker() -> None:
        compose = DockerCompose(host, file)
        compose("up", "--detach")
        compose("exec", "-T", "a", "ping", "-c1", "b")
        compose("down")

    works = {"SDK": through_sdk, "command line": through_command_line, "docker compose": on_docker}
    contenders = {name: lambda work=work: timed(work) for name, work in works.items()}
    found = race("three services: up, one command, down", contenders, 10, warm_up=1)
    for name in ("SDK", "command line"):
        found.ratio(name, "docker compose", 1 / 15)


def traffic(client: Client, host: str, folder: Path) -> None:
    idle = {"image": WITH_PYTHON, "init": True, "command": "sleep 600"}
    file = project(folder, "pair", {"sink": idle | {"command": ["python3", "-c", SINK]}, "source": idle})
    compose, send = DockerCompose(host, file), ["python3", "-c", SOURCE]
    compose("up", "--detach")
    with client.stacks.up(file) as stack:
        time.sleep(1)  # for both sinks to listen
        contenders = {
            "ours": lambda: float(stack["source"].exec(send, check=True).stdout),
            "Docker's bridge": lambda: float(compose("exec", "-T", "source", *send)),
        }
        ours, docker = race(f"{GIGABYTES} GiB over one TCP connection", contenders, 5, warm_up=1).values()
    compose("down")
    print(f"  our rate / Docker's = {docker / ours:.2f}", verdict(docker / ours, least=0.8))


def many(client: Client, home: Path, folder: Path) -> None:
    """Every stack has the same addresses, so an answer from another stack would have that stack's word."""
    file = project(folder, "many", dict.fromkeys(("a", "b", "c"), SERVER | CHECKED))

    def answers(stack: Stack) -> list[str]:
        return stack["a"].exec("for host in a b c; do wget -qO- $host; done", check=True).stdout.split()

    began = time.perf_counter()
    with ThreadPoolExecutor(MANY) as pool:
        stacks = [*pool.map(lambda number: client.stacks.up(file, variables={"WORD": str(number)}), range(MANY))]
        took = time.perf_counter() - began
        right = sum(found == [str(number)] * 3 for number, found in enumerate(pool.map(answers, stacks)))
        confirmed = sum(info.cleanup == "confirmed" for info in pool.map(Stack.down, stacks))
    left = [*home.glob("local/sandboxes/sbx-*"), *home.glob("local/stacks/*/*")]
    print(f"{MANY} stacks of three services at once\n  all healthy after {took:.1f} s")
    print(f"  {right} heard only their own services; {confirmed} cleanups are confirmed; {len(left)} folders are left")


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, Client(home=(home := Path(name, "home"))) as client:
        (small := (folder := Path(name)) / "small.tar").write_bytes(busybox_root())
        try:
            with running_engine("containerd", folder) as engine:  # the newest Docker, which today's Compose needs
                for image, root in ((SMALL, small), (WITH_PYTHON, debian_root())):
                    client.images.import_(root, image)
                    engine.docker("import", root, image)
                whole_life(client, home, engine.host, folder)
                traffic(client, engine.host, folder)
            many(client, home, folder)
        finally:
            client.delete_all(everything=True)
            client.stop_server()


if __name__ == "__main__":
    main()
