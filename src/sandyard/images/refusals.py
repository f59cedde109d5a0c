"""Turns a registry's refusal into an error that names the cause and the fix, or into a reason to try again."""

import email.utils
import re
import ssl
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass

import httpx2

from sandyard.images.manifests import MAX_DOCUMENT
from sandyard.model.access import DEFAULT_TENANT
from sandyard.model.image import DOCKER_HUB, ImageError
from sandyard.model.units import format_duration

_LONGEST_WAIT = 60  # that a Retry-After is obeyed for


class TransientError(Exception):
    """A refusal that may pass within seconds. `final` is the error to raise if it does not."""

    def __init__(self, final: ImageError, retry_after: float) -> None:
        super().__init__(final.message)
        self.final, self.retry_after = final, retry_after


@dataclass(frozen=True)
class LoginAttempt:
    """The result of looking for a tenant's login. `problem` says what kept one from being read or sent."""

    registry: str
    tenant: str
    found: bool = False
    problem: str | None = None

    @property
    def advice(self) -> str:
        whose = "" if self.tenant == DEFAULT_TENANT else f" as tenant {self.tenant}"
        return f"use `sandyard image login {self.registry}`{whose}"


async def read_body(response: httpx2.Response) -> bytes:
    data = bytearray()
    async with aclosing(response):
        async for piece in response.aiter_bytes():
            data += piece
            if len(data) > MAX_DOCUMENT:
                raise ImageError("corrupt", "the registry sent a document of more than 8 MiB")
    return bytes(data)


def unreachable(registry: str, cause: str) -> ImageError:
    return ImageError("unreachable", f"{registry} cannot be reached ({cause[:120]}); try again later", cause)


def _retry_after(response: httpx2.Response) -> float | None:
    """Return the seconds that Retry-After asks for. The header holds a number of seconds or a date."""
    text = response.headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text):
        return float(text)
    with suppress(ValueError, OverflowError):
        return max(email.utils.parsedate_to_datetime(text).timestamp() - time.time(), 0)
    return None


def _is_pull_limit(response: httpx2.Response, body: str) -> bool:
    """Detect Docker Hub's pull limit, which lasts for hours. Its burst limit, like others', is a plain 429."""
    spent = re.match(r"0\b", response.headers.get("ratelimit-remaining", ""))
    return bool((spent and ";w=" in spent.string) or re.search("pull rate limit|increase-rate-limit", body))


def _rate_limited(response: httpx2.Response, native: str, login: LoginAttempt, wait: float | None) -> ImageError:
    name = "Docker Hub" if login.registry == DOCKER_HUB else login.registry
    kind = "pull limit" if _is_pull_limit(response, native) else "rate limit"
    if stated := re.fullmatch(r"([0-9]{1,9});w=([0-9]{1,7})", response.headers.get("ratelimit-limit", "")):
        kind += f" of {int(stated[1]):,} in {format_duration(int(stated[2]))}"
    if login.found:
        whose, advice = "for the account that is logged in", f"{login.advice} with an account that has a higher one"
    else:
        whose = f"for pulls with no login{f' ({login.problem})' if login.problem else ''}"
        advice = f"{login.advice} to lift it"
    later = f"in {format_duration(round(wait))}" if wait else "later"
    message = f"{name}'s {kind} is reached {whose}; {advice}, add a mirror to [images.mirrors], or try again {later}"
    return ImageError("rate_limited", message, native)


async def refusal(response: httpx2.Response, registry: str, login: LoginAttempt) -> ImageError | TransientError:
    """Return the error for a response that is no success. `login` is that of the last host that asked for one."""
    status, wait = response.status_code, _retry_after(response)
    if response.next_request:
        await response.aclose()
        return ImageError("unsupported", f"{registry} redirects without end")
    native = f"HTTP {status}: {(await read_body(response))[:1000].decode(errors='replace').strip()}"
    if status in (408, 429) or status >= 500:
        error = _rate_limited(response, native, login, wait) if status == 429 else unreachable(registry, native)
        lasts = _is_pull_limit(response, native) and status == 429 if wait is None else wait > _LONGEST_WAIT
        return error if lasts else TransientError(error, wait or 0)
    if status in (401, 403):
        why = login.problem or ("the stored login was refused" if login.found else "no login is stored for it")
        where = registry if login.registry == registry else f"{login.registry}, to which {registry} redirects"
        message = f"it is not on {where}, or is private and {why}; check the name, or {login.advice}"
        return ImageError("denied", message, native)
    if status == 404:
        return ImageError("not_found", f"{registry} does not have it, or all of it; check the name and tag", native)
    return ImageError("unsupported", f"{registry} answered with HTTP {status}; is it a registry?", native)


def tls_refusal(error: BaseException, host: str, tenant: str, *, may_be_plain: bool) -> ImageError | None:
    """Return the error for a connection that failed for its TLS, unless another try could succeed."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    folder = f"~/.docker/certs.d/{host}/"
    if isinstance(cause, ssl.SSLCertVerificationError):
        message = f"the certificate of {host} is not trusted; put its CA's in {folder}ca.crt, or in SSL_CERT_FILE"
    elif cause and re.search("ALERT_.*(CERTIFICATE|UNKNOWN_CA)", str(cause)):
        message = f"{host} wants a client certificate that it trusts; put client.cert and client.key in {folder}"
        if tenant != DEFAULT_TENANT:
            message += f" on the server, and the image in the shared_images of tenant {tenant}"
    elif cause and isinstance(error, httpx2.ConnectError) and not may_be_plain:
        message = f"{host} does not speak TLS; to use plain HTTP, list it in [images] insecure_registries"
    else:
        return None
    return ImageError("denied", message, str(error))
