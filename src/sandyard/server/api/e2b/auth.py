"""Finds out who makes an E2B call: from an API key, a sandbox's token or a signed URL."""

import base64
import hashlib
import hmac
import time

from starlette.types import Scope

from sandyard.model.access import KEY_PREFIX, Caller
from sandyard.model.validation import raw
from sandyard.server.api.auth import key_holder
from sandyard.server.api.call import exact_query
from sandyard.server.control.access_tokens import AccessTokens, Kind
from sandyard.server.control.keyring import Keyring, unauthenticated


def api_key_holder(keyring: Keyring, headers: dict[bytes, bytes]) -> Caller:
    key = (headers.get(b"x-api-key") or headers.get(b"authorization", b"").removeprefix(b"Bearer ")).strip()
    if key.startswith(b"e2b_"):  # some SDKs refuse a key of any other shape
        key = KEY_PREFIX.encode() + key.removeprefix(b"e2b_")
    return key_holder(keyring, key, "set E2B_API_KEY to a key from `sandyard key create`")


def token_holder(tokens: AccessTokens, kind: Kind, sandbox_id: str, token: bytes | None) -> Caller:
    caller = tokens.authenticate(kind, sandbox_id, token or b"")
    if not caller:
        header = "X-Access-Token" if kind == "access" else "E2B-Traffic-Access-Token"
        raise unauthenticated("bad_token", f"this needs the sandbox's {kind} token in the header {header}")
    return caller


async def url_signer(tokens: AccessTokens, scope: Scope, sandbox_id: str | None) -> tuple[Caller, str]:
    """Return who has signed a URL, and for which sandbox. A URL names that only if it is routed by its host."""
    query = exact_query(scope)
    operation = "read" if scope["method"] == "GET" else "write"
    username = query.get("username", "")
    expiry = query.get("signature_expiration")
    before_token = f"{query.get('path', '')}:{operation}:{username}:"
    after_token = f":{expiry}" if expiry else ""
    if "signature" not in query or ":" in username or len(before_token) > 8192 or len(after_token) > 20:
        raise unauthenticated("bad_token", "this needs the sandbox's access token, or a signed URL")

    def has_signed(token: str) -> bool:
        digest = hashlib.sha256(raw(before_token + token + after_token)).digest()
        return hmac.compare_digest(b"v1_" + base64.b64encode(digest).rstrip(b"="), raw(query["signature"]))

    signer = await tokens.find(sandbox_id, has_signed)
    if not signer:
        raise unauthenticated("bad_signature", "invalid signature; the URL was changed, or its sandbox has ended")
    if expiry and not (expiry.isascii() and expiry.isdigit() and int(expiry) >= time.time()):
        raise unauthenticated("expired_signature", "signature is already expired; make a new URL")
    return signer
