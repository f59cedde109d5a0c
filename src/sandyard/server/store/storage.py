"""Adds up what tenants store, from the records of their images, datasets and folders."""

from collections import Counter
from collections.abc import Collection, Iterable

from sqlalchemy import Connection, exists, func, select

from sandyard.model.sandbox import Cleanup
from sandyard.model.storage import Stored, StoredItem
from sandyard.server.store import images
from sandyard.server.store.datasets import FolderRecord
from sandyard.server.store.images import ImageRecord
from sandyard.server.store.tables import datasets, folders, sandboxes, uses, volumes

_LAST_WRITES = 60  # for how many seconds after its end is on record a sandbox may still be writing


def size_of(records: Iterable[ImageRecord]) -> int:
    """Add up the images' layers and configs, counting each once."""
    some = [record.image for record in records]
    return images.size_of(some) + sum({image.config_digest: image.config_size for image in some}.values())


def can_be_dropped(record: ImageRecord, busy: Collection[str]) -> bool:
    return record.source in ("pulled", "cached", "held") and record.image.digest not in busy


def _item(record: ImageRecord) -> StoredItem | None:
    if record.source == "snapshot":
        return StoredItem(sum(2 * layer.size for layer in record.image.layers[-1:]), "snapshot", record.name)
    if record.source == "template":
        return StoredItem(size_of([record]), "template", ":".join(record.name.split("/")[-2:]))
    return None if record.source in ("cached", "held") else StoredItem(size_of([record]), "image", record.name)


def _data_of(db: Connection, tenant: str) -> list[StoredItem]:
    """Return a tenant's volumes and datasets. A dataset counts its chunks, its copies and its uncommitted work."""
    items = []
    for kind, table in (("dataset", datasets), ("volume", volumes)):
        own = table.c.tenant == tenant, table.c.name.is_not(None)
        query = select(table.c.name, folders.c.size).join(folders, folders.c.source_id == table.c.id).where(*own)
        chunks = db.execute(select(datasets.c.name, datasets.c.size).where(*own)) if table is datasets else ()
        sizes = Counter[str]()
        for name, size in (*chunks, *db.execute(query)):
            sizes[name] += size or 0
        items += [StoredItem(size, kind, name) for name, size in sizes.items()]
    return items


def stored(db: Connection, tenant: str, held: Collection[str] = ()) -> Stored:
    """Add up what a tenant stores. `held` has the digests of images that work under way needs."""
    records, busy = images.find(db, tenant=tenant), {*held, *images.in_use(db, tenant)}
    fixed = [record for record in records if not can_be_dropped(record, busy)]
    without_snapshots = size_of(each for each in fixed if each.source != "snapshot")
    with_snapshots = size_of(fixed)
    data = _data_of(db, tenant)
    items = (item for item in (*map(_item, fixed), *data) if item and item.size)
    return Stored(
        images=without_snapshots,
        snapshots=with_snapshots - without_snapshots,
        cache=size_of(records) - with_snapshots,
        datasets=sum(item.size for item in data if item.kind == "dataset"),
        volumes=sum(item.size for item in data if item.kind == "volume"),
        items=tuple(sorted(items, key=lambda item: -item.size)),
    )


def stored_by_all(db: Connection) -> int:
    data = (int(db.scalar(select(func.sum(table.c.size))) or 0) for table in (datasets, folders))
    return size_of(images.find(db)) + sum(data)


def source_of(db: Connection, folder: FolderRecord) -> str:
    """Return the ID of the volume or the dataset that a folder belongs to."""
    if folder.source_id:
        return folder.source_id
    owner, _, position = folder.key.rpartition("-")
    mounts = db.scalar(select(sandboxes.c.mounts).where(sandboxes.c.id == owner))
    return str(mounts[int(position)]["source_id"]) if mounts else owner or folder.key


def tenants_by_source(db: Connection) -> dict[str, str]:
    queries = (select(table.c.id, table.c.tenant) for table in (datasets, volumes))
    return {row.id: row.tenant for query in queries for row in db.execute(query)}


def may_have_changed(db: Connection, folder: FolderRecord) -> bool:
    """Return whether a sandbox could write to it since it was last measured."""
    if folder.measured_at is None:
        return True
    ended_since = sandboxes.c.ended_at > folder.measured_at - _LAST_WRITES
    lately = (sandboxes.c.cleanup != Cleanup.CONFIRMED.value) | ended_since
    if sandbox_id := folder.key.rpartition("-")[0]:
        return bool(db.scalar(select(exists().where(sandboxes.c.id == sandbox_id, lately))))
    mounted = uses.c.key == folder.key, uses.c.sandbox_id == sandboxes.c.id
    return bool(db.scalar(select(exists().where(*mounted, lately))))
