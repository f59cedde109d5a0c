"""The statements that every command runs: built and compiled by SQLAlchemy, then given straight to the driver.

SQLAlchemy's own execution costs several times what SQLite does, and was a tenth of a command's round trip.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, Delete, Dialect, Insert, Select, Update
from sqlalchemy.engine.interfaces import DBAPICursor
from sqlalchemy.sql.compiler import SQLCompiler

_Convert = Callable[[Any], Any] | None


@dataclass(frozen=True)
class _Compiled:
    text: str
    parameters: list[tuple[str, Any, _Convert]]  # name, the value fixed in the statement, converter
    columns: list[tuple[str, _Convert]]  # filled in at the first answer, which says what the database's types are


class Prepared:
    def __init__(self, statement: Select[Any] | Insert | Update | Delete) -> None:
        self._statement = statement
        self._compiled: dict[tuple[str, ...], _Compiled] = {}

    def _compile(self, dialect: Dialect, keys: list[str]) -> _Compiled:
        compiled = self._statement.compile(dialect=dialect, column_keys=keys)
        assert isinstance(compiled, SQLCompiler) and compiled.positiontup is not None
        binds = [(name, compiled.binds[name]) for name in compiled.positiontup]
        return _Compiled(
            compiled.string,
            [(name, bind.value, bind.type.dialect_impl(dialect).bind_processor(dialect)) for name, bind in binds],
            [],
        )

    def _execute(self, db: Connection, values: Mapping[str, object]) -> tuple[_Compiled, DBAPICursor]:
        form = (db.dialect.name, *values)
        if not (compiled := self._compiled.get(form)):
            compiled = self._compiled[form] = self._compile(db.dialect, list(values))
        cursor = db.connection.cursor()
        arguments = [
            convert(values.get(name, fixed)) if convert else values.get(name, fixed)
            for name, fixed, convert in compiled.parameters
        ]
        cursor.execute(compiled.text, arguments)
        return compiled, cursor

    def change(self, db: Connection, values: Mapping[str, object]) -> int:
        """Run the statement, and return how many rows it changed."""
        return self._execute(db, values)[1].rowcount

    def all(self, db: Connection, values: Mapping[str, object]) -> list[dict[str, Any]]:
        compiled, cursor = self._execute(db, values)
        if not compiled.columns:
            assert isinstance(self._statement, Select) and cursor.description
            for (name, column), given in zip(self._statement.selected_columns.items(), cursor.description, strict=True):
                convert = column.type.dialect_impl(db.dialect).result_processor(db.dialect, given[1])
                compiled.columns.append((name, convert))
        return [
            {
                name: convert(value) if convert else value
                for (name, convert), value in zip(compiled.columns, row, strict=True)
            }
            for row in cursor.fetchall()
        ]

    def first(self, db: Connection, values: Mapping[str, object]) -> dict[str, Any] | None:
        return next(iter(self.all(db, values)), None)
