"""The same rules for both kinds of database, and then those of each."""

import asyncio
import threading
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, select, text, update

from sandyard import SandyardError
from sandyard.store import nodes, operations, schema, tables
from sandyard.store.database import announce
from sandyard.store.operations import Operation
from sandyard.store.postgres import Postgres
from sandyard.store.sqlite import Sqlite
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
        first.observers.append((news := []).append)
        with pytest.raises(RuntimeError):
            await first.run(half_done)
        await first.run(put, "whole")
    with opened() as second:
        rows = await second.run(lambda db: db.execute(select(SETTINGS).order_by("key")).all())
    assert (rows, news) == ([("mark", first.mark), ("whole", "0")], ["whole"])


async def test_a_database_from_a_newer_version_is_refused(opened):
    with opened() as database:
        await database.run(lambda db: db.execute(text("UPDATE alembic_version SET version_num = '9999'")).rowcount)
    with pytest.raises(SandyardError, match="newer Sandyard"):
        opened()


async def test_values_come_back_exactly(opened):
    odd = {"nul": "a\0b", "half a pair": "\udcff", "percent": "%s %(x)s", "wide": "\U0001f600", "n": [1.0, 1 << 70]}
    with opened() as database:
        kept = Operation("tenant", "%s'", "kind", "hash", None, None, "done", odd, 1798000000.123456, database.node)
        await database.run(operations.add, kept)
        found = await database.run(operations.get, "tenant", "%s'")
    assert (found, type(found.result["n"][0])) == (kept, float)


async def test_text_is_ordered_by_its_bytes(opened):
    keys = ["a/~", "B", "a/1", "a-2", "a", "_"]
    with opened() as database:
        for key in keys:
            await database.run(put, key)
        found = await database.run(lambda db: db.scalars(select(SETTINGS.c.key).order_by("key")).all())
    assert found == sorted([*keys, "mark"])


async def test_a_brief_transaction_stays_on_the_loop_only_if_it_holds_nobody_up(tmp_path, monkeypatch):
    now, go, here = [0.0], threading.Event(), threading.current_thread()
    monkeypatch.setattr("sandyard.store.database.time", SimpleNamespace(monotonic=lambda: now[0]))

    def where(db, takes=0):
        now[0] += takes
        return threading.current_thread()

    with closing(Sqlite(tmp_path / "db")) as database:
        assert await database.run_brief(where) is not here
        database.is_quiet = lambda: True
        assert await database.run_brief(where) is here

        earlier = asyncio.create_task(database.run(lambda db: go.wait(30) and put(db, "count")))
        later = asyncio.create_task(database.run_brief(count_up))
        await asyncio.sleep(0)
        go.set()
        assert (await earlier, await later) == ("count", 1)

        assert await database.run_brief(where, takes=0.1) is here
        assert await database.run_brief(where, takes=0) is not here
        now[0] += 10
        assert await database.run_brief(where) is here


@pytest.mark.parametrize("quiet", [True, False])
async def test_an_observer_that_fails_hides_nothing_from_the_caller_or_the_others(tmp_path, quiet):
    with closing(Sqlite(tmp_path / "db")) as database:
        database.is_quiet = lambda: quiet
        database.observers += [lambda _: 1 / 0, (news := []).append]
        assert (await database.run_brief(put, "kept"), news) == ("kept", ["kept"])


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
    assert (sorted(counts), len({database.mark for database in databases})) == ([*range(1, 301)], 1)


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
        monkeypatch.setattr("sandyard.store.postgres.PATIENCE", 0.5)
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
    monkeypatch.setattr("sandyard.store.postgres.PATIENCE", 1)
    with (
        closing(Postgres(postgres.new_database(), "a" * 16)) as database,
        pytest.raises(SandyardError, match="does not answer"),
    ):
        await database.run(lambda db: db.scalar(text("SELECT pg_sleep(100)")))
