"""A stand-in for a bad network: relays loopback TCP to a server's socket, and breaks answers on request."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults = []
        self.refusing = False
        self.meddle = lambda piece: False  # called for each piece of an answer; true cuts the connection

    def spoil(self, containing, *, instead=b"", times=1, then_refuse=False):
        """The next pieces of an answer that hold these bytes are replaced, and their connection is cut."""
        self.faults += [(containing, instead, then_refuse)] * times


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        if self.server.refusing:
            return
        is_tcp = isinstance(target := self.server.target, tuple)
        with socket.socket(socket.AF_INET if is_tcp else socket.AF_UNIX) as upstream, suppress(OSError):
            upstream.connect(target if is_tcp else str(target))
            threading.Thread(target=self._forward, args=[upstream], daemon=True).start()
            while data := upstream.recv(1 << 16):
                if self.server.faults and self.server.faults[0][0] in data:
                    _, instead, self.server.refusing = self.server.faults.pop(0)
                    self.request.sendall(instead)
                    break
                if self.server.meddle(data):
                    break
                self.request.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)
            self.request.shutdown(socket.SHUT_RDWR)

    def _forward(self, upstream):
        with suppress(OSError):
            while data := self.request.recv(1 << 16):
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)


@contextmanager
def relay_to(target):
    with Relay(target) as relay:
        threading.Thread(target=relay.serve_forever, args=[0.05], daemon=True).start()
        yield relay
        relay.shutdown()
