"""Finds the user and the home folder that a call acts with, as E2B would. The first call in each boot prepares it."""

import base64
import posixpath
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Annotated

from sandyard.model.access import Permission
from sandyard.model.errors import FileError, SandyardError, invalid
from sandyard.model.files import PathRequest
from sandyard.model.process import Command
from sandyard.model.sandbox import SandboxInfo
from sandyard.model.units import MIB
from sandyard.model.validation import parse
from sandyard.server.api.e2b import labels, pausing
from sandyard.server.api.e2b.calls import Boot, E2bCall
from sandyard.server.api.inputs import From
from sandyard.server.api.v1 import files, processes

USER = "user"
BASH = "/bin/bash"


@dataclass(frozen=True)
class UserContext:
    sandbox_id: str
    boot: Boot
    user: str | None  # None for the image's own
    home: str

    def absolute(self, path: str) -> str:
        path = self.home + path[1:] if path == "~" or path.startswith("~/") else posixpath.join(self.home, path)
        return "/" + posixpath.normpath(path).lstrip("/")

    def target(self, path: str) -> PathRequest:
        return parse(PathRequest, {"path": self.absolute(path), "user": self.user})


async def _read_table(call: E2bCall, sandbox_id: str, path: str) -> list[list[str]]:
    """Return the rows of /etc/passwd or /etc/group, padded. They are reversed, so that the first of a name wins."""
    text = b""
    with suppress(FileError):
        async with aclosing(await files.read_file(call.for_lookup(), sandbox_id, PathRequest(path=path))) as pieces:
            async for piece in pieces:
                text += piece
                if len(text) > MIB:
                    break
    return [line.split(":") + [""] * 5 for line in reversed(text.decode(errors="replace").splitlines())]


async def read_accounts(call: E2bCall, sandbox_id: str, boot: Boot) -> None:
    users = await _read_table(call, sandbox_id, "/etc/passwd")
    groups = await _read_table(call, sandbox_id, "/etc/group")
    boot.homes = {row[0]: row[5] or "/" for row in users}
    boot.users = {row[2]: row[0] for row in users}
    boot.groups = {row[2]: row[0] for row in groups}


@cache
def _setup_command(*, is_base: bool, has_sudo: bool) -> Command:
    folder = resources.files(__package__) / "inside"
    script = (folder / "prepare.sh").read_text() + (folder / "sudo.py").read_text() + "END_OF_SUDO\n"
    argv = ["/bin/sh", "-s", "prepare-for-e2b", "base" if is_base else "other", "sudo" if has_sudo else ""]
    return Command(command=argv, stdin_base64=base64.b64encode(script.encode()).decode(), user="0", cwd="/", timeout=60)


async def _run_setup(call: E2bCall, info: SandboxInfo, boot: Boot) -> None:
    """Add the account `user`, and start `sudo`. The request ID makes that happen once in a boot, on any server."""
    if labels.TEMPLATE not in info.labels or Permission.EXEC not in call.caller.permissions:
        return
    if not boot.info.other_users:  # as on `host`, whose root and /etc are the machine's own
        return
    once = call.with_request_id(f"e2b-prepare-{info.id}-{boot.info.boot_id}")
    try:
        command = _setup_command(is_base=not info.source_image, has_sudo=not info.no_new_privileges)
        process = await processes.start_process(once, info.id, command)
        await processes.describe_process(call.for_lookup(), info.id, process.id, wait=60)
    except SandyardError as error:
        if error.subtype not in ("user_unavailable", "request_id_reused"):
            raise


async def _prepare(call: E2bCall, info: SandboxInfo, boot: Boot) -> None:
    await _run_setup(call, info, boot)
    await read_accounts(call, info.id, boot)
    try:
        await files.describe_file(call.for_lookup(), info.id, PathRequest(path=BASH))
    except FileError:
        boot.has_bash = False
    try:
        if USER in boot.homes:
            await files.describe_file(call.for_lookup(), info.id, PathRequest(path="/", user=USER))
    except SandyardError as error:
        if error.subtype != "user_unavailable":
            raise
        boot.has_one_uid = True
    boot.is_prepared = True


def _named_user(call: E2bCall) -> str | None:
    if call.scope["path"].endswith("/files"):  # a URL's signature covers no header
        return call.query("username")
    scheme, _, login = call.headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(login).decode().split(":")[0] if scheme == "Basic" else None
    except ValueError:
        raise invalid("the Authorization header names no user") from None


async def _user_context(call: E2bCall, _: object) -> UserContext:
    """Return whom a call acts as. First resume the sandbox and prepare its boot, if it needs that."""
    name = _named_user(call) or USER
    info = await pausing.ensure_running(call.for_lookup(), call.path_params["sandbox"])
    boot = await call.boot_of(info.id)
    async with boot.preparing:
        if not boot.is_prepared:
            await _prepare(call, info, boot)
    if name not in boot.homes and name != USER:
        await read_accounts(call, info.id, boot)
    is_default = name == USER and (boot.has_one_uid or USER not in boot.homes)
    return UserContext(info.id, boot, None if is_default else name, boot.homes.get(name, boot.info.workdir))


Acting = Annotated[UserContext, From(_user_context)]
