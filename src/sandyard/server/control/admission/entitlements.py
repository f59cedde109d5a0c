"""What one caller may have, and on which backends."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import cast

from sandyard.model.access import Caller, Permission
from sandyard.model.catalog import ImageDryRun
from sandyard.model.errors import ErrorCode, Hint, RefusalError, Subtype
from sandyard.model.image import Reference
from sandyard.model.money import Price
from sandyard.model.request import Network, SandboxRequest
from sandyard.server.control.admission.policy import RuleSet, Violation
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.store.records import Grant, Placement

_STANDING = ".verified", ".billing_enrolled"


def denial(violation: Violation) -> RefusalError:
    if violation.rule.endswith(_STANDING):
        message = f"{violation.message} (rule {violation.rule})"
        hint = Hint(action="diagnose", command="sandyard doctor")
        return RefusalError(ErrorCode.POLICY_DENIED, "not_ready", message, violation.rule, hint=hint)
    message = f"denied by the rule {violation.rule}: {violation.message}"
    subtype = cast(Subtype, violation.rule.rpartition(".")[2])
    return RefusalError(ErrorCode.POLICY_DENIED, subtype, message, violation.rule)


def refuse_any(violations: Iterator[Violation]) -> None:
    if violation := next(violations, None):
        raise denial(violation)


def _is_within(price: Price | None, maximum: Price) -> bool:
    return bool(price and (not price.per_hour or (price.unit == maximum.unit and price.per_hour <= maximum.per_hour)))


def is_dearer(now: Placement, before: Placement) -> bool:
    """Return whether an hour costs more than it did. Whoever accepted an unknown price has accepted any."""
    if not (now.billable and before.billable):
        return now.billable
    return before.price is not None and not _is_within(now.price, before.price)


@dataclass(frozen=True)
class Entitlements:
    """Applies a tenant's policy to one caller. Once the request is `admitted`, nobody is there to confirm or approve,
    so whatever would need that is denied."""

    tenancy: Tenancy
    grant: Grant
    admitted: bool = False

    @classmethod
    def of(cls, caller: Caller, tenancy: Tenancy) -> "Entitlements":
        return cls(tenancy, Grant(keyed=caller.key_id is not None, admin=Permission.ADMIN in caller.permissions))

    def on(self, backend: str) -> "Entitlements":
        return replace(self, tenancy=self.tenancy.on(backend))

    def with_grant(self, **changes: object) -> "Entitlements":
        return replace(self, grant=self.grant.model_copy(update=changes))

    @property
    def _rules(self) -> list[RuleSet]:
        return [*self.tenancy.rules, self.tenancy.for_keys] if self.grant.keyed else self.tenancy.rules

    def in_force(self) -> str:
        return ", ".join(rule for rule_set in self.tenancy.rule_sets for rule in rule_set.in_force()) or "default"

    def with_allowed_ttl(self, request: SandboxRequest, max_lifetime: float | None = None) -> SandboxRequest:
        """Return the request, with a ttl that it did not state cut to what the policy and the backend allow."""
        maximum = min(self.tenancy.max_ttl, max_lifetime or math.inf, self.grant.longest_ttl or math.inf)
        is_cut = self.grant.elastic_ttl and request.ttl > maximum
        return request.model_copy(update={"ttl": maximum}) if is_cut else request

    def with_allowed_defaults(self, request: SandboxRequest) -> SandboxRequest:
        """Return the request with what it leaves open, but the policy or a quota decides."""
        changes: dict[str, object] = {}
        if request.no_new_privileges is None and any(each.rules.no_new_privileges for each in self.tenancy.rule_sets):
            changes["no_new_privileges"] = True
        quotas = self.tenancy.settings.max_cpus, self.tenancy.settings.max_memory
        if request.unstated_limits == "host" and quotas != (None, None):  # one sandbox would use the quota up
            changes["unstated_limits"] = "default"
        return request.model_copy(update=changes) if changes else request

    def _violations(
        self, rule_sets: list[RuleSet], request: SandboxRequest, placement: Placement | None
    ) -> Iterator[Violation]:
        for rule_set in rule_sets:
            yield from rule_set.on_request(request, admin=self.grant.admin)
            if origin := self.grant.supplies.origin:
                yield from rule_set.on_image(Reference.parse(origin))
            if not (self.grant.supplies.serves or self.grant.for_pool):  # nobody chooses the labels of those
                yield from rule_set.on_tags(request)
            if placement:
                yield from rule_set.on_backend(placement, self.tenancy.name)

    def check_request(self, request: SandboxRequest) -> None:
        refuse_any(self._violations(self._rules, request, None))

    def check_image(self, name: Reference | None) -> None:
        """Check a pull. With no `name`, check an import, whose name says nothing of its contents."""
        if name:
            refuse_any(violation for rule_set in self._rules for violation in rule_set.on_image(name))
        elif not self.grant.admin:
            message = "only an admin may import, build or commit an image while the images are restricted"
            everywhere = self.tenancy, *map(self.tenancy.on, self.tenancy.backend_policies)
            lists = (each for tenancy in everywhere for each in tenancy.rule_sets if each.rules.images is not None)
            refuse_any(Violation(f"{rule_set.table}.images", message) for rule_set in lists)

    def check_pin(self, backend: str | None) -> None:
        pinned = SandboxRequest(backend=backend)
        refuse_any(each for each in self._violations(self._rules, pinned, None) if each.rule.endswith(".pin_backend"))

    def shut_out(self, backend: str) -> Iterator[Violation]:
        """Yield the rule by which a backend does not serve this tenant, if there is one."""
        for rule_set in self.tenancy.on(backend).rules:
            yield from rule_set.on_tenant(backend, self.tenancy.name)

    def closed(self) -> list[str]:
        """Return the backends that do not serve this tenant, and so must get none of its data."""
        return [backend for backend in self.tenancy.backend_policies if any(self.shut_out(backend))]

    def check_brokered(self, host: str, *, is_new: bool) -> None:
        """Check a brokered secret's host as egress. Only an admin may set one that would need approval."""
        rule_sets = self.tenancy.rule_sets if is_new and not self.grant.admin else self.tenancy.rules
        refuse_any(violation for rule_set in rule_sets for violation in rule_set.on_network(Network.RESTRICTED, [host]))

    def to_approve(self, request: SandboxRequest, placement: Placement) -> list[Violation]:
        rule_sets = self.tenancy.on(placement.backend).unless_approved
        found = [*self._violations(rule_sets, request, placement)]
        if hosts := self.grant.brokered_hosts:  # the tenant's rules were applied when each secret was set
            own = (rule_set for rule_set in rule_sets if rule_set not in self.tenancy.unless_approved)
            found += [each for rule_set in own for each in rule_set.on_network(Network.RESTRICTED, hosts)]
        return found

    def to_approve_saving(self, placement: Placement, steps: SandboxRequest | None) -> list[Violation]:
        """`steps` is given for a provider's own build, which runs commands and so is judged as a create is."""
        if steps:
            return self.to_approve(steps, placement)
        rule_sets = self.tenancy.on(placement.backend).unless_approved
        found = (each for rule_set in rule_sets for each in rule_set.on_backend(placement, self.tenancy.name))
        return [violation for violation in found if violation.rule.endswith(".billable")]

    def plan_to_save(self, name: Reference, placement: Placement, steps: SandboxRequest | None = None) -> ImageDryRun:
        """Describe a commit, or a provider's own build."""
        return ImageDryRun(
            name=str(name),
            backend=placement.backend,
            billable=placement.billable,
            needs_confirmation=self.needs_confirmation(placement),
            needs_approval=[violation.rule for violation in self.to_approve_saving(placement, steps)],
        )

    def needs_confirmation(self, placement: Placement) -> bool:
        return placement.billable and self.tenancy.confirm_billable and not self.grant.confirmed

    def unready(self, placement: Placement) -> Iterator[Violation]:
        for check in self.tenancy.standing() if placement.billable else ():
            if not check.ok:
                message = f"backend {placement.backend} is billable, and {check.detail}"
                yield Violation(self.tenancy.key(check.name), message)

    def _uncountable(self, placement: Placement) -> Iterator[Violation]:
        """Yield a violation for each size or price that a quota limits and the backend leaves unknown."""
        settings = self.tenancy.settings
        name = f"backend {placement.backend}"
        price = placement.price
        for limit in ("cpus", "memory", "disk"):
            if getattr(settings, f"max_{limit}") is not None and getattr(placement.size, limit) is None:
                message = f"{name} would set no limit on its {limit}, so that cannot be counted against the quota"
                yield Violation(self.tenancy.key(f"max_{limit}"), message)
        if settings.max_disk is not None and (member := self.grant.supplies.member) and member.container.stack_volumes:
            message = f"{name} would set no limit on a stack's volumes, so they cannot be counted against the quota"
            yield Violation(self.tenancy.key("max_disk"), message)
        if settings.max_spend is not None and placement.billable:
            if not price:
                yield Violation(self.tenancy.key("max_spend"), f"{name} has no known price to count against the quota")
            elif price.per_hour and price.unit not in settings.max_spend:
                units = f"only {', '.join(settings.max_spend)}" if settings.max_spend else "nothing"
                message = f"{name} is paid in {price.unit}, and the tenant may spend {units}"
                yield Violation(self.tenancy.key("max_spend"), message)

    def backend_violations(
        self, request: SandboxRequest, placement: Placement, *, probed: bool = True
    ) -> Iterator[Violation]:
        """Yield the reasons why the caller may not use this backend. Little is known of one that is not `probed`."""
        there = self.on(placement.backend)
        found = self._violations(there._rules, request, placement)
        yield from (violation for violation in found if probed or not violation.rule.endswith(".min_isolation"))
        if hosts := self.grant.brokered_hosts:
            for rule_set in there.tenancy.rules:
                yield from rule_set.on_network(Network.RESTRICTED, hosts)
        yield from self.unready(placement)
        if probed:
            yield from self._uncountable(placement)
        if not self.admitted:
            return
        yield from (each for each in self.to_approve(request, placement) if each.rule not in self.grant.approved)
        costlier = self.grant.dearest and placement.billable and not _is_within(placement.price, self.grant.dearest)
        if self.grant.approved and placement.billable and (costlier or not self.grant.billable):
            yield Violation(self.grant.approved[0], f"what backend {placement.backend} costs was not approved")
        if self.needs_confirmation(placement) or (costlier and self.tenancy.confirm_billable):
            yield Violation("policy.confirm_billable", f"what backend {placement.backend} costs was not confirmed")
