"""Decides which server a client talks to, and which failures are worth a retry."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from sandyard.client import lazy
from sandyard.client.http import Json
from sandyard.client.lazy import errors
from sandyard.home import TENANT_HEADER, Home

DEFAULT_TIMEOUT = 60  # seconds
RETRY_DELAYS = (0.0, 0.05, 0.2, 0.5, 1.0, 2.0, 4.0)
# Errors after which it is safe to repeat a request under the same request ID.
TRANSIENT_SUBTYPES = "sandbox_unreachable", "node_unreachable", "server_replaced", "rate_limited"
GATEWAY_STATUSES = (502, 503, 504)

# Values of these shapes are safe in a header, and the server judges them. For any other, the model has the error.
_PLAIN_REQUEST_ID = r"[A-Za-z0-9][A-Za-z0-9._:@+=-]{0,127}"
_PLAIN_TENANT = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"

Query = Mapping[str, object]


def request_id_or_new(request_id: str | None) -> str:
    if request_id is None:
        return f"req_{os.urandom(12).hex()}"
    return request_id if re.fullmatch(_PLAIN_REQUEST_ID, request_id) else lazy.validation.check_request_id(request_id)


def derived_id(request_id: str, part: object) -> str:
    """Return the request ID for one step of a call. It is the same each time that the call is repeated."""
    import hashlib

    stem = request_id if len(request_id) <= 100 else hashlib.sha256(request_id.encode()).hexdigest()
    return f"{stem}:{part}"


def segment(identifier: str) -> str:
    """Quote an ID or a name as one segment of a route."""
    if identifier in ("", ".", "..") or "/" in identifier or not identifier.isprintable() or len(identifier) > 255:
        raise errors.invalid(f"{identifier[:80]!r} is not an ID or a name")
    return quote(identifier, safe="")


def _key_in_file() -> str:
    if not (path := os.environ.get("SANDYARD_API_KEY_FILE")):
        return ""
    from sandyard.model.text import decode

    try:
        with open(path, "rb") as file:
            return decode(file.read(4096), "replace")
    except OSError as error:
        raise errors.invalid(f"cannot read SANDYARD_API_KEY_FILE, {path} ({error.strerror})", "api_key") from None


class Endpoint:
    def __init__(
        self, url: str | None, api_key: str | None, home: str | os.PathLike[str] | None, tenant: str | None = None
    ) -> None:
        url = url or (None if home else os.environ.get("SANDYARD_URL"))
        is_meant_here = api_key or not home
        self.api_key = api_key = (api_key or os.environ.get("SANDYARD_API_KEY") or _key_in_file()).strip()
        self.home = None if url else Home.locate(home)
        self.base = (url or "http://sandyard").strip().rstrip("/")
        self.headers = {"Accept-Encoding": "identity"}
        if tenant := tenant or os.environ.get("SANDYARD_TENANT"):
            try:
                is_plain = re.fullmatch(_PLAIN_TENANT, tenant)
                self.headers[TENANT_HEADER] = tenant if is_plain else lazy.names.check_name(tenant)
            except ValueError as error:
                raise errors.invalid(f"tenant: {error}") from None
        if self.home:
            self.headers |= self.home.headers()
            # A key's holder must not act as the operator.
            if api_key and is_meant_here and re.fullmatch(r"sy_[0-9a-f]{64}", api_key):
                self.headers["Authorization"] = f"Bearer {api_key}"
        elif not _is_http(self.base):
            raise errors.invalid(f"SANDYARD_URL is {url!r}; it must look like https://HOST:PORT", "url")
        elif api_key:
            if not (api_key.isascii() and api_key.isprintable()):
                raise errors.invalid("SANDYARD_API_KEY holds characters that no key has; copy it again", "api_key")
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

    def unreachable(self, cause: str, request_id: str | None, *, sent: bool) -> errors.SandyardError:
        where = f"the server of {self.home.path}" if self.home else f"the server at {urlsplit(self.base).hostname}"
        if sent and request_id:
            message = f"{where} gave no answer ({cause}); it may have acted"
            return errors.outcome_unknown("no_answer", message, request_id)
        message = f"{where} cannot be reached ({cause})"
        details: Json = {"server_down": True}
        if not self.home and "certificate" in cause.lower():
            message += "; if its certificate is right, name the authority that signed it in SSL_CERT_FILE"
        elif not self.home:
            message += "; check SANDYARD_URL"
            details["variable"] = "SANDYARD_URL"
        return unavailable("server_unreachable", message, retryable=True, request_id=request_id, details=details)


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and url.isprintable()
    except ValueError:
        return False


def unavailable(subtype: errors.Subtype, message: str, **more: Any) -> errors.SandyardError:
    return errors.SandyardError(errors.ErrorCode.UNAVAILABLE, subtype, message, **more)


def connection_lost(what: str, cause: object) -> errors.SandyardError:
    return unavailable("connection_lost", f"{what} broke off ({cause})", retryable=True)


def is_server_down(error: Exception) -> bool:
    return isinstance(error, errors.SandyardError) and bool(error.details.get("server_down"))


def is_unreachable(error: errors.SandyardError) -> bool:
    return is_server_down(error) or error.subtype == "sandbox_unreachable"


def delay_before_resuming(what: str, error: Exception, failures: int, ids: Json) -> float:
    """Return how long to wait before reading on from a stream that broke, or raise if it is time to give up."""
    if failures >= len(RETRY_DELAYS) or is_server_down(error):
        message = f"lost touch with {what}, which may still run: {error}"
        raise errors.outcome_unknown("no_answer", message, ids["request_id"]).about(**ids) from error
    return RETRY_DELAYS[failures]


def is_before_replay(refusal: errors.SandyardError) -> bool:
    """Return whether the server refused a request without looking for an earlier attempt."""
    of_key = refusal.code == errors.ErrorCode.UNAUTHENTICATED or refusal.subtype in ("permission", "rate_limited")
    return of_key or refusal.subtype in ("database", "node_unreachable", "server_replaced")


def error_in(body: bytes) -> errors.SandyardError | None:
    """Return the Sandyard error in a response body, or None for anything else, such as a proxy's page."""
    try:
        return errors.error_from(errors.ErrorInfo.model_validate(json.loads(body)["error"]))
    except (ValueError, LookupError, TypeError):
        return None
