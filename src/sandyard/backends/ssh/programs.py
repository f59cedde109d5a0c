"""Puts the launcher and the guest on the remote machine. Only this needs its shell, and its basic tools."""

import asyncio
import hashlib
import os
import secrets
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

import asyncssh

from sandyard.backends.linux.seccomp import AUDIT_ARCH
from sandyard.backends.ssh.login import UnreachableError
from sandyard.binaries import binary
from sandyard.model.validation import normalize_arch

Program = Literal["launcher", "guest"]
_PROGRAMS: tuple[Program, ...] = ("launcher", "guest")
_MARK = "sandyard-answer"  # a shell's start-up files may print too
_MAX_OUTPUT = _PIECE = 1 << 16
_SLOWEST = 20_000  # bytes a second

# Whatever ~/.ssh/config says of sessions is meant for people.
SESSION: dict[str, Any] = {"encoding": None, "request_pty": False, "x11_forwarding": False, "env": {}, "send_env": []}


@dataclass(frozen=True)
class InstallLocation:
    """Says where Sandyard keeps its files on a machine."""

    arch: str
    folder: Path

    def program(self, program: Program) -> Path:
        return self.folder / "programs" / _name(program, self.arch)


@cache
def _load(program: Program, arch: str) -> tuple[bytes, str]:
    return (data := binary(program, arch).read_bytes()), hashlib.sha256(data).hexdigest()


def _name(program: Program, arch: str) -> str:
    return f"{program}-{_load(program, arch)[1]}"


def shell_line(script: str, *arguments: str | Path) -> str:
    """Wrap a script for `sh`, since the account's own shell may be of any kind."""
    return shlex.join(["exec", "sh", "-c", script, "sh", *map(str, arguments)])


async def _last_of(reader: asyncssh.SSHReader[bytes]) -> str:
    output = b""
    while piece := await reader.read(_PIECE):
        output = (output + piece)[-_MAX_OUTPUT:]
    return os.fsdecode(output)


async def _run(connection: asyncssh.SSHClientConnection, line: str, data: bytes, timeout: float) -> list[str]:
    """Run a script, and return the lines that it printed after the marker. A slow link gets extra time for `data`."""
    async with asyncio.timeout(timeout + len(data) / _SLOWEST):
        process = await connection.create_process(line, input=data or None, **SESSION)
        if not data:
            process.stdin.write_eof()
        output, errors = await asyncio.gather(_last_of(process.stdout), _last_of(process.stderr))
        await process.wait_closed()
    if process.returncode is None:
        raise ConnectionError("the connection closed")
    before, marked, answer = output.partition(f"{_MARK}\n")
    if not marked or process.returncode:
        said = " ".join((answer if marked else before + errors).split())[-300:] or f"status {process.returncode}"
        if not marked:
            raise UnreachableError("platform", f"the account cannot run commands with sh ({said})")
        raise UnreachableError("folder", f"Sandyard's programs cannot be put there ({said})")
    return answer.splitlines()


_BEGIN = f'exec 2>&1; echo {_MARK}; set -e; umask 077; unset CDPATH; export LC_ALL=C; mkdir -p "$1"; cd "$1"'
_LOOK = (
    f"{_BEGIN}; uname -s; uname -m; pwd -P; id -u; ls -ldn .; "
    'shift; for name; do if [ -x "programs/$name" ]; then sha256sum "programs/$name"; fi; done'
)

# It also removes what a machine that lost power was left with.
_PUT = (
    f'{_BEGIN}; find . -name "partial-*" -mmin +60 -exec rm -f {{}} + || :; '
    'if cat > "$2" && sum=$(sha256sum < "$2") && [ "${sum%% *}" = "${3#*-}" ] && chmod 755 "$2" && mv -f "$2" "$3"; '
    'then exit; fi; rm -f "$2"; echo "$3 did not arrive whole"; exit 1'
)


async def install(connection: asyncssh.SSHClientConnection, folder: str, timeout: float) -> InstallLocation:
    """Send each program, unless it is there already, whole, under the hash of its contents."""
    built = [arch for arch in AUDIT_ARCH if all(binary(program, arch).exists() for program in _PROGRAMS)]
    names = await asyncio.to_thread(lambda: [_name(program, arch) for arch in built for program in _PROGRAMS])
    folder = folder if folder.startswith("/") else f"./{folder.removeprefix('~').lstrip('/')}"
    answer = await _run(connection, shell_line(_LOOK, folder, *names), b"", timeout)
    try:
        system, machine, path, uid, listing, *sums = answer
        mode, _, owner, *_ = listing.split()
    except ValueError:
        raise UnreachableError("platform", f"its shell's answer makes no sense: {answer!r:.300}") from None
    site = InstallLocation(normalize_arch(machine), Path(path))
    if system != "Linux" or site.arch not in AUDIT_ARCH:
        detail = f"sandboxes need Linux on x86_64 or aarch64, and it runs {system[:50]} on {machine[:50]}"
        raise UnreachableError("platform", detail)
    if site.arch not in built:
        remedy = f"SANDYARD_ARCHES={site.arch} pip install --force-reinstall '.[ssh]'  # in a checkout of Sandyard"
        raise UnreachableError("platform", f"this installation has no launcher for {site.arch}", remedy)
    if owner != uid or "w" in mode[4:10]:
        detail = f"the folder {path} must be the account's own, and closed to others' writes; set `folder` to a new one"
        raise UnreachableError("folder", detail)
    for program in _PROGRAMS:
        (data, digest), there = _load(program, site.arch), site.program(program)
        if f"{digest}  programs/{there.name}" not in sums:
            line = shell_line(_PUT, there.parent, f"partial-{secrets.token_hex(8)}", there.name)
            await _run(connection, line, data, timeout)
    return site
