"""Images on `local`, and commands on the `docker` driver, side by side with the raw Engine API."""

import http.client
import json
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

from measuring import compare, timed

from sandyard import Client

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.engines import Engine, busybox_root, debian_root, run, running_engine

ROUNDS = 50


class RawDocker:
    """No library and one kept connection, so that the peer pays for nothing but the engine."""

    def __init__(self, engine: Engine) -> None:
        self._connection = http.client.HTTPConnection("engine")
        self._socket = engine.socket

    def call(self, method: str, path: str, body: object = None) -> dict:
        if not self._connection.sock:
            self._connection.sock = socket.socket(socket.AF_UNIX)
            self._connection.sock.connect(str(self._socket))
        self._connection.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        data = response.read()
        assert response.status < 300, data
        return json.loads(data or "{}")

    def start(self, image: str) -> str:
        wanted = {"Image": image, "Cmd": ["sleep", "3600"], "HostConfig": {"NetworkMode": "none"}}
        container = self.call("POST", "/containers/create", wanted)["Id"]
        self.call("POST", f"/containers/{container}/start")
        return container

    def run_true(self, container: str) -> None:
        made = self.call("POST", f"/containers/{container}/exec", {"Cmd": ["true"], "AttachStdout": True})["Id"]
        self.call("POST", f"/exec/{made}/start", {"Detach": False})
        assert self.call("GET", f"/exec/{made}/json")["ExitCode"] == 0

    def remove(self, container: str) -> None:
        self.call("DELETE", f"/containers/{container}?force=1")


def starts(client: Client, raw: RawDocker, image: str) -> None:
    def ours() -> float:
        start = time.perf_counter()
        with client.create(image=image, backend="local") as box:
            box.exec(["true"], check=True)
            return time.perf_counter() - start

    def peer() -> float:
        start = time.perf_counter()
        raw.run_true(container := raw.start(image))
        took = time.perf_counter() - start
        raw.remove(container)
        return took

    compare(f"create to the end of a first command on local, {image}", ours, peer, 0.1, ROUNDS)


def round_trips(client: Client, raw: RawDocker) -> None:
    container = raw.start("localhost/base:1")
    with client.create(backend="docker") as box:
        compare(
            "a command's round trip on docker",
            lambda: timed(lambda: box.exec(["true"], check=True)),
            lambda: timed(lambda: raw.run_true(container)),
            0.2,
        )
    raw.remove(container)


def roots(folder: Path) -> dict[str, Path]:
    (folder / "small.tar").write_bytes(busybox_root())
    with (folder / "weights").open("wb") as file:
        file.writelines(os.urandom(1 << 20) for _ in range(1024))
    run("cp", debian_root(), folder / "large.tar")
    run("tar", "-rf", folder / "large.tar", "-C", folder, "--remove-files", "weights")
    return {"busybox:2mb": folder / "small.tar", "debian:1gb": folder / "large.tar"}


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, running_engine("docker", folder := Path(name)) as engine:
        (folder / "home").mkdir()
        (folder / "home/config.toml").write_text(f'[backends.local]\ndriver = "local"\n{engine.table()}')
        with Client(home=folder / "home") as client:
            try:
                images = roots(folder)
                for image, root in images.items():
                    client.images.import_(root, image)
                    engine.docker("import", root, image)
                os.sync()
                for image in images:
                    starts(client, RawDocker(engine), image)
                round_trips(client, RawDocker(engine))
            finally:
                client.stop_server()


if __name__ == "__main__":
    main()
