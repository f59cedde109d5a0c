"""Reads and grows a sandbox's disk, and checks that it has the room that a commit needs."""

import math
import re
from dataclasses import dataclass

from sandyard.backends.contract import failed, refused
from sandyard.backends.e2b.api import read
from sandyard.backends.e2b.bohrium.account import REST, Account, is_transient
from sandyard.backends.envd import guests
from sandyard.backends.envd.client import Envd
from sandyard.backends.hosted.calls import CallError, as_backend_error, only_reading, polls
from sandyard.model.base import Model
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import GIB, format_duration, format_size

USUAL_DISK = 30 * GIB
_SHOWN = 0.95  # of a disk's size, at least, is its file system's
_DF = ["/bin/sh", "-c", "LC_ALL=C df -Pk /"]
_DF_LINE = re.compile(rb" ([0-9]{1,15}) +([0-9]{1,15}) +([0-9]{1,15}) +[0-9]+% +/$", re.MULTILINE)
# The guest is uploaded at the start. Unpacking an archive can give a file any mtime, but not an older ctime.
_CHANGED = (
    f"find / -xdev -ignore_readdir_race -cnewer {guests.FOLDER}/guest -printf '%k\\n'"
    """ | awk '{n += $1} END {printf "%.0f", n}'"""
)


class _Pod(Model):
    pod_uid: str | None = None
    pod_ready: bool | None = None


class _Root(Model):
    requested_bytes: int | None = None
    runtime_target_bytes: int | None = None
    runtime_actual_bytes: int | None = None


class Evidence(_Pod):
    """Holds what Bohrium says of a disk. A missing figure is not known."""

    status: str | None = None
    warnings: list[object] | None = None
    sandbox: _Pod | None = None
    rootfs: _Root | None = None
    pod_uid_unchanged: bool | None = None

    @property
    def pod(self) -> str | None:
        return (self.sandbox and self.sandbox.pod_uid) or self.pod_uid

    @property
    def size(self) -> int | None:
        return (self.rootfs.runtime_actual_bytes or self.rootfs.requested_bytes) if self.rootfs else None

    @property
    def complete(self) -> bool:
        return self.status == "complete" and self.warnings == []

    def shows(self, size: int) -> bool:
        ready = self.sandbox.pod_ready if self.sandbox and self.sandbox.pod_ready is not None else self.pod_ready
        root = self.rootfs or _Root()
        reached = min(root.runtime_target_bytes or 0, root.runtime_actual_bytes or 0)
        return self.complete and ready is True and reached >= size


@dataclass(frozen=True)
class _Use:
    total: int
    used: int
    free: int


def whole_gib(size: float) -> int:
    return math.ceil(size / GIB)


def check_whole(size: int) -> None:
    if size % GIB or size < USUAL_DISK:
        nearest = max(whole_gib(size), USUAL_DISK // GIB)
        message = f"Bohrium's disks have whole GiB, from {format_size(USUAL_DISK)} up; ask for {nearest}G"
        raise refused(message, FailureCategory.CAPACITY_UNAVAILABLE)


def wanted_by(request: SandboxRequest, extra_gib: int) -> int | None:
    """Return the size that a new sandbox's disk must have, if the request states one."""
    if request.disk and request.limits == "best_effort":
        return min(max(whole_gib(request.disk) * GIB, USUAL_DISK), USUAL_DISK + extra_gib * GIB)
    if request.disk:
        check_whole(request.disk)
        _check_allowed(request.disk, extra_gib)
    return request.disk


def _check_allowed(size: int, extra_gib: int) -> None:
    if size > (most := USUAL_DISK + extra_gib * GIB):
        raise refused(f"the account's quota allows {format_size(most)} of disk", FailureCategory.CAPACITY_UNAVAILABLE)


def room_for_commit(used: int, changed: int) -> int:
    """Return the disk that Bohrium advises for a commit, which takes temporary room on it."""
    return max(math.ceil(used * 2.2), used + 3 * changed)


async def _use(envd: Envd) -> _Use | None:
    _, text, _ = await envd.run_with_retries(_DF)
    found = _DF_LINE.search(text)
    return _Use(*(1024 * int(kibibytes) for kibibytes in found.groups())) if found else None


async def _changed(envd: Envd) -> int | None:
    ran, text, _ = await envd.run_with_retries(["/bin/bash", "-o", "pipefail", "-c", _CHANGED])
    return 1024 * int(text) if ran and re.fullmatch(rb"[0-9]{1,15}", text) else None


def _path(provider_id: str) -> str:
    return f"{REST}/sandboxes/{provider_id}/storage"


@dataclass
class Disks:
    _account: Account
    _timeout: float

    async def inspect(self, provider_id: str) -> Evidence:
        return read(Evidence, await self._account.get(_path(provider_id)))

    async def _ask_for(self, provider_id: str, size: int) -> str:
        """Send the resize, which is safe to repeat. Return the pod that it is for."""
        with as_backend_error(made=False):
            with only_reading():
                _check_allowed(size, (await self._account.quota()).extra_gib)
            body = {"target": f"{size // GIB}Gi", "timeout_seconds": math.ceil(self._timeout)}
            accepted = read(Evidence, await self._account.change("PATCH", _path(provider_id), body, repeatable=True))
        if accepted.pod_uid_unchanged is False:
            raise _replaced()
        if not accepted.pod:
            raise failed("Bohrium has accepted the resize, and does not say for which pod; resize again")
        return accepted.pod

    async def _has_grown(self, provider_id: str, pod: str, size: int) -> bool:
        evidence = await self.inspect(provider_id)
        if evidence.pod and evidence.pod != pod:
            raise _replaced()
        return evidence.pod == pod and evidence.shows(size)

    async def grow(self, provider_id: str, envd: Envd, size: int) -> int:
        """Return the file system's capacity, once Bohrium and `df` agree that the same pod has this size."""
        check_whole(size)
        with as_backend_error(made=False), only_reading():
            before = await self.inspect(provider_id)
            has_it = before.complete and (before.size or 0) >= size  # then the quota, which may be lower, is no matter
            if has_it and (use := await _use(envd)) and use.total >= size * _SHOWN:
                return use.used + use.free
        pod = await self._ask_for(provider_id, size)
        with as_backend_error():
            async for _ in polls(self._timeout):
                try:
                    use = await _use(envd) if await self._has_grown(provider_id, pod, size) else None
                    if use and use.total >= size * _SHOWN and await self._has_grown(provider_id, pod, size):
                        return use.used + use.free
                except CallError as error:
                    if not is_transient(error):
                        raise
        waited = f"this backend's resize_timeout of {format_duration(self._timeout)}"
        raise failed(f"its disk had not grown to {format_size(size)} within {waited}; resize again to wait longer")

    async def check_room_for_commit(self, sandbox_id: str, provider_id: str, envd: Envd) -> None:
        """Refuse a commit that could fill the disk. Growing it here would pass by the tenant's quota."""
        if not ((await self.inspect(provider_id)).complete and (use := await _use(envd))):
            raise refused("nothing was saved, since Bohrium cannot say now how much room its disk has; try again")
        if room_for_commit(use.used, use.used) <= use.total:  # it cannot have changed more than it holds
            return
        changed = await _changed(envd)
        needed = room_for_commit(use.used, use.used if changed is None else min(changed, use.used))
        if needed > use.total:
            resize = f"sandyard storage resize {sandbox_id} {whole_gib(needed / _SHOWN)}G"
            message = (
                f"nothing was saved: with {format_size(use.used)} in use, a commit needs a disk of "
                f"{format_size(needed)}, and it has {format_size(use.total)}; remove files, or run `{resize}`"
            )
            raise refused(message, FailureCategory.CAPACITY_UNAVAILABLE)


def _replaced() -> Exception:
    return failed("Bohrium replaced its pod during the resize, so its files and processes may be gone")
