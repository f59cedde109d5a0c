"""Keeps what is in a `RUN --mount=type=cache` from one step to the next, as a volume of the tenant's."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from sandyard.concurrency import KeyedLock
from sandyard.model.access import Permission
from sandyard.model.errors import SandyardError
from sandyard.model.mounts import MOST_MOUNTS, VolumeMount, VolumeRequest, is_within
from sandyard.model.validation import parse
from sandyard.server.control.admission.identity import authorize
from sandyard.server.control.catalog.data_quota import DataQuota
from sandyard.server.control.catalog.volumes import Volumes
from sandyard.server.node.builds.job import Job
from sandyard.server.node.builds.mounts import Mount
from sandyard.server.store import datasets
from sandyard.server.store.database import Database


@dataclass(frozen=True)
class Cache:
    mount: Mount
    origin: list[str]  # identifies the files that it starts with
    archive: Callable[[], AsyncGenerator[bytes]]  # yields those


def _check_alone(cache: Mount, mounts: Sequence[Mount], earlier: Sequence[VolumeMount]) -> None:
    """Raise `ValueError` if a volume cannot stand at the cache's target. It would hide a mount that is in a layer."""
    inner = [each for each in mounts if each is not cache and is_within(each.target, cache.target)]
    if any(each.kind != "secret" for each in inner):
        raise ValueError("another mount lies within it")
    if len(earlier) == MOST_MOUNTS:
        raise ValueError(f"a step keeps at most {MOST_MOUNTS} caches")


class CacheMounts:
    def __init__(self, database: Database, volumes: Volumes, quota: DataQuota) -> None:
        self._database, self._volumes, self._quota = database, volumes, quota
        self._making, self._exclusive = KeyedLock(), KeyedLock()
        self._in_use = Counter[tuple[str, str]]()  # by tenant and name

    def _name(self, cache: Cache, backend: str) -> str:
        mount = cache.mount
        about = [self._database.node, backend, mount.id, mount.uid, mount.gid, mount.mode, cache.origin]
        words = "-".join(re.findall("[A-Za-z0-9]+", mount.id))[-36:].strip("-")
        return f"build-cache-{words}-{hashlib.sha256(json.dumps(about).encode()).hexdigest()[:12]}"

    async def _provide(self, job: Job, cache: Cache, name: str, backend: str) -> None:
        tenant = job.context.tenant
        authorize(job.context.caller, Permission.DATA)
        async with self._making((tenant, name)):
            if job.request.no_cache and name not in job.fresh_caches and self._in_use[tenant, name] == 1:
                with suppress(SandyardError):  # it is not there, or a sandbox has it
                    await self._volumes.delete(job.context.step("volume delete"), name)
            job.fresh_caches.add(name)
            await self._quota.check_not_full(tenant)
            if found := await self._database.run(datasets.find_volumes, tenant=tenant, name=name):
                holder = found[0].backend
            else:
                wanted, context = (
                    VolumeRequest(name=name, backend=job.request.backend),
                    job.context.step("volume create"),
                )
                holder = (await self._volumes.create(context, wanted, job.fleet, cache.archive())).backend
        if holder != backend:
            raise ValueError(f"volumes are kept on backend {holder}; build with --backend {backend}")

    def _release(self, key: tuple[str, str]) -> None:
        self._in_use -= Counter([key])

    @asynccontextmanager
    async def provided(
        self, job: Job, backend: str, caches: Sequence[Cache], mounts: Sequence[Mount]
    ) -> AsyncIterator[list[VolumeMount]]:
        """Yield a volume for each cache that can have one. A cache may always be empty, so the rest start so."""
        volumes: list[VolumeMount] = []
        exclusive = set()
        async with AsyncExitStack() as holds:
            for cache in caches:
                mount, name = cache.mount, self._name(cache, backend)
                self._in_use[job.context.tenant, name] += 1
                holds.callback(self._release, (job.context.tenant, name))
                try:
                    _check_alone(mount, mounts, volumes)
                    mode = "write" if mount.is_writable else "read"
                    volume = parse(VolumeMount, {"name": name, "path": mount.target, "mode": mode})
                    await self._provide(job, cache, name, backend)
                except (ValueError, SandyardError) as error:
                    job.say(f"  the cache at {mount.target} lasts only for this step: {error}")
                    continue
                volumes.append(volume)
                has_secret = any(each.kind == "secret" and is_within(each.target, mount.target) for each in mounts)
                if mount.is_exclusive or has_secret:
                    exclusive.add(name)
            for name in sorted(exclusive):  # in one order, so that two steps cannot wait for each other
                await holds.enter_async_context(self._exclusive((job.context.tenant, name)))
            yield volumes
