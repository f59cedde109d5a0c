"""Which server a client talks to, and the rules for trying again."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from urllib.parse import quote, urlencode, urlsplit

from sandyard.home import TENANT_HEADER, Home
from sandyard.model.errors import ErrorCode, ErrorInfo, SandyardError, error_from, invalid, outcome_unknown
from sandyard.model.mounts import TOKEN_HEADER
from sandyard.model.names import check_name
from sandyard.model.validation import check_request_id

RETRY_DELAYS = (0.0, 0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
PASSING_TROUBLES = (
    "sandbox_unreachable",
    "node_unreachable",
    "server_replaced",
    "rate_limited",
)  # safe to repeat under the same request ID
GATEWAY_STATUSES = (502, 503, 504)

Query = Mapping[str, object]


def request_id_or_new(request_id: str | None) -> str:
    return f"req_{secrets.token_hex(12)}" if request_id is None else check_request_id(request_id)


def derived_id(request_id: str, part: object) -> str:
    """The ID of one step of a call that takes several, the same each time that the call is repeated."""
    stem = request_id if len(request_id) <= 100 else hashlib.sha256(request_id.encode()).hexdigest()
    return f"{stem}:{part}"


def token_headers(variables: str | Sequence[str] | None) -> dict[str, str]:
    """A dataset's token is given by the name of a variable, so that it is in no command line or script."""
    names = [variables] if isinstance(variables, str) else variables or []
    for name in names:
        if not (value := os.environ.get(name, "").strip()) or len(value) > 1024:
            shown = (
                f"the variable {name}" if name.isupper() and len(name) < 64 else "that variable"
            )  # it may be a token
            raise invalid(
                f"{shown} must hold a dataset's token, of up to 1,024 characters; give its name, not its value"
            )
    return (
        {TOKEN_HEADER: ",".join(quote(os.fsencode(os.environ[name].strip()), safe="") for name in names)}
        if names
        else {}
    )


def selection(
    labels: Mapping[str, str] | None, state: str | Sequence[str] | None, task_id: str | None, owner: str | None
) -> dict[str, object]:
    return {
        "label": [f"{key}={value}" for key, value in (labels or {}).items()],
        "state": [state] if isinstance(state, str) else [*(state or ())],
        "task_id": task_id,
        "owner": owner,
    }


def segment(identifier: str) -> str:
    """An ID or a name as one part of a route."""
    if identifier in ("", ".", "..") or "/" in identifier or not identifier.isprintable() or len(identifier) > 255:
        raise invalid(f"{identifier[:80]!r} is not an ID or a name")
    return quote(identifier, safe="")


def _key_in_file() -> str:
    if not (path := os.environ.get("SANDYARD_API_KEY_FILE")):
        return ""
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(4096)
    except OSError as error:
        raise invalid(f"cannot read SANDYARD_API_KEY_FILE, {path} ({error.strerror})", "api_key") from None


class Endpoint:
    def __init__(
        self, url: str | None, api_key: str | None, home: str | os.PathLike[str] | None, tenant: str | None = None
    ) -> None:
        url = url or (None if home else os.environ.get("SANDYARD_URL"))
        is_meant_here = bool(api_key or not home)
        api_key = (api_key or os.environ.get("SANDYARD_API_KEY") or _key_in_file()).strip()
        self.api_key = api_key
        self.home = None if url else Home.locate(home)
        self.base = (url or "http://sandyard").strip().rstrip("/")
        self.headers = {"Accept-Encoding": "identity"}
        if tenant := tenant or os.environ.get("SANDYARD_TENANT"):
            try:
                self.headers[TENANT_HEADER] = check_name(tenant)
            except ValueError as error:
                raise invalid(f"tenant: {error}") from None
        if self.home:
            self.headers |= self.home.headers()
            if is_meant_here and re.fullmatch(r"sy_[0-9a-f]{64}", api_key):  # its holder must not act as the operator
                self.headers["Authorization"] = f"Bearer {api_key}"
        elif not _is_http(self.base):
            raise invalid(f"SANDYARD_URL is {url!r}; it must look like https://HOST:PORT", "url")
        elif api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise invalid("SANDYARD_API_KEY holds characters that no key has; copy it again", "api_key")
            self.headers["Authorization"] = f"Bearer {api_key}"

    @staticmethod
    def target(path: str, query: Query | None) -> str:
        pairs = [
            (name, str(item).lower() if isinstance(item, bool) else str(item))
            for name, value in (query or {}).items()
            for item in (value if isinstance(value, list) else [value])
            if item is not None
        ]
        return f"/v1{path}" + (f"?{urlencode(pairs, errors='surrogateescape')}" if pairs else "")

    def unreachable(self, cause: str, request_id: str | None, *, sent: bool) -> SandyardError:
        where = f"the server of {self.home.path}" if self.home else f"the server at {urlsplit(self.base).hostname}"
        if sent and request_id:
            return outcome_unknown("no_answer", f"{where} gave no answer ({cause}); it may have acted", request_id)
        trust = "if its certificate is right, name the authority that signed it in SSL_CERT_FILE"
        advice = trust if "certificate" in cause.lower() else "check SANDYARD_URL"
        message = f"{where} cannot be reached ({cause})" + ("" if self.home else f"; {advice}")
        error = SandyardError(ErrorCode.UNAVAILABLE, "server_unreachable", message, retryable=True)
        error.details["server_down"] = True
        return error.about(request_id=request_id)


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False


def is_server_down(error: Exception) -> bool:
    return isinstance(error, SandyardError) and bool(error.details.get("server_down"))


def is_before_replay(refusal: SandyardError) -> bool:
    """The server refused it without looking for an earlier try."""
    of_key = refusal.code == ErrorCode.UNAUTHENTICATED or refusal.subtype in ("permission", "rate_limited")
    return of_key or refusal.subtype in ("database", "node_unreachable", "server_replaced")


def error_in(body: bytes) -> SandyardError | None:
    """The server's own error, as opposed to a proxy's page."""
    try:
        return error_from(ErrorInfo.model_validate(json.loads(body)["error"]))
    except (ValueError, LookupError, TypeError):
        return None
