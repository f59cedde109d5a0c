"""A stand-in for Sylphx in front of our own E2B API, whose sandboxes are its leases' machines.

Where the contract leaves a choice, it takes the harder one: a lease starts and ends in steps, a renewal can shorten,
a token keeps the end that it was minted with, and a lease's record and name outlive it.
"""

import http.client
import json
import math
import re
import secrets
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from urllib.parse import parse_qsl, urlsplit

from support import sylphx_schema as schema
from support.e2b import Front, Relaying

ENVIRONMENT = "orgs/org_a/projects/prj_a/envs/env_a"
CREATE, RELEASE, MINT = r"^POST \S*/leases\?", r"^POST \S*:release", r"^POST \S*/sbx-\S*:mintToken"
_SHAPE = {"os": "linux", "vcpu_count": 2, "memory_mib": 2048, "min_lease_duration": "60s", "offered": True}
_SHAPE |= {"max_lease_duration": "86400s", "price_micros_per_second": "25"}
_FILTER = r'labels\.(\w+) = "([^"]*)"( AND status\.state != "ended")?'


class ProblemError(Exception):
    def body(self):
        code, detail = self.args
        retryable = code in ("NO_CAPACITY", "IDEMPOTENCY_IN_PROGRESS")
        return {"status": schema.STATUSES[code], "code": code, "detail": detail, "retryable": retryable}


def _moment(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _without_zeros(message):
    kept = {name: _without_zeros(each) if isinstance(each, dict) else each for name, each in message.items()}
    return {name: each for name, each in kept.items() if each and each != "0"}


@dataclass
class Lease:
    name: str
    labels: dict
    spec: dict
    granted: float
    expires: float
    state: str = "granted"
    reason: str = ""
    ended: float = math.inf
    machine: str = ""
    machine_token: str = ""


class Sylphx(Front):
    """`breaches` has each request and answer that is outside the contract. `reset` has what a test may change."""

    def __init__(self, served):
        super().__init__(served.port, _Sylphx)
        self.secret, self.leases, self.tokens, self.replays, self.breaches = served.secret, {}, {}, {}, []
        self.changing, self.guest_url = threading.RLock(), self.url
        self.reset()

    def reset(self):
        self.shapes = {"linux-s": _SHAPE | {"capability": "container"}, "linux-m": _SHAPE | {"capability": "kata"}}
        self.permissions = {"read", "write", "exec"}
        self.errors = []  # the codes that the next creates get
        self.refusals = []  # the reasons with which the next leases are recorded as refused
        self.lists, self.joins_filters, self.finishes_ending = True, True, True

    @contextmanager
    def afresh(self):
        with super().afresh():
            yield self
        self.reset()
        assert self.breaches == []

    def live(self):
        return [lease for lease in [*self.leases.values()] if lease.state not in ("ended", "refused")]

    def _machines(self, method, path, body=None):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            headers = {"X-API-KEY": self.secret, "Content-Type": "application/json"}
            connection.request(method, path, body and json.dumps(body), headers)
            answer = connection.getresponse()
            assert answer.status < 300 or (method, answer.status) == ("DELETE", 404), answer.read()
            return json.loads(answer.read() or "null")

    def end(self, lease, reason):
        self._machines("DELETE", f"/sandboxes/{lease.machine}")
        lease.state, lease.reason, lease.ended = "ended", reason, min(time.time(), lease.expires)

    def _view(self, lease):
        seconds = math.ceil(min(time.time(), lease.ended) - lease.granted)
        cost = seconds * int(self.shapes[lease.spec["shape"]]["price_micros_per_second"])
        endpoints = {"guest_uri": f"{self.guest_url}/guest", "e2b_sandbox_id": lease.machine}
        status = {
            "state": lease.state,
            "refusal" if lease.state == "refused" else "end_reason": lease.reason,
            "endpoints": lease.state == "ready" and endpoints,
            "grant_time": _moment(lease.granted),
            "expire_time": _moment(lease.expires),
            "usage": {"wall_seconds": str(seconds), "cost_micros": str(cost)},
            "network": {"egress": "allow"} | lease.spec.get("network", {}),
        }
        return _without_zeros(
            {"name": lease.name, "meta": {"labels": lease.labels}, "spec": lease.spec, "status": status}
        )

    def _lease(self, lease_id, *states):
        if not (lease := self.leases.get(lease_id)):
            raise ProblemError("RESOURCE_NOT_FOUND", "there is no such lease")
        if lease.state in ("granted", "ready", "paused") and lease.expires <= time.time():
            self.end(lease, "expired")
        if states and lease.state not in states:
            raise ProblemError("INVALID_STATE", f"the lease is {lease.state}")
        return lease

    def _ttl(self, asked, most):
        if not 60 <= (seconds := float(asked.get("ttl", "300s")[:-1])) <= most:
            self.breaches.append(f"a ttl of {seconds}")
            raise ProblemError("INVALID_FIELD", "the ttl is out of bounds")
        return seconds

    def _longest(self, spec):
        return float(self.shapes[spec["shape"]]["max_lease_duration"][:-1])

    def shape(self, name, query, body):
        if name not in self.shapes:
            raise ProblemError("RESOURCE_NOT_FOUND", "there is no such shape")
        return _without_zeros({"name": f"sandbox_shapes/{name}", **self.shapes[name]})

    def get(self, lease_id, query, body):
        view = self._view(lease := self._lease(lease_id))
        if lease.state == "granted":
            lease.state = "ready"
        elif lease.state == "ending" and self.finishes_ending:
            self.end(lease, lease.reason)
        return view

    def list(self, _, query, body):
        found = [*map(self._lease, self.leases)] if self.lists else []
        if "filter" in query:
            if not (terms := re.fullmatch(_FILTER, query["filter"])) or (terms[3] and not self.joins_filters):
                raise ProblemError("INVALID_FIELD", "the filter is not understood")
            found = [each for each in found if each.labels.get(terms[1]) == terms[2]]
            found = [each for each in found if not (terms[3] and each.state == "ended")]
        start = int(query.get("page_token", 0))
        end = start + min(int(query.get("page_size", 50)), 2)  # a page may be shorter than was asked for
        more = str(end) if end < len(found) else ""
        return _without_zeros({"leases": [*map(self._view, found[start:end])], "next_page_token": more})

    def create(self, _, query, body):
        lease_id = query.get("lease_id") or f"lease-{secrets.token_hex(6)}"
        spec, now = {"shape": "linux-s", "image": "template:base"} | body.get("spec", {}), time.time()
        if lease_id in self.leases:
            raise ProblemError("RESOURCE_ALREADY_EXISTS", "that name is taken")
        if self.errors:
            raise ProblemError(self.errors.pop(0), "no machine can be granted")
        if not self.shapes.get(spec["shape"], {}).get("offered"):
            raise ProblemError("SHAPE_NOT_OFFERED", "that shape is not sold")
        ttl = self._ttl(spec, self._longest(spec))
        lease = Lease(f"{ENVIRONMENT}/leases/{lease_id}", body.get("meta", {}).get("labels", {}), spec, now, now + ttl)
        if self.refusals or spec["image"] not in ("template:base", "template:build"):
            lease.state, lease.reason, lease.ended = "refused", (self.refusals or ["image_not_found"]).pop(0), now
        else:
            is_open = spec.get("network", {}).get("egress", "allow") == "allow"
            made = self._machines("POST", "/sandboxes", {"timeout": int(ttl), "allow_internet_access": is_open})
            lease.machine, lease.machine_token = made["sandboxID"], made["envdAccessToken"]
            lease.state = "granted" if "skip_wait_ready" in query else "ready"
        self.leases[lease_id] = lease
        return self._view(lease)

    def renew(self, lease_id, query, body):
        lease = self._lease(lease_id, "ready")
        lease.expires = min(time.time() + self._ttl(body, math.inf), lease.granted + self._longest(lease.spec))
        self._machines("POST", f"/sandboxes/{lease.machine}/timeout", {"timeout": int(lease.expires - time.time()) + 1})
        return self._view(lease)

    def release(self, lease_id, query, body):
        lease = self._lease(lease_id, "granted", "ready", "paused")
        lease.state, lease.reason = "ending", "released"
        return self._view(lease)

    def mint_token(self, lease_id, query, body):
        lease, token = self._lease(lease_id, "ready"), f"lease-token-{secrets.token_hex(8)}"
        until = min(time.time() + self._ttl(body, 3600), lease.expires)
        if "guest" in body["scopes"]:
            self.tokens[token] = lease, until
        return {"token": token, "generation": "1", "expire_time": _moment(until)}

    def _check(self, value, kind, code):
        if found := [*schema.mismatches(value, kind)]:
            self.breaches += found
            raise ProblemError(code, found[0])

    def call(self, command, target, headers, data):
        url = urlsplit(target)
        lines = {name: re.fullmatch(method[0], f"{command} {url.path}") for name, method in schema.METHODS.items()}
        if not (name := next(filter(lines.get, lines), None)):
            self.breaches.append(f"{command} {target}")
            raise ProblemError("RESOURCE_NOT_FOUND", "there is no such method")
        _, permission, query_kind, body_kind, answer_kind = schema.METHODS[name]
        parts = lines[name].groupdict()
        if headers["Authorization"] != f"Bearer {self.secret}":
            raise ProblemError("UNAUTHENTICATED", f"{headers['Authorization']} is no key")
        if permission not in self.permissions or parts.get("parent", ENVIRONMENT) != ENVIRONMENT:
            raise ProblemError("PERMISSION_DENIED", f"the key lacks sandboxes:{permission} there")
        self._check(query := dict(parse_qsl(url.query, keep_blank_values=True)), query_kind, "INVALID_FIELD")
        self._check(body := json.loads(data or "{}"), body_kind, "UNKNOWN_FIELD")
        if key := command == "POST" and headers.get("Idempotency-Key", "none"):
            self._check(key, r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}", "INVALID_FIELD")
        with self.changing:
            if key in self.replays:
                self._check(f"{target} {data}", re.escape(self.replays[key][0]), "IDEMPOTENCY_KEY_REUSED")
                return self.replays[key][1]
            answer = getattr(self, name)(parts.get("id"), query, body)
            if key:
                self.replays[key] = f"{target} {data}", answer
        self.breaches += schema.mismatches(answer, answer_kind)
        return answer


class _Sylphx(Relaying):
    def provide(self, body):
        if not self.path.startswith("/v1/"):
            return super().provide(body)
        try:
            return 200, self.server.call(self.command, self.path, self.headers, body), {}
        except ProblemError as error:
            self.server.breaches += schema.mismatches(said := error.body(), schema.PROBLEM)
            return said["status"], said, {"Content-Type": "application/problem+json"}

    def answer(self, body):
        if not self.path.startswith("/guest/"):
            return super().answer(body)
        self.path = self.path.removeprefix("/guest")
        if not self.path.startswith(("/files?", "/process.Process/")) or self.server.secret in str(self.headers):
            self.server.breaches.append(f"{self.path} at a lease's own address")
        lease, until = self.server.tokens.get(self.headers["X-Access-Token"], (None, 0))
        if until <= time.time() or self.headers["E2b-Sandbox-Id"] != lease.machine:
            return self.send(401, json.dumps(ProblemError("UNAUTHENTICATED", "the token is void").body()).encode())
        if lease.state != "ready":
            return self.send(409, b"the sandbox is not running", {"Content-Type": "text/plain"})
        self.headers.replace_header("X-Access-Token", lease.machine_token)
        return super().answer(body)
