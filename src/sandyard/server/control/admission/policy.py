"""Rules on what may be asked for."""

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, IPvAnyNetwork

from sandyard.model.base import Input
from sandyard.model.image import DOCKER_HUB, Reference
from sandyard.model.mounts import HostFolder
from sandyard.model.names import Name
from sandyard.model.network import Allow, parse_target
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.units import Duration, format_duration
from sandyard.model.validation import Label
from sandyard.server.store.records import Placement


def _split(pattern: str) -> tuple[list[str], str]:
    """Split an image pattern into the parts of its name, registry first, and its tag or digest."""
    name, _, version = pattern.partition("@")
    *folders, last = name.split("/")
    last, _, tag = last.partition(":")
    if not folders or not (folders[0] in ("localhost", "*") or "." in folders[0] or ":" in folders[0]):
        folders.insert(0, DOCKER_HUB)
    if folders == [DOCKER_HUB] and last != "*":
        folders.append("library")
    return [*map(str.lower, folders), last], version or tag or "*"


def _check_pattern(pattern: str) -> str:
    name = pattern.partition("@")[0]
    try:
        Reference.parse(name.replace("*", "1"))
    except ValueError:
        raise ValueError(f"{pattern[:80]!r} matches no image; write as in python:3.* or ghcr.io/acme/*") from None
    return pattern.strip()


def image_matches(pattern: str, image: Reference) -> bool:
    """Match an image against a pattern. A `*` stays within one part of the name, unless it is the whole last part."""
    parts, version = _split(pattern)
    theirs = [image.registry, *image.repository.split("/")]
    if parts[-1] == "*":
        theirs = theirs[: len(parts)]
    same = len(parts) == len(theirs) and all(map(fnmatch.fnmatchcase, theirs, parts))
    return pattern == "*" or (same and fnmatch.fnmatchcase(image.digest or image.tag or "", version))


ImagePattern = Annotated[str, AfterValidator(_check_pattern)]


class Rules(Input):
    """The rules of a policy. A rule that is not stated allows everything."""

    images: list[ImagePattern] | None = None
    max_ttl: Duration | None = None
    min_isolation: Isolation | None = None
    networks: list[Network] | None = None
    egress: Allow | None = None
    regions: list[Label] | None = None
    pin_backend: Literal["anyone", "admin", "nobody"] | None = None
    max_gpus: int | None = Field(default=None, ge=0)
    billable: bool | None = None
    inherit_auth: bool | None = None
    no_new_privileges: bool | None = None
    host_mounts: list[HostFolder] | None = None
    require_task_id: bool | None = None
    required_labels: list[Label] | None = None


class Policy(Rules):
    confirm_billable: bool | None = None
    private_networks: list[IPvAnyNetwork] = []
    public_previews: bool | None = None
    unless_approved: Rules = Rules()


class BackendRules(Rules):
    tenants: list[Name] | None = None


class BackendPolicy(BackendRules):
    """A `[backends.NAME.policy]` table. It holds on that backend, beside the global policy and the tenant's."""

    unless_approved: BackendRules = BackendRules()


@dataclass(frozen=True)
class Violation:
    rule: str  # its whole key in the config
    message: str


def _only(allowed: Sequence[str]) -> str:
    return f"only {', '.join(allowed[:20])}" if allowed else "none"


def _not_among(what: str, allowed: Sequence[str]) -> str:
    return f"{what} is not among those allowed ({_only(allowed)})"


@dataclass(frozen=True)
class RuleSet:
    """The rules of one table of the config."""

    table: str
    rules: Rules
    inherited: frozenset[str] = frozenset()  # those that stand in the table for every tenant

    def _key(self, name: str) -> str:
        own = f"{self.table}.{name}"
        return f'tenants."*".policy{own.rpartition(".policy")[2]}' if name in self.inherited else own

    def in_force(self) -> list[str]:
        return [self._key(name) for name in BackendRules.model_fields if getattr(self.rules, name, None) is not None]

    def _violation(self, name: str, message: str) -> Violation:
        return Violation(self._key(name), message)

    def on_image(self, image: Reference) -> Iterator[Violation]:
        if (allowed := self.rules.images) is not None and not any(image_matches(each, image) for each in allowed):
            yield self._violation("images", _not_among(f"image {image}", allowed))

    def on_lifetime(self, seconds: float) -> Iterator[Violation]:
        """Check the total time for which a sandbox would be up."""
        if (maximum := self.rules.max_ttl) and seconds > maximum + 0.001:
            times = f"{format_duration(seconds)} in all, and the most is {format_duration(maximum)}"
            yield self._violation("max_ttl", f"it would be up for {times}")

    def on_network(self, mode: Network, allow: list[str]) -> Iterator[Violation]:
        """Check a network setting. A group of hosts is allowed only if the rule names that group."""
        if self.rules.networks is not None and mode not in self.rules.networks:
            yield self._violation("networks", _not_among(f"network {mode}", self.rules.networks))
        if (egress := self.rules.egress) is not None:
            allowed = [parse_target(each) for each in egress]
            beyond = [each for each in allow if not any(ours.covers(parse_target(each)) for ours in allowed)]
            for entry in ["an open network"] if mode == Network.OPEN else beyond[:1]:
                yield self._violation("egress", f"{entry} goes beyond the hosts that are allowed ({_only(egress)})")

    def on_request(self, request: SandboxRequest, *, admin: bool) -> Iterator[Violation]:
        rules = self.rules
        if request.image:
            yield from self.on_image(Reference.parse(request.image))
        yield from self.on_lifetime(request.ttl)
        yield from self.on_network(request.network or Network.NONE, request.allow or [])
        if rules.regions is not None and request.region and request.region not in rules.regions:
            yield self._violation("regions", _not_among(f"region {request.region}", rules.regions))
        if request.backend and (rules.pin_backend == "nobody" or (rules.pin_backend == "admin" and not admin)):
            who = "no one" if rules.pin_backend == "nobody" else "only an admin"
            yield self._violation("pin_backend", f"{who} may name a backend; ask for a class or an isolation instead")
        if rules.inherit_auth is False and request.inherit_auth:
            yield self._violation("inherit_auth", "its sandbox would get a key to this API")
        if rules.no_new_privileges and request.no_new_privileges is False:
            yield self._violation("no_new_privileges", "its programs could gain privileges, as with sudo")
        for mount in request.mounts if rules.host_mounts is not None else ():
            if not any(folder.covers(mount) for folder in rules.host_mounts or ()):
                allowed = [f"{folder.path} to {folder.mode}" for folder in rules.host_mounts or ()]
                yield self._violation(
                    "host_mounts", _not_among(f"the folder {mount.source}, to {mount.mode},", allowed)
                )
        if rules.max_gpus is not None and (request.gpus or 0) > rules.max_gpus:
            yield self._violation("max_gpus", f"it asks for {request.gpus} GPUs, and the most is {rules.max_gpus}")

    def on_tags(self, request: SandboxRequest) -> Iterator[Violation]:
        if self.rules.require_task_id and not request.task_id:
            yield self._violation("require_task_id", "it has no task_id; give one, as with --task-id")
        if missing := [key for key in self.rules.required_labels or () if not request.labels.get(key)]:
            message = f"it has no label {', '.join(missing)}; give each a value, as with --label {missing[0]}=VALUE"
            yield self._violation("required_labels", message)

    def on_tenant(self, backend: str, tenant: str) -> Iterator[Violation]:
        if isinstance(self.rules, BackendRules) and self.rules.tenants is not None and tenant not in self.rules.tenants:
            yield self._violation("tenants", f"backend {backend} is not open to tenant {tenant}")

    def on_backend(self, placement: Placement, tenant: str) -> Iterator[Violation]:
        rules, name = self.rules, f"backend {placement.backend}"
        yield from self.on_tenant(placement.backend, tenant)
        if rules.min_isolation not in (None, Isolation.NONE) and not placement.isolation.satisfies(rules.min_isolation):
            message = f"{name} has isolation {placement.isolation}, and the least is {rules.min_isolation}"
            yield self._violation("min_isolation", message)
        if rules.regions is not None and placement.region not in rules.regions:
            yield self._violation("regions", f"{name} is in no region that is allowed ({_only(rules.regions)})")
        if rules.billable is False and placement.billable:
            yield self._violation("billable", f"{name} is billable")
