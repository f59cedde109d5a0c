"""Which sandboxes rest on a template or a snapshot, mount a version or a volume, or are attached."""

import hashlib

from sqlalchemy import Connection, insert, select, update

from sandyard.model.mounts import MountInfo
from sandyard.model.sandbox import Cleanup
from sandyard.model.validation import raw
from sandyard.server.store.database import own_node
from sandyard.server.store.records import Attachment
from sandyard.server.store.tables import sandboxes, uses

HELPERS = "helpers"  # the key of every sandbox that the server made for itself


def key_of(mount: MountInfo) -> str:
    return mount.source_id if mount.kind == "volume" else f"{mount.source_id}/{mount.pending or mount.version or 0}"


def key_of_attachment(attachment: Attachment) -> str:
    return f"attached/{attachment.driver}/{hashlib.sha256(raw(attachment.resource.id)).hexdigest()}"


def add(db: Connection, sandbox_id: str, keys: dict[str, str | None]) -> None:
    """Record what a sandbox uses. Each key maps to the dataset that the sandbox writes through it, if any."""
    for key, writes in keys.items():
        db.execute(insert(uses), {"key": key, "sandbox_id": sandbox_id, "writes": writes, "unsettled": bool(writes)})


def follow(db: Connection, sandbox_id: str, mount: MountInfo) -> None:
    writes = mount.source_id if mount.unsettled and mount.work != "discarding" else None
    own = uses.c.sandbox_id == sandbox_id, uses.c.key == key_of(mount)
    db.execute(update(uses).where(*own).values(writes=writes, unsettled=mount.unsettled))


def users(db: Connection, key: str) -> list[str]:
    """Return the sandboxes that use this key, or any key below it."""
    below = (uses.c.key == key) | ((uses.c.key >= f"{key}/") & (uses.c.key <= f"{key}/~"))
    live = (sandboxes.c.cleanup != Cleanup.CONFIRMED.value) | uses.c.writes.is_not(None)
    return [*db.scalars(select(uses.c.sandbox_id).join(sandboxes).where(below, live).distinct())]


def writer(db: Connection, dataset_id: str) -> str | None:
    found: str | None = db.scalar(select(uses.c.sandbox_id).where(uses.c.writes == dataset_id))
    return found


def unsettled(db: Connection) -> list[str]:
    """Return this node's sandboxes that have ended, and whose work is not committed or discarded yet."""
    ended = sandboxes.c.ended_at.is_not(None) & (sandboxes.c.node == own_node(db))
    return [*db.scalars(select(uses.c.sandbox_id).join(sandboxes).where(uses.c.unsettled, ended).distinct())]
