"""Splits a streamed response into its lines or records, and raises the error that one of them carries."""

import binascii
import json
from collections.abc import Iterator

from sandyard.client.http import Json
from sandyard.client.lazy import errors, tree


class TreeRecords:
    def __init__(self) -> None:
        self._unread = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yield the payloads that `data` completes. Together they are a tree stream."""
        unread = self._unread
        unread += data
        while len(unread) >= tree.RECORD.size:
            kind, size = tree.RECORD.unpack_from(unread)
            if len(unread) < (end := tree.RECORD.size + size):
                return
            payload = bytes(unread[tree.RECORD.size : end])
            del unread[:end]
            if kind == tree.RECORD_ERROR:
                raise errors.error_from(errors.ErrorInfo.model_validate(json.loads(payload)))
            yield payload


class JsonLines:
    def __init__(self) -> None:
        self._unread = bytearray()
        self._line: Json | None = None  # one whose raw bytes have not all arrived

    def feed(self, data: bytes) -> Iterator[Json]:
        """Yield the lines that `data` completes. Output lines get their bytes as `data`."""
        unread = self._unread
        unread += data
        if not self._line and b"\n" not in data:  # searching a long line again for each piece would take quadratic time
            return
        while True:
            if not (line := self._line):
                if (end := unread.find(b"\n")) < 0:
                    return
                line = self._line = json.loads(unread[:end])
                del unread[: end + 1]
            if line["type"] == "error":
                raise errors.error_from(errors.ErrorInfo.model_validate(line["error"]))
            if line["type"] == "output":
                if len(unread) < (size := line.get("size", 0)):
                    return
                line["data"] = binascii.a2b_base64(line["data"]) if "data" in line else bytes(memoryview(unread)[:size])
                del unread[:size]
            self._line = None
            yield line
