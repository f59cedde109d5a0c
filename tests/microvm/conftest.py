import json
from pathlib import Path

import filelock
import pytest

from support.engines import image_file, run
from support.harness import REPO, installation

BASE = "localhost/base:1"


@pytest.fixture(scope="session")
def kernel():
    """The folder of Debian's cloud kernel. QEMU is installed too."""
    with filelock.FileLock(REPO / ".venv/engine-cache.lock"):
        return Path(run(REPO / "tests/vm/run", "--kernel").strip())


@pytest.fixture(scope="session")
def table():
    """Of a backend that is small and emulated on every host, and whose `base` asks no public registry."""

    def written(name="vm", **keys):
        usual = {"driver": "microvm", "base_image": BASE, "kvm": False, "accept_emulation": True}
        keys = usual | {"default_cpus": 1, "default_memory": "128M", "default_disk": "256M"} | keys
        lines = (f"{key} = {json.dumps(value, default=str)}\n" for key, value in keys.items() if value is not None)
        return f"[backends.{name}]\n" + "".join(lines)

    return written


@pytest.fixture(scope="session")
def busybox(kernel, session_scratch):
    return image_file("busybox", session_scratch)


@pytest.fixture(scope="session")
def vms(kernel, table, busybox, session_scratch):
    """A home with a working backend."""
    with installation(session_scratch / "microvm") as made:
        made.configure(table(kernel=kernel))
        made.client.images.import_(busybox, BASE)
        yield made
    assert list(made.home.glob("microvm/sandboxes/*")) == []
