"""The `bohrium` driver: an older form of E2B's protocol, with the list, the quota and costs as plain REST."""

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, ClassVar

from e2b.api import AsyncApiClient
from e2b.api.client.api.sandboxes import post_sandboxes_sandbox_id_connect
from e2b.api.client.models import ConnectSandbox, NewSandbox
from pydantic import BeforeValidator, Field, JsonValue

from sandyard.backends.contained import ID_LABEL, MARK_LABEL
from sandyard.backends.contract import BackendError, Installation, failed
from sandyard.backends.credentials import KeyVariable
from sandyard.backends.e2b.api import Api, ProviderId, Remote, read
from sandyard.backends.e2b.base import GUEST_RISKS, ProviderDriver, ProviderOptions
from sandyard.backends.hosted.calls import CallError, Url, as_backend_error
from sandyard.model.base import Input, Model
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import Duration
from sandyard.model.validation import Label

_KEY, _LBG_KEY = "BOHR_ACCESS_KEY", "BOHRIUM_ACCESS_KEY"
_REST = "/openapi/launching/v2/bohr_sandbox"
_CONTROL = f"{_REST}_work"
_PAGE, _MOST_PAGES = 100, 100
_MOST_REMEMBERED = 10_000
_CREATE_PATIENCE = 600
_STATES = {1: "pending", 2: "running", 7: "paused", 8: "destroying"}
_OVER = 4, 5, 6  # stopped, deleted and failed

_Figure = Annotated[
    Annotated[Decimal, Field(ge=0, allow_inf_nan=False)] | None,
    BeforeValidator(lambda value: None if value == "" else value),
]


class BohriumOptions(ProviderOptions):
    api_key_env: KeyVariable = _KEY
    url: Url = "https://open.bohrium.com"
    template: Label = "sdbxagent"
    project_id: int | None = Field(default=None, ge=1)  # with none, the key's own wallet pays
    list_delay: Duration = 60.0  # how long the list is watched after a create that got no answer


class _Row(Model):
    sandbox_id: ProviderId
    status: int


class Charge(Model):
    payment_type: int | None = Field(default=None, alias="paymentType")
    cost: _Figure = None
    photon_cost: _Figure = Field(default=None, alias="photonCost")

    def amount(self) -> tuple[Decimal, str] | None:
        """No figure is unknown, and not zero; so is one in a unit that we do not know."""
        if self.payment_type == 1:
            figure = self.cost if self.photon_cost is None else self.photon_cost
            return None if figure is None else (figure, "photons")
        return None if self.payment_type or self.cost is None else (self.cost, "CNY")


class _Slots(Model):
    limit: int
    used: int = 0

    @property
    def full(self) -> bool:
        return 0 < self.limit <= self.used

    def __str__(self) -> str:
        most = f" of {self.limit}" if self.limit > 0 else ""
        return f"the account has {self.used}{most} sandboxes running or hibernating"


class _Quota(Model):
    running_sandboxes: _Slots


class _Rows(Model):
    rows: list[dict[str, Any]] | None = Field(default=None, alias="list")


class BohriumDriver(ProviderDriver):
    Options = BohriumOptions
    late_create = 900  # a pull goes on after the gateway has given up
    repeats_create = False
    networks: ClassVar[list[Network]] = [Network.OPEN]
    tested_against = (
        "Sandyard's own E2B API on loopback, through the e2b SDK 2.68, "
        "behind a stand-in for Bohrium's paths, list, quota and costs"
    )

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, BohriumOptions)
        headers = {"X-PROJECT-ID": str(options.project_id)} if options.project_id else {}
        control = options.url + _CONTROL
        super().__init__(installation, options, Api(control, options.api_key_env, headers), control)
        self._options = options
        self._slots: _Slots | None = None
        self._labels_of: dict[str, dict[str, str]] = {}  # by Bohrium's ID; they never change

    @classmethod
    def pin(cls, options: dict[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
        """Bohrium's own client has another name for the key."""
        return {"api_key_env": _LBG_KEY, **options} if _LBG_KEY in os.environ and _KEY not in os.environ else options

    async def _rest(self, path: str, **query: str | int) -> Any:
        answer = await self._api.get(f"{self._options.url}{_REST}{path}", **query)
        return answer.get("data") if isinstance(answer, dict) else answer

    async def _quota(self) -> _Slots:
        self._slots = read(_Quota, await self._rest("/quota/me")).running_sandboxes
        return self._slots

    async def _reach(self) -> Check:
        await self._quota()
        return Check(name="provider", ok=True, detail=f"{self._options.url} accepts the key")

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        can = await self._capabilities(Isolation.CONTAINER, refresh=refresh)
        if can.problem or not (slots := self._slots):
            return can
        quota = Check(name="quota", ok=not slots.full, required=False, detail=f"when last asked, {slots}")
        most = slots.limit if slots.limit > 0 else None
        return can.model_copy(update={"max_sandboxes": most, "checks": [*can.checks, quota]})

    def _note(self, provider_id: str, metadata: Mapping[str, str]) -> None:
        self._labels_of[provider_id] = {name: metadata[name] for name in (MARK_LABEL, ID_LABEL) if name in metadata}
        if len(self._labels_of) > _MOST_REMEMBERED:
            del self._labels_of[next(iter(self._labels_of))]

    async def _list(self, sandbox_id: str | None) -> list[Remote]:
        """Its rows have no metadata and its list no filter, so each sandbox is described when it is first seen."""
        found, wanted = [], self._labels(sandbox_id).items()
        for each in read(_Rows, {"list": await self._rest("/sandboxes")}).rows or []:
            row = read(_Row, each)
            labels = self._labels_of.get(row.sandbox_id)
            if row.status in _OVER or (labels is not None and not wanted <= labels.items()):
                continue
            remote, state = await self._describe(row.sandbox_id), _STATES.get(row.status)
            if remote and not labels and (remote.metadata or state != "pending"):  # which may have none yet
                self._note(remote.id, labels := remote.metadata or {})
            if labels:  # even one that cannot be described holds its place in the quota until its row has gone
                remote = remote or read(Remote, {"sandboxID": row.sandbox_id})
                found.append(remote.model_copy(update={"state": state or remote.state, "metadata": labels}))
        return found

    async def _watch_for(self, sandbox_id: str) -> Remote | None:
        until, pause = time.monotonic() + self._options.list_delay, 0.05
        while True:
            with suppress(CallError):
                for found in await self._marked(sandbox_id):
                    if found.state == "running":
                        return found
            if time.monotonic() > until:
                return None
            await asyncio.sleep(pause := min(pause * 2, 5))

    async def _check_room(self, native: JsonValue = None) -> None:
        if (slots := await self._quota()).full:
            message = f"Bohrium's quota is used up: {slots}"
            raise BackendError(FailureCategory.CAPACITY_UNAVAILABLE, message, native, effect="none")

    async def _make(self, sandbox_id: str, request: SandboxRequest, template: str, seconds: int) -> Remote:
        """Bohrium cannot tell a second try from a second sandbox, so there is one."""
        try:
            if not (earlier := await self._marked(sandbox_id)):
                await self._check_room()
        except CallError as error:
            error.in_doubt = False  # these only read
            raise
        if earlier:
            if not (found := await self._watch_for(sandbox_id)):
                raise failed(f"Bohrium has it from an earlier create, and it is still {earlier[0].state}")
            return found
        asked = NewSandbox(template_id=template, timeout=seconds, secure=True, metadata=self._labels(sandbox_id))

        async def send(client: AsyncApiClient) -> Remote:
            """As Bohrium's own client does, since the answer need not have all that the SDK demands."""
            http = client.get_async_httpx_client()
            return read(Remote, (await http.post("/sandboxes", json=asked.to_dict(), timeout=_CREATE_PATIENCE)).json())

        try:
            made = await self._api.once(send)
        except CallError as error:
            if error.in_doubt and (found := await self._watch_for(sandbox_id)):
                return found
            if error.status == 400:  # which is also its answer to one that has lost the race for the last place
                with suppress(CallError):
                    await self._check_room(str(error))
            raise
        self._note(made.id, self._labels(sandbox_id))
        return made

    async def _enter(self, client: AsyncApiClient, provider_id: str, seconds: int) -> object:
        asked = ConnectSandbox(timeout=seconds)
        answer = await post_sandboxes_sandbox_id_connect.asyncio_detailed(provider_id, client=client, body=asked)
        return json.loads(answer.content)

    async def _history(self) -> AsyncIterator[dict[str, Any]]:
        for page in range(1, _MOST_PAGES + 1):
            rows = read(_Rows, await self._rest("/sandboxes/page", query="all", page=page, page_size=_PAGE)).rows
            if not rows:
                return
            for row in rows:
                yield row
        raise failed(f"it is not among the account's last {_PAGE * _MOST_PAGES:,} sandboxes")

    async def bill(self, sandbox_id: str) -> tuple[Decimal, str] | None:
        """One that is gone cannot be described, so only a server that has seen it knows its row."""
        if not (names := [name for name, labels in self._labels_of.items() if labels == self._labels(sandbox_id)]):
            return None
        with as_backend_error():
            async for row in self._history():
                if row.get("sandbox_id") == names[0]:
                    return read(Charge, row).amount() if row.get("status") in _OVER else None
        return None

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return Assurances(
            boundary="a container at Bohrium, with none of the account's storage mounted",
            reaping="Bohrium destroys it at its timeout",
            risks=[*GUEST_RISKS, "its network is open, and its ports may be reachable from outside"],
        )
