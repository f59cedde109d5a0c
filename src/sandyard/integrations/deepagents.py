"""A backend for deepagents: `create_deep_agent(backend=SandyardBackend(box))`."""

import asyncio

import anyio
import anyio.to_thread

from sandyard import ErrorCode, FileError, Sandbox, SandyardError
from sandyard.client.endpoint import request_id_or_new
from sandyard.integrations.common import CANNOT_RUN, exit_status, needs_extra, why_ended, why_unrunnable
from sandyard.model.errors import Subtype
from sandyard.model.units import MIB, DurationLike, SizeLike
from sandyard.model.validation import MAX_ARGUMENT_BYTES

with needs_extra("deepagents"):
    from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
    from deepagents.backends.sandbox import BaseSandbox

_ONE_STREAM = "exec 2>&1; "
_PIECE = MAX_ARGUMENT_BYTES // 4  # characters that fit in an argument, whichever they are
_FILE_ERRORS: dict[Subtype, str] = {
    "file_not_found": "file_not_found",
    "file_access": "permission_denied",
    "read_only": "permission_denied",
    "is_a_folder": "is_directory",
}


def _file_problem(error: SandyardError) -> str:
    """Return the error code for one file of a batch. Raise an error of the sandbox, or one of unknown effect."""
    if error.effect == "unknown" or not (isinstance(error, FileError) or error.code == ErrorCode.INVALID_ARGUMENT):
        raise error
    if error.subtype in _FILE_ERRORS:
        return _FILE_ERRORS[error.subtype]
    about_the_path = error.code == ErrorCode.INVALID_ARGUMENT and error.subtype not in ("too_large", "no_such_user")
    return "invalid_path" if about_the_path else error.message


class SandyardBackend(BaseSandbox):
    """A backend that works in `box`, which the caller must delete. `timeout` is for commands that name none."""

    def __init__(
        self,
        box: Sandbox,
        *,
        user: str | int | None = None,
        timeout: DurationLike | None = "10m",
        max_output: SizeLike = 16 * MIB,
    ) -> None:
        self.box = box
        self._user, self._timeout, self._max_output = user, timeout, max_output

    @property
    def id(self) -> str:
        return self.box.id

    def _run(self, command: str, timeout: int | None, request_id: str | None) -> ExecuteResponse:
        for start in range(0, len(command), _PIECE):  # its length alone is no obstacle
            if problem := why_unrunnable(command[start : start + _PIECE]):
                return ExecuteResponse(problem, CANNOT_RUN)
        # An edit travels inside its command, and can be longer than Linux lets an argument be.
        fits = len((_ONE_STREAM + command).encode(errors="replace")) < MAX_ARGUMENT_BYTES
        result = self.box.exec(
            _ONE_STREAM + (command if fits else 'eval "$(cat)"'),
            stdin=None if fits else command,
            user=self._user,
            timeout=self._timeout if timeout is None else timeout or None,
            max_output=self._max_output,
            request_id=request_id,
        )
        output = result.stdout + result.stderr + why_ended(result)
        return ExecuteResponse(output, exit_status(result), result.truncated)

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a shell command. A `timeout` of 0 means no timeout."""
        return self._run(command, timeout, None)

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        """Run a shell command, and kill it if the call is cancelled."""
        request_id = request_id_or_new(None)
        try:
            return await asyncio.to_thread(self._run, command, timeout, request_id)
        except asyncio.CancelledError:
            # Not on the loop's pool, whose threads may all be waiting for commands.
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(self.box.kill_request, request_id)
            raise

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        if not path.startswith("/"):
            return FileUploadResponse(path, error="invalid_path")
        try:
            self.box.files.write(path, content, user=self._user)
        except SandyardError as error:
            return FileUploadResponse(path, error=_file_problem(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        if not path.startswith("/"):
            return FileDownloadResponse(path, error="invalid_path")
        try:
            return FileDownloadResponse(path, self.box.files.read(path, user=self._user))
        except SandyardError as error:
            return FileDownloadResponse(path, error=_file_problem(error))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]
