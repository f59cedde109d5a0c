"""The server's `secrets.key`, which lies outside the database. Every other key and token is derived from it."""

import hmac
import os
import threading
from pathlib import Path
from secrets import token_bytes

from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, SandyardError

_SIZE = 32


class SecretsKey:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._key = b""
        self._loading = threading.Lock()  # the store's thread derives too, and the first use makes the file

    def _create(self) -> None:
        new = f"{self._path}.new"
        with open(os.open(new, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(token_bytes(_SIZE))
            file.flush()
            os.fsync(file.fileno())
        os.replace(new, self._path)

    def _load(self) -> bytes:
        try:
            if not os.path.lexists(self._path):
                self._create()
            if len(key := self._path.read_bytes()) >= _SIZE:
                return key
            why = f"it has fewer than {_SIZE} bytes"
        except OSError as error:
            why = str(error.strerror)
        raise SandyardError(ErrorCode.UNAVAILABLE, "secrets_key", f"the server cannot use its secrets.key ({why})")

    def derive(self, *purpose: str) -> bytes:
        """Return 32 bytes that are the same for the same purpose on every server that has this key."""
        with self._loading:
            self._key = self._key or self._load()
        return hmac.digest(self._key, to_json(purpose).encode(), "sha256")
