"""`boat-sdk`, which blocks, as coroutines that say whether a failed call may have had an effect."""

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import urllib3
from boat_sdk.api.boat_api import BoatApi
from boat_sdk.api_client import ApiClient
from boat_sdk.configuration import Configuration
from boat_sdk.exceptions import ApiException

from sandyard.backends.hosted.calls import CallError, key_for_call, persist, retry_after, scrubbed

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


class Api:
    def __init__(self, url: str, variable: str) -> None:
        self._variable = variable
        # urllib3's own retries are off, since they would hide that a call was sent twice.
        self._settings = Configuration(host=url, retries=False)
        self._settings.connection_pool_maxsize = _AT_ONCE
        self._client = ApiClient(self._settings)
        self._threads = ThreadPoolExecutor(_AT_ONCE, "boat")
        self.sdk = BoatApi(self._client)

    def _attempt(self, method: Callable[[], _T]) -> _T:
        key = self._settings.access_token = key_for_call(self._variable)
        try:
            return method()
        except ApiException as error:
            raise _explain(error, key) from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            unsent = isinstance(error, urllib3.exceptions.ConnectTimeoutError)  # as is a refused connection
            raise CallError(f"Boat did not answer: {scrubbed(error, key)}", in_doubt=not unsent) from None
        except ValueError:  # its text quotes the answer, which can hold a secret address
            raise CallError("Boat's answer is not one that boat-sdk knows", in_doubt=True) from None

    async def call(self, method: Callable[..., _T], *arguments: Any, repeatable: bool = True, **options: Any) -> _T:
        bound = partial(method, *arguments, **{"_request_timeout": _TIMEOUT} | options)
        loop = asyncio.get_running_loop()
        return await persist(lambda: loop.run_in_executor(self._threads, self._attempt, bound), repeatable=repeatable)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._client.rest_client.pool_manager.clear()
