import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import insert, select

from sandyard import SandyardError
from sandyard.store import tables
from sandyard.store.database import Database


async def test_the_migrations_give_exactly_todays_tables(tmp_path):
    with closing(Database(tmp_path / "db")) as database:
        assert await database.run(lambda db: compare_metadata(MigrationContext.configure(db), tables.metadata)) == []


async def test_a_transaction_that_fails_leaves_nothing_and_the_mark_lasts(tmp_path):
    def half_done(db):
        db.execute(insert(tables.settings).values(key="half", value="done"))
        raise RuntimeError

    with closing(Database(tmp_path / "db")) as first, pytest.raises(RuntimeError):
        await first.run(half_done)
    with closing(Database(tmp_path / "db")) as second:
        assert await second.run(lambda db: db.execute(select(tables.settings)).all()) == [("mark", first.mark)]


def test_a_database_from_a_newer_version_or_a_damaged_one_is_refused(tmp_path):
    Database(tmp_path / "db").close()
    with closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SandyardError, match="newer Sandyard"):
        Database(tmp_path / "db")
    (tmp_path / "damaged").write_text("not a database " * 100)
    with pytest.raises(SandyardError, match="cannot open the database"):
        Database(tmp_path / "damaged")
