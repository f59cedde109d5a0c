"""From inside, as root there. Every decoy is the test's own."""

import os
import platform
import secrets
import socket
import subprocess
from pathlib import Path

import pytest

from sandyard import SandyardError
from sandyard.testing.target import commands_in, eventually
from support.harness import cgroups_of, is_gone

CONNECT = """
import ast, socket, sys
address = ast.literal_eval(sys.argv[1])
socket.socket(socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX).connect(address)
"""


def connects(box, address):
    return box.exec(["python3", "-c", CONNECT, repr(address)], timeout=60).ok


def test_the_hosts_files_are_not_there(shared, box, scratch):
    decoy = scratch / f"decoy-{secrets.token_hex(4)}"
    decoy.write_text("private")
    for path in (decoy, shared.home, __file__, "/etc/shadow", "/etc/machine-id", "/dev/kmsg", "/dev/vda", "/dev/sda"):
        assert not box.exec(["test", "-e", str(path)]).ok, path
        assert not box.exec(["test", "-e", f"/proc/1/root/../../..{path}"]).ok, path
    box.exec(["ln", "-s", f"../../../../../..{decoy}", "link"], check=True)
    with pytest.raises(FileNotFoundError):
        box.files.read("link")
    assert box.exec("cat /proc/cmdline; ls -A /usr/local/etc").stdout == ""


def test_every_namespace_is_its_own(box):
    for kind in ("user", "mnt", "pid", "net", "ipc", "uts", "cgroup"):
        inside = box.exec(["readlink", f"/proc/self/ns/{kind}"], check=True).stdout.strip()
        assert inside != os.readlink(f"/proc/self/ns/{kind}")


def test_the_hosts_processes_are_not_there(box):
    with subprocess.Popen(["sleep", "8765"]) as decoy:
        try:
            assert "sleep 8765" not in commands_in(box)
            assert "No such process" in box.exec(f"kill -0 {decoy.pid}").stderr
        finally:
            decoy.kill()


def test_no_variable_of_the_client_or_the_server_reaches_a_sandbox(own):
    script = "env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline"
    done = own.cli("run", "--env", "ASKED=for", "-c", script, env={"DECOY_TOKEN": "hunter2"})
    assert own.server().environ()["DECOY_TOKEN"] == "hunter2"
    assert "ASKED=for" in done.stdout
    assert "hunter2" not in done.stdout


def test_the_hosts_listeners_cannot_be_reached(box):
    abstract = f"\0decoy-{secrets.token_hex(4)}"
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.create_server(abstract, family=socket.AF_UNIX):
        socket.create_connection(tcp.getsockname()).close()
        assert not connects(box, tcp.getsockname())
        assert not connects(box, abstract)
    assert box.exec("tail -n +2 /proc/net/route; tail -n +2 /proc/net/arp").stdout == ""


def test_two_sandboxes_see_nothing_of_each_other(shared, box):
    server = box.spawn("touch /tmp/mine /usr/bin/mine /dev/shm/mine; exec python3 -um http.server -b 127.0.0.1 8000")
    next(server.stream())
    assert connects(box, ("127.0.0.1", 8000))
    with shared.client.create() as other:
        assert not connects(other, ("127.0.0.1", 8000))
        assert other.exec("ls /tmp/mine /usr/bin/mine /dev/shm/mine").stdout == ""
        assert not any("http.server" in command for command in commands_in(other))


def test_neither_the_servers_socket_nor_the_guests_can_be_reached(shared, box):
    for path in (shared.home / "server.sock", *(shared.folder_of(box) / f"{n}.sock" for n in ("guest", "control"))):
        assert path.is_socket()
        assert not connects(box, str(path))
    assert box.exec("find / /dev -xdev -type s; grep -v ' 03 ' /proc/net/unix | tail -n +2").stdout == ""
    assert not any(connects(box, f"/proc/1/fd/{fd}") for fd in range(3, 8))


@pytest.mark.parametrize("who", ["1", "$PPID"])
def test_the_guest_is_out_of_reach(box, who):
    for attempt in ("cat /proc/%s/environ", "readlink /proc/%s/fd/3", "ls /proc/%s/fd/4/", "head -c0 /proc/%s/mem"):
        assert not box.exec(attempt % who).ok, attempt
    trace = "import ctypes, sys; print(ctypes.CDLL(None).ptrace(16, int(sys.argv[1]), 0, 0))"
    assert box.exec(f"python3 -c '{trace}' {who}").stdout == "-1\n"
    assert not box.exec("echo 1000 > /proc/1/oom_score_adj").ok
    assert box.exec("cat /proc/self/oom_score_adj").stdout == "1000\n"


def test_the_guests_program_is_on_a_read_only_mount(shared, box):
    if os.geteuid() != 0:
        pytest.skip("only root can look into the guest")
    guest = shared.launcher_of(box).children()[0]
    assert os.statvfs(f"/proc/{guest.pid}/exe").f_flag & os.ST_RDONLY


def test_nothing_written_appears_on_the_host(box):
    name = f"written-{secrets.token_hex(4)}"
    paths = [f"{folder}/{name}" for folder in ("", "/tmp", "/etc", "/root", "/usr/bin", "/usr/local/lib", "/dev/shm")]
    box.exec(["touch", *paths], check=True)
    before = Path("/usr/bin/yes").read_bytes()
    box.exec(f"echo x >> /usr/bin/yes; rm /usr/bin/yes; touch $(python3 -c 'import os; print(os.__file__)').{name}")
    assert not any(map(os.path.lexists, [*paths, f"{os.__file__}.{name}"]))
    assert Path("/usr/bin/yes").read_bytes() == before


def test_one_sandbox_cannot_take_all_of_its_owners_file_watches(box):
    for name in ("/proc/sys/user/max_inotify_instances", "/proc/sys/user/max_inotify_watches"):
        assert int(box.files.read(name)) == int(Path(name).read_text()) // 4


def test_the_kernels_settings_are_read_only(box):
    assert box.exec("find /proc/sys /sys/fs/cgroup/*/ /sys/fs/cgroup/*.* /sys/kernel -type f -writable").stdout == ""


def test_root_there_is_not_root_here_and_has_few_capabilities(shared, box):
    assert 0 not in shared.launcher_of(box).children()[0].uids()
    status = box.exec(["grep", "-E", "^(CapEff|CapBnd|Seccomp|NoNewPrivs):", "/proc/self/status"]).stdout.split()[1::2]
    assert status == ["00000000000404fb", "00000000000404fb", "1", "2"]


def test_system_calls_outside_the_allow_list_are_refused(box):
    keyctl = {"x86_64": 250, "aarch64": 219}[platform.machine()]
    script = f"""
import ctypes, errno
libc = ctypes.CDLL(None, use_errno=True)
for call in (lambda: libc.unshare(0x10000000), lambda: libc.syscall({keyctl}, 0, -3, 0),
             lambda: libc.syscall(425, 0, 0), lambda: libc.syscall(435, 0, 0), lambda: libc.socket(40, 1, 0)):
    print(errno.errorcode[ctypes.get_errno()] if call() < 0 else "allowed")
"""
    assert box.exec(["python3", "-c", script]).stdout.split() == ["EPERM", "EPERM", "ENOSYS", "ENOSYS", "EAFNOSUPPORT"]


def test_after_delete_no_process_mount_cgroup_or_file_remains(shared, box, host):
    deep = "import os\nfor _ in range(3000): os.mkdir('d'); os.chdir('d')"
    box.exec(["python3", "-c", deep], check=True)
    box.exec("mkdir -p shut/in; chown -R 5:5 shut; chmod 0 shut/in shut; setsid sleep 900 & seq 100000", check=True)
    launcher = shared.launcher_of(box)
    processes = [launcher, *launcher.children(recursive=True)]
    assert len(processes) >= 4
    assert bool(cgroups_of(box.id)) == host["limits"]
    ended = box.delete()
    assert (ended.state, ended.cleanup) == ("deleted", "confirmed")
    assert all(map(is_gone, processes[1:]))
    eventually(lambda: not launcher.is_running())
    assert (cgroups_of(box.id), list(shared.home.rglob(f"*{box.id}*"))) == ([], [])
    assert str(shared.home) not in Path("/proc/self/mountinfo").read_text()
    with pytest.raises(SandyardError, match="has ended"):
        box.exec("true")


def test_a_guest_that_has_waited_for_another_users_filter_still_dies_with_its_launcher(own, needs_users):
    box = own.client.create()
    assert box.exec("exec > >(sleep 0.5; cat); echo late", user="1000").stdout == "late\n"
    launcher = own.launcher_of(box)
    [guest] = launcher.children()
    own.kill_server()
    launcher.kill()
    try:
        eventually(lambda: is_gone(guest), 10)
    finally:
        if not is_gone(guest):
            guest.kill()
