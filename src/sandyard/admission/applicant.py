"""What one caller may have, and on which backends."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from sandyard.admission.policy import Book, Breach
from sandyard.admission.tenants import Tenancy
from sandyard.model.access import Caller, Permission
from sandyard.model.errors import ErrorCode, Hint, RefusalError
from sandyard.model.image import Reference
from sandyard.model.money import Price
from sandyard.model.request import Network, SandboxRequest
from sandyard.store.records import Grant, Placement, Supplies

_STANDING = ".verified", ".billing_enrolled"


def denial(breach: Breach) -> RefusalError:
    if breach.rule.endswith(_STANDING):
        message, hint = f"{breach.message} (rule {breach.rule})", Hint(action="diagnose", command="sandyard doctor")
        return RefusalError(ErrorCode.POLICY_DENIED, "not_ready", message, breach.rule, hint=hint)
    message = f"denied by the rule {breach.rule}: {breach.message}"
    return RefusalError(ErrorCode.POLICY_DENIED, breach.rule.rpartition(".")[2], message, breach.rule)


def refuse_any(breaches: Iterator[Breach]) -> None:
    if breach := next(breaches, None):
        raise denial(breach)


def _is_within(price: Price | None, most: Price) -> bool:
    return bool(price and (not price.per_hour or (price.unit == most.unit and price.per_hour <= most.per_hour)))


@dataclass(frozen=True)
class Applicant:
    """Once it is `admitted`, nobody is there to confirm or approve, so what would need that is barred."""

    tenancy: Tenancy
    grant: Grant
    admitted: bool = False

    @classmethod
    def of(
        cls, caller: Caller, tenancy: Tenancy, *, confirmed: bool = False, supplies: Supplies | None = None
    ) -> "Applicant":
        admin = Permission.ADMIN in caller.permissions
        keyed = caller.key_id is not None
        return cls(tenancy, Grant(keyed=keyed, admin=admin, confirmed=confirmed, supplies=supplies or Supplies()))

    @property
    def _rules(self) -> list[Book]:
        return [*self.tenancy.rules, self.tenancy.for_keys] if self.grant.keyed else self.tenancy.rules

    def in_force(self) -> str:
        return ", ".join(rule for book in self.tenancy.books for rule in book.in_force()) or "default"

    def fitted(self, request: SandboxRequest) -> SandboxRequest:
        """A ttl that was not stated is cut to what the policy allows."""
        if "ttl" in request.model_fields_set or (most := self.tenancy.max_ttl) == math.inf:
            return request
        return request.model_copy(update={"ttl": min(request.ttl, most)})

    def _breaches(self, books: list[Book], request: SandboxRequest, placement: Placement | None) -> Iterator[Breach]:
        for book in books:
            yield from book.on_request(request, admin=self.grant.admin)
            yield from book.on_image(Reference.parse(origin)) if (origin := self.grant.supplies.origin) else ()
            yield from book.on_backend(placement) if placement else ()

    def check_request(self, request: SandboxRequest) -> None:
        refuse_any(self._breaches(self._rules, request, None))

    def check_image(self, name: Reference | None) -> None:
        """For a pull; or with None an import, whose name says nothing of what is in it."""
        if name:
            refuse_any(breach for book in self._rules for breach in book.on_image(name))
        elif not self.grant.admin:
            message = "only an admin may import, build or commit an image while the images are restricted"
            lists = (book for book in self.tenancy.books if book.rules.images is not None)
            refuse_any(Breach(f"{book.table}.images", message) for book in lists)

    def check_pin(self, backend: str | None) -> None:
        pinned = SandboxRequest(backend=backend)
        refuse_any(each for each in self._breaches(self._rules, pinned, None) if each.rule.endswith(".pin_backend"))

    def check_brokered(self, host: str, *, is_new: bool) -> None:
        """A brokered secret is a way out. What would need an approval needs an admin to set it."""
        books = self.tenancy.books if is_new and not self.grant.admin else self.tenancy.rules
        refuse_any(breach for book in books for breach in book.on_network(Network.RESTRICTED, [host]))

    def to_approve(self, request: SandboxRequest, placement: Placement) -> list[Breach]:
        return [*self._breaches(self.tenancy.unless_approved, request, placement)]

    def needs_confirmation(self, placement: Placement) -> bool:
        return placement.billable and self.tenancy.confirm_billable and not self.grant.confirmed

    def unready(self, placement: Placement) -> Iterator[Breach]:
        for check in self.tenancy.standing() if placement.billable else ():
            if not check.ok:
                yield Breach(
                    self.tenancy.key(check.name), f"backend {placement.backend} is billable, and {check.detail}"
                )

    def _uncountable(self, placement: Placement) -> Iterator[Breach]:
        """What is not known cannot be counted as nothing."""
        settings, name, price = self.tenancy.settings, f"backend {placement.backend}", placement.price
        for limit in ("cpus", "memory", "disk"):
            if getattr(settings, f"max_{limit}") is not None and getattr(placement.size, limit) is None:
                message = f"{name} would set no limit on its {limit}, so that cannot be counted against the quota"
                yield Breach(self.tenancy.key(f"max_{limit}"), message)
        if settings.max_spend is not None and placement.billable:
            if not price:
                yield Breach(self.tenancy.key("max_spend"), f"{name} has no known price to count against the quota")
            elif price.per_hour and price.unit not in settings.max_spend:
                units = f"only {', '.join(settings.max_spend)}" if settings.max_spend else "nothing"
                message = f"{name} is paid in {price.unit}, and the tenant may spend {units}"
                yield Breach(self.tenancy.key("max_spend"), message)

    def bars(self, request: SandboxRequest, placement: Placement, *, probed: bool = True) -> Iterator[Breach]:
        """Why it may not have this backend. Little is known of one that is not `probed`."""
        found = self._breaches(self._rules, request, placement)
        yield from (breach for breach in found if probed or not breach.rule.endswith(".min_isolation"))
        yield from self.unready(placement)
        yield from self._uncountable(placement) if probed else ()
        if not self.admitted:
            return
        yield from (breach for breach in self.to_approve(request, placement) if breach.rule not in self.grant.approved)
        dearer = (most := self.grant.dearest) and placement.billable and not _is_within(placement.price, most)
        if self.grant.approved and placement.billable and (dearer or not self.grant.billable):
            yield Breach(self.grant.approved[0], f"what backend {placement.backend} costs was not approved")
        if self.needs_confirmation(placement) or (dearer and self.tenancy.confirm_billable):
            yield Breach("policy.confirm_billable", f"what backend {placement.backend} costs was not confirmed")
