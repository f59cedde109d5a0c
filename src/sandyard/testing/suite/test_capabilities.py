"""Each capability that is declared is exercised, and each that is not must be refused."""

import secrets
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from sandyard import Process, Sandbox, SandyardError
from sandyard.model.capabilities import Capabilities
from sandyard.model.request import Isolation, Network
from sandyard.testing.target import Target, commands_in, eventually, sleeper

_LEAST = {"cpus": 0.5, "memory": 64 << 20, "max_processes": 64, "disk": 64 << 20}


def _undeclared(can: Capabilities) -> list[dict[str, Any]]:
    asked: list[dict[str, Any]] = [{"isolation": kind} for kind in Isolation if not can.isolation.satisfies(kind)]
    asked += [{"network": mode} for mode in Network if mode not in can.networks]
    asked += [{"gpus": can.max_gpus + 1}, {"region": f"not-{can.region}"}, {"arch": f"not-{can.arch}"}]
    for name, least in _LEAST.items():
        most = getattr(can.max_limits, name)
        if most is None or most < 1_000_000 or name != "max_processes":
            asked.append({name: most + 1 if most else least})
    asked += [] if can.stop else [{"on_expiry": "stop"}]
    asked += [] if can.shm_size else [{"shm_size": "8M"}]
    asked += [] if can.secrets and can.gateway else [{"inherit_auth": True}]
    asked += [] if can.images else [{"image": "127.0.0.1:1/none"}]
    return asked + ([] if can.placement == "private" else [{"placement": "private"}])


def test_what_is_not_declared_is_refused_before_anything_is_made(target: Target) -> None:
    for asked in _undeclared(target.can):
        with pytest.raises(SandyardError, match=target.request["backend"]) as raised:
            target.create(labels={"refused": "yes"}, **asked)
        assert (raised.value.code.value, raised.value.effect) == ("UNSUPPORTED", "none"), asked
    assert target.client.list(labels={"refused": "yes"}, include_ended=True) == []


def _assert_refused(call: Callable[[], object], words: str) -> None:
    with pytest.raises(SandyardError, match=words) as raised:
        call()
    assert (raised.value.code.value, raised.value.effect) == ("UNSUPPORTED", "none")


def test_a_call_that_is_not_declared_is_refused(target: Target, box: Sandbox) -> None:
    calls: dict[str, Callable[[], object]] = {"stop": box.stop, "pause": box.pause, "terminals": box.shell}
    calls |= {"snapshots": box.snapshot}
    for name in calls.keys() - target.can.features:
        _assert_refused(calls[name], f"does not offer {name}")
    assert box.info().state == "ready"


def test_a_process_is_fed_signalled_and_watched_or_that_is_refused(target: Target, shell: Sandbox) -> None:
    process = shell.spawn("sleep 600", stdin=b"")
    with pytest.raises(BrokenPipeError):
        process.write("late")
    if not target.can.interactive:
        _assert_refused(lambda: shell.spawn("touch ran"), "does not offer interactive")
        _assert_refused(lambda: shell.exec("touch ran", stdin=bytes(70_000)), "does not offer interactive")
        _assert_refused(lambda: process.kill("TERM"), "does not offer interactive")
    if not target.can.watches:
        _assert_refused(shell.files.watch, "does not offer watches")
    assert ([info.id for info in shell.processes(running=True)], shell.files.list()) == ([process.id], [])
    assert (process.kill().status.value, process.wait().exit_code, len(shell.processes())) == ("cancelled", None, 1)


def test_bytes_that_are_not_text_pass_or_are_refused(target: Target, shell: Sandbox) -> None:
    calls: list[Callable[[], object]] = [
        lambda: shell.files.write("x\udcff", ""),
        lambda: shell.exec(["touch", "y\udcff"]),
        lambda: shell.exec('touch "$V"', env={"V": "z\udcff"}),
    ]
    for call in calls:
        if target.can.linux:
            call()
        else:
            _assert_refused(call, "UTF-8")
    assert [entry.name for entry in shell.files.list()] == ["x\udcff", "y\udcff", "z\udcff"] * target.can.linux


@pytest.mark.needs("linux")
def test_its_architecture_region_and_placement_can_be_asked_for(target: Target) -> None:
    target.need_shell()
    placement = "private" if target.can.placement == "private" else "any"
    with target.create(arch=target.can.arch, region=target.can.region, placement=placement) as box:
        assert (box.exec("uname -m").stdout.strip(), box.latest.region) == (target.can.arch, target.can.region)


def test_isolation_hides_this_machines_files(target: Target, box: Sandbox, scratch: Path) -> None:
    target.need(target.can.isolation != Isolation.NONE, "isolation")
    (scratch / "decoy").write_text("private")
    for path in (scratch / "decoy", target.home):
        with pytest.raises(FileNotFoundError):
            box.files.stat(path)
    box.files.write(written := scratch / "written", "")
    assert not written.exists()


@pytest.mark.needs("linux")
def test_isolation_hides_other_sandboxes_processes(target: Target, shell: Sandbox) -> None:
    target.need(target.can.isolation != Isolation.NONE, "isolation")
    shell.spawn((command := sleeper()).split(), stdin=b"")
    eventually(lambda: any(command in line for line in commands_in(shell)))
    with target.create() as other:
        assert not any(command in line for line in commands_in(other))


@pytest.mark.needs("linux")
def test_the_first_process_cannot_be_killed_or_read(target: Target, shell: Sandbox) -> None:
    target.need(target.can.isolation != Isolation.NONE, "isolation")
    assert shell.exec("kill -KILL 1; cat /proc/1/environ; readlink /proc/1/fd/0").stdout == ""
    assert shell.exec("echo ok").stdout == "ok\n"


def test_a_kernel_of_its_own_is_not_this_machines(target: Target, box: Sandbox) -> None:
    target.need(target.can.isolation.satisfies(Isolation.USER_KERNEL), "a kernel of its own")
    ours = Path("/proc/version")
    assert box.files.read("/proc/version") != (ours.read_bytes() if ours.exists() else b"")


def _interfaces(box: Sandbox) -> set[str]:
    return {line.split(":")[0].strip() for line in box.exec("cat /proc/net/dev", check=True).stdout.splitlines()[2:]}


@pytest.mark.needs("linux")
def test_network_none_has_no_route_and_does_not_reach_this_machine(target: Target, shell: Sandbox) -> None:
    target.need(Network.NONE in target.can.networks, "the network mode none")
    assert (shell.latest.network.value, shell.exec("tail -n +2 /proc/net/route | grep -v ^lo").stdout) == ("none", "")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listed = f":{listener.getsockname()[1]:04X} "
        assert listed not in shell.exec("cat /proc/net/tcp").stdout
        assert not Path("/proc/net/tcp").exists() or listed in Path("/proc/net/tcp").read_text()


def test_network_open_has_more_than_loopback(target: Target) -> None:
    target.need(Network.OPEN in target.can.networks and not target.can.gateway, "an open network with no gateway")
    target.need_shell()
    with target.create(network="open") as box:
        assert (box.latest.network.value, bool(_interfaces(box) - {"lo"})) == ("open", True)


def test_a_memory_hog_is_killed_and_named(target: Target) -> None:
    target.need_limit("memory", 128 << 20, "a memory limit")
    target.need_shell()
    with target.create(memory="128M") as small:
        result = small.exec(["dd", "if=/dev/zero", "of=/dev/null", "bs=1048576k", "count=1"])
        assert (result.status.value, result.exit_code) == ("out_of_memory", None)
        assert "128 MiB" in str(result.message)
        assert small.exec("echo ok").stdout == "ok\n"
        assert small.exec("kill -KILL $$").status == "signalled"


def test_processes_stop_at_their_limit_and_can_be_killed(target: Target) -> None:
    target.need(target.can.max_limits.max_processes, "a limit on processes")
    target.need_shell()
    with target.create(max_processes=64) as small:
        started: list[Process] = []
        with pytest.raises(SandyardError, match="limit of processes"):
            while len(started) < 64:
                started.append(small.spawn(["sleep", "600"]))
        assert len(started) >= 16
        assert {process.kill().status.value for process in started} == {"cancelled"}
        assert small.exec("echo ok").stdout == "ok\n"


def _spin(box: Sandbox) -> tuple[int, int]:
    """Spin for two seconds, and return the number of loops and the CPU time in hundredths of a second."""
    loop = "trap 'read stat < /proc/$$/stat; echo $n ${stat##*)}; exit' TERM; echo; n=0; while :; do n=$((n+1)); done"
    process = box.spawn(loop)
    next(process.stream())
    time.sleep(2)
    process.kill("TERM")
    rounds, *fields = process.wait().stdout.split()
    return int(rounds), int(fields[11]) + int(fields[12])


@pytest.mark.slow
def test_a_cpu_hog_gets_no_more_than_its_share(target: Target, shell: Sandbox) -> None:
    target.need_limit("cpus", 0.1, "a CPU limit")
    with target.create(cpus=0.1) as slow:
        rounds, used = _spin(slow)
    assert slow.latest.limits and slow.latest.limits.cpus == 0.1
    if target.can.isolation.satisfies(Isolation.USER_KERNEL):  # its kernel cannot tell running from being held up
        assert 0 < rounds < _spin(shell)[0] / 2
    else:
        assert 0 < used < 60  # unlimited, it would get 200


def test_the_disk_is_full_at_its_limit(target: Target) -> None:
    target.need_limit("disk", 64 << 20, "a disk limit")
    with target.create(disk="64M") as small, pytest.raises(OSError, match="disk"):
        small.files.write("large", (secrets.token_bytes(1 << 20) for _ in range(128)))


def test_a_gpu_is_there(target: Target) -> None:
    target.need(target.can.max_gpus, "GPUs")
    with target.create(gpus=1) as box:
        assert any(entry.name.startswith(("nvidia", "dri", "kfd", "dxg")) for entry in box.files.list("/dev"))


def test_other_users_work_or_are_refused(target: Target, shell: Sandbox) -> None:
    script = "id -u; id -g"
    if target.can.users:
        assert shell.exec(script, user="1234:5678", cwd="/").stdout == "1234\n5678\n"
        return
    with pytest.raises(SandyardError, match="cannot act as") as raised:
        shell.exec(script, user="1234:5678")
    assert raised.value.code == "UNSUPPORTED"


def test_another_user_can_open_its_own_stdout(target: Target, shell: Sandbox) -> None:
    target.need(target.can.users, "other users")
    assert shell.exec("echo hi > /dev/stdout", user="1234:5678", cwd="/").stdout == "hi\n"


def test_a_full_backend_refuses_and_has_room_again_after_a_delete(target: Target) -> None:
    most = target.can.max_sandboxes or 0
    target.need(0 < most <= 8, "a small limit on sandboxes")
    boxes = [target.create() for _ in range(most)]
    try:
        with pytest.raises(SandyardError, match="is full"):
            target.create()
        boxes.pop().delete()
        boxes.append(target.create())
    finally:
        for box in boxes:
            box.delete()
