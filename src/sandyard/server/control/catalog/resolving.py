"""Turns the names in a request into what they stand for now, and holds on to that for its sandbox."""

from sqlalchemy import Connection

from sandyard.backends.contract import not_attachable
from sandyard.model.access import Caller, Permission
from sandyard.model.catalog import Defaults
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.image import Reference
from sandyard.model.mounts import MountInfo
from sandyard.model.request import SandboxRequest
from sandyard.model.validation import parse
from sandyard.server.control.admission.classes import needs
from sandyard.server.control.admission.identity import authorize
from sandyard.server.control.catalog import lookup
from sandyard.server.control.catalog.data_quota import DataQuota
from sandyard.server.control.catalog.datasets import Datasets, check_token
from sandyard.server.control.catalog.folders import key_of
from sandyard.server.control.config import ConfigFile, Fleet
from sandyard.server.store import images, nodes, sandboxes, uses
from sandyard.server.store.catalog import TemplateRecord
from sandyard.server.store.database import Database, own_node
from sandyard.server.store.datasets import DatasetRecord
from sandyard.server.store.records import ResolvedSources, SandboxRecord

_NOTHING = ResolvedSources()


def _ready(revisions: list[TemplateRecord]) -> TemplateRecord:
    """Return the newest revision that is ready, or raise why there is none."""
    for record in reversed(revisions):
        if record.info.status == "ready":
            return record
    info = revisions[-1].info
    hint = Hint(action="inspect", command=f"sandyard template describe {info.name}:{info.revision}")
    if info.status == "preparing":
        message = f"template {info.name} is still being prepared"
        raise SandyardError(ErrorCode.CONFLICT, "template_preparing", message, retryable=True, hint=hint)
    message = f"template {info.name} could not be prepared: {info.error}"
    raise SandyardError(ErrorCode.CONFLICT, "template_failed", message, hint=hint)


def _with_defaults(asked: SandboxRequest, filled: SandboxRequest, defaults: Defaults) -> SandboxRequest:
    """Fill in the defaults that neither the request nor its class overrides."""
    values = {key: value for key, value in defaults if getattr(filled, key) is None}
    if filled.network and (filled.network != defaults.network or filled.allow):
        values.pop("allow", None)
    env = parse(Defaults, {"env": defaults.env | asked.env}).env  # together they may be over the limit
    return asked.model_copy(update=values | {"template": filled.template, "env": env})


def _source(db: Connection, tenant: str, filled: SandboxRequest) -> tuple[ResolvedSources, Defaults | None]:
    if filled.snapshot:
        snapshot = lookup.snapshot(db, tenant, filled.snapshot)
        resolved = ResolvedSources(image_digest=snapshot.digest, origin=snapshot.origin, snapshot_id=snapshot.info.id)
        defaults = Defaults(env=snapshot.env)
    elif filled.template and (revisions := lookup.revisions(db, tenant, filled.template)):
        template = _ready(revisions)
        info, defaults = template.info, template.defaults
        revision = info.name, info.revision
        resolved = ResolvedSources(image_digest=info.image_digest, origin=template.origin, template=revision)
    else:
        named = images.named(db, tenant, Reference.parse(filled.image)) if filled.image else []
        if named and named[0].image.at_provider:
            return ResolvedSources(origin=filled.image).with_image(named[0].image), None
        return ResolvedSources(driver=named[0].image.over if named else None), None
    image = images.find(db, tenant=tenant, digest=str(resolved.image_digest))[0].image
    return resolved.with_image(image), defaults


def _pending(db: Connection, dataset: DatasetRecord) -> tuple[str, str]:
    """Return the folder of a dataset's undecided work, and the backend that has it."""
    if (writer := sandboxes.get(db, uses.writer(db, dataset.id) or "")) and writer.placement:
        for position, mount in enumerate(writer.mounts):
            if (mount.source_id, mount.work) == (dataset.id, "awaiting_decision"):
                return key_of(writer.id, position, mount), writer.placement.backend
    message = f"dataset {dataset.name} has no work that awaits a decision"
    raise SandyardError(ErrorCode.NOT_FOUND, "version_not_found", message)


def _mounts(db: Connection, tenant: str, request: SandboxRequest) -> tuple[list[MountInfo], str | None]:
    mounts = []
    backends, homes = set(), set()
    for asked in request.datasets:
        record = lookup.dataset(db, tenant, asked.name)
        number = pending = None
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
        volume = lookup.volume(db, tenant, wanted.name)
        backends.add(volume.backend)
        homes.add(volume.node)
        mounts.append(MountInfo(kind="volume", source_id=volume.id, **dict(wanted)))
    if homes - {own_node(db)}:
        names = " and ".join(sorted(nodes.name_of(db, node) for node in homes | {own_node(db)}))
        raise invalid(f"it and its mounts would be on the servers {names}; make them all through one", "other_node")
    if len(backends) > 1:
        raise invalid(f"its mounts are on the backends {' and '.join(sorted(backends))}, and it can run on only one")
    return mounts, next(iter(backends), None)


class Resolver:
    def __init__(self, database: Database, config: ConfigFile, quota: DataQuota, datasets: Datasets) -> None:
        self._database = database
        self._config = config
        self._quota = quota
        self._datasets = datasets

    async def resolve(
        self, caller: Caller, request: SandboxRequest, fleet: Fleet
    ) -> tuple[SandboxRequest, ResolvedSources]:
        """Fill in the defaults of a request's template, and pin all that the request names."""
        filled, tenant = needs(request, fleet.classes)[0].request, caller.tenant
        names_more = filled.image or filled.snapshot or filled.datasets or filled.volumes
        if filled.template in (None, "base") and not names_more:
            return request, _NOTHING
        if request.writes_datasets or any(mount.mode == "write" for mount in request.volumes):
            authorize(caller, Permission.DATA)
            await self._quota.check_not_full(tenant)

        def find(db: Connection) -> tuple[ResolvedSources, Defaults | None, list[DatasetRecord]]:
            resolved, defaults = _source(db, tenant, filled)
            mounts, backend = _mounts(db, tenant, request)
            if mounts:
                recovery = self._config.last_good.datasets.recovery
                resolved = resolved.model_copy(update={"mounts": mounts, "backend": backend, "recovery": recovery})
            return resolved, defaults, [lookup.dataset(db, tenant, mount.name) for mount in request.datasets]

        resolved, defaults, named = await self._database.run(find)
        for record in named:
            await check_token(caller, record)
        return _with_defaults(request, filled, defaults) if defaults else request, resolved

    def claim(self, db: Connection, record: SandboxRecord) -> None:
        """Mark what a sandbox uses, in the transaction that records it, so that nothing is deleted in between."""
        resolved = record.grant.supplies
        tenant = record.tenant
        keys = dict[str, str | None]()
        if resolved.serves:
            keys[uses.HELPERS] = None
        if attached := resolved.attached:
            key = uses.key_of_attachment(attached)
            if holders := uses.users(db, key):
                raise not_attachable(attached.resource.id, f"it is attached already, as {holders[0]}")
            keys[key] = None
        if resolved.snapshot_id:
            keys[lookup.snapshot(db, tenant, resolved.snapshot_id).info.id] = None
        if resolved.template:
            keys[lookup.template(db, tenant, "{}:{}".format(*resolved.template)).key] = None
        if record.mounts and (*_mounts(db, tenant, record.request)[0],) != record.mounts:
            raise lookup.changed("one of its datasets or volumes")
        for mount in sorted(record.mounts, key=lambda mount: bool(mount.work)):
            if mount.work:
                self._datasets.check_no_upload(mount.source_id, mount.name)
            keys[uses.key_of(mount)] = mount.source_id if mount.work else None
        uses.add(db, record.id, keys)
