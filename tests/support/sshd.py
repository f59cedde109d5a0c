"""A real sshd on a machine with nothing installed, and a network that can be made to fail. Needs root.

The machine is a mount and a PID namespace whose root holds sshd, newuidmap and BusyBox: no Python, and no SFTP.
"""

import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import psutil

from sandyard.backends.linux import cgroups
from sandyard.testing.target import eventually
from support.engines import BUSYBOX, apt_install, run
from support.harness import REPO, free_port
from support.tables import backend_table

ACCOUNTS = {"root": 0, "plain": 54321, "ranged": 54322}  # only the last has subordinate IDs

_INIT = """
set -e
mount --bind "$1" "$1"
cd "$1"
mount -t proc proc proc
mount --rbind /sys sys
mount -t tmpfs -o mode=755 tmpfs dev
for name in null zero full random urandom tty; do touch dev/$name; mount --bind /dev/$name dev/$name; done
if [ -n "$2" ]; then mount --bind -o ro /usr usr; fi
pivot_root . mnt
umount -l /mnt
while :; do /usr/sbin/sshd -D -e -f /etc/ssh/sshd_config || :; /bin/sleep 0.05; done
"""


def make_key(path, kind="ed25519", passphrase=""):
    """Returns the public one."""
    run("ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path)
    return Path(f"{path}.pub").read_text().strip()


def table(name="far", **keys):
    return backend_table(name, {"driver": "ssh"} | keys)


class Machine:
    """With `debian`, it has this machine's programs in place of BusyBox."""

    def __init__(self, folder, debian):
        self.folder, self.root, self._debian = folder, folder / "root", debian
        self.root.mkdir(parents=True)
        self.host_key, self.client_key = make_key(folder / "host"), folder / "client"
        self.port = free_port()
        self._cgroups = [each.parent / f"sshd-test-{self.port}" for each in cgroups.discover() if each.version == 1]
        self.authorized = make_key(self.client_key)
        self._furnish()

    def write(self, path, text):
        (file := self.root / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)

    def _copy_programs(self):
        for program in ("/usr/sbin/sshd", "/usr/bin/newuidmap", "/usr/bin/newgidmap"):
            for path in [program, *re.findall(r"/\S+", run("ldd", program))]:
                (self.root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, self.root / path[1:])
        (self.root / "bin").mkdir()
        shutil.copy(BUSYBOX, self.root / "bin/busybox")
        for name in set(run(BUSYBOX, "--list").split()) - {"busybox"}:
            (self.root / "bin" / name).symlink_to("busybox")

    def _furnish(self):
        for name in ("dev", "proc", "sys", "mnt", "tmp", "usr", "run/sshd", "etc/ssh"):
            (self.root / name).mkdir(parents=True)
        if self._debian:
            for name in ("bin", "sbin", "lib", "lib64"):
                (self.root / name).symlink_to(f"usr/{name}")
            shutil.copytree("/etc/alternatives", self.root / "etc/alternatives", symlinks=True)
        else:
            self._copy_programs()
        users, shell = "sshd:x:100:65534::/run/sshd:/bin/false\n", "/bin/bash" if self._debian else "/bin/sh"
        for name, number in ACCOUNTS.items():
            users += f"{name}:*:{number}:{number}::/home/{name}:{shell}\n"
            self.write(f"home/{name}/.bashrc", "echo Welcome; echo Beware >&2; printf no-newline\n")
            os.chown(self.root / "home" / name, number, number)
        self.write("etc/passwd", users)
        self.write("etc/group", "".join(f"{name}:x:{number}:\n" for name, number in ACCOUNTS.items()))
        for name in ("etc/subuid", "etc/subgid"):
            self.write(name, "ranged:700000000:65536\n")
        self.write("etc/machine-id", os.urandom(16).hex())
        self.write("etc/ssh/authorized", self.authorized)
        shutil.copy(self.folder / "host", self.root / "etc/ssh/host")
        self.write(
            "etc/ssh/sshd_config",
            f"ListenAddress 127.0.0.1:{self.port}\nHostKey /etc/ssh/host\nAuthorizedKeysFile /etc/ssh/authorized\n"
            f"PidFile none\nUsePAM no\nPasswordAuthentication no\nPermitOpen 127.0.0.1:{self.port}\n"
            "AllowStreamLocalForwarding no\n",
        )

    def start(self):
        def join_cgroups():
            for folder in self._cgroups:
                folder.mkdir(exist_ok=True)
                (folder / "cgroup.procs").write_text("0")

        unshare = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", _INIT, "sh"]
        (self.folder / "sshd.log").write_text("")
        with (self.folder / "sshd.log").open("a") as log:
            command = [*unshare, self.root, "debian" * self._debian]
            environment = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
            self._process = subprocess.Popen(command, stderr=log, env=environment, preexec_fn=join_cgroups)
        eventually(lambda: "Server listening" in self.log() or self._process.poll() is not None)
        assert self._process.poll() is None, self.log()

    def power_off(self):
        for init in psutil.Process(self._process.pid).children():
            init.kill()
        self._process.wait(30)
        for folder in self.cgroups() + self._cgroups:
            folder.rmdir()

    def run(self, script):
        [init] = psutil.Process(self._process.pid).children()
        run("nsenter", "--target", init.pid, "--mount", "--pid", "sh", "-c", script)

    def log(self):
        return (self.folder / "sshd.log").read_text()

    def logins(self):
        return self.log().count("Accepted publickey")

    def processes(self, name="sandyard"):
        found = []
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if name in " ".join(process.cmdline()[:2]):
                    found.append(process)
        return found

    def guests(self):
        """Without the helpers that they fork."""
        found = self.processes("sandyard-guest")
        return [process for process in found if process.parent() not in found]

    def cgroups(self):
        return [path for folder in self._cgroups for path in folder.iterdir() if path.is_dir()]

    def kept(self, pattern, user="root"):
        return sorted((self.root / "home" / user / ".local/state/sandyard-ssh").glob(pattern))

    def leftovers(self):
        """All that a sandbox has there."""
        folders = [path for user in ACCOUNTS for path in self.kept("*/sandboxes/*", user)]
        return [*folders, *self.cgroups(), *self.guests(), *self.processes("--switched")]

    def keys(self, **keys):
        usual = {"host": "127.0.0.1", "port": self.port, "user": "root", "host_key": self.host_key}
        return usual | {"identity_file": str(self.client_key), "agent": False, "ssh_config": False} | keys

    def table(self, name="far", **keys):
        return table(name, **self.keys(**keys))


@contextmanager
def running_machine(folder, *, debian=False):
    with filelock.FileLock(REPO / ".venv/engine-cache.lock"):  # `--engines` has installed the rest
        if not os.path.exists("/usr/bin/newuidmap"):
            apt_install("uidmap")
    machine = Machine(folder, debian)
    machine.start()
    try:
        yield machine
    finally:
        machine.power_off()


class Wire(socketserver.ThreadingTCPServer):
    """A stand-in for a bad network, between loopback ports. SSH hides what it carries, so faults go by size."""

    daemon_threads = True

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.port = target, self.server_address[1]
        self.connections = []
        self.down = False
        self.sent = 0  # towards the machine
        self.meddle = lambda connection, data, outward: None  # called before each piece is passed on

    def cut(self):
        for connection in self.connections:
            connection.cut()

    def silence(self):
        """The connections of this moment stay open, and carry nothing until `release`."""
        for connection in self.connections:
            connection.flowing.clear()

    def release(self):
        for connection in self.connections:
            connection.flowing.set()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        if self.server.down:
            return
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as self.far:
            for end in (self.request, self.far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.flowing = threading.Event()
            self.flowing.set()
            self.server.connections.append(self)
            back = threading.Thread(target=self._carry, args=[self.far, self.request], daemon=True)
            back.start()
            self._carry(self.request, self.far)
            back.join()

    def _carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                self.server.meddle(self, data, sink is self.far)
                self.flowing.wait()
                self.server.sent += len(data) * (sink is self.far)
                sink.sendall(data)
        self.flowing.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        for end in (self.request, self.far):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextmanager
def wire_to(port):
    with Wire(port) as wire:
        threading.Thread(target=wire.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield wire
        finally:
            wire.cut()
            wire.release()
            wire.shutdown()
