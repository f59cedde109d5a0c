"""Takes the values of `env` out of the store once nothing needs them. People do put credentials there."""

import json
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, bindparam, delete, insert, select, update

from sandyard.server.store.database import announce, loaded
from sandyard.server.store.records import SandboxRecord
from sandyard.server.store.secrets_key import SecretsKey
from sandyard.server.store.tables import operations, sandboxes, settings, snapshots, templates, uses

KEYED = "keyed:"  # begins a request's hash that cannot be recomputed from the store alone

_WITH_VARIABLES = "create", "fork", "exec", "template create", "image build"
_PAGE_SIZE = 4096
_PROGRESS = "erased_variables"  # a setting; `rows` once those of 0.1.0 are erased, `file` once their remains are too


class Erased:
    """Announces that values have left the tables, though the database's log may still hold them."""


class _Erasable(dict[str, Any]):
    pass


def erasable(value: dict[str, Any], variables: object) -> dict[str, Any]:
    """Mark a JSON column's value if it holds any `variables`, for `sqlite_json`."""
    return _Erasable(value) if variables else value


def sqlite_json(value: object) -> str:
    """Encode a JSON column, with a page of blanks in front if it holds variables.

    SQLite leaves copies behind when it moves rows between pages, even with `secure_delete`. It never moves the part of
    a row that overflows its page, and zeroes that when it is freed.
    """
    return " " * _PAGE_SIZE + json.dumps(value) if isinstance(value, _Erasable) else json.dumps(value)


def keyed(key: SecretsKey, body_hash: str) -> str:
    """Key a request's hash, since a plain one would let the store's reader test guesses at its variables."""
    return KEYED + key.derive("request hash", body_hash).hex()


def _erase_from_forks(db: Connection) -> None:
    """Erase the variables in forks' snapshots. A fork has its own copy once it is on record."""
    is_used = select(uses.c.key).where(uses.c.key == snapshots.c.id).exists()
    db.execute(update(snapshots).where(snapshots.c.for_fork, is_used).values(env={}))


def _erase_from_sandbox(db: Connection, sandbox_id: str, requests: dict[str, dict[str, object]]) -> None:
    erased = {column: request | {"env": {}} for column, request in requests.items()}
    db.execute(update(sandboxes).where(sandboxes.c.id == sandbox_id).values(erased))


def without_variables(db: Connection, record: SandboxRecord) -> SandboxRecord:
    """Return what is to be saved of a sandbox. One that has ended keeps no variable, and none of a stack's secrets."""
    if record.state.final and record.member and record.member.secrets:
        supplies = record.grant.supplies.model_copy(update={"member": record.member.model_copy(update={"secrets": []})})
        record = replace(record, grant=record.grant.model_copy(update={"supplies": supplies}))
    if not (record.state.final and (record.asked.env or record.request.env)):
        return record
    asked, request = (each.model_copy(update={"env": {}}) for each in (record.asked, record.request))
    _erase_from_sandbox(db, record.id, {"asked": asked.model_dump(mode="json", exclude_none=True)})
    _erase_from_forks(db)
    announce(db, Erased())
    return replace(record, asked=asked, request=request)


def _mark_older_rows(db: Connection) -> None:
    for row in db.execute(select(sandboxes).where(sandboxes.c.ended_at.is_(None))).all():
        marked = {name: erasable(row._mapping[name], row._mapping[name].get("env")) for name in ("asked", "request")}
        db.execute(update(sandboxes).where(sandboxes.c.id == row.id).values(marked))
    for row in db.execute(select(snapshots)).all():
        db.execute(update(snapshots).where(snapshots.c.id == row.id).values(env=erasable(row.env, row.env)))
    for row in db.execute(select(templates)).all():
        revision = update(templates).filter_by(tenant=row.tenant, name=row.name, revision=row.revision)
        db.execute(revision.values(defaults=erasable(row.defaults, row.defaults.get("env"))))


def _erase_older_rows(db: Connection, secrets_key: SecretsKey) -> None:
    ended = select(sandboxes.c.id, sandboxes.c.asked, sandboxes.c.request).where(sandboxes.c.ended_at.is_not(None))
    for sandbox_id in [row.id for row in db.execute(ended) if row.asked.get("env") or row.request.get("env")]:
        row = db.execute(ended.where(sandboxes.c.id == sandbox_id)).one()
        _erase_from_sandbox(db, sandbox_id, {"asked": row.asked, "request": row.request})
    _mark_older_rows(db)
    loaded(db).clear()
    _erase_from_forks(db)
    plain = operations.c.kind.in_(_WITH_VARIABLES), ~operations.c.body_hash.startswith(KEYED)
    rows = db.execute(select(operations.c.tenant, operations.c.request_id, operations.c.body_hash).where(*plain))
    changes = [{"of_tenant": row[0], "of_request": row[1], "body_hash": keyed(secrets_key, row[2])} for row in rows]
    if changes:
        key = operations.c.tenant == bindparam("of_tenant"), operations.c.request_id == bindparam("of_request")
        db.execute(update(operations).where(*key), changes)


def note_progress(db: Connection, progress: str) -> None:
    db.execute(delete(settings).where(settings.c.key == _PROGRESS))
    db.execute(insert(settings).values(key=_PROGRESS, value=progress))


def erase_older(db: Connection, key: SecretsKey) -> bool:
    """Erase what 0.1.0 kept, once. Return whether the database has still to be rewritten."""
    if not (progress := db.scalar(select(settings.c.value).where(settings.c.key == _PROGRESS))):
        _erase_older_rows(db, key)
        is_used = any(db.execute(select(table).limit(1)).first() for table in (sandboxes, operations))
        progress = "rows" if is_used else "file"
        note_progress(db, progress)
    return bool(progress != "file")
