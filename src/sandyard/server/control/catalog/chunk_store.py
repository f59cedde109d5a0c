"""Where a dataset's chunks lie, each under its SHA-256: in a folder, or in an S3-compatible store."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

from sandyard import outbound
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.control.settings import StoreLocation

if TYPE_CHECKING:
    from obstore.store import ClientConfig, S3Config


class ChunkStore(Protocol):
    """Stores one dataset's chunks. All of its methods block."""

    def put(self, name: str, data: bytes) -> None: ...

    def get(self, name: str) -> bytes: ...

    def sizes(self) -> dict[str, int]:
        """Return the bytes that each chunk takes, by its name."""

    def trusted(self, names: set[str]) -> set[str]:
        """Return those of the chunks that need not be put again."""

    def remove(self, names: list[str]) -> None: ...

    def sync(self) -> None: ...


def store_error(where: object, why: object) -> SandyardError:
    message = f"the datasets' store {where} cannot be used ({' '.join(str(why).split())[:300]})"
    return SandyardError(ErrorCode.UNAVAILABLE, "dataset_store", message, retryable=True)


def damaged(name: str) -> SandyardError:
    message = f"chunk {name} of the dataset is missing or damaged in its store; restore it, or upload those files again"
    return SandyardError(ErrorCode.UNAVAILABLE, "dataset_damaged", message)


class FolderChunkStore:
    def __init__(self, folder: Path, least_free: int) -> None:
        self._folder, self._least_free = folder, least_free

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise store_error(self._folder.parent, error.strerror or error) from None

    def put(self, name: str, data: bytes) -> None:
        path = self._folder / name[:2] / name
        with self._translated():
            if path.exists() and path.read_bytes() == data:  # an earlier version may rest on it
                return
            self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(path.parent).free < self._least_free + len(data):
                raise OSError("its disk would have less than [server] min_free_disk; free some room")
            path.write_bytes(data)

    def get(self, name: str) -> bytes:
        with self._translated():
            if not (path := self._folder / name[:2] / name).exists():
                raise damaged(name)
            return path.read_bytes()

    def trusted(self, names: set[str]) -> set[str]:
        """Trust no chunk, since `put` compares what is there, and so repairs it."""
        return set()

    def sizes(self) -> dict[str, int]:
        with self._translated():
            return {path.name: max(path.stat().st_size, 4096) for path in self._folder.glob("*/*")}  # at least a block

    def remove(self, names: list[str]) -> None:
        with self._translated():
            for name in names:
                (self._folder / name[:2] / name).unlink()
        for folder in (*self._folder.glob("*"), self._folder):
            with suppress(OSError):
                folder.rmdir()

    def sync(self) -> None:
        with self._translated():
            descriptor = os.open(self._folder, os.O_RDONLY)
            try:
                if not (syncfs := getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)):
                    os.sync()
                elif syncfs(descriptor) < 0:
                    raise OSError(os.strerror(ctypes.get_errno()))
            finally:
                os.close(descriptor)


def _proxy_options(endpoint: str) -> "ClientConfig":
    """Return obstore's proxy options. They also hold for fetching a role's keys, which can take another route."""
    url = urlsplit(endpoint)
    if not (proxy := outbound.configured_proxy(url.scheme)):
        return {}
    if proxy.startswith("socks"):  # which obstore does not speak
        from sandyard.socks_adapter import http_proxy_for

        proxy = http_proxy_for(proxy)
    exempt = [*outbound.exemptions(), "localhost", "127.0.0.0/8", "::1", "169.254.0.0/16"]
    if outbound.is_exempt(endpoint):
        exempt.append(url.hostname or "")
    return {"proxy_url": proxy, "proxy_excludes": ",".join(exempt)}


class S3ChunkStore:
    def __init__(self, location: StoreLocation, prefix: str) -> None:
        self._where = location.store
        try:
            from obstore.store import S3Store
        except ImportError:
            raise store_error(location.store, "it needs the extra `s3`: pip install 'sandyard[s3]'") from None
        if not (location.instance_role or os.environ.get("AWS_ACCESS_KEY_ID")):
            why = "start the server with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set [datasets] instance_role"
            raise store_error(location.store, why)
        bucket, _, own = str(location.store).removeprefix("s3://").partition("/")
        named = location.endpoint or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT")  # as obstore
        endpoint = named or f"https://s3.{location.region}.amazonaws.com"
        config: S3Config = {"region": location.region}
        if location.endpoint:
            config["endpoint"] = location.endpoint
        with self._translated():
            if proxy := outbound.proxy_for(endpoint):
                self._where = f"{location.store}, through the proxy {outbound.without_login(proxy)},"
            self._store = S3Store(
                bucket,
                prefix=f"{own}/{prefix}".lstrip("/"),
                config=config,
                client_options={"allow_http": True, **_proxy_options(endpoint)},
                retry_config={"max_retries": 4, "retry_timeout": timedelta(seconds=60)},
            )

    @contextmanager
    def _translated(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            raise store_error(self._where, str(error).partition("Debug source")[0]) from None

    def put(self, name: str, data: bytes) -> None:
        with self._translated():
            self._store.put(name, data)

    def get(self, name: str) -> bytes:
        with self._translated():
            try:
                return bytes(self._store.get(name).bytes())
            except FileNotFoundError:
                raise damaged(name) from None

    def trusted(self, names: set[str]) -> set[str]:
        return names.intersection(self.sizes()) if names else names

    def sizes(self) -> dict[str, int]:
        with self._translated():
            return {item["path"]: item["size"] for batch in self._store.list() for item in batch}

    def remove(self, names: list[str]) -> None:
        with self._translated():
            self._store.delete(names)

    def sync(self) -> None:
        """Do nothing, since a put is durable when it returns."""
