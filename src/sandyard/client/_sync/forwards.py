"""Carries TCP from this machine's loopback into sandboxes. It uses threads in both SDKs, and so is not generated."""

import errno
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress

from sandyard.client.endpoint import Endpoint, segment
from sandyard.client.peers import is_from_this_user
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.units import MIB

from .network import Ports, Tunnel
from .transport import Transport

Report = Callable[[str], object]


def listen(port: int, advice: str) -> socket.socket:
    """Listen on a port of the loopback, or with 0 on any free one."""
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = "only root may use it" if error.errno == errno.EACCES else error.strerror
        raise SandyardError(
            ErrorCode.UNAVAILABLE, "listen", f"cannot listen on port {port} ({why}); {advice}"
        ) from None


def _send_all(client: socket.socket, tunnel: Tunnel) -> None:
    with suppress(SandyardError):  # the reader is told too
        with suppress(OSError):
            while data := client.recv(MIB):
                tunnel.write(data)
        tunnel.finish()


def _reset(client: socket.socket) -> None:
    """Keep the client from taking the close that follows for a proper end."""
    with suppress(OSError):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.shutdown(socket.SHUT_RD)


class Forwards:
    """Serves listeners until it is closed. Unless `any_user` is set, it serves only this user and root."""

    def __init__(self, endpoint: Endpoint, report: Report | None = None, *, any_user: bool = False) -> None:
        self._transport, self._report, self._any_user = Transport(endpoint), report or (lambda _: None), any_user
        self._listeners: list[socket.socket] = []

    def add(self, listener: socket.socket, sandbox_id: str, port: int) -> None:
        self._listeners.append(listener)
        ports = Ports(self._transport, f"/sandboxes/{segment(sandbox_id)}")
        threading.Thread(target=self._accept, args=(listener, ports, port), daemon=True).start()

    def close(self) -> None:
        for listener in self._listeners:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # which ends the wait for its next client
            listener.close()
        self._listeners.clear()
        self._transport.close()

    def _accept(self, listener: socket.socket, ports: Ports, port: int) -> None:
        while listener.fileno() >= 0:
            try:
                client, _ = listener.accept()
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):
                    return
                threading.Event().wait(0.1)  # there is no descriptor for it just now
            else:
                threading.Thread(target=self._relay, args=(client, ports, port), daemon=True).start()

    def _relay(self, client: socket.socket, ports: Ports, port: int) -> None:
        with client:
            if not (self._any_user or is_from_this_user(client)):
                self._report("refused a connection that no process of this user holds; --any-user accepts every one")
                _reset(client)
                return
            try:
                with ports.connect(port) as tunnel:
                    sender = threading.Thread(target=_send_all, args=(client, tunnel), daemon=True)
                    sender.start()
                    while data := tunnel.read():
                        client.sendall(data)
                    client.shutdown(socket.SHUT_WR)
                    sender.join()
            except (SandyardError, OSError) as error:
                if isinstance(error, SandyardError):
                    self._report(error.message)
                _reset(client)
