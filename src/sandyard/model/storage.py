"""A tenant's stored data, its storage quota, and the errors for exceeding it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from sandyard.model.accounts import QuotaLine
from sandyard.model.errors import ErrorCode, Hint, RefusalError, Subtype
from sandyard.model.image import ImageError
from sandyard.model.units import format_size

_HINT = Hint(action="inspect", command="sandyard quota")


def over_quota(subtype: Subtype, message: str, rule: str, **more: Any) -> RefusalError:
    return RefusalError(ErrorCode.QUOTA_EXCEEDED, subtype, message, rule, "quota_exceeded", hint=_HINT, **more)


@dataclass(frozen=True)
class StoredItem:
    """An object that its tenant can remove with `sandyard KIND delete NAME`."""

    size: int
    kind: str
    name: str


@dataclass(frozen=True)
class Stored:
    """The bytes that one tenant stores. `cache` is the pulled images and build steps that can be evicted."""

    images: int
    snapshots: int
    cache: int
    datasets: int
    volumes: int
    items: tuple[StoredItem, ...]  # the largest first

    @property
    def image_parts(self) -> dict[str, int]:
        return {"images": self.images, "snapshots": self.snapshots, "cache": self.cache}

    @property
    def parts(self) -> dict[str, int]:
        return self.image_parts | {"datasets": self.datasets, "volumes": self.volumes}


@dataclass(frozen=True)
class Shortage:
    """The reason that something does not fit in a quota. `rule` is the limit's key in the config."""

    message: str
    rule: str
    details: dict[str, JsonValue]
    retryable: bool

    def as_refusal(self, subtype: Subtype = "storage") -> RefusalError:
        return over_quota(subtype, self.message, self.rule, retryable=self.retryable, details={**self.details})

    def as_image_error(self) -> ImageError:
        error = ImageError("no_room", self.message)
        error.hint, error.details = _HINT, error.details | self.details | {"rule": self.rule}
        return error


def _line(name: str, limit: int | None, parts: dict[str, int]) -> QuotaLine:
    used = sum(parts.values())
    remaining = None if limit is None else max(limit - used, 0)
    return QuotaLine(name=name, limit=limit, used=used, remaining=remaining, parts=parts)


@dataclass(frozen=True)
class StorageLimits:
    """A tenant's limits: `total` on all data, and `image_store` on images and snapshots. `rule` is `total`'s key."""

    tenant: str
    total: int | None
    image_store: int
    rule: str

    def lines(self, stored: Stored) -> list[QuotaLine]:
        return [_line("storage", self.total, stored.parts), _line("image_store", self.image_store, stored.image_parts)]

    def for_images(self, stored: Stored) -> int:
        """Return the most that images, snapshots and the cache may take beside the datasets and volumes."""
        if self.total is None:
            return self.image_store
        return min(self.image_store, self.total - stored.datasets - stored.volumes)

    def _shortage(self, name: str, rule: str, limit: int, stored: Stored, needed: int) -> Shortage | None:
        parts = {**(stored.parts if name == "storage" else stored.image_parts)}
        del parts["cache"]
        if (used := sum(parts.values())) + needed <= limit:
            return None
        items = [item for item in stored.items if name == "storage" or item.kind not in ("dataset", "volume")][:3]
        uses = ", ".join(f"{format_size(size)} of {kind}" for kind, size in parts.items() if size)
        message = f"tenant {self.tenant} has no room in its quota of {name}: the limit is {format_size(limit)}"
        message += f", it holds {uses}" if uses else ""
        message += f", and this needs {format_size(needed)}" if needed else ""
        if can_help := bool(items) and needed <= limit:
            largest = ", ".join(f"{item.kind} {item.name} ({format_size(item.size)})" for item in items)
            message += f"; the largest: {largest}. Free room with `sandyard {items[0].kind} delete {items[0].name}`, or"
        else:
            message += ";"
        details: dict[str, JsonValue] = {"quota": name, "limit": limit, "used": used, "requested": needed}
        details |= {"remaining": max(limit - used, 0), "parts": {**parts}}
        return Shortage(f"{message} have the operator raise {rule}", rule, details, can_help)

    def shortage(self, stored: Stored, needed: int, *, is_image: bool) -> Shortage | None:
        """Return why `needed` more bytes do not fit even with the cache evicted, or None if they do."""
        if self.total is not None and (found := self._shortage("storage", self.rule, self.total, stored, needed)):
            return found
        return self._shortage("image_store", "images.max_size", self.image_store, stored, needed) if is_image else None


class Reservation:
    """The space held for an upload, pull or snapshot under way. Its final transaction checks the limits exactly.

    `under_way` has the bytes of all such reservations by tenant, so that many at once cannot fill the disk either.
    """

    def __init__(self, limits: StorageLimits, stored: Stored, under_way: Counter[str]) -> None:
        self.limits, self.stored = limits, stored
        self._under_way = under_way
        self._size = 0

    @property
    def largest_image(self) -> int:
        """Return the size above which no image fits, even if it shares all that it can with the tenant's others."""
        return max(self.limits.for_images(self.stored), 0)

    @property
    def left_for_images(self) -> int:
        return max(self.largest_image - self.stored.images - self.stored.snapshots, 0)

    def grow(self, size: int) -> Shortage | None:
        """Reserve `size` more bytes, or return why not. Twice the limit is allowed, for an archive and its image."""
        limits = self.limits
        if limits.total is not None and self._under_way[limits.tenant] + size > 2 * limits.total:
            if too_large := limits.shortage(self.stored, self._size + size, is_image=False):
                return too_large
            message = (
                f"tenant {limits.tenant} has {format_size(self._under_way[limits.tenant])} of uploads, pulls and "
                f"snapshots under way, and may store {format_size(limits.total)}; try again once they have ended"
            )
            return Shortage(message, limits.rule, {"quota": "storage", "limit": limits.total}, retryable=True)
        self._size += size
        self._under_way[limits.tenant] += size
        return None

    def grow_image(self, size: int, *, whole: int) -> None:
        """Reserve `size` more bytes for an image now known to need at least `whole`, or raise `ImageError`."""
        too_large = whole > self.largest_image and self.limits.shortage(self.stored, whole, is_image=True)
        if shortage := too_large or self.grow(size):
            raise shortage.as_image_error()

    def release(self) -> None:
        self._under_way[self.limits.tenant] -= self._size
        self._size = 0
