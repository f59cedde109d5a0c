"""Translates our errors into the shapes from which E2B's SDKs make their own exceptions."""

from starlette.responses import Response
from starlette.types import Scope

from sandyard.model.errors import ErrorCode, SandyardError, Subtype
from sandyard.server.api.e2b import rpc
from sandyard.server.api.e2b.addressing import is_control
from sandyard.server.api.outputs import STATUS, json_response, retry_after

_RPC_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    429: "resource_exhausted",
    501: "unimplemented",
    502: "unavailable",
    503: "unavailable",
    504: "deadline_exceeded",
    507: "internal",
}
_BY_SUBTYPE: dict[Subtype, int] = {"no_such_user": 401, "disk_full": 507, "command_timed_out": 504, "port_closed": 502}


def not_served(what: str, instead: str = "") -> SandyardError:
    message = f"Sandyard's E2B API does not serve {what}"
    if instead:
        message += f"; {instead}"
    return SandyardError(ErrorCode.UNSUPPORTED, "not_served", message)


def _is_down(error: SandyardError) -> bool:
    return error.subtype in ("sandbox_not_found", "sandbox_paused") or "state" in error.details


def _has_ended(error: SandyardError) -> bool:
    return _is_down(error) and error.subtype.removeprefix("sandbox_") not in ("paused", "stopped", "provisioning")


def _status(error: SandyardError) -> int:
    """Return the HTTP status. An error that may have had an effect never gets one that an SDK retries."""
    if error.code == ErrorCode.UNSUPPORTED:
        return 501
    status = STATUS[error.code]
    return 500 if error.effect != "none" and status in (409, 429, 503) else status


def _for_control_call(error: SandyardError, scope: Scope) -> tuple[int, str]:
    status = _status(error)
    message = error.message
    if _has_ended(error) and error.effect == "none":
        status = 404
    elif status == 409 and scope["path"].endswith("/pause") and error.subtype != "already_paused":
        status = 400  # or the SDKs would take it as done
    elif error.code == ErrorCode.CONFIRMATION_REQUIRED:
        message = f"{error.details['reason']}; confirm that by sending the header Sandyard-Confirm: yes"
    elif error.code == ErrorCode.APPROVAL_REQUIRED:
        message += ", as its idempotency key"
    return status, message


def for_sandbox_call(error: SandyardError) -> tuple[int, str]:
    """Return the status and the message for a call that is addressed to a sandbox."""
    if _is_down(error):  # the SDKs look for these very words
        return 502, f"The sandbox was not found running: {error.message}"
    return _BY_SUBTYPE.get(error.subtype) or _status(error), error.message


def _rpc_error(error: SandyardError) -> dict[str, str]:
    status, message = for_sandbox_call(error)
    code = "already_exists" if error.subtype == "file_exists" else _RPC_CODES.get(status, "unknown")
    return {"code": code, "message": message}


def last_frame(error: SandyardError) -> bytes:
    return rpc.end(_rpc_error(error))


def response_to(error: SandyardError, scope: Scope) -> Response:
    error = error.final()
    status, message = _for_control_call(error, scope) if is_control(scope) else for_sandbox_call(error)
    body: object = {"code": status, "message": message, "error_code": error.subtype}
    if scope["path"].rpartition("/")[0].endswith(rpc.SERVICES):
        if dict(scope["headers"]).get(b"content-type", b"").startswith(rpc.STREAM.encode()):
            return Response(last_frame(error), media_type=rpc.STREAM)
        body = _rpc_error(error)
    may_retry = error.retryable and error.effect == "none" and status in (429, 503)
    headers = retry_after(error)
    if not may_retry:
        headers["Should-Retry"] = "false"
    return json_response(body, status, headers)
