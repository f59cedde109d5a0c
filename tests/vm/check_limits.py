"""What holds where the server has a cgroup to write in."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from sandyard import Client, ProcessStatus, Sandbox
from sandyard.model.capabilities import Check
from sandyard.model.sandbox import Cleanup, Limits
from sandyard.model.units import MIB

MEMORY, PROCESSES = 128 * MIB, 32

FORK_LOOP = """
import os, signal
children = []
try:
    while len(children) < 100:
        children.append(os.fork() or signal.pause())
except BlockingIOError:
    pass
for child in children:
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
print(len(children))
"""


def sandbox_cgroups() -> list[Path]:
    return [path for kind in ("sbx-", "trial-") for path in Path("/sys/fs/cgroup").rglob(f"sandyard-{kind}*")]


@pytest.fixture(scope="module")
def box(client: Client) -> Iterator[Sandbox]:
    with client.create(memory="128M", cpus=0.5, max_processes=PROCESSES) as box:
        yield box


def test_doctor_says_that_limits_are_enforced(doctor: dict[str, Check]) -> None:
    assert doctor["local: limits"].ok
    assert "cgroup v2" in doctor["local: limits"].detail


def test_the_stated_limits_are_reported(box: Sandbox) -> None:
    assert box.info().limits == Limits(cpus=0.5, memory=MEMORY, max_processes=PROCESSES)


def test_a_sandbox_sees_its_own_limits(box: Sandbox) -> None:
    files = "cpu.max", "memory.max", "memory.swap.max", "pids.max", "/proc/self/cgroup"
    seen = box.exec(["cat", *files], cwd="/sys/fs/cgroup", check=True).stdout.splitlines()
    assert seen == ["50000 100000", str(MEMORY), "0", str(PROCESSES), "0::/"]


def test_a_sandbox_cannot_change_its_limits(box: Sandbox) -> None:
    assert not box.exec("echo max > /sys/fs/cgroup/cpu.max").ok
    assert box.exec(["cat", "/sys/fs/cgroup/cpu.max"]).stdout == "50000 100000\n"
    # A failed write alone does not tell a read-only mount from a file that is somebody else's.
    assert "Read-only file system" in box.exec(["mkdir", "/sys/fs/cgroup/child"]).stderr


def test_a_memory_hog_is_killed_and_the_sandbox_lives_on(client: Client, box: Sandbox) -> None:
    server = client.server_status().pid
    hog = box.exec(["dd", "if=/dev/zero", "of=/dev/null", f"bs={2 * MEMORY}", "count=1"], timeout=120)
    assert hog.status == ProcessStatus.OUT_OF_MEMORY
    assert box.exec(["echo", "alive"]).stdout == "alive\n"
    # systemd stops a whole service for one such kill below it, unless the service is delegated.
    assert client.server_status().pid == server


def test_a_kill_is_not_taken_for_lack_of_memory(box: Sandbox) -> None:
    assert box.exec("kill -KILL $$").status == ProcessStatus.SIGNALLED


def test_a_fork_loop_stops_at_the_process_limit(box: Sandbox) -> None:
    children = int(box.exec(["python3", "-S", "-c", FORK_LOOP], timeout=120, check=True).stdout)
    assert PROCESSES - 8 <= children < PROCESSES
    assert box.exec(["echo", "alive"]).stdout == "alive\n"


def test_deleting_a_busy_sandbox_leaves_no_cgroup(box: Sandbox, parent: Path) -> None:
    box.spawn(["sleep", "600"])
    assert sandbox_cgroups() == [parent / f"sandyard-uid-{os.geteuid()}" / f"sandyard-{box.id}"]
    assert box.delete().cleanup == Cleanup.CONFIRMED
    assert sandbox_cgroups() == []
