"""Several servers on one PostgreSQL, each with a home of its own."""

import json
import secrets
import subprocess
from contextlib import contextmanager

from sandyard import Client
from sandyard.testing.target import eventually
from support.harness import SANDYARD, Installation, free_port

LEASE = 3


class Server:
    forgotten = False

    def __init__(self, home, database, config, key, *flags):
        self.own, self._log = Installation(home), home / "served.log"
        self.own.configure(f"server.lease = {LEASE}\n{config}")
        (home / "secrets.key").write_bytes(key)
        self.name = f"127.0.0.1:{free_port()}"
        self.url = f"http{'s' * ('--tls-cert' in flags)}://{self.name}"
        self.command = [*SANDYARD, "serve", "--listen", self.name, "--database", database, *map(str, flags)]
        self.admin, self.process, self.database = self.own.client, None, database

    def launch(self):
        self._starts = self._log.read_text().count("listens on") if self._log.exists() else 0
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self.command, env=self.own.env, stderr=log)

    def await_start(self):
        eventually(lambda: self._log.read_text().count("listens on") > self._starts or not self.is_up, timeout=60)
        assert self.is_up, self._log.read_text()[-3000:]

    def start(self):
        self.launch()
        self.await_start()

    @property
    def is_up(self):
        return self.process.poll() is None

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        self.process.wait(30)

    def errors(self):
        lines = self._log.read_text().splitlines()
        return [line for line in lines if not line.startswith("{") or json.loads(line)["level"] == "error"]


@contextmanager
def two_servers(folder, database, config="", flags=()):
    """Each has a `client`, with the same key of tenant acme."""
    key = secrets.token_bytes(32)
    servers = [Server(folder / name, database, config, key, *flags) for name in ("first", "second")]
    try:
        for step in (Server.launch, Server.await_start):
            for server in servers:
                step(server)
        made = servers[0].admin.keys.create(tenant="acme", role="admin")
        for server in servers:
            server.client = Client(server.url, made.key)
        yield servers
        for server in (server for server in servers if not server.is_up and not server.forgotten):
            server.start()
        for tenant in {"default", *(each.tenant for each in servers[1].admin.keys.list())}:
            with Client(home=servers[1].own.home, tenant=tenant) as client:
                assert {info.cleanup for info in client.delete_all(everything=True)} <= {"confirmed"}
    finally:
        for server in servers:
            server.admin.close()
            getattr(server, "client", server.admin).close()
            if server.process:
                server.kill()
    assert [error for server in servers for error in server.errors()][:3] == []
