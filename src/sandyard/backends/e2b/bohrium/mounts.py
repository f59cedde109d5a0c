"""Asks for the account's network storage, checks what was mounted, and keeps a search from / out of it."""

import fnmatch
import posixpath
import re
from collections.abc import Collection

from sandyard.backends.contract import failed
from sandyard.backends.e2b.bohrium.options import BohriumOptions
from sandyard.backends.envd import guests
from sandyard.backends.envd.client import Envd
from sandyard.model.errors import SandyardError
from sandyard.model.files import FileEntry
from sandyard.model.plane import Context
from sandyard.model.sandbox import FailureCategory

_PERSONAL, _SHARE = "/personal", "/share"
_MAX_IN_ROOT = 100_000
_PASSED_OVER = "file_access", "file_not_found", "not_a_folder"  # as the guest does below the folder that it searches


def metadata_for(options: BohriumOptions) -> dict[str, str]:
    asked = {"mount-user-storage": options.mount_user_storage and "true", "share-subpath": options.share_subpath}
    return {f"bohr.launching.io/{name}": value for name, value in asked.items() if value}


async def checked(envd: Envd, options: BohriumOptions) -> list[str]:
    """Return which of the two are mounted, if that is as configured. A create succeeds even if a mount fails, and a
    template that is bound to a project mounts its disk unasked."""
    ran, table, _ = await envd.run_with_retries(["/bin/cat", "/proc/self/mounts"])
    if not ran:
        raise failed("its mounts could not be read")
    points = [fields[1] for line in table.decode(errors="replace").splitlines() if len(fields := line.split()) > 1]
    found = [top for top in (_PERSONAL, _SHARE) if any(f"{point}/".startswith(f"{top}/") for point in points)]
    if found and not options.mount_user_storage:
        message = f"its template mounts the account's {found[0]}; to allow that, set this backend's mount_user_storage"
        raise failed(message, FailureCategory.POLICY_DENIED)
    expected = [_PERSONAL, _SHARE] if options.project_id else [_PERSONAL]
    if options.mount_user_storage and (missing := [top for top in expected if top not in found]):
        raise failed(f"Bohrium did not mount {missing[0]}, so what is written there would be lost; try again")
    return found


def _matches(name: str, pattern: str) -> bool:
    """Match as the guest does, for which a backslash escapes and `[^` negates."""
    escaped = re.sub(r"\\(.)", lambda found: f"[{found[1]}]" if found[1] in "*?[" else found[1], pattern)
    return fnmatch.fnmatchcase(name, escaped.replace("[^", "[!"))


class Plane(guests.Plane):
    """A search from / names the network mounts, and does not enter them."""

    mounts: Collection[str] = ()

    async def _in_root(self, context: Context, path: str) -> list[FileEntry] | None:
        """List the folder if it is the root. After a link, `..` may lead somewhere else than it seems to."""
        parts = (whole := posixpath.join(context.cwd, path)).split("/")
        if posixpath.normpath(whole).strip("/"):
            return None
        listed = await super().entries(context, path, None, _MAX_IN_ROOT)
        in_root = await super().entries(context, "/", None, _MAX_IN_ROOT) if ".." in parts else listed
        return listed if [each.name for each in listed] == [each.name for each in in_root] else None

    async def entries(self, context: Context, path: str, pattern: str | None, limit: int) -> list[FileEntry]:
        if pattern is None or not self.mounts or (in_root := await self._in_root(context, path)) is None:
            return await super().entries(context, path, pattern, limit)
        found: list[FileEntry] = []
        for entry in in_root:
            if len(found) < limit and _matches(entry.name, pattern):
                found.append(entry)
            if len(found) < limit and entry.is_dir and f"/{entry.name}" not in self.mounts:
                try:
                    found += await super().entries(context, entry.path, pattern, limit - len(found))
                except SandyardError as error:
                    if error.subtype not in _PASSED_OVER:
                        raise
        return found
