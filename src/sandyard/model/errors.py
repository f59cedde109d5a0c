"""Sandyard's exception classes, and the JSON form of an error."""

import errno
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, JsonValue

from sandyard.model.base import Model

if TYPE_CHECKING:
    from sandyard.model.process import ProcessResult
    from sandyard.model.subtypes import Subtype as Subtype
else:
    Subtype = str  # a client accepts a subtype that it does not know

Effect = Literal["none", "applied", "unknown"]


class ErrorCode(StrEnum):
    """The broad class of an error, which tells a client what it can do next."""

    INVALID_ARGUMENT = "INVALID_ARGUMENT"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    NOT_FOUND = "NOT_FOUND"
    CONFLICT = "CONFLICT"
    CONFIRMATION_REQUIRED = "CONFIRMATION_REQUIRED"
    APPROVAL_REQUIRED = "APPROVAL_REQUIRED"
    POLICY_DENIED = "POLICY_DENIED"
    QUOTA_EXCEEDED = "QUOTA_EXCEEDED"
    UNSUPPORTED = "UNSUPPORTED"
    UNAVAILABLE = "UNAVAILABLE"
    OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN"
    PARTIAL_FAILURE = "PARTIAL_FAILURE"
    INTERNAL = "INTERNAL"


class Hint(Model):
    """A suggested next step after an error."""

    action: str = Field(description="A word for the step, such as `resume`")
    command: str = Field(description="A shell command that takes the step")


class ErrorInfo(Model):
    """An error. Match it by `code`, `subtype` or `details`, since the wording of `message` may change."""

    code: ErrorCode
    subtype: Subtype = Field(description="The specific cause. A client must accept values that it does not know")
    message: str
    retryable: bool = Field(default=False, description="Whether the same request may succeed later")
    effect: Effect = Field(default="none", description="Whether the request changed anything")
    request_id: str | None = None
    sandbox_id: str | None = None
    process_id: str | None = None
    hint: Hint | None = None
    details: dict[str, JsonValue] = Field(default={}, description="Further facts, which depend on the subtype")


class SandyardError(Exception):
    """An operation failed. A command that merely exits with a failure is a result, not an error.

    `effect` says whether the request changed anything. If a command was running, `result` holds its
    output so far.
    """

    # It is no dataclass, or pydantic and `asdict` would take apart an error that a user's model holds.
    def __init__(
        self,
        code: ErrorCode,
        subtype: Subtype,
        message: str,
        *,
        retryable: bool = False,
        effect: Effect = "none",
        request_id: str | None = None,
        sandbox_id: str | None = None,
        process_id: str | None = None,
        hint: Hint | None = None,
        details: dict[str, JsonValue] | None = None,
    ) -> None:
        Exception.__init__(self, message)
        self.code = code
        self.subtype = subtype
        self.message = message
        self.retryable = retryable
        self.effect = effect
        self.request_id = request_id
        self.sandbox_id = sandbox_id
        self.process_id = process_id
        self.hint = hint
        self.details = details or {}
        self.result: ProcessResult | None = None
        if isinstance(self, OSError):
            builtin: OSError = self
            builtin.errno = getattr(errno, str(self.details.get("errno")), None)
            builtin.filename = self.details.get("path")

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        return error_from, (self.info(),), self.__dict__

    def about(
        self, *, request_id: str | None = None, sandbox_id: str | None = None, process_id: str | None = None
    ) -> "SandyardError":
        """Add the IDs that the error does not carry yet."""
        self.request_id = self.request_id or request_id
        self.sandbox_id = self.sandbox_id or sandbox_id
        self.process_id = self.process_id or process_id
        return self

    def after_acting(self) -> "SandyardError":
        """Record that an earlier step of the failed call took effect."""
        self.effect = "applied" if self.effect == "none" else self.effect
        return self

    def final(self) -> "SandyardError":
        """Prepare the error for the caller: if its effect is unknown, it is not retryable and says how to find out."""
        if self.effect == "unknown" and self.request_id:
            if self.retryable:
                self.code, self.retryable = ErrorCode.OUTCOME_UNKNOWN, False
                self.message = self.message.removesuffix("; try again") + "; the request may have taken effect"
            self.hint = reconcile_hint(self.request_id)
        return self

    def info(self) -> ErrorInfo:
        return ErrorInfo(**{name: getattr(self, name) for name in ErrorInfo.model_fields})


class RefusalError(SandyardError):
    """Admission refused a request. `decision` goes into its event, and is None if no event is needed."""

    def __init__(
        self, code: ErrorCode, subtype: Subtype, message: str, rule: str, decision: str | None = "denied", **more: Any
    ) -> None:
        super().__init__(code, subtype, message, **more)
        self.details["rule"] = self.rule = rule
        self.decision = decision


class CommandError(SandyardError):
    """A command did not exit 0 under `check=True`, or part of its output is lost."""


class FileError(SandyardError, OSError):
    """A file call failed. It is also the built-in error that the same failure raises locally."""


class _NotFound(FileError, FileNotFoundError): ...


class _Exists(FileError, FileExistsError): ...


class _IsAFolder(FileError, IsADirectoryError): ...


class _NotAFolder(FileError, NotADirectoryError): ...


class _Denied(FileError, PermissionError): ...


class _BrokenPipe(FileError, BrokenPipeError): ...


_FILE_ERRORS: dict[str, tuple[type[FileError], ErrorCode, Subtype, str]] = {
    "ENOENT": (_NotFound, ErrorCode.NOT_FOUND, "file_not_found", "no such file or folder"),
    "EEXIST": (_Exists, ErrorCode.CONFLICT, "file_exists", "something else is already there"),
    "EISDIR": (_IsAFolder, ErrorCode.INVALID_ARGUMENT, "is_a_folder", "it is a folder (a directory), not a file"),
    "ENOTDIR": (_NotAFolder, ErrorCode.INVALID_ARGUMENT, "not_a_folder", "a file stands where a folder is needed"),
    "EACCES": (_Denied, ErrorCode.PERMISSION_DENIED, "file_access", "permission denied"),
    "EPERM": (_Denied, ErrorCode.PERMISSION_DENIED, "file_access", "operation not permitted"),
    "EROFS": (FileError, ErrorCode.PERMISSION_DENIED, "read_only", "it is on a read-only file system"),
    "EOVERFLOW": (FileError, ErrorCode.PERMISSION_DENIED, "read_only", "it is one of the host's own, and read-only"),
    "ENOTEMPTY": (FileError, ErrorCode.CONFLICT, "not_empty", "the folder is not empty; remove it recursively"),
    "EBUSY": (FileError, ErrorCode.CONFLICT, "file_busy", "it is a mount point, or is being changed"),
    "ENOSPC": (FileError, ErrorCode.UNAVAILABLE, "disk_full", "the disk is full"),
    "EDQUOT": (FileError, ErrorCode.UNAVAILABLE, "disk_full", "the disk quota is used up"),
    "ENXIO": (FileError, ErrorCode.INVALID_ARGUMENT, "special_file", "it is a device, pipe or socket, not a file"),
    "ELOOP": (FileError, ErrorCode.INVALID_ARGUMENT, "link_loop", "its links go round in a circle"),
    "EMLINK": (FileError, ErrorCode.INVALID_ARGUMENT, "too_deep", "folders are nested more than 255 deep"),
    "ENAMETOOLONG": (FileError, ErrorCode.INVALID_ARGUMENT, "name_too_long", "the name is too long"),
    "EINVAL": (FileError, ErrorCode.INVALID_ARGUMENT, "bad_path", "that cannot be done with this path"),
    "EPIPE": (_BrokenPipe, ErrorCode.CONFLICT, "stdin_closed", "it is closed, or the process has ended"),
}


def file_error(name: str, path: str, where: str, reason: str | None = None) -> FileError:
    """Return the error for the errno called `name`. `where` is "in the sandbox" or "on this machine"."""
    kind, code, subtype, usual = _FILE_ERRORS.get(name) or (FileError, ErrorCode.UNAVAILABLE, "file_error", name)
    return kind(code, subtype, f"{path!r} {where}: {reason or usual}", details={"errno": name, "path": path})


def error_from(info: ErrorInfo) -> SandyardError:
    kind: type[SandyardError] = CommandError if info.subtype in ("command_failed", "output_lost") else SandyardError
    if isinstance(name := info.details.get("errno"), str):
        kind = _FILE_ERRORS[name][0] if name in _FILE_ERRORS else FileError
    return kind(**dict(info))


def invalid(message: str, subtype: Subtype = "bad_request") -> SandyardError:
    return SandyardError(ErrorCode.INVALID_ARGUMENT, subtype, message)


def reconcile_hint(request_id: str | None) -> Hint | None:
    return Hint(action="reconcile", command=f"sandyard describe --request-id {request_id}") if request_id else None


def outcome_unknown(subtype: Subtype, message: str, request_id: str | None) -> SandyardError:
    hint = reconcile_hint(request_id)
    return SandyardError(
        ErrorCode.OUTCOME_UNKNOWN, subtype, message, effect="unknown", request_id=request_id, hint=hint
    )


def internal_error(cause: Exception) -> SandyardError:
    message = f"the server hit a bug ({type(cause).__name__}); its log has the details"
    return SandyardError(ErrorCode.INTERNAL, "bug", message, effect="unknown")
