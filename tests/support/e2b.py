"""Providers for the drivers `e2b` and `bohrium`: our own E2B API, behind a spoiler that can relay its streams.

For Bohrium that is also a stand-in, written from its client `lbg`: its paths, list, quota and cost rows.
"""

import http.client
import json
import socket
from contextlib import closing, contextmanager, suppress
from urllib.parse import parse_qsl, urlsplit

import pytest

from sandyard import Client
from support.harness import Served
from support.hosted import holding, run_suite
from support.spoiler import Handler, Spoiler

CONFIG = """
[tenants."*"]
max_requests_per_second = 10000

[e2b]
network = "open"
"""
CREATE, DELETE = r"^POST \S*/sandboxes ", r"^DELETE \S*/sandboxes/"
WRITE, JOIN, UPLOAD, START = r"/SendInput ", r"/Start .*--join \|\|", r"^POST \S*/files", r"(?s)/Start .*uname"
REST = "/openapi/launching/v2/bohr_sandbox"
WORK = f"{REST}_work"


class Front(Spoiler):
    """`rewrite` may change the JSON of an answer. `requests` has each call's line and headers."""

    def __init__(self, port, handler=None):
        super().__init__(port)
        self.RequestHandlerClass = handler or _Relaying
        self.requests, self.streams, self.rewrite = [], set(), lambda line, body: body

    def cut_streams(self):
        for each in [*self.streams]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def afresh(self):
        self.requests.clear()
        self.rewrite = lambda line, body: body
        with super().afresh():
            yield self


class _Relaying(Handler):
    def serve(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return super().serve()
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return self.answer(body)

    do_GET = do_POST = do_DELETE = serve

    @contextmanager
    def upstream(self, method, path, body=None):
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _FRAMING}
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.port)) as connection:
            connection.request(method, path, body, headers)
            yield connection.getresponse()

    def fetch(self, method, path, body=None):
        with self.upstream(method, path, body) as response:
            more = {name: value for name, value in response.getheaders() if name.lower() == "x-next-token"}
            return response.status, json.loads(response.read() or "null"), more

    def provide(self, body):
        return self.fetch(self.command, self.path, body)

    def stream(self, body, *, spoiled):
        with self.upstream("POST", self.path.removeprefix(WORK), body) as response:
            if spoiled:
                return response.read1()
            self.send_response(response.status)
            self.send_header("Content-Type", response.headers["Content-Type"])
            self.send_header("Connection", "close")
            self.end_headers()
            self.server.streams.add(self.connection)
            try:
                with suppress(http.client.IncompleteRead):
                    while piece := response.read1():
                        self.wfile.write(piece)
            finally:
                self.server.streams.discard(self.connection)
        return None

    def answer(self, body):
        server, line = self.server, f"{self.command} {self.path} {body[:8000].decode(errors='replace')}"
        server.requests.append((line, self.headers))
        fault = server.fault_for(line)
        if self.path.endswith("/Start") and (not fault or fault.delivered):
            self.stream(body, spoiled=bool(fault))
        elif not fault or fault.delivered:
            status, said, headers = self.provide(body)
            if not fault:
                said = server.rewrite(line, said)
                self.send(status, b"" if said is None else json.dumps(said).encode(), headers)
        if not fault:
            return
        fault.then()
        if fault.answer:  # a gateway's page, which repeats what it was sent
            page = f"<p>not now, {self.headers['X-API-KEY']} {self.headers['X-Access-Token']}"
            self.send(fault.answer, page.encode(), {"Retry-After": 0, "Content-Type": "text/html"})
        else:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)


_FRAMING = "transfer-encoding", "content-length"


class Bohrium(Front):
    """`charge` is what the next sandbox's row will say of its cost. `foreign` counts against the quota too."""

    def __init__(self, port):
        super().__init__(port, _Bohrium)
        self.limit, self.foreign, self.charge, self.history, self.hidden = 50, 0, {}, {}, False


class _Bohrium(_Relaying):
    def provide(self, body):
        server, url = self.server, urlsplit(self.path)
        if "/v2/sandboxes" in url.path:
            return 404, {"code": 404, "message": "no such route"}, {}
        if url.path.startswith(f"{WORK}/") and url.path != f"{WORK}/sandboxes":
            status, said, _ = self.fetch(self.command, self.path.removeprefix(WORK), body)
            if isinstance(said, dict):  # as from before these were added
                said = {name: value for name, value in said.items() if name not in _NEWER}
            return status, said, {}
        status, listed, _ = self.fetch("GET", "/v2/sandboxes?limit=1000")
        if status != 200:
            return 200, {"code": status, "message": "invalid access key"}, {}
        live = {each["sandboxID"]: 2 if each["state"] == "running" else 7 for each in listed}
        used = len(live) + server.foreign
        if url.path == f"{WORK}/sandboxes":
            if used >= server.limit:
                return 400, {"code": 400, "message": f"running sandbox limit reached ({used}/{server.limit})"}, {}
            del self.headers["Idempotency-Key"]
            status, said, _ = self.fetch("POST", "/sandboxes", body.replace(b'"sdbxagent"', b'"base"'))
            if status == 201:
                server.history[said["sandboxID"]] = server.charge
            return status, said, {}
        rows = [{"sandbox_id": name, "status": live.get(name, 5), **more} for name, more in [*server.history.items()]]
        page = int(dict(parse_qsl(url.query)).get("page", 1))
        data = {
            "/quota/me": {"running_sandboxes": {"limit": server.limit, "used": used, "remaining": server.limit - used}},
            "/sandboxes": [
                {"sandbox_id": name, "status": status} for name, status in live.items() if not server.hidden
            ],
            "/sandboxes/page": {"list": rows[::-1][(page - 1) * 2 : page * 2]},
        }[url.path.removeprefix(REST)]
        return 200, {"code": 0, "data": data}, {}


_NEWER = "pausedRetentionSeconds", "expiresAt"


@contextmanager
def provider(new_home, folder):
    """A server of ours with one account: its `secret`, and `account`, a client of it."""
    with new_home(folder) as home:
        home.configure(CONFIG)
        with Served(home) as served:
            served.secret, served.port = served.key("customer").key, urlsplit(served.url).port
            with Client(served.url, served.secret) as served.account:
                yield served


@contextmanager
def customer(new_home, folder, served, front, config):
    """An installation whose calls pass `front`. The variables of E2B's SDK all lead astray."""
    with pytest.MonkeyPatch.context() as patch, front, Front(served.port) as astray:
        for name in ("API_URL", "SANDBOX_URL"):
            patch.setenv(f"E2B_{name}", astray.url)
        for name, value in {"E2B_API_KEY": "e2b_another", "E2B_DOMAIN": "e2b.invalid", "E2B_DEBUG": "true"}.items():
            patch.setenv(name, value)
        patch.setenv("HOSTED_TEST_KEY", served.secret)
        with new_home(folder) as own:
            own.configure(config)
            yield own
    assert (holding(folder, served.secret), astray.seen) == ([], [])


def conformance(scratch, config, served, backend, *arguments):
    return run_suite(scratch, config, served.secret, backend, "--yes", *arguments)
