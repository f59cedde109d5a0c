"""With default settings on a 500 MB disk, a sandbox that fills it is the only one to suffer."""

import os
import subprocess
import sys

import pytest

from support.harness import REPO
from support.suite import passed

pytestmark = [
    pytest.mark.matrix,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk"),
    pytest.mark.timeout(900),
]

OTHER_HOST = [sys.executable, REPO / "tests/support/other_host.py"]
ESSENTIAL = "keeps_its_files or held_open or volume"


@pytest.mark.parametrize(
    ("backend", "user", "selection", "least"),
    [
        ("local", "root", "", 14),
        ("local", "ordinary", ESSENTIAL, 4),
        pytest.param("local", "subordinate", "", 13, marks=pytest.mark.long),
        pytest.param("ssh", "root", ESSENTIAL, 3, marks=[pytest.mark.engines, pytest.mark.long]),
        pytest.param("docker", "root", "bytes or volume", 2, marks=pytest.mark.engines),
    ],
    ids=["root", "ordinary", "subordinate", "ssh", "docker"],
)
def test_the_hog_alone_suffers(scratch, backend, user, selection, least):
    scratch.chmod(0o755)
    subprocess.run(["mkfs.ext4", "-q", "-N", "16000", scratch / "disk.img", "500M"], check=True, capture_output=True)
    as_user = [] if user == "root" else [*OTHER_HOST, user, scratch / "disk"]
    checks = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", "tests/hosts/full_disk_checks.py"]
    command = [*OTHER_HOST, "next-boot", scratch, *as_user, sys.executable, *checks, "-k", selection]
    env = os.environ | {"FULL_DISK_BACKEND": backend}
    assert passed(subprocess.run(command, cwd=REPO, env=env, capture_output=True, text=True)) >= least
