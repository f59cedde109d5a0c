"""A stand-in for a bad network and a busy provider: relays HTTP on loopback, and spoils calls on request."""

import http.client
import json
import re
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # a test kills servers
            super().handle()

    def serve(self):
        self.answer(self.rfile.read(int(self.headers.get("Content-Length", 0))))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = serve

    def send(self, status, body, headers=()):
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


@dataclass
class Fault:
    pattern: str
    answer: int | None
    delivered: bool
    times: int
    then: object


class Spoiler(Server):
    def __init__(self, port):
        super().__init__(_Spoiling)
        self.port = port
        self.faults, self.seen, self.lock = [], [], threading.Lock()

    def spoil(self, pattern, answer=None, *, delivered, times=1, then=lambda: None):
        """The next calls whose `METHOD path body` matches get this status, or with None a cut connection."""
        self.faults.append(Fault(pattern, answer, delivered, times, then))

    def fault_for(self, line):
        """Notes the call, and uses up the first fault that matches it."""
        with self.lock:
            self.seen.append(line)
            if fault := next((each for each in self.faults if each.times and re.search(each.pattern, line)), None):
                fault.times -= 1
        return fault

    def count(self, pattern):
        """How many such calls were sent, delivered or not."""
        return sum(bool(re.search(pattern, line)) for line in self.seen)

    @contextmanager
    def afresh(self):
        self.seen.clear()
        try:
            yield self
        finally:
            self.faults.clear()


class _Spoiling(Handler):
    def answer(self, body):
        fault = self.server.fault_for(f"{self.command} {self.path} {body[:8000].decode(errors='replace')}")
        if not fault or fault.delivered:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.port)
            try:
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                data = response.read()
            finally:
                upstream.close()
        if not fault:
            return self.send(response.status, data, {"Content-Type": response.headers["Content-Type"]})
        fault.then()
        if fault.answer:
            # It repeats the key, as a careless gateway might.
            said = {"code": "spoiled", "message": f"not now, {self.headers['Authorization']}"}
            return self.send(fault.answer, json.dumps(said).encode(), {"Retry-After": 0})
        self.close_connection = True
        return self.connection.shutdown(socket.SHUT_RDWR)
