"""Puts our guest into a provider's sandbox, and joins it there."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from sandyard.backends.contract import BackendError
from sandyard.backends.e2b.envd import Envd
from sandyard.backends.e2b.line import Line
from sandyard.backends.hosted.calls import CallError, persist
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.guest.connection import Connection
from sandyard.model.plane import NonsenseError, PlaneLostError
from sandyard.model.sandbox import FailureCategory

WORKDIR = "/workspace"

_FOLDER = "/var/lib/sandyard-guest"
_TIDY_PATIENCE = 10
_SHELLS_OWN = {"_", "HOME", "LOGNAME", "MAIL", "OLDPWD", "PWD", "SHLVL", "USER"}

# Safe to repeat: the first key stays, and a second guest exits, since the first has its mailbox.
_START = f"""
set -e
[ "$(uname -m)" = "$2" ] || {{ echo "it runs $(uname -m), not $2; set this backend's arch" >&2; exit 1; }}
printf '\\0'; env -0
cd {_FOLDER}; chmod 700 . "$1"; mv -f "$1" guest
tr -d - </proc/sys/kernel/random/uuid >"$1"; ln "$1" key 2>/dev/null || true; rm "$1"
export SANDYARD_GUEST_KEY=$(cat key)
./guest --logs {_FOLDER} --workdir {WORKDIR} --owner root </dev/null >/dev/null 2>>log &
for _ in {{1..500}}; do ./guest --join </dev/null >/dev/null 2>&1 && exit; sleep 0.02; done
cat log >&2; exit 1
"""
_NO_GUEST = 86
_JOIN = ["/bin/sh", "-c", f"cd {_FOLDER} && SANDYARD_GUEST_KEY=$(cat key) ./guest --join || exit {_NO_GUEST}"]


class NoGuestError(BackendError):
    def __init__(self) -> None:
        super().__init__(FailureCategory.INFRASTRUCTURE_ERROR, "its guest was killed or removed from within")


class Plane(GuestPlane):
    def __init__(self, connection: Connection, end: Callable[[], Awaitable[object]]) -> None:
        super().__init__(connection)
        self._end = end

    async def shut_down(self) -> None:
        """The provider would go on charging for a sandbox whose guest has exited."""
        with suppress(BackendError):
            await self._end()


async def install(envd: Envd, guest: Path, arch: str) -> dict[str, str]:
    """Returns the variables that a login shell has there."""
    program = await asyncio.to_thread(guest.read_bytes)

    async def attempt() -> tuple[bool, bytes, bytes]:
        name = f"upload-{secrets.token_hex(8)}"  # a program that runs cannot be written to
        await envd.upload(f"{_FOLDER}/{name}", program)
        return await envd.run(["/bin/bash", "-l", "-c", _START, "sandyard", name, arch])

    succeeded, stdout, stderr = await persist(attempt, repeatable=True)
    if not succeeded:
        said = envd.words(stderr.decode(errors="replace").strip())
        raise BackendError(FailureCategory.IMAGE_FAILURE, f"the guest did not start in its template: {said}")
    entries = (entry.partition("=") for entry in stdout.decode(errors="replace").split("\0")[1:-1])
    return {name: value for name, _, value in entries if name.isidentifier() and name not in _SHELLS_OWN}


async def hang_up_others(envd: Envd) -> None:
    """envd keeps a command whose client has gone, and the guest takes only 64 connections."""
    with suppress(CallError, TimeoutError):
        async with asyncio.timeout(_TIDY_PATIENCE):
            for pid in await envd.running(_JOIN):
                with suppress(CallError):
                    await envd.close_stdin(pid)


async def join(envd: Envd, tasks: Tasks) -> Connection:
    async def attempt() -> Connection:
        tasks.spawn((line := Line(envd, _JOIN)).carry())
        try:
            return await Connection.open(line.source, line)
        except NonsenseError:
            raise
        except PlaneLostError as loss:
            if line.exit_code == _NO_GUEST:
                raise NoGuestError from None
            said = envd.words(line.stderr.decode(errors="replace").strip() or loss)
            raise line.failure or CallError(f"its guest did not answer: {said}", in_doubt=True) from None

    return await persist(attempt, repeatable=True)
