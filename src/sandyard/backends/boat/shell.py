"""Runs this package's scripts in one Boat sandbox."""

import asyncio
import base64
import re
import secrets
import shlex
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

from boat_sdk.models.command_request import CommandRequest
from boat_sdk.models.command_response import CommandResponse
from boat_sdk.models.file_write_request import FileWriteRequest

from sandyard.backends.boat.api import Api
from sandyard.backends.hosted.calls import CallError
from sandyard.model.errors import outcome_unknown
from sandyard.model.plane import PlaneLostError
from sandyard.model.validation import raw

_T = TypeVar("_T")
HOME = "/home/user"
STATE = f"{HOME}/.sandyard"
_TIME_LIMIT = 600
_ERRNO_NAMES = {
    "No such file or directory": "ENOENT", "Not a directory": "ENOTDIR", "Is a directory": "EISDIR",
    "File exists": "EEXIST", "Permission denied": "EACCES", "Operation not permitted": "EPERM",
    "Directory not empty": "ENOTEMPTY", "Read-only file system": "EROFS", "No space left on device": "ENOSPC",
    "Disk quota exceeded": "EDQUOT", "Device or resource busy": "EBUSY", "File name too long": "ENAMETOOLONG",
    "Too many levels of symbolic links": "ELOOP", "No such device or address": "ENXIO", "Invalid argument": "EINVAL",
    "Bad message": "EBADMSG",
}  # fmt: skip


def quoted(*words: object) -> str:
    """Quote words for bash in ASCII, so that any bytes pass through JSON."""

    def quote(word: str) -> str:
        if word.isascii() and "\r" not in word:
            return shlex.quote(word)
        return "$'" + re.sub(rb"[^\w ./-]", lambda found: b"\\x%02x" % found[0][0], raw(word)).decode() + "'"

    return " ".join(quote(str(word)) for word in words)


@cache
def library(name: str) -> str:
    """Load a shell library. It is sent with each call, so nothing in the sandbox has to be kept up to date."""
    lines = files(__package__).joinpath(name).read_text().splitlines()
    return "".join(f"{line}\n" for line in map(str.strip, lines) if line and not line.startswith("#"))


def errno_of(done: CommandResponse) -> str:
    return _ERRNO_NAMES.get(done.stderr.rstrip().rpartition(": ")[2], "EIO")


class Shell:
    def __init__(self, api: Api, machine: str, state: str) -> None:
        self.api = api
        self.machine = machine
        self.state = state  # the folder that holds this boot's claims, output and scratch files
        self.gone = asyncio.Event()

    def scratch_path(self) -> str:
        return f"{self.state}/scratch-{secrets.token_hex(8)}"

    async def ask(self, method: Callable[..., _T], *arguments: Any, **options: Any) -> _T:
        """Call the API about this machine, and raise errors as a data plane does."""
        try:
            return await self.api.call(method, self.machine, *arguments, **options)
        except CallError as error:
            raise self.explain(error) from None

    def explain(self, error: CallError) -> Exception:
        if error.status == 404 or error.code == "sandbox_not_ready":  # the driver's `find` says whether it has ended
            self.gone.set()
            return PlaneLostError(str(error))
        return error.for_plane()

    async def run(self, script: str, *, repeatable: bool = True) -> CommandResponse:
        request = CommandRequest(command=f"exec bash -c {shlex.quote(script)}", timeoutSeconds=_TIME_LIMIT)
        timeout = 10.0, _TIME_LIMIT + 90.0
        answer = await self.ask(self.api.sdk.command, request, repeatable=repeatable, _request_timeout=timeout)
        if not isinstance(done := answer.actual_instance, CommandResponse):
            raise PlaneLostError("Boat did not wait for a command")
        if done.exit_code is None or done.timed_out:
            raise outcome_unknown("interrupted", "the helper that was doing this in the sandbox was killed", None)
        return done

    async def write(self, path: str, data: bytes) -> None:
        content = base64.b64encode(data).decode()
        await self.ask(self.api.sdk.write_file, FileWriteRequest(path=path, content=content, encoding="base64"))
