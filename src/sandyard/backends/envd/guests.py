"""Puts our guest into a provider's sandbox, and joins it there."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

from sandyard.backends.contained import guest_unreachable
from sandyard.backends.contract import BackendError, failed
from sandyard.backends.envd.client import Envd
from sandyard.backends.envd.command_stream import CommandStream
from sandyard.backends.envd.transport import CALL_TIMEOUT
from sandyard.backends.hosted.calls import CallError, with_retries
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.model.errors import SandyardError
from sandyard.model.plane import PlaneLostError, ProtocolError
from sandyard.model.sandbox import FailureCategory

WORKDIR = "/workspace"

FOLDER = "/var/lib/sandyard-guest"
_OWN_SANDBOX = "--workdir", WORKDIR, "--owner", "root"
_CLEANUP_TIMEOUT = 10
_SHELLS_OWN = {"_", "HOME", "LOGNAME", "MAIL", "OLDPWD", "PWD", "SHLVL", "USER"}

# Safe to repeat: the first key stays, and a second guest exits, since the first has its mailbox.
_START = """
set -e
[ "$(uname -m)" = "$2" ] || { echo "it runs $(uname -m), not $2; set this backend's arch" >&2; exit 1; }
printf '\\0'; env -0
cd "$3"; chmod 700 . "$1"; mv -f "$1" guest
tr -d - </proc/sys/kernel/random/uuid >"$1"; ln "$1" key 2>/dev/null || true; rm "$1"
export SANDYARD_GUEST_KEY=$(cat key)
./guest --logs "$3" "${@:4}" </dev/null >/dev/null 2>>log &
for _ in {1..500}; do ./guest --join </dev/null >/dev/null 2>&1 && exit; sleep 0.02; done
cat log >&2; exit 1
"""
_NO_GUEST = 86


def _join_script(folder: str) -> str:
    return f"cd {folder} && SANDYARD_GUEST_KEY=$(cat key) ./guest --join || exit {_NO_GUEST}"


def _join(folder: str) -> list[str]:
    return ["/bin/sh", "-c", _join_script(folder)]


class NoGuestError(BackendError):
    def __init__(self) -> None:
        super().__init__(FailureCategory.INFRASTRUCTURE_ERROR, "its guest was killed or removed from within")


class Plane(GuestPlane):
    delete: Callable[[], Awaitable[object]] | None

    async def shut_down(self) -> None:
        """Delete the sandbox, since the provider would go on charging after its guest has exited."""
        if not self.delete:
            await super().shut_down()
            return
        with suppress(BackendError):
            await self.delete()


async def install(
    envd: Envd, guest: Path, arch: str, folder: str = FOLDER, arguments: Sequence[str] = _OWN_SANDBOX
) -> dict[str, str]:
    """Upload and start the guest. Return the variables that a login shell has there."""
    program = await asyncio.to_thread(guest.read_bytes)

    async def attempt() -> tuple[bool, bytes, bytes]:
        name = f"upload-{secrets.token_hex(8)}"  # a program that runs cannot be written to
        await envd.upload(f"{folder}/{name}", program)
        return await envd.run(["/bin/bash", "-l", "-c", _START, "sandyard", name, arch, folder, *arguments])

    succeeded, stdout, stderr = await with_retries(attempt, repeatable=True)
    if not succeeded:
        said = envd.words(stderr.decode(errors="replace").strip())
        raise BackendError(FailureCategory.IMAGE_FAILURE, f"the guest did not start in its template: {said}")
    entries = (entry.partition("=") for entry in stdout.decode(errors="replace").split("\0")[1:-1])
    return {name: value for name, _, value in entries if name.isidentifier() and name not in _SHELLS_OWN}


async def is_running(envd: Envd, folder: str = FOLDER) -> bool:
    succeeded, _, _ = await envd.run_with_retries(["/bin/sh", "-c", f"({_join_script(folder)}) </dev/null"])
    return succeeded


async def end(envd: Envd, tasks: Tasks, folder: str = FOLDER) -> None:
    """Have the guest kill its commands and exit, if it runs."""
    with suppress(NoGuestError, PlaneLostError, TimeoutError):
        async with asyncio.timeout(CALL_TIMEOUT):
            with closing(await join(envd, tasks, None, folder)) as plane:
                await plane.shut_down()


async def remove(envd: Envd, tasks: Tasks, folder: str = FOLDER) -> None:
    """End the guest, and remove its folder, so that the next one has a key of its own."""
    if await is_running(envd, folder):
        await close_other_connections(envd, folder)
        await end(envd, tasks, folder)
        if await is_running(envd, folder):
            raise failed("its guest has not exited")
    removed, _, _ = await envd.run_with_retries(["/bin/rm", "-rf", folder])
    if not removed:
        raise failed(f"{folder} could not be removed from it")


async def close_other_connections(envd: Envd, folder: str = FOLDER) -> None:
    """End earlier connections. envd keeps a command whose client has gone, and the guest accepts only 64."""
    with suppress(CallError, TimeoutError):
        async with asyncio.timeout(_CLEANUP_TIMEOUT):
            for pid in await envd.running(_join(folder)):
                with suppress(CallError):
                    await envd.close_stdin(pid)


async def join(
    envd: Envd,
    tasks: Tasks,
    delete: Callable[[], Awaitable[object]] | None,
    folder: str = FOLDER,
    kind: type[Plane] = Plane,
) -> Plane:
    """Connect to the guest. With `delete`, that is what the plane's `shut_down` calls."""

    async def attempt() -> Plane:
        tasks.spawn((stream := CommandStream(envd, _join(folder))).carry())
        try:
            return await kind.open(stream.source, stream)
        except ProtocolError:
            raise
        except PlaneLostError as loss:
            if stream.exit_code == _NO_GUEST:
                raise NoGuestError from None
            said = envd.words(stream.stderr.decode(errors="replace").strip() or loss)
            raise stream.failure or CallError(f"its guest did not answer: {said}", in_doubt=True) from None

    plane = await with_retries(attempt, repeatable=True)
    plane.delete = delete
    return plane


@asynccontextmanager
async def using(held: Plane | None, connect: Callable[[], Awaitable[Plane]]) -> AsyncIterator[Plane]:
    """Yield the server's own connection if that is open, since a new one would close it, or else one for this block."""
    try:
        plane = held if held and not held.closed else await connect()
        try:
            yield plane
        finally:
            if plane is not held:
                plane.close()
    except (PlaneLostError, SandyardError, TimeoutError) as error:
        raise guest_unreachable(error) from None
