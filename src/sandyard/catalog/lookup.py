"""Finds what a tenant has named, or says that there is no such thing. These run inside a transaction."""

from collections.abc import Iterable
from typing import TypeVar

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.admission import quota
from sandyard.admission.tenants import Tenancy
from sandyard.lifecycle.requests import Intent
from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.store import catalog, datasets, uses
from sandyard.store.catalog import SnapshotRecord, TemplateRecord
from sandyard.store.datasets import DatasetRecord, VersionRecord, VolumeRecord

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Model)

MOST_OF_A_KIND = 1000  # in one tenant; also the revisions of a template


def _one(found: Iterable[_T], kind: str, name: str, advice: str = "") -> _T:
    for record in found:
        return record
    hint = Hint(action="list", command=f"sandyard {kind} list")
    raise SandyardError(
        ErrorCode.NOT_FOUND, f"{kind}_not_found", f"there is no {kind} {name[:80]!r}{advice}", hint=hint
    )


def revisions(db: Connection, tenant: str, reference: str) -> list[TemplateRecord]:
    """Of NAME, or the one of NAME:REVISION. It may be none."""
    name, colon, revision = reference.partition(":")
    found = catalog.find_templates(db, tenant=tenant, name=name)
    return [record for record in found if not colon or str(record.info.revision) == revision]


def template(db: Connection, tenant: str, reference: str) -> TemplateRecord:
    return _one(reversed(revisions(db, tenant, reference)), "template", reference)


def snapshots(db: Connection, tenant: str, reference: str) -> list[SnapshotRecord]:
    """The one of that ID or name, or none."""
    by_id = catalog.find_snapshots(db, tenant=tenant, id=reference)
    return by_id or catalog.find_snapshots(db, tenant=tenant, name=reference)


def snapshot(db: Connection, tenant: str, reference: str) -> SnapshotRecord:
    return _one(snapshots(db, tenant, reference), "snapshot", reference)


def dataset(db: Connection, tenant: str, name: str) -> DatasetRecord:
    return _one(datasets.find(db, tenant=tenant, name=name), "dataset", name, "; `sandyard dataset create` makes one")


def volume(db: Connection, tenant: str, name: str) -> VolumeRecord:
    found = datasets.find_volumes(db, tenant=tenant, name=name)
    return _one(found, "volume", name, "; `sandyard volume create` makes one")


def version(db: Connection, record: DatasetRecord, number: int | None) -> VersionRecord:
    if found := datasets.version(db, record.id, number):
        return found
    what = f"version {number}" if number else "version yet; upload one, or mount it with write:none"
    hint = Hint(action="list", command=f"sandyard dataset versions {record.name}")
    raise SandyardError(ErrorCode.NOT_FOUND, "version_not_found", f"dataset {record.name} has no {what}", hint=hint)


def check_unused(db: Connection, key: str, kind: str, name: object) -> None:
    for user in uses.users(db, key):
        hint = Hint(action="inspect", command=f"sandyard describe {user}")
        raise SandyardError(ErrorCode.CONFLICT, f"{kind}_in_use", f"sandbox {user} uses {kind} {name}", hint=hint)


def check_no_template(db: Connection, tenant: str, source: str, kind: str, name: object) -> None:
    """`source` is a snapshot's ID, or an image's digest."""
    for record in catalog.find_templates(db, tenant=tenant):
        if (record.info.snapshot or record.info.image_digest) == source:
            user = f"{record.info.name}:{record.info.revision}"
            hint = Hint(action="delete", command=f"sandyard template delete {user}")
            raise SandyardError(ErrorCode.CONFLICT, f"{kind}_in_use", f"template {user} uses {kind} {name}", hint=hint)


def check_no_writer(db: Connection, dataset_id: str, name: object) -> None:
    if writer := uses.writer(db, dataset_id):
        message = f"dataset {name} has one writer at a time, and the work of {writer} is not committed or discarded"
        hint = Hint(action="decide", command=f"sandyard delete {writer} --commit")
        raise SandyardError(
            ErrorCode.CONFLICT, "dataset_busy", message, retryable=True, hint=hint, details={"writer": writer}
        )


def check_count(count: int, things: str) -> None:
    if count >= MOST_OF_A_KIND:
        message = f"there are {MOST_OF_A_KIND:,} {things}, which is the limit; delete one"
        raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "too_many", message, retryable=True)


def check_templates(db: Connection, tenancy: Tenancy, more: int = 0) -> None:
    """`more` is how many are not on record yet."""
    quota.check_templates(tenancy, catalog.count_kept(db, tenancy.name) + more)


def changed(what: str) -> SandyardError:
    message = f"{what} changed in the same instant; try again"
    return SandyardError(ErrorCode.CONFLICT, "changed", message, retryable=True)


def name_in_use(kind: str, name: str) -> SandyardError:
    return SandyardError(ErrorCode.CONFLICT, "name_in_use", f"there is already a {kind} {name!r}; choose another name")


def replay(db: Connection, intent: Intent, model: type[_M]) -> _M | None:
    earlier = intent.earlier(db)
    return model.model_validate(earlier.result).model_copy(update={"replayed": True}) if earlier else None


def done(db: Connection, intent: Intent, answer: _M) -> _M:
    result: JsonValue = answer.model_dump(mode="json")
    intent.record(db, None, "done", result=result)
    return answer
