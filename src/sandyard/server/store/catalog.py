"""The records of templates and snapshots. Each has an image of its own, under a name that no caller can give."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, func, insert, select, update

from sandyard.model.catalog import Defaults, SnapshotInfo, TemplateInfo
from sandyard.server.store import images, queries
from sandyard.server.store.database import announce, own_node
from sandyard.server.store.erasing import Erased, erasable
from sandyard.server.store.tables import snapshots, templates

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


def _key(record: TemplateRecord) -> dict[str, object]:
    return {"tenant": record.tenant, "name": record.info.name, "revision": record.info.revision}


def _changing(record: TemplateRecord) -> dict[str, object]:
    return {"status": record.info.status, "info": record.info.model_dump(mode="json")}


def add_template(db: Connection, record: TemplateRecord) -> None:
    defaults = erasable(record.defaults.model_dump(mode="json", exclude_defaults=True), record.defaults.env)
    fixed = {"defaults": defaults, "origin": record.origin, "node": own_node(db)}
    db.execute(insert(templates), _key(record) | fixed | _changing(record))


def save_template(db: Connection, record: TemplateRecord) -> None:
    db.execute(update(templates).filter_by(**_key(record)).values(_changing(record)))


def remove_template(db: Connection, record: TemplateRecord) -> None:
    """Delete a revision. Its number stays taken, so that NAME:REVISION never comes to mean another image."""
    db.execute(update(templates).filter_by(**_key(record)).values(status=_DELETED, info={}, defaults={}))
    images.remove_named(db, record.tenant, record.key)
    if record.defaults.env:
        announce(db, Erased())


def find_templates(db: Connection, /, **wanted: str) -> list[TemplateRecord]:
    """Return the matching revisions, sorted by name and then oldest first."""
    query = select(templates).filter_by(**wanted).where(_KEPT).order_by("name", "revision")
    return queries.load(db, TemplateRecord, query)


def next_revision(db: Connection, tenant: str, name: str) -> int:
    named = templates.c.tenant == tenant, templates.c.name == name
    return int(db.scalar(select(func.max(templates.c.revision)).where(*named)) or 0) + 1


def count_kept(db: Connection, tenant: str) -> int:
    names = db.scalars(select(templates.c.name).where(templates.c.tenant == tenant, _KEPT).distinct()).all()
    return len(names) + images.count_own(db, tenant)


def add_snapshot(db: Connection, record: SnapshotRecord) -> None:
    info = record.info
    more = {"id": info.id, "name": info.name, "info": info.model_dump(mode="json"), "node": own_node(db)}
    db.execute(insert(snapshots), vars(record) | more | {"env": erasable(record.env, record.env)})


def remove_snapshot(db: Connection, record: SnapshotRecord) -> None:
    db.execute(delete(snapshots).where(snapshots.c.id == record.info.id))
    images.remove_named(db, record.tenant, record.info.id)
    if record.env:
        announce(db, Erased())


def find_snapshots(db: Connection, /, **wanted: object) -> list[SnapshotRecord]:
    """Return the matching snapshots, oldest first."""
    found = queries.load(db, SnapshotRecord, select(snapshots).filter_by(**wanted))
    return sorted(found, key=lambda record: record.info.created_at)
