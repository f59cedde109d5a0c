"""The records of datasets, their versions, volumes, and the folders that backends keep for all of those."""

import json
from dataclasses import dataclass

from pydantic import JsonValue
from sqlalchemy import Connection, delete, insert, select, update

from sandyard.model.mounts import VersionInfo
from sandyard.server.store import queries
from sandyard.server.store.database import own_node
from sandyard.server.store.tables import datasets, folders, versions, volumes


@dataclass(frozen=True)
class DatasetRecord:
    id: str
    tenant: str
    name: str | None
    token: str | None
    place: dict[str, JsonValue]
    created_at: float
    node: str
    last_version: int = 0
    untidy: bool = True
    size: int | None = None


@dataclass(frozen=True)
class VersionRecord:
    info: VersionInfo
    listing: list[str]


@dataclass(frozen=True)
class VolumeRecord:
    id: str
    tenant: str
    name: str
    backend: str
    created_by: str
    created_at: float
    node: str


@dataclass(frozen=True)
class FolderRecord:
    key: str
    driver: str
    options: dict[str, JsonValue]
    used_at: float = 0
    source_id: str | None = None
    size: int | None = None
    measured_at: float | None = None


def add(db: Connection, record: DatasetRecord) -> None:
    db.execute(insert(datasets), vars(record))


def change(db: Connection, /, dataset_id: str, **values: object) -> None:
    db.execute(update(datasets).where(datasets.c.id == dataset_id).values(values))


def remove(db: Connection, dataset_id: str) -> None:
    db.execute(delete(datasets).where(datasets.c.id == dataset_id))


def find(db: Connection, /, **wanted: object) -> list[DatasetRecord]:
    return queries.load(db, DatasetRecord, select(datasets).filter_by(**wanted).order_by("name"))


def add_version(db: Connection, dataset_id: str, record: VersionRecord) -> None:
    number, info = record.info.version, record.info.model_dump(mode="json")
    db.execute(insert(versions), {"dataset_id": dataset_id, "number": number, "listing": record.listing, "info": info})
    change(db, dataset_id, last_version=number)


def remove_versions(db: Connection, dataset_id: str, number: int | None = None) -> None:
    db.execute(delete(versions).filter_by(dataset_id=dataset_id, **({"number": number} if number else {})))
    change(db, dataset_id, untidy=True)


def versions_of(
    db: Connection, dataset_id: str, number: int | None = None, maximum: int | None = None
) -> list[VersionRecord]:
    """Return a dataset's versions, newest first."""
    query = select(versions).filter_by(dataset_id=dataset_id, **({"number": number} if number else {}))
    return queries.load(db, VersionRecord, query.order_by(versions.c.number.desc()).limit(maximum))


def version(db: Connection, dataset_id: str, number: int | None = None) -> VersionRecord | None:
    """Return the version with this number, or by default the current one."""
    return next(iter(versions_of(db, dataset_id, number, 1)), None)


def add_volume(db: Connection, record: VolumeRecord) -> None:
    db.execute(insert(volumes), vars(record))


def remove_volume(db: Connection, volume_id: str) -> None:
    db.execute(delete(volumes).where(volumes.c.id == volume_id))


def find_volumes(db: Connection, /, **wanted: str) -> list[VolumeRecord]:
    return queries.load(db, VolumeRecord, select(volumes).filter_by(**wanted).order_by("name"))


def _folder_key(db: Connection, record: FolderRecord) -> dict[str, str]:
    options = json.dumps(record.options, sort_keys=True)
    return {"key": record.key, "driver": record.driver, "options": options, "node": own_node(db)}


def _sizing(record: FolderRecord) -> dict[str, object]:
    return {"source_id": record.source_id, "size": record.size, "measured_at": record.measured_at}


def has_folder(db: Connection, record: FolderRecord) -> bool:
    return db.scalar(select(folders.c.key).filter_by(**_folder_key(db, record))) is not None


def put_folder(db: Connection, record: FolderRecord) -> None:
    """Add a folder's record. If it has one, update only the time of its last use."""
    if has_folder(db, record):
        db.execute(update(folders).filter_by(**_folder_key(db, record)).values(used_at=record.used_at))
    else:
        db.execute(insert(folders), {**_folder_key(db, record), "used_at": record.used_at, **_sizing(record)})


def save_size(db: Connection, record: FolderRecord) -> None:
    db.execute(update(folders).filter_by(**_folder_key(db, record)).values(_sizing(record)))


def expire_copies(db: Connection, tenant: str) -> None:
    """Let the unmounted copies of a tenant's older dataset versions be removed at once."""
    own = folders.c.source_id.in_(select(datasets.c.id).where(datasets.c.tenant == tenant))
    db.execute(update(folders).where(own).values(used_at=0))


def remove_folder(db: Connection, record: FolderRecord) -> None:
    db.execute(delete(folders).filter_by(**_folder_key(db, record)))


def find_folders(db: Connection, /, **wanted: str) -> list[FolderRecord]:
    rows = db.execute(select(folders).filter_by(**wanted, node=own_node(db)))
    return [queries.decode(FolderRecord, {**row._mapping, "options": json.loads(row.options)}) for row in rows]


def drop_node(db: Connection, node: str) -> None:
    """Drop a removed node's volumes, and take over its datasets, whose chunks may be stored elsewhere."""
    db.execute(update(datasets).where(datasets.c.node == node).values(node=own_node(db)))
    for table in (volumes, folders):
        db.execute(delete(table).where(table.c.node == node))
