"""Turns a workspace's tar archive into a snapshot that the Agents SDK will restore."""

import copy
import io
import re
import tarfile

from sandyard import ProcessResult
from sandyard.model.errors import invalid
from sandyard.model.units import GIB, format_size

MAX_ARCHIVE = 2 * GIB

_CHANGED = re.compile(r"tar: .*: (file changed as we read it|File removed before we read it|File shrank by .*)")
_SOCKET = re.compile(r"tar: .*: socket ignored")


def only_files_changed(made: ProcessResult) -> bool:
    """Return whether GNU tar exited 1 only because files changed, as a log does. Its archive is then whole."""
    complaints = [line for line in made.stderr.splitlines() if not _SOCKET.fullmatch(line)]
    return made.exit_code == 1 and bool(complaints) and all(map(_CHANGED.fullmatch, complaints))


def restorable(archive: bytes) -> io.BytesIO:
    """Turn hard links into copies and drop pipes, since the SDK refuses a whole snapshot for one of them."""
    try:
        with tarfile.open(fileobj=io.BytesIO(archive), mode="r:") as source:
            return _plain(source) if not all(map(_is_plain, source)) else io.BytesIO(archive)
    except tarfile.TarError as error:
        raise invalid(f"the sandbox's tar did not make an archive: {error}", "bad_archive") from None


def _is_plain(member: tarfile.TarInfo) -> bool:
    return member.isreg() or member.isdir() or member.issym()


def _plain(source: tarfile.TarFile) -> io.BytesIO:
    result, earlier = io.BytesIO(), dict[str, tarfile.TarInfo]()
    with tarfile.open(fileobj=result, mode="w") as target:
        for member in source:
            original = earlier.get(member.linkname) if member.islnk() else member
            if not original or not _is_plain(original):
                continue
            if result.tell() + original.size > MAX_ARCHIVE:
                message = f"with a copy for each hard link, the workspace is over {format_size(MAX_ARCHIVE)}"
                raise invalid(message, "too_large")
            earlier[member.name], entry = original, copy.copy(original)
            entry.name, entry.pax_headers = member.name, {}
            target.addfile(entry, source.extractfile(original) if original.isreg() else None)
    result.seek(0)
    return result
