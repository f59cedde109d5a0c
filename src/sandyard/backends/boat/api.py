"""Wraps the blocking `boat-sdk` in coroutines that say whether a failed call may have had an effect."""

import asyncio
import base64
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import unquote_to_bytes, urlsplit

import urllib3
from boat_sdk.api.boat_api import BoatApi
from boat_sdk.api_client import ApiClient
from boat_sdk.configuration import Configuration
from boat_sdk.exceptions import ApiException
from boat_sdk.rest import RESTClientObject

from sandyard.backends.hosted.calls import CallError, ProviderClient, retry_after, scrubbed, with_retries

_T = TypeVar("_T")
_AT_ONCE = 32
_TIMEOUT = 10.0, 90.0  # to connect, and to answer; Boat holds a call to a starting sandbox for up to 60 seconds


def _explain(error: ApiException, key: str) -> CallError:
    try:
        body = dict(json.loads(error.body or ""))
    except (ValueError, TypeError):
        body = {}
    status, code = error.status or None, scrubbed(body.get("code", ""), key)
    wait = retry_after(error.headers and error.headers.get("Retry-After"))
    if body.get("retryable") is True or code == "idempotency_in_progress":
        wait = wait or 1
    in_doubt = not status or not 400 <= status < 500 or status == 408
    message = f"Boat answered {status} {code}".rstrip() + f": {scrubbed(body.get('message') or error.reason, key)}"
    return CallError(message, status, code, in_doubt=in_doubt, wait=wait)


def _proxy_login(proxy: str) -> dict[str, str] | None:
    """Return the proxy's login as a header, since urllib3 reads one only from the URL of a SOCKS proxy."""
    parts = urlsplit(proxy)
    if parts.username is None or parts.scheme.startswith("socks"):
        return None
    login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"}


def _tunnel_failed(error: Exception) -> bool:
    """Return whether the proxy was the failure. urllib3 also raises ProxyError for a cut after the request was sent."""
    cause = error.original_error if isinstance(error, urllib3.exceptions.ProxyError) else None
    return isinstance(cause, urllib3.exceptions.ConnectTimeoutError) or str(cause).startswith("Tunnel connection")


class Api(ProviderClient):
    def __init__(self, url: str, variable: str) -> None:
        super().__init__("Boat", url, variable)
        # urllib3's own retries are off, since they would hide that a call was sent twice.
        self._settings = Configuration(host=url, retries=False)
        self._settings.connection_pool_maxsize = _AT_ONCE
        self._client = ApiClient(self._settings)
        self._threads = ThreadPoolExecutor(_AT_ONCE, "boat")
        self.sdk = BoatApi(self._client)

    @cached_property
    def proxy(self) -> str | None:
        """Set the proxy up at the first call, so that a bad variable fails a call and not the server's start."""
        if proxy := super().proxy:
            self._settings.proxy, self._settings.proxy_headers = proxy, _proxy_login(proxy)
            self._client.rest_client = RESTClientObject(self._settings)
        return proxy

    def _attempt(self, method: Callable[[], _T], proxy: str | None) -> _T:
        key = self._settings.access_token = self.key
        try:
            return method()
        except ApiException as error:
            raise _explain(error, key) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            # A refused connection is a ConnectTimeoutError too.
            unsent = isinstance(error, urllib3.exceptions.ConnectTimeoutError) or _tunnel_failed(error)
            raise self._no_answer(error, proxy, unsent=unsent) from None
        except ValueError:  # its text quotes the answer, which can hold a secret address
            raise CallError("Boat's answer is not one that boat-sdk knows", in_doubt=True) from None

    async def call(self, method: Callable[..., _T], *arguments: Any, repeatable: bool = True, **options: Any) -> _T:
        bound = partial(method, *arguments, **{"_request_timeout": _TIMEOUT} | options)
        attempt = partial(asyncio.get_running_loop().run_in_executor, self._threads, self._attempt, bound, self.proxy)
        return await with_retries(attempt, repeatable=repeatable)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.rest_client.pool_manager.clear()
