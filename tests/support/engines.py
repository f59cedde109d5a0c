"""Real engines and images for the tests that `--engines` turns on."""

import http.client
import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import filelock

from sandyard.binaries import host_arch
from sandyard.testing.images import Member, image_of, tar_of
from sandyard.testing.target import eventually
from support.harness import REPO
from support.tables import backend_table

RIG = REPO / "tests/engines/engine"
DEBIAN = REPO / ".venv/engine-cache/debian.tar"
BUSYBOX = Path("/usr/bin/busybox")
TOOLS = Path(os.environ.get("TEST_SCRATCH", "/var/tmp"), "sandyard-test-tools")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def apt_install(package):
    run("apt-get", "update", "-qq")
    run("apt-get", "install", "-qq", "-o", "DPkg::Lock::Timeout=300", "--no-install-recommends", package)


def unpacked(suite, *packages):
    """Returns a folder that holds these packages of a newer Debian."""
    folder = TOOLS / "-".join([suite, *packages]).replace(":", "-")
    run(REPO / "tests/engines/unpack", folder, suite, *packages)
    return folder


def newest_docker():
    """The folders of Debian's newest Docker and containerd. TEST_DOCKERD names a folder with another `dockerd`."""
    root = unpacked("sid", "docker.io", "containerd")
    return [*filter(None, [os.environ.get("TEST_DOCKERD")]), f"{root}/usr/sbin", f"{root}/usr/bin"]


def debian_root():
    with filelock.FileLock(REPO / ".venv/engine-cache.lock"):
        run(RIG, "image", DEBIAN)
    return DEBIAN


def busybox_root(users=False, program=BUSYBOX):
    links = (Member(f"bin/{name}", link="busybox") for name in run(BUSYBOX, "--list").split() if name != "busybox")
    tables = (
        Member("etc/passwd", b"root:x:0:0::/:/bin/sh\nada:x:1000:100::/:/bin/sh\n"),
        Member("etc/group", b"staff:x:50:\n"),
    )
    return tar_of(Member("bin/busybox", program.read_bytes(), 0o755), *links, *(tables if users else ()))


def image_file(kind, folder):
    if kind == "debian":
        return debian_root()
    root = busybox_root() if kind == "busybox" else tar_of(Member("busybox", BUSYBOX.read_bytes(), 0o755))
    (folder / f"{kind}.tar").write_bytes(image_of([root], host_arch()).getvalue())
    return folder / f"{kind}.tar"


class Engine:
    def __init__(self, kind, state, emulator=""):
        self.kind, self.state, self.emulator = kind, state, emulator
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
        path = [*(newest_docker() if self.kind == "containerd" else []), os.environ["PATH"]]
        env = os.environ | {"PATH": os.pathsep.join(path), "EMULATOR": self.emulator}
        run(RIG, "up", self.kind, self.state, env=env)

    def inside(self, *command):
        """Returns a command that runs this one in the engine's network."""
        return ["nsenter", "--net", "--target", (self.state / "init.pid").read_text().split()[0], *map(str, command)]

    def down(self):
        run(RIG, "down", self.state)


@contextmanager
def running_engine(kind, folder, emulator=""):
    engine = Engine(kind, folder / kind, emulator)
    engine.up()
    try:
        (folder / "base.tar").write_bytes(busybox_root())
        engine.docker("import", folder / "base.tar", "localhost/base:1")
        yield engine
    finally:
        engine.down()


@contextmanager
def reachable(ours, theirs, folder, inside):
    """Makes one of our addresses answer at an address of another network. `inside` wraps a command to run there."""
    address, _, port = theirs.partition(":")
    path = folder / f"{port}.sock"
    ends = (
        ["socat", f"UNIX-LISTEN:{path},fork", f"TCP:{ours}"],
        inside("socat", f"TCP-LISTEN:{port},bind={address},fork,reuseaddr", f"UNIX-CONNECT:{path}"),
    )
    with ExitStack() as stack:
        for command in ends:
            stack.callback(stack.enter_context(subprocess.Popen(command)).terminate)
        eventually(lambda: path.exists() and run(*inside("ss", "-Hltn", f"sport = :{port}")))
        yield
