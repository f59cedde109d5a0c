"""Quotas, usage and cost."""

import csv
import io
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard import Client, SandyardError
from sandyard.server.control.admission import quota
from sandyard.server.control.admission.policy import Policy
from sandyard.server.control.admission.tenants import Tenants, TenantSettings
from sandyard.server.store.ledger import DAY, Interval, Tally, TimeSpan
from sandyard.testing.target import eventually
from support.harness import refusal
from support.images import layer


def per_second(amount="1", unit="USD"):
    return {"per_hour": str(Decimal(amount) * 3600), "unit": unit}


def lines(client):
    return {line.unit or line.name: line for line in client.quota().items}


def test_100_creates_at_once_against_a_quota_of_10_give_exactly_10(served):
    served.own.configure("[tenants.acme]\nmax_sandboxes = 10")
    client = served.client()

    def attempt(_):
        try:
            return client.create()
        except SandyardError as error:
            return error

    with ThreadPoolExecutor(100) as pool:
        results = [*pool.map(attempt, range(100))]
    boxes, errors = ([each for each in results if isinstance(each, SandyardError) == bad] for bad in (False, True))
    assert (len(boxes), len(client.list(include_ended=True)), len([*served.own.home.glob("local/sandboxes/*")])) == (
        10,
    ) * 3
    facts = {
        (e.code, e.retryable, e.effect, e.details["limit"], e.details["used"], e.details["remaining"]) for e in errors
    }
    assert facts == {("QUOTA_EXCEEDED", True, "none", 10, 10, 0)}
    assert served.client("other").create().latest.usable

    boxes[0].pause()
    assert refusal(client.create).subtype == "sandboxes"
    boxes[0].stop()
    client.create()
    assert (refusal(boxes[0].resume).subtype, boxes[0].info().state) == ("sandboxes", "stopped")


def test_a_sandbox_holds_its_quota_from_the_queue_until_its_cleanup_is_confirmed(own):
    [backend] = own.fleet(own.faulty("b", max_sandboxes=1), more="[tenants.default]\nmax_sandboxes = 2")
    box, waiting = own.client.create(), own.client.create(wait=False, queue_timeout=60)
    assert refusal(own.client.create, queue_timeout=60).subtype == "sandboxes"
    waiting.cancel()
    backend.next("delete", *["down"] * 5)
    assert (box.delete().cleanup, lines(own.client)["sandboxes"].used) == ("unknown", 1)
    backend.recover()
    assert (box.delete().cleanup, lines(own.client)["sandboxes"].used) == ("confirmed", 0)


def test_sizes_count_as_granted_and_an_unlimited_one_is_not_counted_as_nothing(own, needs_limits):
    own.configure('[tenants.default]\nmax_cpus = 0.3\nmax_memory = "3G"\n[tenants.other]\nmax_disk = "1G"')
    error = refusal(own.client.create)
    assert (error.subtype, error.retryable, "no retry can help" in error.message) == ("cpus", False, True)
    own.client.create(cpus=0.1)
    error = refusal(own.client.create, cpus=0.1)
    assert "limit is 3 GiB, with 2 GiB used and 1 GiB left, and this needs 2 GiB; a retry can help" in error.message
    own.client.create(cpus=0.2, memory="1G")
    assert [lines(own.client)[name].remaining for name in ("cpus", "memory")] == [0, 0]
    with Client(home=own.home, tenant="other") as other:
        assert refusal(other.create).details["rule"] == "tenants.other.max_disk"


def test_a_stopped_sandbox_keeps_its_disk(own):
    own.fleet(own.faulty("b", claims={"max_limits": {"disk": 1 << 40}}), more='[tenants.default]\nmax_disk = "3G"')
    box = own.client.create(disk="2G")
    box.stop()
    assert refusal(own.client.create, disk="2G").subtype == "disk"
    assert box.resume().usable


def test_imported_images_count_as_templates(own):
    own.configure("[tenants.default]\nmax_templates = 1")
    for _ in range(2):
        own.client.images.import_(io.BytesIO(layer("a")), "one")
    assert refusal(own.client.images.import_, io.BytesIO(layer("a")), "two").subtype == "templates"
    assert ([image.name for image in own.client.images.list()], own.client.events()[-1].policy_decision) == (
        ["one:latest"],
        "quota_exceeded",
    )


def far_from_a_cycles_end():
    return f"cycle_day = {(datetime.now(UTC).day + 10) % 28 + 1}\n"


@pytest.mark.parametrize(("limit", "name"), [('max_runtime = "100s"', "runtime"), ("max_spend = { USD = 100 }", "USD")])
def test_a_ttl_is_reserved_also_on_extend_and_resume_and_the_rest_is_given_back(own, limit, name):
    [backend] = own.fleet(
        own.faulty("b", price=per_second()), more=f"[tenants.default]\n{far_from_a_cycles_end()}{limit}"
    )
    assert not refusal(own.client.create, ttl=101, confirm=True).retryable
    box = own.client.create(ttl=60, confirm=True)
    assert float(lines(own.client)[name].remaining) == pytest.approx(40, abs=0.01)
    assert refusal(own.client.create, ttl=41, confirm=True).retryable
    assert (refusal(box.extend, 101).code, backend.calls("extend")) == ("QUOTA_EXCEEDED", [])

    backend.next("extend", *["down"] * 50)  # it is reserved while the backend has yet to answer
    assert refusal(box.extend, 80, confirm=True).subtype == "pending"
    assert float(lines(own.client)[name].remaining) < 20
    backend.recover()
    used = box.stop().usage_seconds
    line = lines(own.client)[name]
    assert [float(each) for each in (line.used, line.reserved, line.remaining)] == pytest.approx(
        [used, 0, 100 - used], abs=0.01
    )
    other = own.client.create(ttl=50, confirm=True)
    assert (refusal(box.resume).code, backend.calls("resume")) == ("QUOTA_EXCEEDED", [])
    other.delete()
    assert box.resume(ttl=60, confirm=True).usable


def test_spend_that_cannot_be_counted_is_barred_and_so_is_time_past_the_plan(own):
    ends = datetime.fromtimestamp(time.time() + 3600, UTC).isoformat()
    own.fleet(
        own.faulty("unknown", billable=True),
        own.faulty("euros", price=per_second(unit="EUR")),
        own.faulty("zero", price=per_second("0", "EUR")),
        more=f"[tenants.default]\nmax_spend = {{ USD = 5 }}\nplan_ends = {ends}",
    )
    assert [(each.backend, each.outcome) for each in own.client.dry_run().verdicts] == [
        ("zero", "chosen"),
        ("euros", "barred"),
        ("unknown", "barred"),
    ]
    assert (
        refusal(own.client.dry_run, ttl="2h").subtype,
        refusal(own.client.create(confirm=True).extend, "2h").subtype,
    ) == ("plan",) * 2


@given(st.sampled_from(["day", "week", "month"]), st.integers(1, 28), st.integers(1_700_000_000, 2_000_000_000))
def test_cycles_follow_each_other_with_no_gap(cycle, day, now):
    settings = TenantSettings(cycle_day=day) if cycle == "month" else TenantSettings(cycle=cycle)
    start, end = settings.cycle_at(now)
    assert (start <= now < end, settings.cycle_at(end)[0], settings.cycle_at(start - 1)[1]) == (True, end, start)


def test_a_ttl_that_crosses_a_cycles_end_must_fit_both_cycles():
    tenancy = Tenants(Policy(), {"t": TenantSettings(cycle="day", max_runtime=100)})["t"]
    now = 20_000 * DAY - 30
    quota.check_time(tenancy, Tally(70), [], TimeSpan(now, now + 130), now)
    assert refusal(quota.check_time, tenancy, Tally(71), [], TimeSpan(now, now + 40), now).details["requested"] == 30
    later = refusal(quota.check_time, tenancy, Tally(0), [TimeSpan(now, now + 90)], TimeSpan(now, now + 71), now)
    assert (later.details["reserved"], later.details["requested"]) == (60, 41)


@given(st.integers(1, 10**9), st.integers(0, 10**6), st.integers(0, 10**6))
def test_an_interval_split_by_day_loses_nothing(start, seconds, cents):
    whole = Interval("s", "t", "b", start, start + seconds, True, Decimal(cents) / 100, "USD", True)
    parts = [part for _, part in whole.by_day()]
    assert (sum(p.end - p.start for p in parts), round(sum(p.amount for p in parts), 9)) == (seconds, whole.amount)


def test_usage_is_time_up_at_the_price_of_each_intervals_start_whatever_the_server_does(own):
    own.fleet(own.faulty("b", price=per_second("1")))
    box = own.client.create(confirm=True)
    own.fleet(own.faulty("b", price=per_second("10")))
    first = box.stop()
    assert (Decimal(first.cost.amount), first.cost.settled) == (Decimal(str(first.usage_seconds)), False)
    time.sleep(0.2)
    assert box.info().usage_seconds == first.usage_seconds
    box.resume(ttl=1, confirm=True)
    own.kill_server()
    time.sleep(2)
    last = box.info()
    assert last.usage_seconds == pytest.approx(first.usage_seconds + 1, abs=0.01)
    assert (float(last.cost.amount), last.cost.settled) == (pytest.approx(first.usage_seconds + 10, abs=0.1), True)
    assert [row.cost for row in own.client.usage().items] == [last.cost]


def test_a_crash_in_the_middle_of_a_stop_adds_no_usage(own):
    [backend] = own.fleet(own.faulty("b"))
    box = own.client.create()
    backend.next("stop", "crash")
    info = box.stop()
    asked = next(event.time for event in box.events() if event.type == "pending")
    assert info.usage_seconds == pytest.approx((asked - info.ready_at).total_seconds(), abs=0.05)


def test_unknown_is_not_zero_units_are_kept_apart_and_the_csv_is_inert(own, scratch):
    prices = {"usd": per_second(), "eur": per_second(unit="=EUR"), "zero": per_second("0", "CHF")}
    own.fleet(
        own.faulty("free"), own.faulty("unknown", billable=True), *(own.faulty(n, price=p) for n, p in prices.items())
    )
    for name in ("free", "unknown", *prices):
        own.client.create(backend=name, confirm=True, task_id='=cmd|"x"', labels={"team": "é;@a"}).delete()
    live = own.client.create(backend="usd", confirm=True)
    costs = {
        info.backend: (info.billable, info.cost and info.cost.amount) for info in own.client.list(include_ended=True)
    }
    assert [costs[name] for name in ("free", "unknown", "zero")] == [(False, None), (True, None), (True, "0")]
    assert [
        word
        for word in ("not billed", "unknown", " 0 CHF", "USD so far")
        if word not in own.cli("list", "--all").stdout
    ] == []
    assert [(item.backend, item.price) for item in own.client.pricing() if item.billable and not item.price] == [
        ("unknown", None)
    ]

    by_tenant = [(row.sandboxes, row.cost and (row.cost.unit, row.cost.settled)) for row in own.client.usage().items]
    assert by_tenant == [(1, None), (1, None), (1, ("=EUR", True)), (1, ("CHF", True)), (2, ("USD", False))]
    assert [row.group for row in own.client.usage("sandbox", since=live.latest.ready_at).items] == [
        {"sandbox": live.id}
    ]
    own.cli("usage", "--by", "task,label:team", "--by", "backend", "--csv", scratch / "u.csv")
    rows = [*csv.DictReader(io.StringIO((scratch / "u.csv").read_text("utf-8-sig")))]
    assert {(row["task"], row["label:team"]) for row in rows} == {("", ""), ('\'=cmd|"x"', "é;'@a")}
    found = {row["backend"]: (row["cost"], row["unit"], row["status"]) for row in rows}
    assert (found["unknown"], found["zero"], found["eur"][1]) == (("", "", "unknown"), ("0", "CHF", "settled"), "'=EUR")
    assert "did you mean 'backend'" in refusal(own.client.usage, "backends").message


def test_a_providers_figure_replaces_the_estimate_later(own):
    [backend] = own.fleet(own.faulty("b", driver="billing", price=per_second()))
    box = own.client.create(confirm=True)
    box.stop()
    box.resume()
    assert not box.delete().cost.settled
    (backend.folder / "bill").write_text("1.25 CNY")
    own.kill_server()
    eventually(lambda: box.info().cost.settled)
    assert (box.latest.cost.amount, box.latest.cost.unit) == ("1.25", "CNY")
    assert [row.cost for row in own.client.usage().items] == [box.latest.cost]
    assert [lines(own.client)[unit].used for unit in ("CNY", "USD")] == ["1.25", "0"]


def test_old_records_are_pruned_and_the_quota_still_counts_them(own):
    own.configure('[server]\nkeep_records = "8d"\n[policy]\nmax_gpus = 0')
    old, recent, live = (own.client.create(labels={"a": "b"}) for _ in range(3))
    old.exec("true")
    used = old.delete().usage_seconds + recent.delete().usage_seconds + live.stop().usage_seconds
    refusal(own.client.create, gpus=1)
    own.client.keys.revoke(own.client.keys.create().id)
    own.client.stop_server()
    with closing(sqlite3.connect(next(own.home.glob("store/*.db")))) as db, db:
        db.execute("UPDATE sandboxes SET ended_at = ended_at - 9 * 86400 WHERE id = ?", [old.id])
        db.execute("UPDATE keys SET revoked_at = revoked_at - 9 * 86400")
        columns = "tenant, owner, time, type, message, policy_decision"
        db.executemany(
            f"INSERT INTO events ({columns}) VALUES ('noisy', '', ?, 'admission', '', 'denied')",
            [[time.time()]] * 10_005,
        )
    eventually(lambda: not own.client.keys.list())
    assert {info.id for info in own.client.list(include_ended=True)} == {recent.id, live.id}
    assert {event.sandbox_id for event in own.client.events()} == {recent.id, live.id, None}
    assert lines(own.client)["runtime"].used == pytest.approx(used, abs=0.01)
    with Client(home=own.home, tenant="noisy") as noisy:
        assert len(noisy.events()) == 10_000


def test_what_waits_in_the_queue_reserves_its_spend(own):
    limit = f"[tenants.default]\n{far_from_a_cycles_end()}max_spend = {{ USD = 250 }}"
    own.fleet(own.faulty("b", price=per_second(), max_sandboxes=1), more=limit)
    request = {"ttl": 100, "queue_timeout": 60, "confirm": True, "wait": False}
    assert [own.client.create(**request).latest.backend for _ in range(2)] == ["b", None]
    assert refusal(own.client.create, **request).subtype == "spend"
