"""What the API offers for the console's lists and plots."""

import subprocess
import sys

import httpx2
import pytest


@pytest.fixture
def get(server, admin):
    headers = {"Authorization": f"Bearer {admin.api_key}"}
    with httpx2.Client(base_url=f"{server.url}/v1", headers=headers, trust_env=False) as http:
        yield lambda route, **query: http.get(route, params=query).raise_for_status().json()


def test_a_series_adds_up_to_the_usage_and_holds_only_the_tenants_own(server, admin, get):
    server.client("other").create().exec("true")
    with admin.create(backend="metered", confirm=True) as box:
        for command in ("true", "true", "sleep 1.1"):
            box.exec(command)
    series, [used] = get("/usage/series", step=1, steps=200), admin.usage().items
    steps, total = series["items"], series["total"]
    seconds = [step["usage_seconds"]["metered"] for step in steps if step["usage_seconds"]]
    assert (len(steps), len(seconds) > 1, max(seconds) <= 1, series["truncated"]) == (200, True, True, False)
    assert sum(seconds) == pytest.approx(used.usage_seconds, abs=0.05)
    assert float(total["cost"]["USD"]) == pytest.approx(float(used.cost.amount), abs=1e-6)
    assert (total["starts"]["count"], sum(step["commands"]["count"] for step in steps)) == (1, 3)
    assert total["commands"]["p50"] < total["commands"]["p95"] >= 1.1
    assert steps[0]["commands"] == {"count": 0, "p50": None, "p95": None}


def test_a_search_takes_part_of_a_name_or_an_id_and_no_wildcard(admin, get):
    boxes = [admin.create(name=name) for name in ("Build_one", "buildXone")]
    for text, wanted in {"BUILD": boxes[::-1], "d_o": boxes[:1], "%": [], boxes[1].id[4:]: boxes[1:]}.items():
        assert [each["sandbox_id"] for each in get("/sandboxes", search=text)["items"]] == [box.id for box in wanted]


def test_events_and_processes_can_be_paged_from_the_newest(admin, get):
    box = admin.create()
    for number in range(3):
        box.exec(f"echo {number}")
    for route, query in {f"/sandboxes/{box.id}/processes": {}, "/events": {"commands": True}}.items():
        pages = [get(route, newest_first=True, limit=2, **query)]
        while page := pages[-1]["next_page"]:
            pages.append(get(route, newest_first=True, limit=2, page=page, **query))
        assert [item for page in pages for item in page["items"]] == get(route, **query)["items"][::-1]
    assert [each["type"] for each in get("/events", commands=True, type="command_ended")["items"]] == [
        "command_ended"
    ] * 3


@pytest.mark.long
def test_a_server_starts_without_loading_the_console():
    script = "import sys, sandyard.server.daemon.main; print(*(name for name in sys.modules if 'api.console.' in name))"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert loaded.split() == ["sandyard.server.api.console.addressing"]
