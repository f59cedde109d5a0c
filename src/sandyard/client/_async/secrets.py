"""A tenant's secrets. No call gives a value back."""

import base64
import builtins
import os

from sandyard.client.endpoint import request_id_or_new
from sandyard.client.sending import LocalPath
from sandyard.model.errors import invalid
from sandyard.model.secrets import MAX_SECRET, SecretInfo, SecretValue, check_secret_name
from sandyard.model.validation import parse

from . import runtime
from .transport import AsyncTransport


def _path(name: str) -> str:
    try:
        return f"/secrets/{check_secret_name(name)}"
    except ValueError as error:
        raise invalid(str(error)) from None


def _read(variable: str, file: LocalPath | None) -> bytes:
    """Neither is quoted in an error, since it may be the value itself."""
    if file is None:
        if (value := os.environ.get(variable)) is None:
            raise invalid("no such variable is set here; export it, or give the name of a variable or a file")
        return os.fsencode(value)
    try:
        with open(os.path.expanduser(file), "rb") as source:
            return source.read(MAX_SECRET + 1)
    except OSError as error:
        raise invalid(f"the secret's file cannot be read ({error.strerror})") from None


class AsyncSecrets:
    def __init__(self, transport: AsyncTransport) -> None:
        self._transport = transport

    async def set(
        self,
        name: str,
        *,
        from_env: str | None = None,
        from_file: LocalPath | None = None,
        host: str | None = None,
        header: str | None = None,
        request_id: str | None = None,
    ) -> SecretInfo:
        """Takes its value from a variable, by default that of the same name, or from a file.

        With a `host` it is brokered: it never enters a sandbox, and the gateway adds it as `header` on the way there.
        """
        if from_env is not None and from_file is not None:
            raise invalid("give a variable or a file, not both")
        path, value = _path(name), await runtime.in_thread(lambda: _read(from_env or name, from_file))
        body = parse(SecretValue, {"value_base64": base64.b64encode(value).decode(), "host": host, "header": header})
        return await self._transport.call(SecretInfo, "PUT", path, body=body, request_id=request_id_or_new(request_id))

    async def list(self) -> builtins.list[SecretInfo]:
        return await self._transport.pages(SecretInfo, "/secrets", {})

    async def delete(self, name: str, *, request_id: str | None = None) -> SecretInfo:
        return await self._transport.call(SecretInfo, "DELETE", _path(name), request_id=request_id_or_new(request_id))
