"""Lists the account's templates, tells which are ready, and makes and removes those of saved images."""

import asyncio
import re
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Literal
from urllib.parse import quote

from pydantic import JsonValue

from sandyard.backends.contract import failed
from sandyard.backends.e2b.api import read
from sandyard.backends.e2b.bohrium.account import REST, Account, is_transient
from sandyard.backends.e2b.bohrium.sizes import PROFILES, Template, size_of
from sandyard.backends.hosted.calls import CallError, polls
from sandyard.model.base import Model
from sandyard.model.capabilities import Check
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import format_duration

_SAVED = re.compile(r"sandyard-[0-9a-f]{20}")  # a tenant's snapshot, in this installation or in another
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,199}")
_PRIVATE = 2
_AT_ONCE = 8
_SURVEY_TIMEOUT = 15


class _Publication(Model):
    state: str | None = None
    message: str | None = None


class Preparation(Model):
    """Holds a template's progress. An older service has no `publication`."""

    publication: _Publication | None = None
    preparation_status: str | None = None
    status: str | int | None = None
    desired_revision_id: int | str | None = None
    active_revision_id: int | str | None = None
    message: str | None = None

    @property
    def outcome(self) -> Literal["ready", "failed", "pending"]:
        if self.publication and self.publication.state:  # the rest may be about an earlier revision
            state = self.publication.state.upper()
            return "ready" if state == "READY" else "failed" if state == "FAILED" else "pending"
        state = str(self.preparation_status or self.status).upper()
        if state in ("FAILED", "DELETED"):
            return "failed"
        is_current = not self.desired_revision_id or str(self.desired_revision_id) == str(self.active_revision_id)
        return "ready" if is_current and state in ("READY", "DEGRADED", "NOT_REQUIRED") else "pending"

    @property
    def reason(self) -> str:
        return (self.publication and self.publication.message) or self.message or "it gives no reason"


class _Listing(Model):
    templates: list[Template] | None


def _path(name: str) -> str:
    return f"{REST}/templates/{quote(name, safe='')}"


def _is_offered(template: Template) -> bool:
    """Leave out what may have a GPU, which no quota would count and which costs many times as much."""
    is_reserved = template.name in ("base", *PROFILES) or _SAVED.fullmatch(template.name)
    return bool(_NAME.fullmatch(template.name) and size_of(template.sku_name) and not is_reserved)


class Templates:
    def __init__(self, account: Account, *, offers_all: bool) -> None:
        self._account = account
        self._offers_all = offers_all
        self._surveying = asyncio.Lock()
        self._ready: set[Template] = set()
        self.last_listed: dict[str, Template] = {}
        self.surveyed_at: float | None = None
        self.check = Check(name="templates", ok=False, required=False, detail="they have not been listed yet")

    @property
    def offered(self) -> list[str]:
        return sorted({each.name for each in self._ready if each.name not in PROFILES})

    @property
    def profiles(self) -> list[Template]:
        return [each for each in self._ready if each.name in PROFILES]

    async def listed(self) -> dict[str, Template]:
        listing = read(_Listing, {"templates": await self._account.get(f"{REST}/templates")})
        return {each.name: each for each in listing.templates or []}

    async def _preparation(self, name: str) -> Preparation:
        return read(Preparation, await self._account.get(f"{_path(name)}/preparation"))

    async def _note_ready(self, templates: Collection[Template]) -> None:
        slots = asyncio.Semaphore(_AT_ONCE)

        async def ask(template: Template) -> None:
            async with slots:
                with suppress(CallError):  # it is asked again at the next survey
                    if (await self._preparation(template.name)).outcome == "ready":
                        self._ready.add(template)

        await asyncio.gather(*map(ask, templates))

    async def survey(self, *, unless_within: float = 0) -> None:
        """Find out which templates are ready. One that was is asked again only once its image has changed."""
        async with self._surveying:
            if self.surveyed_at is not None and time.monotonic() < self.surveyed_at + unless_within:
                return
            problem = None
            try:
                async with asyncio.timeout(_SURVEY_TIMEOUT):
                    self.last_listed = await self.listed()
                    listed = self.last_listed.values()
                    wanted = {
                        each for each in listed if each.name in PROFILES or (self._offers_all and _is_offered(each))
                    }
                    self._ready &= wanted
                    await self._note_ready(wanted - self._ready)
            except TimeoutError:
                problem = f"not all were listed within {_SURVEY_TIMEOUT} seconds"
            except CallError as error:
                problem = f"they could not be listed: {error}"
            self.surveyed_at = time.monotonic()
            detail = problem or f"{len(self.offered)} of the account's are offered, and {len(self.profiles)} sizes"
            remedy = problem and "sandyard backends --refresh"
            self.check = Check(name="templates", ok=not problem, required=False, detail=detail, remedy=remedy)

    async def _appears(self, name: str, seconds: float) -> bool:
        async for _ in polls(seconds):
            with suppress(CallError):
                if name in await self.listed():
                    return True
        return False

    async def make(self, template: Template, extra_gib: int, list_delay: float) -> None:
        """Make a private template. Its body names no project, since that would mount the project's storage."""
        body: dict[str, JsonValue] = {**template.model_dump(), "visibility": _PRIVATE}
        body |= {"extra_ephemeral_storage_gb": extra_gib} if extra_gib else {}
        try:
            await self._account.change("POST", f"{REST}/sandbox_sets/template", body, repeatable=False)
        except CallError as error:
            if not (error.in_doubt and await self._appears(template.name, list_delay if is_transient(error) else 0)):
                raise

    async def wait_until_ready(self, name: str, seconds: float) -> None:
        async for _ in polls(seconds):
            try:
                preparation = await self._preparation(name)
            except CallError as error:
                if not is_transient(error):
                    raise
                continue
            if preparation.outcome == "ready":
                return
            if preparation.outcome == "failed":
                reason = self._account.without_key(preparation.reason)[:500]
                raise failed(f"Bohrium could not prepare a template for it: {reason}", FailureCategory.IMAGE_FAILURE)
        raise failed(f"its template was not ready within this backend's image_timeout of {format_duration(seconds)}")

    async def remove(self, name: str) -> None:
        try:
            await self._account.change("DELETE", _path(name), repeatable=True)
        except CallError as error:
            if error.status != 404 or name in await self.listed():  # a gateway may answer 404 too
                raise
