"""A port of the comparison's own, which is all that a network check aims at."""

import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address

from sandyard.model.errors import invalid


class _Handler(socketserver.StreamRequestHandler):
    timeout = 10

    def handle(self) -> None:
        assert isinstance(self.server, Listener)
        with suppress(OSError):
            if (token := self.rfile.readline(100).strip().decode(errors="replace")) in self.server.heard:
                self.server.heard[token] = True  # before the answer, which ends the sender's command
                self.wfile.write(b"heard\n")


class Listener(socketserver.ThreadingTCPServer):
    """`heard` holds the tokens that it waits for, and whether each has come."""

    daemon_threads = True

    def __init__(self, address: IPv4Address) -> None:
        self.heard: dict[str, bool] = {}
        super().__init__((str(address), 0), _Handler)
        self.port = self.server_address[1]


@contextmanager
def listening(address: IPv4Address) -> Iterator[Listener]:
    try:
        listener = Listener(address)
    except OSError as error:
        raise invalid(f"cannot listen on {address} ({error.strerror}); give an address of this machine") from None
    with listener:
        threading.Thread(target=listener.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield listener
        finally:
            listener.shutdown()
