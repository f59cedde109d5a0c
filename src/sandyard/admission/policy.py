"""Rules on what may be asked for."""

import fnmatch
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, IPvAnyNetwork

from sandyard.model.base import Input
from sandyard.model.image import DOCKER_HUB, Reference
from sandyard.model.network import Allow, parse_target
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.units import Duration, format_duration
from sandyard.model.validation import Label
from sandyard.store.records import Placement


def _split(pattern: str) -> tuple[list[str], str]:
    """The parts of its name, registry first, and its tag or digest."""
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
    """A `*` stays within one part of the name, unless it is the whole last part."""
    parts, version = _split(pattern)
    theirs = [image.registry, *image.repository.split("/")]
    if parts[-1] == "*":
        theirs = theirs[: len(parts)]
    same = len(parts) == len(theirs) and all(map(fnmatch.fnmatchcase, theirs, parts))
    return pattern == "*" or (same and fnmatch.fnmatchcase(image.digest or image.tag or "", version))


class Rules(Input):
    """One that is not stated allows everything."""

    images: list[Annotated[str, AfterValidator(_check_pattern)]] | None = None
    max_ttl: Duration | None = None
    min_isolation: Isolation | None = None
    networks: list[Network] | None = None
    egress: Allow | None = None
    regions: list[Label] | None = None
    pin_backend: Literal["anyone", "admin", "nobody"] | None = None
    max_gpus: int | None = Field(default=None, ge=0)
    billable: bool | None = None


class Policy(Rules):
    confirm_billable: bool | None = None
    private_networks: list[IPvAnyNetwork] = []
    public_previews: bool | None = None
    unless_approved: Rules = Rules()


@dataclass(frozen=True)
class Breach:
    rule: str  # its whole key in the config
    message: str


def _only(allowed: list[str] | list[Network]) -> str:
    return f"only {', '.join(allowed[:20])}" if allowed else "none"


@dataclass(frozen=True)
class Book:
    """The rules of one table of the config."""

    table: str
    rules: Rules
    inherited: frozenset[str] = frozenset()  # those that stand in the table for every tenant

    def _key(self, name: str) -> str:
        own = f"{self.table}.{name}"
        return f'tenants."*".policy{own.rpartition(".policy")[2]}' if name in self.inherited else own

    def in_force(self) -> list[str]:
        return [self._key(name) for name in Rules.model_fields if getattr(self.rules, name) is not None]

    def _breach(self, name: str, message: str) -> Breach:
        return Breach(self._key(name), message)

    def on_image(self, image: Reference) -> Iterator[Breach]:
        if (allowed := self.rules.images) is not None and not any(image_matches(each, image) for each in allowed):
            yield self._breach("images", f"image {image} is not among those allowed ({_only(allowed)})")

    def on_lifetime(self, seconds: float) -> Iterator[Breach]:
        """`seconds` is all the time that it would be up."""
        if (most := self.rules.max_ttl) and seconds > most + 0.001:
            times = f"{format_duration(seconds)} in all, and the most is {format_duration(most)}"
            yield self._breach("max_ttl", f"it would be up for {times}")

    def on_network(self, mode: Network, allow: list[str]) -> Iterator[Breach]:
        """A group must be named as such."""
        if self.rules.networks is not None and mode not in self.rules.networks:
            yield self._breach("networks", f"network {mode} is not among those allowed ({_only(self.rules.networks)})")
        if (egress := self.rules.egress) is not None:
            beyond = [
                each for each in allow if not any(parse_target(ours).covers(parse_target(each)) for ours in egress)
            ]
            for entry in ["an open network"] if mode == Network.OPEN else beyond[:1]:
                yield self._breach("egress", f"{entry} goes beyond the hosts that are allowed ({_only(egress)})")

    def on_request(self, request: SandboxRequest, *, admin: bool) -> Iterator[Breach]:
        rules = self.rules
        if request.image:
            yield from self.on_image(Reference.parse(request.image))
        yield from self.on_lifetime(request.ttl)
        yield from self.on_network(request.network or Network.NONE, request.allow or [])
        if rules.regions is not None and request.region and request.region not in rules.regions:
            yield self._breach(
                "regions", f"region {request.region} is not among those allowed ({_only(rules.regions)})"
            )
        if request.backend and (rules.pin_backend == "nobody" or (rules.pin_backend == "admin" and not admin)):
            who = "no one" if rules.pin_backend == "nobody" else "only an admin"
            yield self._breach("pin_backend", f"{who} may name a backend; ask for a class or an isolation instead")
        if rules.max_gpus is not None and (request.gpus or 0) > rules.max_gpus:
            yield self._breach("max_gpus", f"it asks for {request.gpus} GPUs, and the most is {rules.max_gpus}")

    def on_backend(self, placement: Placement) -> Iterator[Breach]:
        rules, name = self.rules, f"backend {placement.backend}"
        if rules.min_isolation not in (None, Isolation.NONE) and not placement.isolation.satisfies(rules.min_isolation):
            message = f"{name} has isolation {placement.isolation}, and the least is {rules.min_isolation}"
            yield self._breach("min_isolation", message)
        if rules.regions is not None and placement.region not in rules.regions:
            yield self._breach("regions", f"{name} is in no region that is allowed ({_only(rules.regions)})")
        if rules.billable is False and placement.billable:
            yield self._breach("billable", f"{name} is billable")
