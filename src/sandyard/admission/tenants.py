"""What the config says of a tenant: its policy, its quotas and its standing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from sandyard.admission.policy import Book, Policy, Rules
from sandyard.model.access import DEFAULT_TENANT
from sandyard.model.base import Input, wrong_key
from sandyard.model.capabilities import Check
from sandyard.model.money import Amount, Unit
from sandyard.model.request import Isolation
from sandyard.model.units import Size, long_duration
from sandyard.model.validation import Moment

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
    max_templates: _Count | None = None
    max_runtime: Annotated[float, BeforeValidator(long_duration)] | None = None
    max_spend: Annotated[dict[Unit, Amount], BeforeValidator(_by_unit)] | None = None
    cycle: Literal["month", "week", "day"] = "month"
    cycle_day: int = Field(default=1, ge=1, le=28)
    plan_ends: Moment | None = None
    max_requests_per_second: float = Field(default=500, ge=0.01, allow_inf_nan=False)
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
        """Its start and its end, at midnight in UTC. A week starts on Monday."""
        start: date = datetime.fromtimestamp(timestamp, UTC).date()
        if self.cycle == "month":
            month = start.year * 12 + start.month - 1 - (start.day < self.cycle_day)
            start, end = (date(each // 12, each % 12 + 1, self.cycle_day) for each in (month, month + 1))
        else:
            start -= timedelta(start.weekday() * (self.cycle == "week"))
            end = start + timedelta(7 if self.cycle == "week" else 1)
        return _midnight(start), _midnight(end)


def _midnight(day: date) -> float:
    return datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()


def _over(base: Any, own: Input) -> Any:
    """`base`, with all that `own` states."""
    stated = {name: getattr(own, name) for name in own.model_fields_set}
    tables = {name: _over(getattr(base, name), value) for name, value in stated.items() if isinstance(value, Input)}
    return base.model_copy(update=stated | tables)


def _only_in(every: Input, own: Input) -> frozenset[str]:
    return frozenset(every.model_fields_set - own.model_fields_set)


@dataclass(frozen=True)
class Tenancy:
    """Every book of `rules` must hold. So must those `unless_approved`, or an admin is asked."""

    name: str
    settings: TenantSettings
    inherited: frozenset[str]  # the settings that come from the table for every tenant
    rules: list[Book]
    unless_approved: list[Book]
    for_keys: Book  # what holds for callers with a key, where the config is silent
    confirm_billable: bool
    private_networks: list[IPv4Network | IPv6Network]
    no_public_previews: str | None  # the rule that says so

    def key(self, name: str) -> str:
        return f'tenants."*".{name}' if name in self.inherited else f"tenants.{self.name}.{name}"

    @property
    def books(self) -> list[Book]:
        return [*self.rules, *self.unless_approved]

    @property
    def max_ttl(self) -> float:
        """The longest that no rule refuses or holds for approval. It may be infinite."""
        return min((book.rules.max_ttl for book in self.books if book.rules.max_ttl), default=math.inf)

    def standing(self) -> list[Check]:
        """What billable backends need of it."""
        steps = {
            "verified": ("verified by a person", "the server's operator, once a person has verified the tenant"),
            "billing_enrolled": ("enrolled for billing", "the server's operator, once the tenant's billing is set up"),
        }
        return [
            Check(
                name=name,
                ok=(ok := getattr(self.settings, name)),
                detail=f"tenant {self.name} is {'' if ok else 'not '}{state}",
                remedy=None if ok else f'set {name} = true under [tenants."{self.name}"] in the config',
                mended_by=None if ok else who,
            )
            for name, (state, who) in steps.items()
        ]


@dataclass(frozen=True)
class Tenants:
    _policy: Policy
    _tables: Mapping[str, TenantSettings]
    _known: dict[str, Tenancy] = field(default_factory=dict, compare=False)

    def __getitem__(self, name: str) -> Tenancy:
        if name not in self._known:
            self._known[name] = self._work_out(name)
        return self._known[name]

    def _work_out(self, name: str) -> Tenancy:
        ours = name == DEFAULT_TENANT  # it is the operator's own
        settings = TenantSettings(verified=ours, billing_enrolled=ours)
        for table in (EVERY_TENANT, name):
            settings = _over(settings, self._tables.get(table, TenantSettings()))
        every, own = (self._tables.get(table, TenantSettings()) for table in (EVERY_TENANT, name))
        rules = [
            Book("policy", self._policy),
            Book(f"tenants.{name}.policy", settings.policy, _only_in(every.policy, own.policy)),
        ]
        soft = [
            Book("policy.unless_approved", self._policy.unless_approved),
            Book(
                f"tenants.{name}.policy.unless_approved",
                settings.policy.unless_approved,
                _only_in(every.policy.unless_approved, own.policy.unless_approved),
            ),
        ]
        cautious = {"min_isolation": Isolation.CONTAINER, "pin_backend": "admin"}
        unstated = {
            key: value for key, value in cautious.items() if not any(getattr(b.rules, key) for b in rules + soft)
        }
        policies = {"policy": self._policy, f"tenants.{name}.policy": settings.policy}
        confirm = settings.policy.confirm_billable
        return Tenancy(
            name,
            settings,
            _only_in(every, own),
            [book for book in rules if book.in_force()],
            [book for book in soft if book.in_force()],
            Book("policy", Rules.model_validate(unstated)),
            self._policy.confirm_billable is not False if confirm is None else confirm,
            [network for policy in policies.values() for network in policy.private_networks],
            next(
                (f"{table}.public_previews" for table, each in policies.items() if each.public_previews is False), None
            ),
        )
