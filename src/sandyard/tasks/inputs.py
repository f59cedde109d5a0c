"""Finds a task's inputs on this machine, and tells whether they have changed."""

import difflib
import glob
import hashlib
import os
import posixpath
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from sandyard.client.sending import TreeUpload
from sandyard.model.base import to_json
from sandyard.model.errors import invalid
from sandyard.model.files import ManifestEntry
from sandyard.tasks.records import InputRecord
from sandyard.tasks.spec import InputSpec

RUNS_FOLDER = "sandyard-runs"
MOST_SEARCHED = 100_000


@dataclass(frozen=True)
class Upload:
    source: Path
    destination: str
    exclude: tuple[str, ...]

    def tree(self) -> TreeUpload:
        return TreeUpload(self.source, self.exclude, None)

    def record(self, items: Sequence[ManifestEntry]) -> InputRecord:
        """Describe an upload. A folder's hash covers its names, links, contents and executable bits, not times."""
        listing = [(item.path, item.sha256, item.target, bool((item.mode or 0) & 0o100)) for item in items]
        whole = hashlib.sha256(to_json(listing).encode()).hexdigest()
        return InputRecord(
            source=str(self.source),
            path=self.destination,
            size=sum(item.size for item in items),
            sha256=whole if self.source.is_dir() else str(items[0].sha256),
        )


def locate(base: Path, name: str) -> Path | None:
    """Find a file under any spelling: accents have two Unicode forms, and Windows writes backslashes."""
    spellings = name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))
    return next((path for each in spellings if os.path.exists(path := base / os.path.expanduser(each))), None)


def missing(base: Path, name: str) -> str:
    path = base / name
    beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK) and os.path.isdir(path.parent) else []
    close = difflib.get_close_matches(path.name, beside, n=1)
    advice = f"did you mean {close[0]!r}?" if close else "paths start in the task file's folder"
    return f"there is no {name[:200]!r} in {base}; {advice}"


def _default_destination(name: str) -> str:
    path = posixpath.normpath(name)
    return posixpath.basename(path) if path.startswith(("/", "~", "../")) or path == ".." else path


def _own_output(source: Path, out: Path | None) -> list[str]:
    """Return patterns that exclude the output of runs, which must not become the input of the next."""
    inside = [out.relative_to(source.resolve()).as_posix()] if out and source.resolve() in out.parents else []
    return [f"{RUNS_FOLDER}/", *("/" + re.sub(r"[\\*?\[\] ]", r"\\\g<0>", path) + "/" for path in inside)]


def _matching(base: Path, pattern: str) -> list[str]:
    """Match like `glob.glob`, but without following link loops or trying every split among several `**`."""
    parts = re.split("/+", pattern.lstrip("/"))
    seen: set[tuple[str, int]] = set()  # each path, with the number of parts that it has matched
    waiting = deque([("/" if pattern.startswith("/") else "", 0)])
    while waiting:
        if (state := waiting.popleft()) in seen:
            continue
        seen.add(state)
        if len(seen) + len(waiting) > MOST_SEARCHED:
            message = f"{pattern[:200]!r} leads to more than the limit of {MOST_SEARCHED:,} paths"
            raise invalid(f"{message}; name their folder instead")
        path, done = state
        if done == len(parts):
            continue
        is_deep, is_last = parts[done] == "**", done == len(parts) - 1
        if (is_deep or not parts[done]) and (path or not is_last):  # either can match the folder itself
            waiting.append((path, done + 1))
        for name in glob.glob(parts[done] + ("" if is_last else "/"), root_dir=base / path) if parts[done] else ():
            found = base / path / name
            if not (is_deep and found.is_dir()):
                waiting.append((path + name, done + 1))
            elif not (found.is_symlink() and _leads_back(found)):
                waiting.append((posixpath.join(path + name, ""), done))
    return sorted(posixpath.normpath(path) for path, done in seen if done == len(parts) and path)


def _leads_back(link: Path) -> bool:
    return any(map(link.samefile, link.parents))


def uploads_of(spec: InputSpec, base: Path, out: Path | None) -> list[Upload]:
    if source := locate(base, spec.source):
        name = spec.source if source == base / spec.source else spec.source.replace("\\", "/")
        found = [(source, spec.to or _default_destination(name))]
        if spec.to and spec.to.endswith("/") and source.is_file():
            found = [(source, spec.to + posixpath.basename(name))]
    else:
        names = _matching(base, spec.source)
        found = [
            (base / name, posixpath.join(spec.to, os.path.basename(name)) if spec.to else _default_destination(name))
            for name in names
            if not (out and (base / name).resolve().is_relative_to(out)) and RUNS_FOLDER not in name.split("/")
        ]
    return [
        Upload(source, posixpath.normpath(to), (*spec.exclude, *(_own_output(source, out) if source.is_dir() else ())))
        for source, to in found
    ]


def changed(recorded: Iterable[InputRecord], uploads: Sequence[Upload], *, complete: bool) -> list[str]:
    """Return the sandbox paths of changed inputs. Until the upload is `complete`, a missing record is no change."""
    before = {(record.source, record.path): record for record in recorded}
    differing = []
    for upload in uploads:
        earlier = before.pop((str(upload.source), upload.destination), None)
        if upload.record(upload.tree().survey()) != earlier if earlier else complete:
            differing.append(upload.destination)
    return differing + [path for _, path in before]


def sent_hash(recorded: Iterable[InputRecord], path: str) -> str | None:
    """Return the hash of the file that the inputs put at `path` in the sandbox, if any."""
    for record in reversed([*recorded]):
        if path == record.path and os.path.isfile(record.source):
            return record.sha256
        if (inside := PurePosixPath(path)).is_relative_to(record.path) and ".." not in inside.parts:
            local = Path(record.source, inside.relative_to(record.path))
            with suppress(OSError, ValueError):
                if local.is_file():
                    with local.open("rb") as file:
                        return hashlib.file_digest(file, "sha256").hexdigest()
    return None
