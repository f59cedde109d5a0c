"""Drives the real product from outside."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from sandyard import Client, SandyardError
from sandyard.testing.target import eventually
from support.faults import FaultyBackend

REPO = Path(__file__).resolve().parents[2]
SANDYARD = [sys.executable, "-m", "sandyard"]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_settled(error):
    """Whether sending the same request again would tell no more."""
    return not error.retryable and error.subtype not in (
        "no_answer",
        "pending",
        "sandbox_unreachable",
        "server_not_started",
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def cgroups_of(sandbox_id):
    return [path for path, _, _ in os.walk("/sys/fs/cgroup") if path.endswith(sandbox_id)]


class Installation:
    """One home, with its private server."""

    def __init__(self, home):
        self.home = home
        self.client = Client(home=home)
        self.env = os.environ | {"SANDYARD_HOME": str(home)}

    def configure(self, text):
        self.home.mkdir(parents=True, exist_ok=True)
        (self.home / "config.toml").write_text(text)

    def faulty(self, name, **keys):
        return FaultyBackend(self.home, name, keys)

    def fleet(self, *backends, more=""):
        self.configure("".join(backend.table for backend in backends) + more)
        return backends

    def cli(self, *arguments, env=None, **options):
        options = {"capture_output": True, "text": True, "timeout": 120} | options
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        return subprocess.run([*SANDYARD, *map(str, arguments)], env=self.env | (env or {}), **options)

    def json(self, *arguments, **options):
        """The exit code and the envelope, which must be all that stdout holds."""
        done = self.cli("-o", "json", *arguments, **options)
        envelope = json.loads(done.stdout)
        assert set(envelope) == {"ok", "data", "notice", "error"}
        return done.returncode, envelope

    def server(self):
        return psutil.Process(self.client.server_status(start=True).pid)

    def kill_server(self):
        server = self.server()
        server.send_signal(signal.SIGKILL)
        eventually(lambda: is_gone(server))

    def folder_of(self, box):
        return self.home / "local/sandboxes" / box.id

    def launcher_of(self, box):
        for process in psutil.process_iter(["name"]):
            with suppress(psutil.Error):
                if process.info["name"].startswith("sandyard-launch") and process.cwd() == str(self.folder_of(box)):
                    return process
        raise AssertionError(f"{box.id} has no launcher")

    def close(self):
        with self.client:
            if (self.home / "store").exists():
                self.client.delete_all(everything=True)
            self.client.stop_server()


@contextmanager
def installation(home):
    made = Installation(home)
    try:
        yield made
    finally:
        made.close()
    log = home / "server.log"
    assert "Traceback" not in (text := log.read_text() if log.exists() else ""), text[-6000:]


class Served:
    """`sandyard serve --listen` for a home, on loopback."""

    def __init__(self, installation, *flags):
        self.own, self._clients = installation, []
        installation.home.mkdir(parents=True, exist_ok=True)
        self._log = installation.home / "served.log"
        command = [*SANDYARD, "serve", "--listen", "127.0.0.1:0", *map(str, flags)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, env=installation.env, stderr=log)
        eventually(lambda: "listens on" in self._log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        self.url = installation.client.server_status().url

    def key(self, tenant="acme", role="agent", **more):
        return self.own.client.keys.create(tenant=tenant, role=role, **more)

    def client(self, *arguments, **more):
        self._clients.append(Client(self.url, self.key(*arguments, **more).key))
        return self._clients[-1]

    def env(self, client):
        return {"SANDYARD_URL": self.url, "SANDYARD_API_KEY": client.api_key}

    def log(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        try:
            for tenant in {key.tenant for key in self.own.client.keys.list()}:
                with Client(home=self.own.home, tenant=tenant) as client:
                    client.delete_all(everything=True)
        finally:
            self.process.terminate()
            self.process.wait(30)
        assert not (errors := [line for line in self.log() if line["level"] == "error"]), errors[:3]


def refusal(call, *arguments, **options):
    with pytest.raises(SandyardError) as caught:
        call(*arguments, **options)
    return caught.value
