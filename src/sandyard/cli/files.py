"""`files`: a sandbox's files."""

import hashlib
import itertools
import posixpath
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated

from sandyard import Sandbox
from sandyard.cli.following import text_or_base64
from sandyard.cli.options import Exclude, Group, RequestId, SandboxArgument, UserOption, connect
from sandyard.cli.output import out, plain, table
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.client.receiving import DEFAULT_MAX_SIZE
from sandyard.client.sending import TreeUpload, local_errors
from sandyard.model.errors import ErrorCode, FileError, SandyardError, file_error, invalid
from sandyard.model.files import FileEntry, Manifest
from sandyard.model.units import MIB, format_count, format_size

group = Group("Read, write and copy a sandbox's files. Relative paths start in /workspace.")

Remote = Annotated[str, Argument("PATH", "A path in the sandbox.")]
Folder = Annotated[str, Argument("[FOLDER]", "A folder in the sandbox.")]
Limit = Annotated[int | None, Option("N", "Stop after this many.")]
UnsafeLinks = Annotated[bool, Flag("Keep links that can lead outside the destination.", "--unsafe-links")]

_MAX_NAMED = 10
_TYPE_LETTERS = {"file": "-", "directory": "d", "symlink": "l", "other": "?"}


@contextmanager
def as_bad_input() -> Iterator[None]:
    """Report a local path that cannot be used as a mistake on the command line."""
    try:
        yield
    except FileError as error:
        error.code = ErrorCode.INVALID_ARGUMENT
        raise


def report_left_out(manifest: Manifest) -> None:
    if named := [f"{path} ({why})" for path, why in itertools.islice(manifest.left_out.items(), _MAX_NAMED)]:
        if more := len(manifest.left_out) - len(named):
            named.append(f"and {more:,} more")
        out.note("skipped", plain(f"left out of {manifest.destination}: {'; '.join(named)}"))


def _report(verb: str, manifest: Manifest) -> Manifest:
    files = [item for item in manifest.items if item.type == "file"]
    count = format_count(len(files), "file")
    proof = f"sha256 {files[0].sha256}" if len(manifest.items) == len(files) == 1 else "each by SHA-256"
    if verb == "downloaded" or sys.stderr.isatty():
        out.status(f"{verb} {manifest.destination} ({count}, {format_size(manifest.size)}), verified: {proof}")
    report_left_out(manifest)
    return manifest


def upload_with_progress(
    box: Sandbox, local: str, remote: str, exclude: Sequence[str] | None, user: str | None, request_id: str
) -> Manifest:
    with out.progress(f"uploading {local}", TreeUpload(local, exclude, None).measure) as bar:
        manifest = box.files.upload(local, remote, exclude=exclude, user=user, on_progress=bar, request_id=request_id)
    return _report("uploaded", manifest)


def download_with_progress(
    box: Sandbox,
    remote: str,
    local: str,
    user: str | None = None,
    max_size: str | None = None,
    *,
    unsafe_links: bool = False,
) -> Manifest:
    with out.progress(f"downloading {remote}") as bar:
        manifest = box.files.download(
            remote, local, user=user, max_size=max_size or DEFAULT_MAX_SIZE, on_progress=bar, unsafe_links=unsafe_links
        )
    return _report("downloaded", manifest)


def _show_entries(entries: list[FileEntry], *, paths: bool) -> None:
    rows = [
        (
            _TYPE_LETTERS[entry.type] + stat.filemode(entry.mode)[1:],
            f"{entry.uid}:{entry.gid}",
            entry.size,
            entry.modified_at,
            (entry.path if paths else entry.name) + (f" -> {entry.target}" if entry.target else ""),
        )
        for entry in entries
    ]
    table(("MODE", "OWNER", "SIZE", "MODIFIED", "PATH" if paths else "NAME"), rows)


def _mode(text: str | None) -> int | None:
    if text is not None and not (0 < len(text) <= 4 and set(text) <= set("01234567")):
        raise invalid(f"--mode {text!r}: write octal digits, such as 755")
    return None if text is None else int(text, 8)


@group.command("write", "sandyard files write dev app.py --source app.py", "echo hi | sandyard files write dev hi.txt")
def write(
    sandbox: SandboxArgument,
    path: Remote,
    source: Annotated[str | None, Option("FILE", "A local file. Default: stdin.")] = None,
    mode: Annotated[str | None, Option("OCTAL", "Default: as it was, or 644.")] = None,
    user: UserOption = None,
    request_id: RequestId = None,
) -> None:
    """Write a file. It appears only when whole."""
    if source is None and sys.stdin.isatty():
        raise invalid("give the contents with --source FILE, or pipe them in")
    with as_bad_input(), local_errors(source or "-"):
        data = sys.stdin.buffer if source in (None, "-") else open(source or "", "rb")  # noqa: SIM115
    with data:
        files = connect(sandbox).files
        written = files.write(path, data, mode=_mode(mode), user=user, request_id=out.request_id(request_id))
    out.status(f"wrote {path} ({format_size(written.size)}), verified: sha256 {written.sha256}")
    out.done(written)


@group.command(
    "read", "sandyard files read dev report.txt", "sandyard files read dev model.bin --destination model.bin"
)
def read(
    sandbox: SandboxArgument,
    path: Remote,
    destination: Annotated[str | None, Option("FILE", "A local file. Default: stdout.")] = None,
    user: UserOption = None,
) -> None:
    """Print a file, or save it."""
    box = connect(sandbox)
    if destination not in (None, "-"):
        if box.files.stat(path, user=user).is_dir:
            raise file_error("EISDIR", path, "in the sandbox", "it is a folder; use `sandyard files download`")
        out.done(download_with_progress(box, path, destination or "", user))
    elif out.json:
        try:
            data = box.files.read(path, user=user, max_size=64 * MIB)
        except SandyardError as error:
            if error.subtype == "too_large":
                error.message = f"{path!r} is larger than the 64 MiB that JSON can carry; use --destination"
            raise
        content = text_or_base64("content", data)
        out.done({"path": path, "size": len(data), "sha256": hashlib.sha256(data).hexdigest(), **content})
    else:
        sys.stdout.buffer.writelines(box.files.stream(path, user=user))


@group.command("upload", "sandyard files upload dev . /workspace --exclude .git --exclude '*.pyc'")
def upload(
    sandbox: SandboxArgument,
    local: Annotated[str, Argument("LOCAL", "A file or a folder.")],
    remote: Annotated[str | None, Argument("[PATH]", "Exactly where. Default: its name.")] = None,
    exclude: Exclude = None,
    user: UserOption = None,
    request_id: RequestId = None,
) -> None:
    """Copy a file or a folder in, keeping modes, links and empty folders."""
    with as_bad_input():
        TreeUpload(local, exclude, None).measure()
    box = connect(sandbox)
    request_id = out.request_id(request_id)
    out.done(upload_with_progress(box, local, remote or last_name(local), exclude, user, request_id))


@group.command("download", "sandyard files download dev dist ./dist")
def download(
    sandbox: SandboxArgument,
    remote: Remote,
    local: Annotated[str | None, Argument("[LOCAL]", "Exactly where. Default: its name.")] = None,
    max_size: Annotated[str | None, Option("SIZE", "Refuse more. Default: 64G.")] = None,
    user: UserOption = None,
    unsafe_links: UnsafeLinks = False,
) -> None:
    """Copy a file or a folder out. Nothing appears until all of it is verified."""
    local = local or last_name(remote)
    out.done(download_with_progress(connect(sandbox), remote, local, user, max_size, unsafe_links=unsafe_links))


def last_name(path: str) -> str:
    name = posixpath.basename(posixpath.normpath(path))
    return "." if name in ("", ".", "..") else name


@group.command("list", "sandyard files list dev /tmp")
def list_(sandbox: SandboxArgument, folder: Folder = ".", limit: Limit = None, user: UserOption = None) -> None:
    """List a folder."""
    items = connect(sandbox).files.list(folder, limit=limit, user=user)
    out.done({"items": items}, lambda _: _show_entries(items, paths=False))


@group.command("find", "sandyard files find dev '*.py' src")
def find(
    sandbox: SandboxArgument,
    name: Annotated[str, Argument("GLOB", "What a name must match.")],
    folder: Folder = ".",
    limit: Limit = None,
    user: UserOption = None,
) -> None:
    """Find entries by name, at any depth."""
    items = connect(sandbox).files.find(name, folder, limit=limit, user=user)
    out.done({"items": items}, lambda _: _show_entries(items, paths=True))


@group.command("stat", "sandyard files stat dev app.py")
def stat_(sandbox: SandboxArgument, path: Remote, user: UserOption = None) -> None:
    """Show one entry."""
    entry = connect(sandbox).files.stat(path, user=user)
    out.done(entry, lambda _: _show_entries([entry], paths=True))


@group.command("mkdir", "sandyard files mkdir dev out/plots")
def mkdir(sandbox: SandboxArgument, path: Remote, user: UserOption = None, request_id: RequestId = None) -> None:
    """Make a folder, and any that are missing above it."""
    connect(sandbox).files.mkdir(path, user=user, request_id=out.request_id(request_id))
    out.done({"path": path})


@group.command("move", "sandyard files move dev draft.txt out/final.txt")
def move(
    sandbox: SandboxArgument,
    path: Remote,
    destination: Annotated[str, Argument("DESTINATION", "Exactly where.")],
    user: UserOption = None,
    request_id: RequestId = None,
) -> None:
    """Move or rename a file or a folder."""
    connect(sandbox).files.move(path, destination, user=user, request_id=out.request_id(request_id))
    out.done({"path": destination})


@group.command("remove", "sandyard files remove dev build --recursive")
def remove(
    sandbox: SandboxArgument,
    path: Remote,
    recursive: Annotated[bool, Flag("A folder with all that is in it.", "--recursive", "-r")] = False,
    user: UserOption = None,
    request_id: RequestId = None,
) -> None:
    """Remove a file, a link or a folder."""
    connect(sandbox).files.remove(path, recursive=recursive, user=user, request_id=out.request_id(request_id))
    out.done({"path": path})


@group.command("watch", "sandyard files watch dev src --recursive", "sandyard files watch dev --limit 1 -o json")
def watch(
    sandbox: SandboxArgument,
    folder: Folder = ".",
    recursive: Annotated[bool, Flag("Also the folders below it.", "--recursive", "-r")] = False,
    limit: Limit = None,
    user: UserOption = None,
) -> None:
    """Print changes in a folder as they happen."""
    if (limit is None and out.json) or (limit is not None and limit < 1):
        raise invalid("--limit must be 1 or more, and is needed with -o json, which prints only at the end")
    with connect(sandbox).files.watch(folder, recursive=recursive, user=user) as changes:
        out.say(f"watching {folder}")
        if out.json:
            out.done({"items": list(itertools.islice(changes, limit))})
            return
        for event in itertools.islice(changes, limit):
            print(f"{event.change:10} {plain(event.path)}", flush=True)
