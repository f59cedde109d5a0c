"""The records of templates and snapshots. Each has an image of its own, under a name that no caller can give."""

from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, delete, func, insert, select, update

from sandyard.model.catalog import Defaults, SnapshotInfo, TemplateInfo
from sandyard.store import images
from sandyard.store.database import own_node
from sandyard.store.tables import snapshots, templates

_DELETED = "deleted"
_KEPT = templates.c.status != _DELETED


@dataclass(frozen=True)
class TemplateRecord:
    tenant: str
    info: TemplateInfo
    defaults: Defaults
    origin: str | None

    @property
    def key(self) -> str:
        return f"template/{self.tenant}/{self.info.name}/{self.info.revision}"


@dataclass(frozen=True)
class SnapshotRecord:
    tenant: str
    info: SnapshotInfo
    digest: str
    env: dict[str, str]
    origin: str | None
    for_fork: bool


def _revision(record: TemplateRecord) -> tuple[ColumnElement[bool], ...]:
    info = record.info
    return templates.c.tenant == record.tenant, templates.c.name == info.name, templates.c.revision == info.revision


def _changing(record: TemplateRecord) -> dict[str, object]:
    return {"status": record.info.status, "info": record.info.model_dump(mode="json")}


def add_template(db: Connection, record: TemplateRecord) -> None:
    key = {"tenant": record.tenant, "name": record.info.name, "revision": record.info.revision}
    fixed = {"defaults": record.defaults.model_dump(mode="json", exclude_defaults=True), "origin": record.origin}
    db.execute(insert(templates), key | fixed | _changing(record) | {"node": own_node(db)})


def save_template(db: Connection, record: TemplateRecord) -> None:
    db.execute(update(templates).where(*_revision(record)).values(_changing(record)))


def remove_template(db: Connection, record: TemplateRecord) -> None:
    """Its number stays taken, so that NAME:REVISION never comes to mean another image."""
    db.execute(update(templates).where(*_revision(record)).values(status=_DELETED, info={}, defaults={}))
    images.remove_named(db, record.tenant, record.key)


def find_templates(db: Connection, /, **wanted: str) -> list[TemplateRecord]:
    """By name, and then oldest first."""
    rows = db.execute(
        select(templates).filter_by(**wanted).where(_KEPT).order_by(templates.c.name, templates.c.revision)
    )
    return [
        TemplateRecord(row.tenant, TemplateInfo.model_validate(row.info), Defaults(**row.defaults), row.origin)
        for row in rows
    ]


def next_revision(db: Connection, tenant: str, name: str) -> int:
    named = templates.c.tenant == tenant, templates.c.name == name
    return int(db.scalar(select(func.max(templates.c.revision)).where(*named)) or 0) + 1


def count_kept(db: Connection, tenant: str) -> int:
    """What `max_templates` counts."""
    names = db.scalars(select(templates.c.name).where(templates.c.tenant == tenant, _KEPT).distinct()).all()
    return len(names) + images.count_own(db, tenant)


def add_snapshot(db: Connection, record: SnapshotRecord) -> None:
    info = record.info
    more = {"id": info.id, "name": info.name, "info": info.model_dump(mode="json"), "node": own_node(db)}
    db.execute(insert(snapshots), vars(record) | more)


def remove_snapshot(db: Connection, record: SnapshotRecord) -> None:
    db.execute(delete(snapshots).where(snapshots.c.id == record.info.id))
    images.remove_named(db, record.tenant, record.info.id)


def find_snapshots(db: Connection, /, **wanted: object) -> list[SnapshotRecord]:
    """Oldest first."""
    found = (
        SnapshotRecord(row.tenant, SnapshotInfo.model_validate(row.info), row.digest, row.env, row.origin, row.for_fork)
        for row in db.execute(select(snapshots).filter_by(**wanted))
    )
    return sorted(found, key=lambda record: record.info.created_at)
