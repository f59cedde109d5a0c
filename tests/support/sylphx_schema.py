"""The fields and values of Sylphx's messages, as far as the stand-in serves them.

They were read from the generated types in SylphxAI/sylphx-clients: typescript/src/sandboxes.ts at 181c302b, common.ts
at 04f3366b, and rust/src/sandboxes.rs at 7dfe1947. The rule for labels is from cli/src/build_run/labels.rs at 14283f76.
A dictionary is a message, a list a repeated field, a set an enum, and a text a pattern.
"""

import re

TEXT = r"(?s).*"
INT64 = r"[0-9]+"  # it travels as text
DURATION = r"[0-9]+(\.[0-9]{1,9})?s"
TIME = r"[0-9-]{10}T[0-9:]{8}(\.[0-9]+)?Z"
LABEL = r"[a-z0-9_-]{1,63}"
LEASE_ID = r"[a-z][a-z0-9-]{0,61}[a-z0-9]"  # by AIP-122, which the contract says that it follows

_NETWORK = {"egress": {"allow", "deny", "allowlist"}, "allowed_domains": [TEXT], "allowed_cidrs": [TEXT]}
_SPEC = {"shape": TEXT, "image": TEXT, "region": TEXT, "ttl": DURATION, "network": _NETWORK}
_META = {"labels": (LABEL, f"({LABEL})?")}
_ENDS = "released expired idle cpu_budget cost_budget abuse quota org_deleted machine_lost boot_failed preempted"
_REFUSALS = "no_capacity no_matching_cell shape_not_offered shape_not_entitled image_not_found abuse_hold"
_STATUS = {
    "state": {"requested", "granted", "ready", "paused", "ending", "ended", "refused"},
    "lease_generation": INT64,
    "endpoints": {"guest_uri": TEXT, "e2b_sandbox_id": TEXT},
    "refusal": {*_REFUSALS.split()},
    "end_reason": {*_ENDS.split()},
    "grant_time": TIME,
    "expire_time": TIME,
    "usage": {"wall_seconds": INT64, "cost_micros": INT64},
    "network": _NETWORK,
}
LEASE = {"name": r"orgs/[^/]+/projects/[^/]+/envs/[^/]+/leases/[^/]+", "meta": _META, "spec": _SPEC, "status": _STATUS}
SHAPE = {
    "name": r"sandbox_shapes/[^/]+",
    "os": {"linux", "macos"},
    "vcpu_count": int,
    "memory_mib": int,
    "capability": TEXT,
    "min_lease_duration": DURATION,
    "max_lease_duration": DURATION,
    "offered": bool,
    "price_micros_per_second": INT64,
}
# The contract gives no code's status. Those of NO_CAPACITY and SHAPE_NOT_OFFERED are from its clients' tests.
STATUSES = {
    "UNKNOWN_FIELD": 400,
    "INVALID_FIELD": 400,
    "INVALID_STATE": 400,
    "SHAPE_NOT_OFFERED": 400,
    "IDEMPOTENCY_KEY_REUSED": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "RESOURCE_NOT_FOUND": 404,
    "RESOURCE_ALREADY_EXISTS": 409,
    "IDEMPOTENCY_IN_PROGRESS": 409,
    "SPEND_LIMIT_REACHED": 429,
    "NO_CAPACITY": 503,
}
PROBLEM = {"status": int, "code": {*STATUSES}, "detail": TEXT, "retryable": bool, "effect": {"none", "unknown"}}

_LEASES = r"(?P<parent>orgs/[^/]+/projects/[^/]+/envs/[^/]+)/leases"
_LEASE = rf"{_LEASES}/(?P<id>[^/:]+)"
# For each method: its request line, its permission, its query, its body and its answer.
METHODS = {
    "shape": (r"GET /v1/sandbox_shapes/(?P<id>[^/]+)", "read", {}, {}, SHAPE),
    "get": (f"GET /v1/{_LEASE}", "read", {}, {}, LEASE),
    "list": (
        f"GET /v1/{_LEASES}",
        "read",
        {"page_size": INT64, "page_token": TEXT, "filter": TEXT},
        {},
        {"leases": [LEASE], "next_page_token": TEXT},
    ),
    "create": (
        f"POST /v1/{_LEASES}",
        "write",
        {"lease_id": LEASE_ID, "skip_wait_ready": {"true"}},
        {"meta": _META, "spec": _SPEC},
        LEASE,
    ),
    "renew": (f"POST /v1/{_LEASE}:renew", "write", {}, {"ttl": DURATION}, LEASE),
    "release": (f"POST /v1/{_LEASE}:release", "write", {}, {}, LEASE),
    "mint_token": (
        f"POST /v1/{_LEASE}:mintToken",
        "exec",
        {},
        {"scopes": [{"guest", "ports", "cdp", "computer"}], "ttl": DURATION},
        {"token": TEXT, "generation": INT64, "expire_time": TIME},
    ),
}


def mismatches(value, kind, where="it"):
    """Yields each way in which a value is not of its kind. A pair is a map, with the kinds of its keys and values."""
    if isinstance(kind, dict) and isinstance(value, dict):
        for name, each in value.items():
            yield from mismatches(each, kind[name], name) if name in kind else [f"{where} has no field {name}"]
    elif isinstance(kind, tuple) and isinstance(value, dict):
        for name, each in value.items():
            yield from (*mismatches(name, kind[0], where), *mismatches(each, kind[1], name))
    elif isinstance(kind, list) and isinstance(value, list):
        for each in value:
            yield from mismatches(each, kind[0], where)
    elif isinstance(kind, str | set) and isinstance(value, str):
        if not (value in kind if isinstance(kind, set) else re.fullmatch(kind, value)):
            yield f"{where} cannot be {value!r}"
    elif type(value) is not kind:
        yield f"{where} cannot be {value!r}"
