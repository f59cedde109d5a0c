"""Hands the request on stdin to this user's kernel manager, starting one if needed, and prints the answer."""

import contextlib
import os
import signal
import socket
import struct
import sys

ADDRESS = f"\0sandyard-code-1-{sys.argv[1]}-{os.getuid()}"


def start_manager(program: bytes) -> None:
    import subprocess

    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(ADDRESS)
        except OSError:  # another call has just started it
            return
        listener.listen(128)
        argv = [sys.executable, "-ISc", "import sys;exec(eval(sys.stdin.buffer.readline()))", str(listener.fileno())]
        with open(os.devnull, "wb") as null:
            manager = subprocess.Popen(
                argv,
                stdin=subprocess.PIPE,
                stdout=null,
                stderr=null,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        assert manager.stdin
        with manager.stdin:
            manager.stdin.write(program)


def main() -> None:
    program = sys.stdin.buffer.readline() + sys.stdin.buffer.readline()
    request = sys.stdin.buffer.read()
    manager = socket.socket(socket.AF_UNIX)
    while manager.connect_ex(ADDRESS):
        start_manager(program)
    if struct.unpack("3i", manager.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1] != os.getuid():
        sys.exit("another user has taken the address of this user's interpreters")
    manager.sendall(os.fsencode(os.getcwd()).hex().encode() + b"\n" + request + b"\n")

    def interrupt(*_: object) -> None:
        with contextlib.suppress(OSError):
            manager.shutdown(socket.SHUT_WR)

    signal.signal(signal.SIGURG, interrupt)
    while data := manager.recv(1 << 16):
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
