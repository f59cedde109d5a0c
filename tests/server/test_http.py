import base64
import hashlib
import json

import pytest

from sandyard.model.tree import Entry, TreeEncoder


def test_plain_http_does_a_whole_job(http):
    made = http.post("/v1/sandboxes", json={"name": "reviewable-task", "timeout_seconds": 120})
    assert (made.status_code, made.json()["state"]) == (201, "ready")
    route = "/v1/sandboxes/reviewable-task"
    written = http.put(f"{route}/files/content", params={"path": "in"}, content=b"abc").json()
    assert written["sha256"] == hashlib.sha256(b"abc").hexdigest()
    lines = list(
        map(json.loads, http.post(f"{route}/exec", json={"command": "tr a-z A-Z < in | tee out"}).iter_lines())
    )
    assert [line["type"] for line in lines] == ["process", "output", "end"]
    assert (
        base64.b64decode(lines[1]["data"])
        == http.get(f"{route}/files/content", params={"path": "out"}).content
        == b"ABC"
    )
    assert http.get(f"{route}/processes/{lines[2]['process']['process_id']}").json()["exit_code"] == 0
    assert http.delete(route).json()["cleanup"] == "confirmed"


def test_every_change_in_the_openapi_document_takes_a_request_id(http):
    paths = http.get("/openapi.json").json()["paths"]
    changes = {path: route for path, methods in paths.items() for method, route in methods.items() if method != "get"}
    keyless = [path for path, route in changes.items() if "Idempotency-Key" not in json.dumps(route)]
    dry_runs = [f"/v1/{path}dry-run" for path in ("", "stacks/", "sandboxes/{sandbox}/commit/", "images/build/")]
    connections = [f"/v1/sandboxes/{{sandbox}}/{path}" for path in ("network/probe", "tunnels", "tunnels/{tunnel}")]
    assert (len(changes) > 10, keyless) == (
        True,
        [*dry_runs, *connections, "/v1/console/tickets", "/v1/server/stop"],
    )


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "should be"),
        (b'{"memroy": "1G"}', "did you mean 'memory'"),
        (b'{"ttl": -1}', "not a duration"),
        (b'{"cpus": NaN}', "cpus"),
        (b'{"name": "\\udcff"}', "cannot be a name"),
        (b'{"labels": {"\\udcff": "x"}}', "printable"),
        (b'{"\\udcff": 1}', "unknown key"),
        (b'{"isolation": "\\udcff"}', "isolation"),
        (b"[" * 100_000, "body"),
        (b" " * (9 << 20), "limit of 8 MiB"),
    ],
    ids=lambda value: str(value[:24]),
)
def test_a_bad_body_gets_an_error_object(http, body, words):
    answer = http.post("/v1/sandboxes", content=body, headers={"Content-Type": "application/json"})
    error = answer.json()["error"]
    assert (answer.status_code, error["code"], error["effect"]) == (
        400,
        "INVALID_ARGUMENT",
        "none",
    )
    assert words in error["message"]


def test_lists_come_in_pages(http, box):
    ran = [box.exec("true").id for _ in range(5)]
    seen, page = [], {}
    while page is not None:
        answer = http.get(f"/v1/sandboxes/{box.id}/processes", params={"limit": 2, **page}).json()
        seen += [item["process_id"] for item in answer["items"]]
        page = answer["next_page"] and {"page": answer["next_page"]}
    assert seen == ran


@pytest.mark.parametrize("spoil", [lambda data: data[:-1], lambda data: data.replace(b"new", b"bad"), lambda _: b""])
def test_an_upload_that_is_cut_or_altered_replaces_nothing(http, box, spoil):
    box.files.write("f", "old")
    encoder = TreeEncoder()
    stream = encoder.entry(Entry("file")) + encoder.contents(b"new") + encoder.end_file()[0] + encoder.end()
    answer = http.put(f"/v1/sandboxes/{box.id}/files/tree", params={"path": "f"}, content=spoil(stream))
    assert answer.json()["error"]["subtype"] == "corrupt_transfer"
    assert ([entry.name for entry in box.files.list()], box.files.read("f")) == (["f"], b"old")
