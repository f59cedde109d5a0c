"""What Sandyard is measured against."""

import http.client
import json
import socket
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.compose_oracle import program as compose_program
from support.engines import Engine, busybox_root, debian_root, run, running_engine

__all__ = [
    "Engine",
    "RawDocker",
    "bubblewrap",
    "bubblewrap_start",
    "busybox_root",
    "compose_program",
    "debian_root",
    "run",
    "running_engine",
]

SMALL_IMAGE = "busybox:2mb"


class RawDocker:
    """No library and one kept connection, so that the peer pays for nothing but the engine."""

    def __init__(self, engine: Engine) -> None:
        self._connection = http.client.HTTPConnection("engine")
        self._socket = engine.socket

    def call(self, method: str, path: str, body: object = None) -> dict:
        if not self._connection.sock:
            self._connection.sock = socket.socket(socket.AF_UNIX)
            self._connection.sock.settimeout(300)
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

    def first_command(self, image: str) -> float:
        start = time.perf_counter()
        self.run_true(container := self.start(image))
        took = time.perf_counter() - start
        self.remove(container)
        return took


def bubblewrap():
    from llm_sandbox import SandboxBackend, SandboxSession

    return SandboxSession(backend=SandboxBackend.BUBBLEWRAP, lang="python", verbose=False, skip_environment_setup=True)


def bubblewrap_start() -> float:
    start = time.perf_counter()
    with bubblewrap() as session:
        assert session.execute_command("true").exit_code == 0
        return time.perf_counter() - start
