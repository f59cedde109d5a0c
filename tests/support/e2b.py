"""Providers for the drivers `e2b` and `bohrium`: our own E2B API, behind a spoiler that can relay its streams.

`E2b` adds what E2B does differently, by its SDK. `SelfHosted` is written from e2b-dev/infra as of 21 August 2026.
"""

import http.client
import json
import re
import socket
import uuid
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from urllib.parse import unquote, urlsplit

import pytest
from e2b.api.client import models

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
CREATE, DELETE = r"^POST \S*/sandboxes \{", r"^DELETE \S*/sandboxes/"
WRITE, JOIN, UPLOAD, START = r"/SendInput ", r"/Start .*--join \|\|", r"^POST \S*/files", r"(?s)/Start .*uname"
PAUSE, CONNECT, SNAPSHOT = r"^POST \S*/pause \{", r"^POST \S*/connect", r"^POST \S*/snapshots"
RESTORED = "sleep 98765"
REST = "/openapi/launching/v2/bohr_sandbox"
WORK = f"{REST}_work"


class Front(Spoiler):
    """`rewrite` may change the JSON of an answer. `requests` has each call's line and headers."""

    def __init__(self, port, handler=None):
        super().__init__(port)
        self.RequestHandlerClass = handler or Relaying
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


class Relaying(Handler):
    def serve(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return super().serve()
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return self.answer(body)

    do_GET = do_POST = do_PUT = do_DELETE = serve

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


def without_newer_fields(said):
    if isinstance(said, list):
        return [*map(without_newer_fields, said)]
    return said and {name: value for name, value in said.items() if name not in ("pausedRetentionSeconds", "expiresAt")}


_ASKED = {
    r"POST /sandboxes": models.NewSandbox,
    r"POST /v2/sandboxes": models.NewSandboxV2,
    r"POST /sandboxes/[^/]+/connect": models.ConnectSandbox,
    r"POST /v2/sandboxes/[^/]+/connect": models.ConnectSandboxV2,
    r"POST /sandboxes/[^/]+/pause": models.SandboxPauseRequest,
    r"POST /sandboxes/[^/]+/snapshots": models.SandboxSnapshotRequest,
    r"POST /sandboxes/[^/]+/timeout": models.SandboxTimeoutRequest,
    r"PUT /sandboxes/[^/]+/paused-retention": models.SandboxPausedRetentionRequest,
}
_LONG_AGO = "2026-01-01T00:00:00Z"
_TEMPLATE = {"public": False, "createdAt": _LONG_AGO, "updatedAt": _LONG_AGO, "createdBy": None, "lastSpawnedAt": None}
_TEMPLATE |= {"spawnCount": 0, "buildCount": 1, "buildStatus": "ready"}


def _checked(model, message):
    """The SDK's model demands its required fields, and sets aside those that it does not know."""
    assert model.from_dict(message).additional_properties == {}
    return message


def _refusal(status, message):
    return status, _checked(models.Error, {"code": status, "message": message}), {}


class E2b(Front):
    """Its `templates` have sizes, and each is our `base`. A snapshot is a template in the team's namespace, and taking
    one cuts every stream. A paused sandbox's end is when it was paused, and a resumed one's start is its resume."""

    def __init__(self, port, handler=None):
        super().__init__(port, handler or _E2b)
        self.templates = {
            "base": {"cpuCount": 1, "memoryMB": 256, "maxCpuCount": 2, "maxMemoryMB": 512},
            "large": {"cpuCount": 2, "memoryMB": 1024},
        }
        self.paused_at, self.resumed_at = {}, {}


class _E2b(Relaying):
    def provide(self, body):
        call = f"{self.command} {urlsplit(self.path).path}"
        asked = json.loads(body) if body.startswith(b"{") else None
        for pattern, model in _ASKED.items():
            if re.fullmatch(pattern, call):
                if asked is None:
                    return _refusal(400, "validation error: value must be an object")
                _checked(model, asked)
        if not ((asked or {}).get("pausedRetentionSeconds") or 3600) >= 3600:
            return _refusal(400, "pausedRetentionSeconds must be at least 1 hour")
        if call.startswith("GET /v2/templates/"):
            return self.template(unquote(call.rpartition("/")[2]))
        if call.startswith("DELETE /templates/"):
            return self.fetch("DELETE", "/templates/" + unquote(call.rpartition("/")[2]).removeprefix("team/"))
        if call.endswith("/sandboxes") and asked:
            return self.create(asked)
        if call.endswith("/snapshots") and asked:
            return self.snapshot(body)
        status, said, headers = self.fetch(self.command, self.path, body)
        if status == 201 and call.endswith("/connect"):
            self.server.resumed_at[said["sandboxID"]] = datetime.now(UTC).isoformat()
        if status == 200 and re.fullmatch(r"GET (/v2)?/sandboxes\S*", call):
            said = [*map(self.shown, said)] if isinstance(said, list) else self.shown(said)
        return status, said, headers

    def shown(self, sandbox):
        name, paused_at = sandbox["sandboxID"], self.server.paused_at
        if sandbox["state"] == "paused":
            now = datetime.now(UTC).isoformat()
            sandbox |= {"endAt": paused_at.setdefault(name, min(now, sandbox["endAt"]))}
        else:
            paused_at.pop(name, None)
        sandbox["startedAt"] = self.server.resumed_at.get(name, sandbox["startedAt"])
        models.SandboxDetail.from_dict(sandbox)
        return sandbox

    def template(self, name):
        if not (size := self.server.templates.get(name)):
            return _refusal(404, f"template '{name}' not found")
        build = {
            "buildID": str(uuid.uuid4()),
            "status": "ready",
            "createdAt": _LONG_AGO,
            "updatedAt": _LONG_AGO,
            **size,
        }
        said = {"templateID": name, "names": [name], "isDefault": False, **_TEMPLATE}
        return 200, _checked(models.TemplateV2, said | {"defaultBuild": _checked(models.TemplateBuild, build)}), {}

    def create(self, asked):
        if not (size := self.server.templates.get(name := asked["templateID"])):
            return _refusal(404, f"template '{name}' not found")
        if asked.get("autoPauseMemory") is False and not asked.get("autoPause"):
            return _refusal(400, "autoPauseMemory=false needs autoPause")
        cpus, memory = (asked.get(field, size[field]) for field in ("cpuCount", "memoryMB"))
        has_cpus = 1 <= cpus <= size["maxCpuCount"] if "maxCpuCount" in size else cpus == size["cpuCount"]
        if not (has_cpus and memory in range(size["memoryMB"], size.get("maxMemoryMB", size["memoryMB"]) + 1, 128)):
            return _refusal(400, "the template does not have that size")
        ours = name.removeprefix("team/") if name.startswith("team/") else "base"
        asked |= {"templateID": ours, "cpuCount": cpus, "memoryMB": memory}
        return self.fetch("POST", self.path, json.dumps(asked))

    def snapshot(self, body):
        status, said, _ = self.fetch("POST", self.path, body)
        if status != 201:
            return status, said, {}
        self.server.cut_streams()
        name = f"team/{said['names'][0]}"
        source = self.fetch("GET", self.path.removesuffix("/snapshots"))[1]
        self.server.templates[f"{name}:default"] = {field: source[field] for field in ("cpuCount", "memoryMB")}
        return status, _checked(models.SnapshotInfo, {"snapshotID": f"{name}:default", "names": [name]}), {}


class SelfHosted(E2b):
    """Of `/v2` it has only the list. It ignores `Idempotency-Key` and a size, has no retention, and does not say
    how it has paused. `hidden` empties its list."""

    def __init__(self, port):
        super().__init__(port, _SelfHosted)
        self.hidden = False


class _SelfHosted(_E2b):
    def provide(self, body):
        path = urlsplit(self.path).path
        if (path.startswith("/v2/") and (self.command, path) != ("GET", "/v2/sandboxes")) or "retention" in path:
            return _refusal(404, "validation error: method not allowed")
        if path == "/templates":  # which has only the team's own
            own = {"templateID": "t1", "buildID": "b1", "aliases": ["large"], "names": ["team/large"], **_TEMPLATE}
            own |= {"diskSizeMB": 1024, "envdVersion": "0.6.4", **self.server.templates["large"]}
            return 200, [_checked(models.Template, own)], {}
        del self.headers["Idempotency-Key"]
        status, said, headers = super().provide(body)
        return status, [] if self.server.hidden and path == "/v2/sandboxes" else without_newer_fields(said), headers

    def shown(self, sandbox):
        return {name: value for name, value in super().shown(sandbox).items() if name != "pauseMode"}

    def create(self, asked):
        if asked.get("network", {}).get("allowPublicTraffic") is False and not asked.get("secure"):
            return _refusal(400, "a sandbox with private ports must be secure")
        return super().create({name: value for name, value in asked.items() if name not in ("cpuCount", "memoryMB")})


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


def restore_memory(there):
    """Bring back what a sandbox's memory would hold: its guest with the old key, and a process apart from that."""
    guest = "SANDYARD_GUEST_KEY=$(cat key) ./guest"
    there.exec(
        f"cd /var/lib/sandyard-guest; {guest} --logs $PWD </dev/null >/dev/null 2>&1 & {RESTORED} >/dev/null 2>&1 & "
        f"until {guest} --join </dev/null; do sleep 0.02; done",
        user="root",
        timeout=30,
        check=True,
    )


def conformance(scratch, config, served, backend, *arguments):
    return run_suite(scratch, config, served.secret, backend, "--yes", *arguments)
