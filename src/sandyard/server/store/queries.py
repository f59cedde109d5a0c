"""The common ways to run a query: for records, for a count, and a page at a time."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Connection, Row, Select, func, select

_R = TypeVar("_R")

_adapters: dict[type, TypeAdapter[Any]] = {}  # each is slow to build, so that waits until it is needed


def decode(kind: type[_R], row: Mapping[Any, Any]) -> _R:
    """Make a record from the columns that are named as its fields, each converted to its field's type."""
    if kind not in _adapters:
        _adapters[kind] = TypeAdapter(kind)
    record: _R = _adapters[kind].validate_python({**row})
    return record


def load(db: Connection, kind: type[_R], query: Select[Any], **parameters: object) -> list[_R]:
    return [decode(kind, row) for row in db.execute(query, parameters).mappings()]


def first(db: Connection, kind: type[_R], query: Select[Any], **parameters: object) -> _R | None:
    return next(iter(load(db, kind, query, **parameters)), None)


def count(db: Connection, *conditions: ColumnElement[bool]) -> int:
    return db.execute(select(func.count()).where(*conditions)).scalar_one()


def page(
    db: Connection, query: Select[Any], *, after: int | None, limit: int, newest_first: bool = False
) -> tuple[list[Row[Any]], str | None]:
    """Return the rows that follow the token `after` in either order, and the next page's token if there are more.

    A page's token is the `serial` of its last row.
    """
    serial = query.selected_columns.serial
    if after is not None:
        query = query.where(serial < after if newest_first else serial > after)
    rows = [*db.execute(query.order_by(serial.desc() if newest_first else serial).limit(limit + 1))]
    return rows[:limit], str(rows[limit - 1].serial) if len(rows) > limit else None
