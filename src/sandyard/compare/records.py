"""The settings and the results of a comparison."""

import statistics
from datetime import datetime
from ipaddress import IPv4Address
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, JsonValue

from sandyard.model.base import Input, Model
from sandyard.model.image import ImageName
from sandyard.model.money import Cost
from sandyard.model.network import parse_target
from sandyard.model.request import Cpus, Isolation, Memory, Network
from sandyard.model.sandbox import Cleanup, Failure, Limits, State
from sandyard.model.units import Duration
from sandyard.model.validation import Label

Status = Literal["passed", "failed", "not_tested"]

METRICS = {
    "ready": "time to ready",
    "tests": "execution: test run",
    "build": "execution: build",
    "burst": "burst, start to end",
    "queue": "queue time in the burst",
    "cancel_running": "cancellation, running",
    "cancel_provisioning": "cancellation, provisioning",
    "failed_init": "failed init to cleanup",
    "expiry": "deadline to cleanup",
}
WORKLOADS = {
    "tests": "short test run",
    "build": "offline build",
    "cancel_running": "cancelled task",
    "cancel_provisioning": "cancelled while provisioning",
    "failed_init": "failed initialization",
    "burst": "burst",
    "expiry": "expiry",
}
CHECKS = {
    "limit": "concurrency limit holds",
    "network_none": "network none is cut off",
    "network_allow": "allow list holds",
    "image_identity": "runs the image asked for",
    "image_unusable": "an unusable image fails",
    "image_policy": "image policy holds",
    "capacity_success": "capacity after success",
    "capacity_failure": "capacity after failure",
    "capacity_killed": "capacity after a killed client",
    "killed_client": "killed client's sandbox ends",
}


def _check_host(text: str) -> str:
    target = parse_target(text)
    if target.port or any(sign in text for sign in "*/:@") or text.startswith("-"):
        raise ValueError("give one host name, with no port")
    return text


def _check_address(address: IPv4Address) -> IPv4Address:
    if address.is_unspecified or address.is_multicast:
        raise ValueError("give one address of this machine, since sandboxes will connect to it")
    return address


def _check_timeout(seconds: float) -> float:
    if not 1 <= seconds <= 3600:
        raise ValueError("it must be from 1s to 1h")
    return seconds


class Settings(Input):
    backends: list[Label] = Field(default=[], max_length=32, description="By default, all")
    image: ImageName | None = None
    cpus: Cpus | None = None
    memory: Memory | None = None
    rounds: int = Field(default=5, ge=1, le=100)
    burst: int | None = Field(default=None, ge=2, le=200, description="By default, just past the highest limit")
    timeout: Annotated[Duration, AfterValidator(_check_timeout)] = Field(
        default=120.0, description="The limit on one step"
    )
    listen: Annotated[IPv4Address, AfterValidator(_check_address)] = IPv4Address("127.0.0.1")
    listen_name: Annotated[str, AfterValidator(_check_host)] | None = Field(
        default=None, description="The name that the server's [network] hosts gives to `listen`"
    )
    forbidden_image: ImageName | None = Field(default=None, description="An image that the policy should refuse")

    @property
    def ttl(self) -> float:
        """Return the longest ttl that any sandbox of the comparison gets."""
        return 4 * self.timeout


class Spread(Model):
    """The samples of one metric, with their median and range, in seconds."""

    n: int
    median: float
    min: float
    max: float
    samples: list[float]

    @classmethod
    def of(cls, samples: list[float]) -> Self:
        kept = [round(sample, 6) for sample in samples]
        return cls(n=len(kept), median=statistics.median(kept), min=min(kept), max=max(kept), samples=kept)


class Finding(Model):
    status: Status
    detail: str
    sandbox_ids: list[str] = []


class Evidence(Model):
    """The server's and the backend's records of one sandbox."""

    sandbox_id: str
    purpose: str
    round: int | None = Field(description="0 is the warm-up; null for a check")
    state: State
    cleanup: Cleanup
    handle: dict[str, JsonValue] | None
    failure: Failure | None
    events: list[str]


class BackendResult(Model):
    """The results of one backend. Whatever was not measured is null or absent, and never 0."""

    name: str
    driver: str
    status: Literal["compared", "skipped", "abandoned"]
    reason: str | None = None
    isolation: Isolation | None = None
    max_sandboxes: int | None = None
    base: str | None = Field(default=None, description="The image that it ran; null for its driver's own files")
    base_digest: str | None = None
    network: Network | None = None
    limits: Limits | None = None
    boundary: str | None = None
    reaping: str | None = None
    first_start: float | None = Field(default=None, description="The warm-up's start time, which is in no metric")
    metrics: dict[str, Spread] = {}
    workloads: dict[str, Finding] = {}
    checks: dict[str, Finding] = {}
    starts: int | None = Field(default=None, description="How many starts were meant to succeed")
    failed_starts: int | None = None
    cleanups: int | None = None
    clean_cleanups: int | None = Field(default=None, description="Confirmed, and never unknown before that")
    leftovers: list[str] | None = Field(default=None, description="Sandboxes whose cleanup is still not confirmed")
    usage_seconds: float | None = None
    billable: bool
    cost: Cost | None = Field(default=None, description="Null if it is not billable, or the cost is not known")
    sandboxes: list[Evidence] = []

    @property
    def troubles(self) -> list[str]:
        found = [f"{self.name} was {self.status}"] if self.status != "compared" else []
        for titles, findings in ((WORKLOADS, self.workloads), (CHECKS, self.checks)):
            found += [f'{self.name} failed "{titles[key]}"' for key in findings if findings[key].status == "failed"]
        if self.failed_starts:
            found.append(f"{self.name} had failed starts")
        if self.leftovers:
            found.append(f"{self.name} has leftovers")
        return found


class Comparison(Model):
    version: Literal[1] = 1
    run_id: str
    label: str = Field(description="The label that all its sandboxes carry")
    sandyard: str
    started_at: datetime
    seconds: float
    settings: Settings
    notes: list[str] = Field(description="The differences that make the figures less comparable")
    backends: list[BackendResult]
