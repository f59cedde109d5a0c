"""A real PostgreSQL server on loopback."""

import glob
import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from support.engines import apt_install
from support.harness import free_port

USER = "nobody" if os.geteuid() == 0 else None  # it refuses root
PASSWORD = "p@ss/?w0rd"


def programs():
    found = sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb")) or [shutil.which("initdb")]
    return found[-1] and Path(found[-1]).parent


def install():
    if not programs():
        apt_install("postgresql")


class Postgres:
    def __init__(self, folder):
        self._folder, self._numbers = folder, itertools.count()
        self.port = free_port()
        self.socket = folder / f".s.PGSQL.{self.port}"
        (folder / "password").write_text(PASSWORD)
        # A locale that sorts as people do, as most databases have.
        locale = "--locale-provider=icu", "--icu-locale=en", "--locale=C.UTF-8"
        self._run("initdb", "--no-sync", "-U", "owner", "-A", "password", "--pwfile", "password", "-E", "UTF8", *locale)
        self.start()

    def _run(self, program, *arguments):
        command = [programs() / program, "-D", "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, user=USER, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    def start(self):
        self._run("pg_ctl", "start", "-l", "log", "-o", f"-p {self.port} -h 127.0.0.1 -k {self._folder}")

    def crash(self):
        """It has to recover from its log at the next start."""
        self._run("pg_ctl", "stop", "-m", "immediate")

    def url(self, name, port=None):
        return f"postgresql://owner:p%40ss%2F?w0rd@127.0.0.1:{port or self.port}/{name}"

    def new_database(self):
        with psycopg.connect(self.url("postgres"), autocommit=True) as db:
            db.execute(f"CREATE DATABASE {(name := f'test{next(self._numbers)}')}")
        return self.url(name)


@contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        shutil.chown(folder, USER or os.geteuid())
        server = Postgres(Path(folder))
        try:
            yield server
        finally:
            server.crash()
