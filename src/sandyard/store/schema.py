"""Brings a database up to today's tables. The migrations are the same for every kind."""

import secrets
from pathlib import Path

from sqlalchemy import Connection, insert, inspect, select, text

from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.store import tables

_MIGRATIONS = Path(__file__).parent / "migrations"


def _migrate(connection: Connection) -> None:
    # Files are named for their revisions, so an up-to-date database is known without loading Alembic.
    known = sorted(path.name.partition("_")[0] for path in (_MIGRATIONS / "versions").glob("[0-9]*.py"))
    current = None
    if inspect(connection).has_table("alembic_version"):
        current = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if current == known[-1]:
        return
    if current is not None and current not in known:
        message = "the database was written by a newer Sandyard; upgrade this one, or use another SANDYARD_HOME"
        raise SandyardError(ErrorCode.UNAVAILABLE, "database_too_new", message)

    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, "head")


def setting(db: Connection, key: str, first: str) -> str:
    """Its value, which is `first` if it had none."""
    value = db.scalar(select(tables.settings.c.value).where(tables.settings.c.key == key))
    if value is None:
        db.execute(insert(tables.settings).values(key=key, value=first))
    return first if value is None else str(value)


def prepare(db: Connection) -> str:
    """Returns the installation's mark."""
    _migrate(db)
    return setting(db, "mark", secrets.token_hex(8))
