"""Brings a database up to today's tables. The migrations are the same for every kind."""

import secrets
from pathlib import Path

from sqlalchemy import Column, Connection, MetaData, String, Table, insert, inspect, select

from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.store import tables

_MIGRATIONS = Path(__file__).parent / "migrations"  # its files are named for their revisions
_VERSION = Table("alembic_version", MetaData(), Column("version_num", String(32), primary_key=True))


def migrate(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")


def _bring_up_to_date(connection: Connection) -> None:
    """Create or migrate the tables. Alembic is slow to load, so a new database is made straight from `tables`, and a
    test holds the migrations equal to those."""
    known = sorted(path.name.partition("_")[0] for path in (_MIGRATIONS / "versions").glob("[0-9]*.py"))
    if not inspect(connection).has_table(_VERSION.name):
        for metadata in (tables.metadata, _VERSION.metadata):
            metadata.create_all(connection, checkfirst=False)
        connection.execute(insert(_VERSION).values(version_num=known[-1]))
    elif (current := connection.scalar(select(_VERSION))) not in known:
        message = "the database was written by a newer Sandyard; upgrade this one, or use another SANDYARD_HOME"
        raise SandyardError(ErrorCode.UNAVAILABLE, "database_too_new", message)
    elif current != known[-1]:
        migrate(connection)


def setting(db: Connection, key: str, first: str) -> str:
    """Return a setting's value, after storing `first` if it had none."""
    value = db.scalar(select(tables.settings.c.value).where(tables.settings.c.key == key))
    if value is None:
        db.execute(insert(tables.settings).values(key=key, value=first))
    return first if value is None else str(value)


def prepare(db: Connection) -> str:
    """Bring the tables up to date, and return the installation ID."""
    _bring_up_to_date(db)
    return setting(db, "mark", secrets.token_hex(8))
