"""The errors that many parts of the server raise in the same form."""

from sandyard.model.errors import ErrorCode, Hint, SandyardError, Subtype


def not_found(subtype: Subtype, message: str, list_command: str) -> SandyardError:
    return SandyardError(ErrorCode.NOT_FOUND, subtype, message, hint=Hint(action="list", command=list_command))


def unsupported(subtype: Subtype, message: str) -> SandyardError:
    return SandyardError(ErrorCode.UNSUPPORTED, subtype, message, hint=Hint(action="list", command="sandyard backends"))
