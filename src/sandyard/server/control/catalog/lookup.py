"""Finds what a tenant has named, or says that there is no such thing. These run inside a transaction."""

from collections.abc import Iterable
from typing import TypeVar, cast

from sqlalchemy import Connection

from sandyard.model.errors import ErrorCode, Hint, SandyardError, Subtype
from sandyard.server.control.admission import quota
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.control.errors import not_found
from sandyard.server.store import catalog, datasets, uses
from sandyard.server.store.catalog import SnapshotRecord, TemplateRecord
from sandyard.server.store.datasets import DatasetRecord, VersionRecord, VolumeRecord

_T = TypeVar("_T")

MAX_PER_KIND = 1000  # in one tenant; also the revisions of a template


def _one(found: Iterable[_T], kind: str, name: str, advice: str = "") -> _T:
    for record in found:
        return record
    message = f"there is no {kind} {name[:80]!r}{advice}"
    raise not_found(cast(Subtype, f"{kind}_not_found"), message, f"sandyard {kind} list")


def revisions(db: Connection, tenant: str, reference: str) -> list[TemplateRecord]:
    """Return all revisions of NAME, or the one of NAME:REVISION, if there are any."""
    name, colon, revision = reference.partition(":")
    found = catalog.find_templates(db, tenant=tenant, name=name)
    return [record for record in found if not colon or str(record.info.revision) == revision]


def template(db: Connection, tenant: str, reference: str) -> TemplateRecord:
    return _one(reversed(revisions(db, tenant, reference)), "template", reference)


def snapshot(db: Connection, tenant: str, reference: str) -> SnapshotRecord:
    by_id = catalog.find_snapshots(db, tenant=tenant, id=reference)
    return _one(by_id or catalog.find_snapshots(db, tenant=tenant, name=reference), "snapshot", reference)


def dataset(db: Connection, tenant: str, name: str) -> DatasetRecord:
    return _one(datasets.find(db, tenant=tenant, name=name), "dataset", name, "; `sandyard dataset create` makes one")


def volume(db: Connection, tenant: str, name: str) -> VolumeRecord:
    found = datasets.find_volumes(db, tenant=tenant, name=name)
    return _one(found, "volume", name, "; `sandyard volume create` makes one")


def version(db: Connection, record: DatasetRecord, number: int | None) -> VersionRecord:
    if found := datasets.version(db, record.id, number):
        return found
    what = f"version {number}" if number else "version yet; upload one, or mount it with write:none"
    message = f"dataset {record.name} has no {what}"
    raise not_found("version_not_found", message, f"sandyard dataset versions {record.name}")


def _in_use(user: str, kind: str, name: object, hint: Hint) -> SandyardError:
    return SandyardError(ErrorCode.CONFLICT, cast(Subtype, f"{kind}_in_use"), f"{user} uses {kind} {name}", hint=hint)


def check_unused(db: Connection, key: str, kind: str, name: object) -> None:
    for user in uses.users(db, key):
        raise _in_use(f"sandbox {user}", kind, name, Hint(action="inspect", command=f"sandyard describe {user}"))


def check_no_template(db: Connection, tenant: str, source: str, kind: str, name: object) -> None:
    """Raise if a template uses `source`, which is a snapshot's ID or an image's digest."""
    for record in catalog.find_templates(db, tenant=tenant):
        if (record.info.snapshot or record.info.image_digest) == source:
            user = f"{record.info.name}:{record.info.revision}"
            hint = Hint(action="delete", command=f"sandyard template delete {user}")
            raise _in_use(f"template {user}", kind, name, hint)


def check_no_writer(db: Connection, dataset_id: str, name: object) -> None:
    if writer := uses.writer(db, dataset_id):
        message = f"dataset {name} has one writer at a time, and the work of {writer} is not committed or discarded"
        hint = Hint(action="decide", command=f"sandyard delete {writer} --commit")
        raise SandyardError(
            ErrorCode.CONFLICT, "dataset_busy", message, retryable=True, hint=hint, details={"writer": writer}
        )


def check_count(count: int, things: str) -> None:
    if count >= MAX_PER_KIND:
        message = f"there are {MAX_PER_KIND:,} {things}, which is the limit; delete one"
        raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "too_many", message, retryable=True)


def check_templates(db: Connection, tenancy: Tenancy, more: int = 0) -> None:
    """Raise if the tenant has too many templates, counting `more` that are not on record yet."""
    quota.check_templates(tenancy, catalog.count_kept(db, tenancy.name) + more)


def changed(what: str) -> SandyardError:
    message = f"{what} changed in the same instant; try again"
    return SandyardError(ErrorCode.CONFLICT, "changed", message, retryable=True)


def name_in_use(kind: str, name: str) -> SandyardError:
    return SandyardError(ErrorCode.CONFLICT, "name_in_use", f"there is already a {kind} {name!r}; choose another name")
