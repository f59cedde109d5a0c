"""Starts each engine, compares the backends on one image, and takes the picture for docs/compare.md.

    benchmarks/backends.py [--out DIR] [--picture FILE] [ARGUMENTS OF `sandyard backends compare`]

It needs root on Debian 12. To add a backend, put a function in ENGINES that starts it and yields its config table.
"""

import argparse
import io
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandyard import Client
from sandyard.binaries import host_arch
from sandyard.testing.images import Layout

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support import sshd
from support.cluster import archive_of, running_cluster
from support.engines import RIG, busybox_root, run, running_engine
from support.harness import REPO

IMAGE = "compare.invalid/sh:1"
LIMIT = 3
# What the network and image checks need to have something to check.
SERVER = """
[network]
hosts = { "compare.internal" = "127.0.0.1" }

[policy]
images = ["compare.invalid/*"]
"""
WIDTH, HEIGHT = 1228, 962  # the page down to the end of its plots, for two backends; each further one adds 78


@contextmanager
def local(folder: Path) -> Iterator[str]:
    yield '[backends.local]\ndriver = "local"\n'


@contextmanager
def docker(folder: Path) -> Iterator[str]:
    with running_engine("docker", folder) as engine:
        yield engine.table()


@contextmanager
def kubernetes(folder: Path) -> Iterator[str]:
    """It has no registry, so its nodes are given the image under the digest that the server will ask for."""
    with running_cluster(folder, nodes=2) as cluster:
        digest = Layout().image([busybox_root()], host_arch())["digest"]
        cluster.load(f"{IMAGE.partition(':')[0]}@{digest}", busybox_root())
        yield cluster.table(trusted_images=["compare.invalid/*"])


@contextmanager
def microvm(folder: Path) -> Iterator[str]:
    kernel = run(REPO / "tests/vm/run", "--kernel").strip()
    sizes = 'default_cpus = 1\ndefault_memory = "256M"\n'  # for which it keeps a saved state
    yield f'[backends.microvm]\ndriver = "microvm"\nkernel = "{kernel}"\nkvm = false\naccept_emulation = true\n{sizes}'


@contextmanager
def ssh(folder: Path) -> Iterator[str]:
    with sshd.running_machine(folder / "machine") as machine:
        yield sshd.table("ssh", **machine.keys())


ENGINES = [local, docker, ssh, kubernetes, microvm]


def photograph(page: Path, picture: Path, height: int, profile: Path) -> None:
    if not shutil.which("chromium"):
        run("apt-get", "install", "-qq", "--no-install-recommends", "chromium", "fonts-dejavu-core")
    flags = "--headless", "--no-sandbox", "--hide-scrollbars", f"--user-data-dir={profile}"  # root needs --no-sandbox
    offline = "--disable-background-networking", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"
    run("chromium", *flags, *offline, f"--window-size={WIDTH},{height}", f"--screenshot={picture}", page.as_uri())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path(f"sandyard-runs/backends-{os.getpid()}"))
    parser.add_argument("--picture", type=Path, help="by default, compare.png in --out")
    parser.add_argument("--height", type=int, default=HEIGHT + 78 * (len(ENGINES) - 2))
    options, more = parser.parse_known_args()
    out = options.out.absolute()
    run(RIG, "install")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        folder.chmod(0o755)
        tables = [stack.enter_context(engine(folder)) + f"max_sandboxes = {LIMIT}\n" for engine in ENGINES]
        (home := folder / "home").mkdir()
        (home / "config.toml").write_text("\n".join(tables) + SERVER)
        client = stack.enter_context(Client(home=home))
        stack.callback(client.stop_server)
        client.images.import_(io.BytesIO(archive_of(IMAGE, busybox_root())), IMAGE)
        alike = "--image", IMAGE, "--cpus", "1", "--memory", "256M", "--listen-name", "compare.internal"
        env = {name: value for name, value in os.environ.items() if not name.startswith("SANDYARD_")}
        command = [sys.executable, "-m", "sandyard", "backends", "compare", *alike, "--out", str(out), *more]
        code = subprocess.run(command, env=env | {"SANDYARD_HOME": str(home)}, check=False).returncode
        if (page := out / "comparison.html").exists():
            photograph(page, (options.picture or out / "compare.png").absolute(), options.height, folder / "chromium")
    return code


if __name__ == "__main__":
    sys.exit(main())
