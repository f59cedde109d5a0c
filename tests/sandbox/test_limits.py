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
def test_a_memory_kill_that_a_script_passes_over_is_reported_once(shared):
    with shared.client.create(memory="128M") as small:
        result = small.exec(f"{HOG}; true")
        assert (result.ok, result.memory_kills, "128 MiB" in result.hint) == (True, 1, True)
        assert (small.exec("true").memory_kills, small.exec("false").hint) == (0, None)


@pytest.mark.usefixtures("needs_limits")
def test_the_hosts_limits_fill_only_what_no_request_config_or_quota_decides(own):
    def limits(**request):
        with own.client.create(unstated_limits="host", **request) as box:
            return box.latest.limits

    most = own.client.backends()[0].capabilities.max_limits
    assert (limits().cpus, limits().memory >> 20) == (most.cpus, most.memory * 3 // 4 >> 20)
    assert limits(memory="100M").memory == 100 << 20
    own.configure('[backends.local]\ndriver = "local"\ndefault_memory = "200M"\n')
    assert (limits().cpus, limits().memory) == (most.cpus, 200 << 20)
    own.configure('[tenants.default]\nmax_memory = "3G"')
    assert limits().memory == 2 << 30


@pytest.mark.usefixtures("needs_limits")
def test_a_second_memory_kill_takes_the_subreaper_and_not_the_guest(shared):
    """The kernel makes one only in a race, so this checks its order of victims, and then kills the subreaper itself."""
    with shared.client.create(memory="128M") as small:
        scores = small.exec("cat /proc/$$/oom_score /proc/$PPID/oom_score /proc/1/oom_score", check=True).stdout.split()
        assert int(scores[0]) > int(scores[1]) > int(scores[2]) + 100
        assert small.exec(f"kill -KILL $PPID; exec {HOG}").status == "out_of_memory"
        assert small.exec("echo ok").stdout == "ok\n"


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


@pytest.fixture
def watched(shared, host):
    if host["limits"]:
        pytest.skip("this host enforces limits")
    with shared.client.create(memory="128M", limits="best_effort") as box:
        yield box


def test_memory_that_is_not_enforced_is_reported_as_watched(box, watched):
    limits = box.info().limits
    assert (limits.memory, limits.watched_memory, "memory" in limits.not_enforced) == (None, 2 << 30, True)
    assert watched.info().limits.watched_memory == 128 << 20


@pytest.mark.parametrize(
    "holding",
    [
        "held = b'x' * (160 << 20)",
        "held = mmap.mmap(-1, 160 << 20); [held.write(b'x' * (1 << 20)) for _ in range(160)]",
        "held = ctypes.CDLL(None).memfd_create(b'held', 0); [os.write(held, b'x' * (1 << 20)) for _ in range(160)]",
        "os.system('head -c 60M /dev/zero > /dev/shm/held'); held = b'x' * (80 << 20)",
    ],
    ids=["heap", "shared", "memfd", "tmpfs"],
)
def test_a_watched_hog_is_killed_and_named_and_its_neighbour_lives(watched, holding):
    neighbour = watched.spawn(["cat"])
    result = watched.exec(["python3", "-c", f"import ctypes, mmap, os, time; {holding}; time.sleep(60)"])
    assert (result.status, "128 MiB" in result.message) == ("out_of_memory", True)
    assert (neighbour.info().status, watched.exec("echo ok").stdout) == ("running", "ok\n")


SHARING = """
import mmap, os, signal
heap = b"x" * (40 << 20)
with open("/dev/shm/mapped", "w+b") as file:
    file.truncate(40 << 20)
    mapped = mmap.mmap(file.fileno(), 0)
mapped.write(heap)
for _ in range(6):
    if not os.fork():
        mapped.find(b"y", 0)
        os.write(1, b".")
        signal.pause()
signal.pause()
"""


@pytest.mark.parametrize("user", ["root", "user"])
def test_watched_pages_that_processes_share_count_once(watched, host, user):
    if user != "root" and not host["users"]:
        pytest.skip("this user has no other IDs to give")
    sharing = watched.spawn(["python3", "-c", SHARING], user=user)
    output = sharing.stream()
    dots = b""
    while len(dots) < 6:
        dots += next(output).data
    # This one takes the sandbox over its limit, so its death shows that the watch has looked at them all.
    assert (
        watched.exec(["python3", "-c", "import time; b = b'x' * (60 << 20); time.sleep(60)"]).status == "out_of_memory"
    )
    assert (sharing.info().status, commands_in(watched).count("python3 -c")) == ("running", 7)
