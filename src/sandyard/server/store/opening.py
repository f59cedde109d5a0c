"""Which database a home uses. One that has joined a shared database keeps to it, whichever way its server starts."""

import os
import secrets
from contextlib import closing

from pydantic import Field, ValidationError
from sqlalchemy import select

from sandyard.home import Home
from sandyard.model.base import Model, to_json
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.server.store import tables
from sandyard.server.store.database import Database
from sandyard.server.store.sqlite import Sqlite


class _Membership(Model):
    node: str = Field(pattern="^[0-9a-f]{16}$")
    mark: str  # the installation ID
    url: str  # with no password


def _membership(home: Home) -> _Membership | None:
    try:
        return _Membership.model_validate_json(home.membership.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError):
        message = f"{home.membership} is damaged; put it back, or use another SANDYARD_HOME"
        raise SandyardError(ErrorCode.UNAVAILABLE, "database", message) from None


def _check_unused(home: Home) -> None:
    if not home.database.exists():
        return
    kept = tables.images, tables.datasets, tables.volumes, tables.keys, tables.secrets
    queries = {table.name: select(table) for table in kept}
    queries["sandboxes"] = select(tables.sandboxes).where(tables.sandboxes.c.held_for.is_not(None))
    with closing(Sqlite(home.database)) as own:
        found = [name for name, query in queries.items() if own.peek(query)]
    if found:
        advice = "they would not move to --database; use a new SANDYARD_HOME"
        raise invalid(f"{home.path} has {' and '.join(found)} in a database of its own, and {advice}", "database")


def _join(home: Home, membership: _Membership) -> None:
    home.membership.parent.mkdir(mode=0o700, exist_ok=True)
    new = home.membership.with_suffix(".new")
    with new.open("w") as file:
        file.write(to_json(membership))
        file.flush()
        os.fsync(file.fileno())
    new.replace(home.membership)


def check_url(url: str) -> None:
    if not url.startswith(("postgresql://", "postgres://")):
        raise invalid("--database takes postgresql://USER@HOST/NAME; leave it out for SQLite in the home", "database")


def open_database(home: Home, url: str | None = None) -> Database:
    member = _membership(home)
    if url := url or os.environ.get("SANDYARD_DATABASE"):
        check_url(url)
    elif member:
        url = member.url
    else:
        return Sqlite(home.database)
    try:
        from sandyard.server.store.postgres import Postgres
    except ImportError:
        raise invalid("--database needs psycopg: pip install 'sandyard[postgres]'", "missing_extra") from None
    if not member:
        _check_unused(home)
    database = Postgres(url, member.node if member else secrets.token_hex(8))
    if member and member.mark != database.installation_id:
        database.close()
        message = f"{home.path} belongs to another database ({member.url}); name that, or use a new SANDYARD_HOME"
        raise invalid(message, "database")
    current = _Membership(node=database.node, mark=database.installation_id, url=database.address)
    if member != current:
        _join(home, current)
    return database
