"""The config's `[server]`, `[pools.NAME]`, `[datasets]` and `[e2b]` tables."""

import os
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from sandyard.backends.watches import DEFAULT_MIN_FREE_DISK
from sandyard.model.access import DEFAULT_TENANT
from sandyard.model.base import Input
from sandyard.model.names import Name
from sandyard.model.network import Allow, Network, WithNetwork
from sandyard.model.request import Requirements, SandboxRequest
from sandyard.model.sandbox import RETENTION
from sandyard.model.units import GIB, MAX_DURATION, Duration, Size, long_duration
from sandyard.model.validation import Label

# A pooled sandbox's ttl is renewed while it waits. No backend can shorten a ttl, so a shorter request starts cold.
POOLED_TTL = 60.0


def _kept_for(value: object) -> float:
    if (seconds := long_duration(value)) < RETENTION:
        raise ValueError("request IDs are kept for 7d after a sandbox's end, so that is the least")
    return seconds


def _port_range(value: object) -> range | None:
    found = re.fullmatch(r"([0-9]{1,5}) *- *([0-9]{1,5})|any", str(value))
    if not found or (found[1] and not 0 < int(found[1]) <= int(found[2]) < 65536):
        raise ValueError('write "any", or the first and the last, as in "20000-20999"')
    return range(int(found[1]), int(found[2]) + 1) if found[1] else None


class ServerSettings(Input):
    idle_exit: Duration = 300.0
    heartbeat: Duration = 10.0
    min_free_disk: Size = DEFAULT_MIN_FREE_DISK
    max_stored_output: Size | None = None
    keep_records: Annotated[float, BeforeValidator(_kept_for)] = MAX_DURATION
    public_health: bool = False
    console_hosts: list[Annotated[str, AfterValidator(str.lower)]] = []
    preview_ports: Annotated[range | None, PlainValidator(_port_range)] = None
    inherited_key_ttl: Duration = 3600.0
    lease: Annotated[Duration, Field(ge=2, le=300)] = 10.0


class PoolSettings(Requirements):
    """A `[pools.NAME]` table: how many to keep ready, and the request that they are made for."""

    size: int = Field(ge=0, le=1000)
    environment_class: Label | None = None
    backend: Label | None = None
    limits: Literal["required", "best_effort"] = "required"
    on_expiry: Literal["delete", "stop"] = "delete"
    retain: Duration | None = None
    tenant: Name = DEFAULT_TENANT
    holds_secrets: bool = False
    max_age: Duration = 3600.0
    accept_cost: bool = False

    @model_validator(mode="after")
    def _check_request(self) -> Self:
        self.request()
        return self

    def request(self) -> SandboxRequest:
        stated = {key: value for key, value in self if key in SandboxRequest.model_fields and value is not None}
        return SandboxRequest.model_validate(stated | {"ttl": POOLED_TTL})


class E2bSettings(WithNetwork):
    network: Network | None = None
    allow: Allow = []
    environment_class: Label | None = None
    keep_paused: Duration = 86400.0
    domain: Annotated[str, Field(pattern=r"^[A-Za-z0-9.-]{1,200}(:[0-9]{1,5})?$")] | None = None


def _check_store(store: str) -> str:
    if store.startswith("s3://") and store[5:].strip("/"):
        return store.rstrip("/")
    if not os.path.isabs(path := os.path.expanduser(store)):
        raise ValueError("write s3://BUCKET/PREFIX, or a folder's absolute path")
    return path


class StoreLocation(Input):
    """Where chunks are stored. A dataset keeps the location that it was made with."""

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


class DatasetSettings(StoreLocation):
    recovery: Annotated[Duration, Field(le=RETENTION)] = 86400.0
    max_size: Size = 100 * GIB
