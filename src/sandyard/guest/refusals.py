"""Turns a guest's FAIL frame into an error that names the cause and the fix."""

from sandyard.guest.connection import RefusedError
from sandyard.guest.protocol import Subject
from sandyard.model.errors import ErrorCode, SandyardError, file_error, invalid
from sandyard.model.plane import Context, UnknownProcessError

# The guest runs on Linux, whatever the server runs on.
_ERRNO_NAMES = {
    1: "EPERM", 2: "ENOENT", 4: "EINTR", 5: "EIO", 6: "ENXIO", 11: "EAGAIN", 12: "ENOMEM", 13: "EACCES", 16: "EBUSY",
    17: "EEXIST", 18: "EXDEV", 20: "ENOTDIR", 21: "EISDIR", 22: "EINVAL", 23: "ENFILE", 24: "EMFILE", 26: "ETXTBSY",
    27: "EFBIG", 28: "ENOSPC", 29: "ESPIPE", 30: "EROFS", 31: "EMLINK", 32: "EPIPE", 36: "ENAMETOOLONG",
    38: "ENOSYS", 39: "ENOTEMPTY", 40: "ELOOP", 74: "EBADMSG", 75: "EOVERFLOW", 95: "ENOTSUP", 122: "EDQUOT",
}  # fmt: skip

_EXHAUSTION_MESSAGES = {
    "EAGAIN": "the sandbox is at its limit of processes; kill some, or ask for a higher max_processes",
    "ENOMEM": "the sandbox is out of memory; kill a process, or ask for more memory",
    "EMFILE": "the sandbox has too many calls, files or watches open at once; let some of them end",
    "ENOSPC": "the limit on file watches or on terminals is reached; watch a smaller folder, or close a terminal",
    "EDQUOT": "the sandbox has run its 1,000,000 commands; create another",
}


def guest_too_old(action: str) -> SandyardError:
    """Return the error for a request that needs a feature which the sandbox's guest lacks."""
    message = (
        f"this sandbox was started by an earlier release of Sandyard, and its guest cannot {action}; "
        "create a new sandbox, and copy over the files that you need"
    )
    return SandyardError(ErrorCode.UNSUPPORTED, "guest_too_old", message)


def explain(refusal: RefusedError, context: Context | None, action: str = "do this") -> Exception:
    error = _cause(refusal, context, action)
    if refusal.changed and isinstance(error, SandyardError):
        error.code = ErrorCode.PARTIAL_FAILURE
        error.effect = "applied"
        error.retryable = False
        error.message += "; what was changed before that stays changed"
    return error


def _cause(refusal: RefusedError, context: Context | None, action: str) -> Exception:
    name = _ERRNO_NAMES.get(refusal.errno, f"errno {refusal.errno}")
    match refusal.subject:
        case Subject.PROCESS:
            return UnknownProcessError()
        case Subject.PATH:
            return file_error(name, refusal.detail, "in the sandbox")
        case Subject.STDIN if name == "ESPIPE":
            return invalid("the offset is past what stdin has been given; send the bytes before it first", "stdin_gap")
        case Subject.STDIN:
            return file_error(name, "stdin", "of the process")
        case Subject.CWD if context:
            return file_error(name, context.cwd, "cannot be the working folder")
        case Subject.USER if context and name == "ENOENT":
            message = f"the sandbox has no user or group {context.user!r}; add it, or give a number"
            return invalid(message, "no_such_user")
        case Subject.USER if context:
            message = f"this sandbox cannot act as {context.user!r}: it has no such ID to give; see `sandyard doctor`"
            return SandyardError(ErrorCode.UNSUPPORTED, "user_unavailable", message)
        case Subject.RESOURCES if name == "EINTR":
            message = "something in the sandbox killed the helper that was doing this"
            return SandyardError(ErrorCode.OUTCOME_UNKNOWN, "interrupted", message, effect="unknown")
        case Subject.RESOURCES if name == "EBUSY":
            message = "the sandbox is paused, and must be resumed first"
            return SandyardError(ErrorCode.CONFLICT, "sandbox_paused", message)
        case Subject.RESOURCES if name == "EFBIG":
            message = (
                "the host's disk is nearly out of space or inodes, and this sandbox has used up its share of the rest; "
                "remove files from it with `sandyard files remove`, or delete it"
            )
            return SandyardError(ErrorCode.UNAVAILABLE, "disk_full", message)
        case Subject.RESOURCES:
            message = _EXHAUSTION_MESSAGES.get(name, f"the sandbox ran short of something ({name})")
            return SandyardError(ErrorCode.UNAVAILABLE, "sandbox_exhausted", message, retryable=name != "EDQUOT")
        case Subject.REQUEST if name == "ENOSYS":
            return guest_too_old(action)
        case Subject.REQUEST if name == "EBADMSG":
            return invalid("the upload was cut short, was malformed or failed its checksum", "corrupt_transfer")
    return SandyardError(ErrorCode.INTERNAL, "guest_refused", f"the guest refused the request ({name})")
