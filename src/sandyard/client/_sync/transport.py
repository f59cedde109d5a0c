# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""HTTP to the server. A request that gets no answer is sent again under the same request ID."""

import base64
import json
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel

from sandyard.client import private_server
from sandyard.client.endpoint import (
    GATEWAY_STATUSES,
    PASSING_TROUBLES,
    RETRY_DELAYS,
    Endpoint,
    Query,
    error_in,
    is_before_replay,
)
from sandyard.client.wire import BrokenStreamError, Head, NoConnectionError
from sandyard.model import tree
from sandyard.model.base import Page, to_json
from sandyard.model.errors import ErrorCode, ErrorInfo, SandyardError, error_from

from . import runtime
from .answer import Answer, Wire
from .socket_wire import SocketWire

_M = TypeVar("_M", bound=BaseModel)

# A stream is given as a function, so that it can be sent from the start again.
Content = bytes | Callable[[], Iterable[bytes]]


def _wire_to(endpoint: Endpoint) -> Wire:
    if endpoint.home:
        return SocketWire(endpoint.home.socket)
    from .url_wire import UrlWire

    return UrlWire(endpoint.base)


def _whole(answer: Answer) -> bytes:
    try:
        return b"".join([piece for piece in answer.pieces()])
    finally:
        with runtime.shielded():
            answer.close()


class Transport:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self.timeout = timeout
        self._wire = _wire_to(endpoint)
        self._home_checked = False

    @property
    def long_poll(self) -> float:
        """How long the server may wait before it answers."""
        return min(self.timeout / 2, 30)

    def close(self) -> None:
        """Closes the connections. A later call opens new ones."""
        self._wire.close()

    def _revive(self, request_id: str | None, *, sent: bool) -> None:
        """Starts the private server, if that is what this talks to and it is not there."""
        try:
            if self.endpoint.home:
                runtime.in_thread(partial(private_server.ensure_running, self.endpoint.home))
        except SandyardError as error:
            if sent and request_id:
                raise self.endpoint.unreachable(error.message, request_id, sent=True) from error
            error.details["server_down"] = True
            raise

    def _exchange(
        self,
        method: str,
        path: str,
        *,
        stream: bool,
        query: Query | None = None,
        body: object = None,
        content: Content = b"",
        request_id: str | None = None,
        repeatable: bool = True,
        patient: bool = False,
        sent: bool = False,
        headers: Mapping[str, str] = {},
    ) -> tuple[Answer, bytes]:
        """Returns a successful answer and, unless it is a `stream`, its body.

        `patient` waits for the answer however long it takes. Without `repeatable`, content is sent only once.
        `sent` says that an earlier call may have delivered this request already.
        """
        if self.endpoint.home and not self._home_checked:
            self.endpoint.home.create()  # never talk to a socket that another user has put there
            self._home_checked = True
        headers = self.endpoint.headers | dict(headers) | ({"Idempotency-Key": request_id} if request_id else {})
        if body is not None:
            content = to_json(body).encode()
            headers["Content-Type"] = "application/json"
        head = Head(method, self.endpoint.target(path, query), headers, self.timeout, None if patient else self.timeout)
        cause = ""
        for delay in RETRY_DELAYS:
            if sent and not repeatable:
                break
            if delay:
                runtime.sleep(delay)
            try:
                answer = self._wire.send(head, content() if callable(content) else content)
                succeeded = 200 <= answer.status < 300
                whole = b"" if stream and succeeded else _whole(answer)
            except BrokenStreamError as error:
                cause = str(error)
                if isinstance(error, NoConnectionError):
                    self._revive(request_id, sent=sent)
                else:
                    sent = True
                if error.hopeless:
                    break
                continue
            if succeeded:
                return answer, whole
            if refusal := error_in(whole):
                if sent and is_before_replay(refusal):
                    refusal.effect = "unknown" if request_id else "none"
                can_resend = repeatable or isinstance(content, bytes)  # a refusal means that it was not acted on
                if refusal.subtype not in PASSING_TROUBLES or delay == RETRY_DELAYS[-1] or not can_resend:
                    raise refusal.about(request_id=request_id).final()
                continue
            sent, cause = True, f"HTTP {answer.status}, and not from Sandyard"
            if answer.status not in GATEWAY_STATUSES:
                break
        raise self.endpoint.unreachable(cause, request_id, sent=sent)

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[Answer]:
        """Reading the answer raises `BrokenStreamError` if it stops before its end."""
        answer, _ = self._exchange(method, path, stream=True, **options)
        try:
            yield answer
        finally:
            with runtime.shielded():
                answer.close()

    def call(self, model: type[_M], method: str, path: str, **options: Any) -> _M:
        _, whole = self._exchange(method, path, stream=False, **options)
        try:
            return model.model_validate(json.loads(whole))
        except ValueError:
            message = f"the answer from {self.endpoint.base} is not Sandyard's; check SANDYARD_URL"
            raise SandyardError(ErrorCode.UNAVAILABLE, "bad_answer", message, effect="unknown") from None

    def pages(self, model: type[_M], path: str, query: Query) -> list[_M]:
        items: list[_M] = []
        page = None
        while True:
            answer = self.call(Page[model], "GET", path, query={**query, "page": page})  # type: ignore[valid-type]
            items += answer.items
            if not (page := answer.next_page):
                return items


def tree_pieces(answer: Answer) -> Generator[bytes]:
    """Raises the error that a record carries."""
    unread = bytearray()
    for data in answer.pieces():
        unread += data
        while len(unread) >= tree.RECORD.size:
            kind, size = tree.RECORD.unpack_from(unread)
            if len(unread) < (end := tree.RECORD.size + size):
                break
            payload = bytes(unread[tree.RECORD.size : end])
            del unread[:end]
            if kind == tree.RECORD_ERROR:
                raise error_from(ErrorInfo.model_validate(json.loads(payload)))
            yield payload


def json_lines(answer: Answer) -> Generator[dict[str, Any]]:
    """Raises the error that a line carries. An `output` line gets its bytes as `data`, however they were sent."""
    unread, line = bytearray(), None
    for data in answer.pieces():
        unread += data
        while True:
            if not line:
                if (end := unread.find(b"\n")) < 0:
                    break
                line = json.loads(unread[:end])
                del unread[: end + 1]
            if line["type"] == "error":
                raise error_from(ErrorInfo.model_validate(line["error"]))
            if line["type"] == "output":
                if len(unread) < (size := line.get("size", 0)):
                    break
                line["data"] = base64.b64decode(line["data"]) if "data" in line else bytes(memoryview(unread)[:size])
                del unread[:size]
            yield line
            line = None
