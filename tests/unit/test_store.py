"""The same rules for both kinds of database, and then those of each."""

import asyncio
import threading
from contextlib import ExitStack, closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, select, text, update

from sandyard import SandyardError
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.process import ProcessStatus
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, Limits
from sandyard.server.store import (
    approvals,
    datasets,
    idempotency,
    images,
    nodes,
    processes,
    sandboxes,
    schema,
    secrets,
    tables,
)
from sandyard.server.store.database import announce
from sandyard.server.store.idempotency import IdempotencyRecord
from sandyard.server.store.postgres import Postgres
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import DesiredState, Origin, SandboxRecord
from sandyard.server.store.sqlite import Sqlite
from support.relay import relay_to

SETTINGS = tables.settings


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.engines)])
def opened(request, tmp_path):
    """Each call opens the same database."""
    url = request.param == "postgresql" and request.getfixturevalue("postgres").new_database()
    return lambda: closing(Postgres(url, "a" * 16) if url else Sqlite(tmp_path / "db"))


def put(db, key, value="0"):
    db.execute(insert(SETTINGS).values(key=key, value=value))
    announce(db, key)
    return key


def count_up(db):
    before = int(db.scalar(select(SETTINGS.c.value).where(SETTINGS.c.key == "count")))
    db.execute(update(SETTINGS).where(SETTINGS.c.key == "count").values(value=str(before + 1)))
    return before + 1


async def test_the_migrations_give_exactly_todays_tables(opened):
    def differences(db):
        made = MigrationContext.configure(db).get_current_revision()
        tables.metadata.drop_all(db)  # a new database is made from them, and not by the migrations
        db.exec_driver_sql("DROP TABLE alembic_version")
        schema.migrate(db)
        assert MigrationContext.configure(db).get_current_revision() == made
        return compare_metadata(MigrationContext.configure(db), tables.metadata)

    with opened() as database:
        assert await database.run(differences) == []


async def test_a_transaction_that_fails_leaves_nothing_and_the_mark_lasts(opened):
    def half_done(db):
        put(db, "half")
        raise RuntimeError

    with opened() as first:
        first.subscribe((news := []).append)
        with pytest.raises(RuntimeError):
            await first.run(half_done)
        await first.run(put, "whole")
    with opened() as second:
        rows = await second.run(lambda db: db.execute(select(SETTINGS).order_by("key")).all())
    assert (rows, news) == ([("mark", first.installation_id), ("whole", "0")], ["whole"])


async def test_a_database_from_a_newer_version_is_refused(opened):
    with opened() as database:
        await database.run(lambda db: db.execute(text("UPDATE alembic_version SET version_num = '9999'")).rowcount)
    with pytest.raises(SandyardError, match="newer Sandyard"):
        opened()


async def test_values_come_back_exactly(opened):
    odd = {"nul": "a\0b", "half a pair": "\udcff", "percent": "%s %(x)s", "wide": "\U0001f600", "n": [1.0, 1 << 70]}
    with opened() as database:
        kept = IdempotencyRecord(
            "tenant", "%s'", "kind", "hash", None, None, "done", odd, 1798000000.123456, database.node
        )
        await database.run(idempotency.add, kept)
        found = await database.run(idempotency.get, "tenant", "%s'")
    assert (found, type(found.result["n"][0])) == (kept, float)


ODD = "caf\udce9"  # bytes that are not UTF-8, as Python decodes them


def odd_sandbox():
    request = SandboxRequest(env={"A": ODD})
    return SandboxRecord(
        id="sbx-" + "0" * 16,
        tenant="tenant",
        owner="owner",
        request_id="req",
        asked=request,
        request=request,
        origin=Origin(config=ODD, environment={ODD: ODD}),
        created_at=1.5,
        failure=Failure(category="infrastructure_error", message=ODD, native={"said": [ODD, None, 1 << 70]}),
        instance=Instance(handle={"path": ODD}, expires_at=2, limits=Limits(), env={"A": ODD}, user=ODD, workdir=ODD),
        desired_state=DesiredState(action="stop", why=ODD),
    )


@pytest.mark.parametrize("command", [ODD, ["echo", ODD], "", ["1"]], ids=ascii)
async def test_a_sandbox_and_its_process_load_with_nulls_and_bytes_that_are_not_text(opened, command):
    sandbox = odd_sandbox()
    running = ProcessRecord("proc", sandbox.id, "tenant", None, "boot", "req", command, "root", [], False, None, 0, 1)
    ended = running.cut_short(ProcessStatus.LOST, ODD)
    with opened() as database:
        await database.run(sandboxes.add, sandbox)
        assert await database.run(sandboxes.get, sandbox.id) == sandbox
        await database.run(processes.add, running)
        assert await database.run(processes.running_in, sandbox.id) == [running]
        await database.run(processes.save, ended)
        page = await database.run(processes.search, sandbox.id, running=False, after=0, limit=1)
        assert page.items == [ended.info()]
        assert await database.run(sandboxes.held_by, sandbox.node) == [sandbox]


async def test_other_records_load_with_nulls_and_bytes_that_are_not_text(opened):
    image = Image(digest="d", config_digest="c", arch="x86_64", layers=[], env={ODD: ODD}, user=ODD, workdir=ODD)
    stored = images.ImageRecord("tenant", "name", "held", image)
    dataset = datasets.DatasetRecord("ds", "tenant", None, None, {"store": f"/{ODD}"}, 1, "node")
    folder = datasets.FolderRecord("key", "driver", {ODD: ODD})
    secret = secrets.SecretRecord("tenant", "NAME", b"\xff\0", None, None, "owner", 1)
    approval = approvals.ApprovalRecord(
        "apr", "tenant", "owner", "req", "create", None, None, {"env": {ODD: ODD}}, [ODD], "why", "denied", 1, 2
    )
    with opened() as database:
        for record, add, find in (
            (stored, images.add, images.find),
            (dataset, datasets.add, datasets.find),
            (folder, datasets.put_folder, datasets.find_folders),
            (secret, secrets.put, secrets.find),
            (approval, approvals.put, lambda db: [approvals.get(db, "apr")]),
        ):
            await database.run(add, record)
            assert await database.run(find) == [record]


async def test_text_is_ordered_by_its_bytes(opened):
    keys = ["a/~", "B", "a/1", "a-2", "a", "_"]
    with opened() as database:
        for key in keys:
            await database.run(put, key)
        found = await database.run(lambda db: db.scalars(select(SETTINGS.c.key).order_by("key")).all())
    assert found == sorted([*keys, "mark"])


async def test_an_observer_that_fails_hides_nothing_from_the_caller_or_the_others(tmp_path):
    with closing(Sqlite(tmp_path / "db")) as database:
        database.subscribe(lambda _: 1 / 0)
        database.subscribe((news := []).append)
        assert (await database.run(put, "kept"), news) == ("kept", ["kept"])


def test_a_damaged_file_is_refused(tmp_path):
    (tmp_path / "damaged").write_text("not a database " * 100)
    with pytest.raises(SandyardError, match="cannot open the database"):
        Sqlite(tmp_path / "damaged")


async def joined(stack, url, number):
    database = stack.enter_context(closing(await asyncio.to_thread(Postgres, url, f"{number:016}")))
    await database.run(nodes.join, nodes.Profile(str(number), None, None, "0", "holder", 10))
    return database


@pytest.mark.engines
async def test_servers_that_start_and_write_at_once_take_turns(postgres):
    url = postgres.new_database()
    with ExitStack() as stack:
        databases = await asyncio.gather(*(joined(stack, url, number) for number in range(3)))
        await databases[0].run(put, "count")
        counts = await asyncio.gather(*(database.run(count_up) for database in databases * 100))
    assert (sorted(counts), len({database.installation_id for database in databases})) == ([*range(1, 301)], 1)


@pytest.mark.engines
async def test_a_frozen_server_holds_up_the_others_only_briefly(postgres):
    url, frozen, thawed = postgres.new_database(), threading.Event(), threading.Event()

    def freeze(db):
        count = count_up(db)
        frozen.set()
        thawed.wait(60)
        return count

    with ExitStack() as stack:
        first, second = await joined(stack, url, 1), await joined(stack, url, 2)
        await first.run(put, "count")
        late = asyncio.ensure_future(first.run(freeze))
        await asyncio.to_thread(frozen.wait)
        assert await second.run(count_up) == 1
        thawed.set()
        assert await late == 2


@pytest.mark.engines
async def test_a_commit_whose_answer_is_lost_happens_once(postgres):
    url = postgres.new_database()
    with relay_to(("127.0.0.1", postgres.port)) as relay, ExitStack() as stack:
        database = await joined(stack, url.replace(f":{postgres.port}/", f":{relay.server_address[1]}/"), 1)
        await database.run(put, "count")
        assert await database.run(count_up) == 1
        for count, answer in enumerate([b"COMMIT", b"UPDATE 1", b"pg_advisory"], 2):
            relay.spoil(answer)
            assert (await database.run(count_up), relay.faults) == (count, [])


@pytest.mark.engines
async def test_an_outage_is_waited_out_or_named(postgres, monkeypatch):
    url = postgres.new_database()
    with relay_to(("127.0.0.1", postgres.port)) as relay, ExitStack() as stack:
        database = await joined(stack, url.replace(f":{postgres.port}/", f":{relay.server_address[1]}/"), 1)
        await database.run(put, "count")
        await database.run(count_up)
        monkeypatch.setattr("sandyard.server.store.postgres.OUTAGE_TIMEOUT", 0.5)
        relay.spoil(b"COMMIT", then_refuse=True)
        errors = await asyncio.gather(database.run(count_up), database.run(count_up), return_exceptions=True)
        assert [(error.subtype, error.effect) for error in errors] == [("database", "unknown"), ("database", "none")]
        relay.refusing = False
        await asyncio.sleep(0.3)
        assert await database.run(count_up) == 3
        with pytest.raises(SandyardError, match="NUL"):
            await database.run(put, "a\0b")


@pytest.mark.engines
async def test_a_database_that_hangs_is_given_up_on(postgres, monkeypatch):
    monkeypatch.setattr("sandyard.server.store.postgres.OUTAGE_TIMEOUT", 1)
    with (
        closing(Postgres(postgres.new_database(), "a" * 16)) as database,
        pytest.raises(SandyardError, match="does not answer"),
    ):
        await database.run(lambda db: db.scalar(text("SELECT pg_sleep(100)")))
