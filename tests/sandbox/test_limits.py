import pytest

from sandyard import SandyardError
from sandyard.testing.target import commands_in

HOG = "python3 -c 'bytearray(b\"x\") * (1 << 30)'"

# Doubles until it is stopped, but could not pass 512 processes, and each ends by itself.
BOMB = """
import os, time
for _ in range(9):
    try:
        os.fork()
    except BlockingIOError:
        os.write(1, b"refused\\n")
time.sleep(60)
"""


@pytest.mark.usefixtures("needs_limits")
@pytest.mark.parametrize("script", [HOG, f"{HOG}; exit $?"])
def test_a_memory_hog_is_killed_and_named_and_harms_nobody_else(shared, box, script):
    neighbour = box.spawn(["cat"])
    with shared.client.create(memory="128M") as small:
        result = small.exec(script)
        assert (result.status, result.exit_code) == ("out_of_memory", None)
        assert "128 MiB" in result.message
        assert small.exec("echo ok").stdout == "ok\n"
        assert small.exec("kill -KILL $$").status == "signalled"
    assert neighbour.info().status == "running"


@pytest.mark.usefixtures("needs_limits")
@pytest.mark.parametrize(("ending", "status"), [("exit 137", "exited"), ("kill -KILL $$", "signalled")])
def test_a_memory_kill_is_not_laid_to_a_bystander(shared, ending, status):
    with shared.client.create(memory="128M") as small:
        bystander = small.spawn(f"read; {ending}")
        assert small.exec(f"{HOG}; echo $?").stdout == "137\n"
        bystander.write("\n")
        assert bystander.wait().status == status


@pytest.mark.usefixtures("needs_limits")
def test_files_larger_than_the_memory_limit_do_not_end_the_sandbox(shared):
    with shared.client.create(memory="32M") as small:
        assert small.files.write("large", (bytes(1 << 20) for _ in range(128))).size == 128 << 20
        assert small.exec("mkdir -p /usr/src/app && cp large /usr/src/app").ok
        assert "No space left" in small.exec("cp large /dev/shm/").stderr
        assert small.exec("echo ok").stdout == "ok\n"


@pytest.mark.usefixtures("needs_limits")
def test_a_fork_bomb_fills_only_its_own_sandbox_and_can_be_killed(shared, box):
    with shared.client.create(max_processes=32) as small:
        bomb = small.spawn(["python3", "-c", BOMB])
        assert next(bomb.stream()).data.startswith(b"refused")
        assert len(shared.launcher_of(small).children(recursive=True)) == 32
        with pytest.raises(SandyardError, match="limit of processes"):
            small.exec("true")
        assert box.exec("echo ok").stdout == "ok\n"
        assert bomb.kill().status == "cancelled"
        assert not any("python3" in command for command in commands_in(small))


@pytest.mark.usefixtures("needs_limits")
def test_the_kernel_throttles_a_cpu_hog(shared):
    with shared.client.create(cpus=0.1) as slow:
        assert slow.info().limits.cpus == 0.1
        slow.exec("while :; do :; done", timeout=1)
        counters = slow.exec("cat /sys/fs/cgroup/cpu.stat /sys/fs/cgroup/cpu/cpu.stat").stdout.split()
        assert int(counters[counters.index("nr_throttled") + 1]) > 0


@pytest.mark.usefixtures("needs_limits")
def test_unstated_limits_have_defaults(box):
    limits = box.info().limits
    assert (limits.max_processes, limits.not_enforced) == (1024, ["disk"])
    assert limits.memory <= 2 << 30


def test_where_limits_cannot_be_enforced_doctor_and_info_say_so(shared, host):
    if host["limits"]:
        pytest.skip("this host enforces limits")
    diagnosis = shared.client.doctor()
    check = next(check for check in diagnosis.checks if check.name == "local: limits")
    assert (diagnosis.ready, check.ok, "sandyard server stop" in check.remedy) == (True, False, True)
    with pytest.raises(SandyardError, match="cannot enforce a limit on memory") as raised:
        shared.client.create(memory="128M")
    assert raised.value.code == "UNSUPPORTED"
    with shared.client.create(memory="128M", limits="best_effort") as box:
        assert "memory" in box.info().limits.not_enforced
