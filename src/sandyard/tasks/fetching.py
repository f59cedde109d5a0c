"""Downloads the artifacts into the staging folder, before any check can change them."""

import fnmatch
import glob
import posixpath
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from sandyard.client._sync.sandbox import Sandbox
from sandyard.model.errors import SandyardError, invalid
from sandyard.tasks.journal import raise_if_fatal, with_retries
from sandyard.tasks.records import Fetched
from sandyard.tasks.spec import ArtifactSpec

MAX_MATCHES = 10_000
MAX_FILES = 100_000

MISSING = "it does not exist"


def _below(box: Sandbox, folder: str, parts: list[str]) -> Iterator[str]:
    """Match a glob in the sandbox as a shell with globstar does: `*` and `**` skip names that start with a dot."""
    part, rest = parts[0], parts[1:]
    if rest and not glob.has_magic(part):
        yield from _below(box, posixpath.join(folder, part), rest)
        return
    try:
        entries = with_retries(box.files.list, folder or ".")
    except (FileNotFoundError, NotADirectoryError):
        return
    if part == "**" and rest:
        yield from _below(box, folder, rest)
    for entry in entries:
        path = posixpath.join(folder, entry.name)
        if (entry.name.startswith(".") and not part.startswith(".")) or not fnmatch.fnmatchcase(entry.name, part):
            continue
        if not rest and entry.type != "other":
            yield path
        elif rest and entry.is_dir:
            yield from _below(box, path, parts if part == "**" else rest)


def _matches(box: Sandbox, pattern: str) -> list[str]:
    """Return the paths that a pattern matches. An existing name, such as `plot[1].png`, is taken literally."""
    try:
        with_retries(box.files.stat, pattern)
        return [pattern]
    except (FileNotFoundError, NotADirectoryError):
        if not glob.has_magic(pattern):
            return []
    found: dict[str, None] = {}
    for path in _below(box, "/" if pattern.startswith("/") else "", pattern.lstrip("/").split("/")):
        found[path] = None
        if len(found) > MAX_MATCHES:
            raise invalid(f"it matches more than the limit of {MAX_MATCHES:,} paths; name their folder instead")
    return sorted(found)


def _local_path(remote: str, workdir: str) -> str:
    """Return a path below the export's folder. The names come from the sandbox, so they are checked."""
    path = posixpath.normpath(posixpath.join(workdir, remote))
    if ".." in remote.split("/") or "\0" in remote:
        raise invalid(f"the sandbox gave the path {remote[:80]!r}")
    return posixpath.relpath(path, workdir if f"{path}/".startswith(f"{workdir.rstrip('/')}/") else "/")


def staged(staging: Path, index: int) -> Path:
    return staging / str(index)


def _fetch_one(box: Sandbox, spec: ArtifactSpec, number: int, staging: Path, fetched: list[Fetched]) -> None:
    workdir, room = box.latest.workdir or "/", spec.max_size
    for remote in _matches(box, spec.path):
        root = partial(Fetched, artifact=number, remote=remote, path=_local_path(remote, workdir))
        local = staged(staging, len(fetched))
        try:
            manifest = with_retries(box.files.download, remote, local, max_size=room)
        except FileNotFoundError:
            fetched.append(root(problem="it is a link to nothing"))
            continue
        room -= manifest.size
        count = len(manifest.items) + len(manifest.skipped)
        if count + sum(len(each.items) + len(each.skipped) for each in fetched) > MAX_FILES:
            raise invalid(f"the artifacts hold more than the limit of {MAX_FILES:,} files; pack them into an archive")
        fetched.append(root(is_folder=local.is_dir(), items=manifest.items, skipped=manifest.skipped))


def remove_tree(path: Path) -> None:
    """Remove a tree, even if a sandbox made its folders read-only."""
    if path.is_dir() and not path.is_symlink():
        make_readable(path)
        shutil.rmtree(path)


def make_readable(path: Path) -> None:
    """Make a tree readable. A sandbox can give its files modes under which their owner here cannot read them."""
    if not path.is_symlink():
        path.chmod(path.stat().st_mode | (0o700 if path.is_dir() else 0o400))
        for inner in path.iterdir() if path.is_dir() else ():
            make_readable(inner)


def fetch(box: Sandbox, specs: list[ArtifactSpec], staging: Path, fetched: list[Fetched]) -> None:
    """Download the artifacts, appending to `fetched` so that what has arrived is known even if this raises."""
    remove_tree(staging)
    for number, spec in enumerate(specs):
        try:
            _fetch_one(box, spec, number, staging, fetched)
            found = [each for each in fetched if each.artifact == number]
            judged = any(each.problem or any(item.type == "file" for item in each.items) for each in found)
            problem = None if judged else "it holds no file" if found else MISSING
        except SandyardError as error:
            raise_if_fatal(error)
            problem = MISSING if isinstance(error, FileNotFoundError) else error.message
        if problem:
            fetched.append(Fetched(artifact=number, remote=spec.path, path=spec.path, problem=problem))
