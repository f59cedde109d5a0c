"""The base image of the tasks that the framework plug-ins' tests run, since no registry can be reached."""

import re
import shutil
from pathlib import Path

from sandyard.binaries import host_arch
from sandyard.testing.images import Member, image_of, tar_of
from support.engines import busybox_root, run

BASE = "localhost/base:1"


def base_image(*more):
    """Busybox, this host's bash and the user `ada`, with no WORKDIR."""
    bash = Path(shutil.which("bash"))
    libraries = [Member(path[1:], Path(path).read_bytes(), 0o755) for path in re.findall(r"/\S+", run("ldd", bash))]
    top = tar_of(Member("bin/bash", bash.read_bytes(), 0o755), Member("tmp/", mode=0o1777), *libraries, *more)
    return image_of([busybox_root(users=True), top], host_arch())
