"""Real engines and images for the tests that `--engines` turns on."""

import http.client
import json
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import filelock

from sandyard.binaries import host_arch
from sandyard.testing.images import Member, image_of, tar_of
from support.harness import REPO
from support.tables import backend_table

RIG = REPO / "tests/engines/engine"
DEBIAN = REPO / ".venv/engine-cache/debian.tar"
BUSYBOX = Path("/usr/bin/busybox")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def apt_install(package):
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-qq", "-o", "DPkg::Lock::Timeout=300", "--no-install-recommends", package)


def debian_root():
    with filelock.FileLock(REPO / ".venv/engine-cache.lock"):
        run(RIG, "image", DEBIAN)
    return DEBIAN


def busybox_root(users=False):
    links = (Member(f"bin/{name}", link="busybox") for name in run(BUSYBOX, "--list").split() if name != "busybox")
    tables = (
        Member("etc/passwd", b"root:x:0:0::/:/bin/sh\nada:x:1000:100::/:/bin/sh\n"),
        Member("etc/group", b"staff:x:50:\n"),
    )
    return tar_of(Member("bin/busybox", BUSYBOX.read_bytes(), 0o755), *links, *(tables if users else ()))


def image_file(kind, folder):
    if kind == "debian":
        return debian_root()
    root = busybox_root() if kind == "busybox" else tar_of(Member("busybox", BUSYBOX.read_bytes(), 0o755))
    (folder / f"{kind}.tar").write_bytes(image_of([root], host_arch()).getvalue())
    return folder / f"{kind}.tar"


class Engine:
    def __init__(self, kind, state):
        self.kind, self.state = kind, state
        self.socket = state / "engine.sock"
        self.host = f"unix://{self.socket}"

    def docker(self, *arguments, **options):
        return run(shutil.which("docker"), "-H", self.host, *arguments, **options)

    def get(self, path):
        with closing(http.client.HTTPConnection("engine")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self.socket))
            connection.request("GET", path)
            return json.load(connection.getresponse())

    def containers(self):
        return [entry["Names"][0].lstrip("/") for entry in self.get("/containers/json?all=1")]

    def images(self):
        return sorted(tag for entry in self.get("/images/json") for tag in entry["RepoTags"] or [entry["Id"]])

    def table(self, name="docker", **keys):
        """Its `base` is an image that the engine has, so that nothing asks a public registry."""
        return backend_table(name, {"driver": "docker", "host": self.host, "base_image": "localhost/base:1"} | keys)

    def up(self):
        run(RIG, "up", self.kind, self.state)

    def down(self):
        run(RIG, "down", self.state)


@contextmanager
def running_engine(kind, folder):
    engine = Engine(kind, folder / kind)
    engine.up()
    try:
        (folder / "base.tar").write_bytes(busybox_root())
        engine.docker("import", folder / "base.tar", "localhost/base:1")
        yield engine
    finally:
        engine.down()
