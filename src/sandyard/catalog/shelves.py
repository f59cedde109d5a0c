"""Where a dataset's chunks lie, each under its SHA-256: in a folder, or in an S3-compatible store."""

import ctypes
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Protocol, Self

from pydantic import AfterValidator, Field, model_validator

from sandyard.model.base import Input
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.sandbox import RETENTION
from sandyard.model.units import GIB, Duration, Size


def _check_store(store: str) -> str:
    if store.startswith("s3://") and store[5:].strip("/"):
        return store.rstrip("/")
    if not os.path.isabs(path := os.path.expanduser(store)):
        raise ValueError("write s3://BUCKET/PREFIX, or a folder's absolute path")
    return path


class Place(Input):
    """A dataset keeps the one that it was made with."""

    store: Annotated[str, AfterValidator(_check_store)] | None = None
    endpoint: str | None = Field(default=None, pattern="^https?://[^@]+$")
    region: str = "us-east-1"
    instance_role: bool = False

    @property
    def is_s3(self) -> bool:
        return bool(self.store and self.store.startswith("s3://"))

    @model_validator(mode="after")
    def _check_endpoint(self) -> Self:
        if self.endpoint and not self.is_s3:
            raise ValueError('an endpoint is for store = "s3://BUCKET"')
        return self


class DatasetSettings(Place):
    recovery: Annotated[Duration, Field(le=RETENTION)] = 86400.0
    max_size: Size = 100 * GIB


class Shelf(Protocol):
    """All of these block."""

    def put(self, name: str, data: bytes) -> None: ...

    def get(self, name: str) -> bytes: ...

    def names(self) -> list[str]: ...

    def trusted(self, names: set[str]) -> set[str]:
        """Those that need not be put again."""

    def remove(self, names: list[str]) -> None: ...

    def sync(self) -> None: ...


def store_error(where: object, why: object) -> SandyardError:
    message = f"the datasets' store {where} cannot be used ({' '.join(str(why).split())[:300]})"
    return SandyardError(ErrorCode.UNAVAILABLE, "dataset_store", message, retryable=True)


def damaged(name: str) -> SandyardError:
    message = f"chunk {name} of the dataset is missing or damaged in its store; restore it, or upload those files again"
    return SandyardError(ErrorCode.UNAVAILABLE, "dataset_damaged", message)


class FolderShelf:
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
        """None, since `put` compares what is there, and so mends it."""
        return set()

    def names(self) -> list[str]:
        return [path.name for path in self._folder.glob("*/*")]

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


class S3Shelf:
    def __init__(self, place: Place, prefix: str) -> None:
        self._where = place.store
        try:
            from obstore.store import S3Store
        except ImportError:
            raise store_error(place.store, "it needs the extra `s3`: pip install 'sandyard[s3]'") from None
        if not (place.instance_role or os.environ.get("AWS_ACCESS_KEY_ID")):
            why = "start the server with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or set [datasets] instance_role"
            raise store_error(place.store, why)
        bucket, _, own = str(place.store).removeprefix("s3://").partition("/")
        with self._translated():
            self._store = S3Store(
                bucket,
                prefix=f"{own}/{prefix}".lstrip("/"),
                config={"region": place.region, "endpoint": place.endpoint}
                if place.endpoint
                else {"region": place.region},
                client_options={"allow_http": True},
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
        return names.intersection(self.names()) if names else names

    def names(self) -> list[str]:
        with self._translated():
            return [item["path"] for batch in self._store.list() for item in batch]

    def remove(self, names: list[str]) -> None:
        with self._translated():
            self._store.delete(names)

    def sync(self) -> None:
        """A put is durable when it returns."""
