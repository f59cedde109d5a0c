"""The records of datasets, their versions, volumes, and the folders that backends keep for all of those."""

import json
from dataclasses import dataclass

from pydantic import JsonValue
from sqlalchemy import Connection, delete, insert, select, update

from sandyard.model.mounts import VersionInfo
from sandyard.store.database import own_node
from sandyard.store.tables import datasets, folders, versions, volumes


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


def add(db: Connection, record: DatasetRecord) -> None:
    db.execute(insert(datasets), vars(record))


def change(db: Connection, /, dataset_id: str, **values: object) -> None:
    db.execute(update(datasets).where(datasets.c.id == dataset_id).values(values))


def remove(db: Connection, dataset_id: str) -> None:
    db.execute(delete(datasets).where(datasets.c.id == dataset_id))


def find(db: Connection, /, **wanted: object) -> list[DatasetRecord]:
    rows = db.execute(select(datasets).filter_by(**wanted).order_by(datasets.c.name))
    return [DatasetRecord(**row._mapping) for row in rows]


def add_version(db: Connection, dataset_id: str, record: VersionRecord) -> None:
    number, info = record.info.version, record.info.model_dump(mode="json")
    db.execute(insert(versions), {"dataset_id": dataset_id, "number": number, "listing": record.listing, "info": info})
    change(db, dataset_id, last_version=number)


def remove_versions(db: Connection, dataset_id: str, number: int | None = None) -> None:
    db.execute(delete(versions).filter_by(dataset_id=dataset_id, **({"number": number} if number else {})))
    change(db, dataset_id, untidy=True)


def versions_of(
    db: Connection, dataset_id: str, number: int | None = None, most: int | None = None
) -> list[VersionRecord]:
    """Newest first."""
    query = select(versions).filter_by(dataset_id=dataset_id, **({"number": number} if number else {}))
    rows = db.execute(query.order_by(versions.c.number.desc()).limit(most))
    return [VersionRecord(VersionInfo.model_validate(row.info), row.listing) for row in rows]


def version(db: Connection, dataset_id: str, number: int | None = None) -> VersionRecord | None:
    """By default the current one."""
    return next(iter(versions_of(db, dataset_id, number, 1)), None)


def add_volume(db: Connection, record: VolumeRecord) -> None:
    db.execute(insert(volumes), vars(record))


def remove_volume(db: Connection, volume_id: str) -> None:
    db.execute(delete(volumes).where(volumes.c.id == volume_id))


def find_volumes(db: Connection, /, **wanted: str) -> list[VolumeRecord]:
    return [VolumeRecord(**row._mapping) for row in db.execute(select(volumes).filter_by(**wanted).order_by("name"))]


def _folder_key(db: Connection, record: FolderRecord) -> dict[str, str]:
    options = json.dumps(record.options, sort_keys=True)
    return {"key": record.key, "driver": record.driver, "options": options, "node": own_node(db)}


def put_folder(db: Connection, record: FolderRecord) -> None:
    remove_folder(db, record)
    db.execute(insert(folders), {**_folder_key(db, record), "used_at": record.used_at})


def remove_folder(db: Connection, record: FolderRecord) -> None:
    db.execute(delete(folders).filter_by(**_folder_key(db, record)))


def find_folders(db: Connection, /, **wanted: str) -> list[FolderRecord]:
    """This node's."""
    rows = db.execute(select(folders).filter_by(**wanted, node=own_node(db)))
    return [FolderRecord(row.key, row.driver, json.loads(row.options), row.used_at) for row in rows]


def give_up_node(db: Connection, node: str) -> None:
    """Its datasets pass to this one, since their store may be elsewhere. Its volumes are lost."""
    db.execute(update(datasets).where(datasets.c.node == node).values(node=own_node(db)))
    for table in (volumes, folders):
        db.execute(delete(table).where(table.c.node == node))
