"""What the config says of a tenant: its policy, its quotas and its standing."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from sandyard.model.access import DEFAULT_TENANT
from sandyard.model.base import Input, wrong_key
from sandyard.model.capabilities import Check
from sandyard.model.image import Reference
from sandyard.model.money import Amount, Unit
from sandyard.model.request import Isolation
from sandyard.model.units import Size, long_duration
from sandyard.model.validation import Moment
from sandyard.server.control.admission.policy import BackendPolicy, ImagePattern, Policy, Rules, RuleSet, image_matches

EVERY_TENANT = "*"

_Count = Annotated[int, Field(ge=0)]


def _by_unit(limits: object) -> object:
    if not isinstance(limits, dict):
        raise ValueError('give each limit with its unit, as in { USD = "100" }')
    return limits


class TenantSettings(Input):
    verified: bool = False
    billing_enrolled: bool = False
    max_sandboxes: _Count | None = None
    max_cpus: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    max_memory: Size | None = None
    max_disk: Size | None = None
    max_storage: Size | None = None
    max_templates: _Count | None = None
    max_runtime: Annotated[float, BeforeValidator(long_duration)] | None = None
    max_spend: Annotated[dict[Unit, Amount], BeforeValidator(_by_unit)] | None = None
    cycle: Literal["month", "week", "day"] = "month"
    cycle_day: int = Field(default=1, ge=1, le=28)
    plan_ends: Moment | None = None
    max_requests_per_second: float = Field(default=500, ge=0.01, allow_inf_nan=False)
    shared_images: list[ImagePattern] = []
    policy: Policy = Policy()

    @model_validator(mode="before")
    @classmethod
    def _check_places(cls, data: Any) -> Any:
        for key in data.keys() & Policy.model_fields.keys() if isinstance(data, dict) else ():
            raise wrong_key(key, f"{key} is a rule; put it under [tenants.NAME.policy]")
        if isinstance(data, dict) and "cycle_day" in data and data.get("cycle", "month") != "month":
            raise wrong_key("cycle_day", "cycle_day is for the cycle month; a week starts on Monday")
        return data

    def cycle_at(self, timestamp: float) -> tuple[float, float]:
        """Return the start and the end of the billing cycle, at midnight in UTC. A week starts on Monday."""
        start: date = datetime.fromtimestamp(timestamp, UTC).date()
        if self.cycle == "month":
            month = start.year * 12 + start.month - (2 if start.day < self.cycle_day else 1)
            start, end = (date(each // 12, each % 12 + 1, self.cycle_day) for each in (month, month + 1))
        else:
            start -= timedelta(start.weekday() if self.cycle == "week" else 0)
            end = start + timedelta(7 if self.cycle == "week" else 1)
        return _midnight(start), _midnight(end)


def _midnight(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def _over(base: Any, own: Input) -> Any:
    """Return `base`, overridden by all that `own` states."""
    stated = {name: getattr(own, name) for name in own.model_fields_set}
    tables = {name: _over(getattr(base, name), value) for name, value in stated.items() if isinstance(value, Input)}
    return base.model_copy(update=stated | tables)


def _only_in(every: Input, own: Input) -> frozenset[str]:
    return frozenset(every.model_fields_set - own.model_fields_set)


@dataclass(frozen=True)
class Tenancy:
    """A tenant's settings and rules. Breaking `rules` is denied, and breaking `unless_approved` asks an admin."""

    name: str
    settings: TenantSettings
    inherited: frozenset[str]  # the settings that come from the table for every tenant
    rules: list[RuleSet]
    unless_approved: list[RuleSet]
    for_keys: RuleSet  # what holds for callers with a key, where the config is silent
    confirm_billable: bool
    private_networks: list[IPv4Network | IPv6Network]
    no_public_previews: str | None  # the rule that says so
    backend_policies: Mapping[str, BackendPolicy]

    def on(self, backend: str) -> "Tenancy":
        """Return what holds on one backend, whose own policy comes on top of the tenant's."""
        if not (policy := self.backend_policies.get(backend)):
            return self
        table = f"backends.{backend}.policy"
        return replace(
            self,
            rules=[*self.rules, RuleSet(table, policy)],
            unless_approved=[*self.unless_approved, RuleSet(f"{table}.unless_approved", policy.unless_approved)],
            backend_policies={},
        )

    def key(self, name: str) -> str:
        return f'tenants."*".{name}' if name in self.inherited else f"tenants.{self.name}.{name}"

    @property
    def is_owner(self) -> bool:
        """Whether it is the tenant of the server's own user."""
        return self.name == DEFAULT_TENANT

    def shares_image(self, name: Reference) -> bool:
        """Return whether the tenant may have an image that only the server's owner could get."""
        return self.is_owner or any(image_matches(pattern, name) for pattern in self.settings.shared_images)

    @property
    def rule_sets(self) -> list[RuleSet]:
        return [*self.rules, *self.unless_approved]

    @property
    def max_ttl(self) -> float:
        """The longest ttl that no rule refuses or holds for approval. It may be infinite."""
        return min((rule_set.rules.max_ttl for rule_set in self.rule_sets if rule_set.rules.max_ttl), default=math.inf)

    def standing(self) -> list[Check]:
        """Return the checks that the tenant must pass to use billable backends."""
        steps = {
            "verified": ("verified by a person", "the server's operator, once a person has verified the tenant"),
            "billing_enrolled": ("enrolled for billing", "the server's operator, once the tenant's billing is set up"),
        }
        checks = []
        for name, (state, who) in steps.items():
            if getattr(self.settings, name):
                checks.append(Check(name=name, ok=True, detail=f"tenant {self.name} is {state}"))
            else:
                detail = f"tenant {self.name} is not {state}"
                remedy = f'set {name} = true under [tenants."{self.name}"] in the config'
                checks.append(Check(name=name, ok=False, detail=detail, remedy=remedy, mended_by=who))
        return checks


@dataclass(frozen=True)
class Tenants:
    _policy: Policy
    _tables: Mapping[str, TenantSettings]
    backend_policies: Mapping[str, BackendPolicy] = field(default_factory=dict)
    _known: dict[str, Tenancy] = field(default_factory=dict, compare=False)

    def __getitem__(self, name: str) -> Tenancy:
        if name not in self._known:
            self._known[name] = self._work_out(name)
        return self._known[name]

    def _work_out(self, name: str) -> Tenancy:
        ours = name == DEFAULT_TENANT  # it is the operator's own
        every, own = (self._tables.get(table, TenantSettings()) for table in (EVERY_TENANT, name))
        settings = _over(_over(TenantSettings(verified=ours, billing_enrolled=ours), every), own)

        def in_force(table: str, part: Callable[[Policy], Rules]) -> list[RuleSet]:
            inherited = _only_in(part(every.policy), part(own.policy))
            tenants = RuleSet(f"tenants.{name}.{table}", part(settings.policy), inherited)
            return [rule_set for rule_set in (RuleSet(table, part(self._policy)), tenants) if rule_set.in_force()]

        rules = in_force("policy", lambda policy: policy)
        soft = in_force("policy.unless_approved", lambda policy: policy.unless_approved)
        cautious: dict[str, object] = {"min_isolation": Isolation.CONTAINER, "pin_backend": "admin"}
        stated = [each.rules for each in rules + soft]
        unstated = {key: value for key, value in cautious.items() if not any(getattr(each, key) for each in stated)}
        if not any(each.rules.host_mounts for each in rules):  # an approval opens no folder: a tenant can give its own
            unstated["host_mounts"] = []
        policies = {"policy": self._policy, f"tenants.{name}.policy": settings.policy}
        confirm = settings.policy.confirm_billable
        forbidding = [f"{table}.public_previews" for table, each in policies.items() if each.public_previews is False]
        return Tenancy(
            name,
            settings,
            _only_in(every, own),
            rules,
            soft,
            RuleSet("policy", Rules.model_validate(unstated)),
            self._policy.confirm_billable is not False if confirm is None else confirm,
            [network for policy in policies.values() for network in policy.private_networks],
            forbidding[0] if forbidding else None,
            self.backend_policies,
        )
