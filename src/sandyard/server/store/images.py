"""Images' records. Their blobs are files."""

import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, cast

from sqlalchemy import Connection, Row, delete, insert, select, update

from sandyard.model.image import DIGEST, Image, ImageInfo, Reference
from sandyard.model.sandbox import moment
from sandyard.server.store import queries
from sandyard.server.store.sandboxes import NOT_CLEANED_UP
from sandyard.server.store.tables import images, sandboxes

# Callers see only the first four. `cached` ones can be made again, and a `held` one is a sandbox's, and was replaced.
Source = Literal["pulled", "imported", "built", "committed", "template", "snapshot", "cached", "held"]
_OWN = "imported", "built", "committed"
_VISIBLE = images.c.source.in_(("pulled", *_OWN))


def size_of(some: Iterable[Image]) -> int:
    """Add up the images' blobs and unpacked layers, counting each once."""
    sizes = {}
    for image in some:
        for layer, chain in zip(image.layers, image.chain(), strict=True):
            sizes.update({layer.digest: layer.size, chain: layer.unpacked_size})
    return sum(sizes.values())


@dataclass(frozen=True)
class ImageRecord:
    tenant: str
    name: str
    source: Source
    image: Image
    added_at: float = field(default_factory=time.time)
    used_at: float = field(default_factory=time.time)

    def info(self) -> ImageInfo:
        image = self.image
        return ImageInfo(
            name=self.name,
            digest=image.digest,
            arch=image.arch,
            source=cast(Any, self.source),
            size=size_of([image]),
            layers=len(image.layers),
            env=image.env,
            user=image.user,
            workdir=image.workdir,
            added_at=moment(self.added_at),
            used_at=moment(self.used_at),
        )


def add(db: Connection, record: ImageRecord) -> None:
    image = record.image
    db.execute(
        insert(images),
        vars(record) | {"image": image.model_dump(exclude={"startup"}), "arch": image.arch, "digest": image.digest},
    )


def remove(db: Connection, record: ImageRecord) -> None:
    db.execute(delete(images).filter_by(tenant=record.tenant, name=record.name, arch=record.image.arch))


def remove_named(db: Connection, tenant: str, name: str) -> None:
    db.execute(delete(images).where(images.c.tenant == tenant, images.c.name == name))


def find(db: Connection, /, **wanted: str) -> list[ImageRecord]:
    return queries.load(db, ImageRecord, select(images).filter_by(**wanted))


def visible(db: Connection, tenant: str) -> list[ImageRecord]:
    query = select(images).where(images.c.tenant == tenant, _VISIBLE).order_by(images.c.name, images.c.arch)
    return queries.load(db, ImageRecord, query)


def digests(db: Connection) -> set[str]:
    return set(db.scalars(select(images.c.digest)))


def named(db: Connection, tenant: str, name: Reference) -> list[ImageRecord]:
    """Return the images of this name in every architecture. A digest finds an image under any tag."""
    digest = name.digest or (str(name) if re.fullmatch(DIGEST, str(name)) else None)
    match = images.c.digest == digest if digest else images.c.name == str(name)
    records = queries.load(db, ImageRecord, select(images).where(images.c.tenant == tenant, match, _VISIBLE))
    return [record for record in records if not name.digest or Reference.parse(record.name).name == name.name]


def count_own(db: Connection, tenant: str) -> int:
    return queries.count(db, images.c.tenant == tenant, images.c.source.in_(_OWN))


def note_use(db: Connection, tenant: str, digest: str) -> None:
    db.execute(update(images).where(images.c.tenant == tenant, images.c.digest == digest), {"used_at": time.time()})


def users(db: Connection) -> list[Row[str, str, str]]:
    """Return the ID, tenant and image digest of each sandbox that may still be using an image."""
    query = select(sandboxes.c.id, sandboxes.c.tenant, sandboxes.c.image_digest)
    return list(db.execute(query.where(NOT_CLEANED_UP, sandboxes.c.image_digest.is_not(None))))


def in_use(db: Connection, tenant: str) -> set[str]:
    return {row.image_digest for row in users(db) if row.tenant == tenant}


def forget_held(db: Connection) -> None:
    if held := find(db, source="held"):
        needed = {(row.tenant, row.image_digest) for row in users(db)}
        for record in (record for record in held if (record.tenant, record.image.digest) not in needed):
            remove(db, record)
