"""Implements sudo for the account `user`, in a sandbox where no program can gain privileges.

It listens on a socket, and writes the socket's name to a FIFO. A loop that runs as root reads the name, and runs this
program again, which connects to the socket and starts the command.
"""

from __future__ import annotations

import array
import contextlib
import getopt
import json
import os
import pwd
import select
import signal
import socket
import struct
import sys
from typing import Any, NoReturn

FIFO = "/dev/shm/.sandyard-sudo"
FORWARDED_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT


def fail(message: str) -> NoReturn:
    os.write(2, f"sudo: {message}\n".encode(errors="replace"))
    os._exit(1)


def request_in(arguments: list[str]) -> dict[str, Any]:
    try:
        pairs, argv = getopt.getopt(arguments, "EHSiklnsvu:", ["preserve-env", "non-interactive", "user="])
    except getopt.GetoptError as error:
        fail(f"{error}; this one knows -u USER, -i, -s, -E, -H, -S, -k, -n and -v")
    options = dict(pairs)
    env = dict(os.environ)
    name = options.get("-u") or options.get("--user") or "root"
    try:
        account = pwd.getpwnam(name)
    except KeyError:
        fail(f"unknown user {name}")
    env.update(HOME=account.pw_dir, USER=name, LOGNAME=name, SUDO_USER=env.get("USER", ""), SUDO_UID=str(os.getuid()))
    while argv and "=" in argv[0]:
        variable, _, env[variable] = argv.pop(0).partition("=")
    if options.keys() & {"-i", "-s"}:
        shell = [account.pw_shell, "-l"] if "-i" in options else [account.pw_shell]
        argv = [*shell, "-c", '"$0" "$@"', *argv] if argv else shell
    if not argv and not options.keys() & {"-k", "-l", "-v"}:
        fail("give a command")
    return {
        "argv": argv or ["true"],
        "env": env,
        "cwd": account.pw_dir if "-i" in options else os.getcwd(),
        "user": name,
    }


def become(request: dict[str, Any]) -> NoReturn:
    account = pwd.getpwnam(request["user"])
    try:
        os.chdir(request["cwd"])
        if account.pw_uid != os.getuid():
            os.initgroups(account.pw_name, account.pw_gid)
            os.setgid(account.pw_gid)
            os.setuid(account.pw_uid)
        for number in (*FORWARDED_SIGNALS, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(request["argv"][0], request["argv"], request["env"])
    except OSError as error:
        fail(f"{request['argv'][0]}: {'command not found' if isinstance(error, FileNotFoundError) else error.strerror}")


def ask(request: dict[str, Any]) -> NoReturn:
    name = os.urandom(16).hex()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0sandyard-sudo-{name}")
    listener.listen()
    listener.settimeout(30)
    try:
        os.write(os.open(FIFO, os.O_WRONLY | os.O_NONBLOCK), f"{name}\n".encode())
        root = listener.accept()[0]
    except OSError as error:
        fail(f"only the account user can use this, in a sandbox that was made through the E2B API ({error})")
    if struct.unpack("3i", root.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] not in (0, os.getuid()):
        fail("another user has answered")
    root.sendmsg([b"\0"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [0, 1, 2]))])
    root.sendall(json.dumps(request).encode() + b"\n")
    root.recv(1)
    for number in FORWARDED_SIGNALS:
        signal.signal(number, lambda number, _: root.send(bytes([number])))
    os._exit((root.recv(1) or b"\1")[0])


def serve(name: str) -> None:
    """Run the command for the sudo that listens at `name`. Kill it if that sudo goes away."""
    asker = socket.socket(socket.AF_UNIX)
    asker.connect(f"\0sandyard-sudo-{name}")
    stdio = array.array("i", asker.recvmsg(1, socket.CMSG_LEN(12), socket.MSG_CMSG_CLOEXEC)[1][0][2])
    request = json.loads(asker.makefile("rb").readline())
    ended, ending = os.pipe()
    signal.signal(signal.SIGCHLD, lambda *_: os.write(ending, b"\0"))
    child = os.fork()
    if not child:
        os.setsid()
        for target, fd in enumerate(stdio):
            os.dup2(fd, target)
        become(request)
    for fd in stdio:
        os.close(fd)
    asker.send(b"\0")
    while not (reaped := os.waitpid(child, os.WNOHANG))[0]:
        if ended in select.select([asker.fileno(), ended], [], [])[0]:
            os.read(ended, 1)
            continue
        number = b""
        with contextlib.suppress(OSError):
            number = asker.recv(1)
        with contextlib.suppress(OSError):
            os.killpg(child, number[0] if number else signal.SIGKILL)
        if not number:
            return
    status = reaped[1]
    asker.send(bytes([os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--for"]:
        serve(sys.argv[2])
    elif os.getuid():
        ask(request_in(sys.argv[1:]))
    else:
        become(request_in(sys.argv[1:]))
