"""Turns the names in a request into what they stand for now, and holds on to that for its sandbox."""

from collections.abc import Callable

from sqlalchemy import Connection

from sandyard.admission.classes import needs
from sandyard.admission.identity import authorize
from sandyard.catalog import lookup, tokens
from sandyard.catalog.folders import key_of
from sandyard.lifecycle.router import Fleet
from sandyard.model.access import Caller, Permission
from sandyard.model.catalog import Defaults
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.image import Reference
from sandyard.model.mounts import MountInfo
from sandyard.model.request import SandboxRequest
from sandyard.store import images, nodes, sandboxes, uses
from sandyard.store.catalog import TemplateRecord
from sandyard.store.database import Database, own_node
from sandyard.store.datasets import DatasetRecord
from sandyard.store.records import SandboxRecord, Supplies

_NOTHING = Supplies()


def _ready(revisions: list[TemplateRecord]) -> TemplateRecord:
    """The newest that is."""
    for record in reversed(revisions):
        if record.info.status == "ready":
            return record
    info = revisions[-1].info
    what = "is still being prepared" if info.status == "preparing" else f"could not be prepared: {info.error}"
    hint = Hint(action="inspect", command=f"sandyard template describe {info.name}:{info.revision}")
    more = {"retryable": info.status == "preparing", "hint": hint}
    raise SandyardError(ErrorCode.CONFLICT, f"template_{info.status}", f"template {info.name} {what}", **more)  # type: ignore[arg-type]


def _with_defaults(asked: SandboxRequest, filled: SandboxRequest, defaults: Defaults) -> SandboxRequest:
    """The request and its class come first."""
    values = {key: value for key, value in defaults if getattr(filled, key) is None}
    if filled.network and (filled.network != defaults.network or filled.allow):
        values.pop("allow", None)
    return asked.model_copy(update=values | {"template": filled.template, "env": defaults.env | asked.env})


def _source(db: Connection, tenant: str, filled: SandboxRequest) -> tuple[Supplies, Defaults | None]:
    if filled.snapshot:
        snapshot = lookup.snapshot(db, tenant, filled.snapshot)
        supplies = Supplies(image_digest=snapshot.digest, origin=snapshot.origin, snapshot_id=snapshot.info.id)
        defaults = Defaults(env=snapshot.env)
    elif filled.template and (revisions := lookup.revisions(db, tenant, filled.template)):
        info, defaults = (template := _ready(revisions)).info, template.defaults
        supplies = Supplies(image_digest=info.image_digest, origin=template.origin, template=(info.name, info.revision))
    else:
        named = images.named(db, tenant, Reference.parse(filled.image)) if filled.image else []
        return Supplies(driver=named[0].image.over if named else None), None
    image = images.find(db, tenant=tenant, digest=str(supplies.image_digest))[0].image
    return supplies.model_copy(update={"arch": image.arch, "driver": image.over}), defaults


def _pending(db: Connection, dataset: DatasetRecord) -> tuple[str, str]:
    """The folder of its undecided work, and the backend that has it."""
    if (writer := sandboxes.get(db, uses.writer(db, dataset.id) or "")) and writer.placement:
        for position, mount in enumerate(writer.mounts):
            if (mount.source_id, mount.work) == (dataset.id, "awaiting_decision"):
                return key_of(writer.id, position, mount), writer.placement.backend
    message = f"dataset {dataset.name} has no work that awaits a decision"
    raise SandyardError(ErrorCode.NOT_FOUND, "version_not_found", message)


def _mounts(db: Connection, tenant: str, request: SandboxRequest) -> tuple[list[MountInfo], str | None]:
    mounts, backends, homes = [], set(), set()
    for asked in request.datasets:
        record, number, pending = lookup.dataset(db, tenant, asked.name), None, None
        homes.add(record.node)
        if asked.mode == "write":
            lookup.check_no_writer(db, record.id, asked.name)
        if asked.version == "pending":
            pending, backend = _pending(db, record)
            backends.add(backend)
        elif asked.version != "none":
            number = lookup.version(db, record, None if asked.version == "current" else asked.version).info.version
        work = "open" if asked.mode == "write" else None
        more = {"source_id": record.id, "version": number, "pending": pending, "work": work}
        mounts.append(MountInfo.model_validate({**dict(asked), "kind": "dataset", **more}))
    for wanted in request.volumes:
        backends.add((volume := lookup.volume(db, tenant, wanted.name)).backend)
        homes.add(volume.node)
        mounts.append(MountInfo(kind="volume", source_id=volume.id, **dict(wanted)))
    if homes - {own_node(db)}:
        names = " and ".join(sorted(nodes.name_of(db, node) for node in homes | {own_node(db)}))
        raise invalid(f"it and its mounts would be on the servers {names}; make them all through one", "other_node")
    if len(backends) > 1:
        raise invalid(f"its mounts are on the backends {' and '.join(sorted(backends))}, and it can run on only one")
    return mounts, next(iter(backends), None)


class Supplier:
    def __init__(self, database: Database, recovery: Callable[[], float]) -> None:
        self._database, self._recovery = database, recovery
        self.check_no_upload: Callable[[str, str], None] = lambda dataset_id, name: None

    async def resolve(self, caller: Caller, request: SandboxRequest, fleet: Fleet) -> tuple[SandboxRequest, Supplies]:
        filled, tenant = needs(request, fleet.classes)[0].request, caller.tenant
        if filled.template in (None, "base") and not (
            filled.image or filled.snapshot or filled.datasets or filled.volumes
        ):
            return request, _NOTHING
        if request.writes_datasets or any(mount.mode == "write" for mount in request.volumes):
            authorize(caller, Permission.DATA)

        def find(db: Connection) -> tuple[Supplies, Defaults | None, list[DatasetRecord]]:
            (supplies, defaults), (mounts, backend) = _source(db, tenant, filled), _mounts(db, tenant, request)
            more = {"mounts": mounts, "backend": backend, "recovery": self._recovery()} if mounts else {}
            named = [lookup.dataset(db, tenant, mount.name) for mount in request.datasets]
            return supplies.model_copy(update=more), defaults, named

        supplies, defaults, named = await self._database.run(find)
        for record in named:
            await tokens.check(caller, record)
        return _with_defaults(request, filled, defaults) if defaults else request, supplies

    def claim(self, db: Connection, record: SandboxRecord) -> None:
        supplies, tenant, keys = record.grant.supplies, record.tenant, dict[str, str | None]()
        if supplies.serves:
            keys[uses.HELPERS] = None
        if supplies.snapshot_id:
            keys[lookup.snapshot(db, tenant, supplies.snapshot_id).info.id] = None
        if supplies.template:
            keys[lookup.template(db, tenant, "{}:{}".format(*supplies.template)).key] = None
        if record.mounts and (*_mounts(db, tenant, record.request)[0],) != record.mounts:
            raise lookup.changed("one of its datasets or volumes")
        for mount in sorted(record.mounts, key=lambda mount: bool(mount.work)):
            if mount.work:
                self.check_no_upload(mount.source_id, mount.name)
            keys[uses.key_of(mount)] = mount.source_id if mount.work else None
        uses.add(db, record.id, keys)
