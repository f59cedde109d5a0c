"""Does what can be done with a lease, whoever made it. A failed call raises `CallError`."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from pydantic import TypeAdapter

from sandyard.backends.contract import failed
from sandyard.backends.envd.client import Envd
from sandyard.backends.hosted.calls import CallError, Url
from sandyard.backends.sylphx.api import Api
from sandyard.backends.sylphx.messages import Lease, LeasePage, Message, Shape, Token
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import format_duration
from sandyard.retrying import Backoff

INSTALLATION_LABEL, ID_LABEL = "sandyard_installation", "sandyard_sandbox"  # a label at Sylphx cannot have a dot
SHORTEST_TTL = 60

_CLOCK_SKEW = 10
_RELEASE_TIMEOUT = 20
_PAGE, _MAX_PAGES = 1000, 1000
_POLL = Backoff(first=0.05, longest=2)
_URL = TypeAdapter[str](Url)
_TOKEN = {"scopes": ["guest"], "ttl": "3600s"}  # Sylphx's longest, which it cuts to the lease's own end


@contextmanager
def suppress_codes(*codes: str) -> Iterator[None]:
    """Go by Sylphx's own code, since a 404 from anything in between does not mean that a lease is gone."""
    try:
        yield
    except CallError as error:
        if error.code not in codes:
            raise


class _RenewingEnvd(Envd):
    """A connection outlasts its token, and only its writes need one. A refused write did nothing, so it is repeated."""

    def __init__(self, url: str, lease_id: str, token: str, key: str, again: Callable[[], Awaitable[Envd]]) -> None:
        super().__init__(url, lease_id, token, None, key)
        self._again = again
        self._writer: Envd = self

    async def write(self, pid: int, data: bytes) -> None:
        try:
            await Envd.write(self._writer, pid, data)
        except CallError as error:
            if error.in_doubt or error.status not in (401, 403):
                raise
            self._writer = await self._again()
            await Envd.write(self._writer, pid, data)


class Leases:
    def __init__(self, api: Api, environment: str) -> None:
        self._api = api
        self.collection = f"{environment}/leases"

    async def shape(self, name: str) -> Shape:
        return await self._api.get(Shape, f"sandbox_shapes/{name.removeprefix('sandbox_shapes/')}")

    async def check_permissions(self) -> None:
        """Raise unless the key may read, change and enter leases. A lease that does not exist costs nothing to try."""
        await self._api.get(Message, self.collection, page_size="1")
        for verb, body in (("renew", {"ttl": f"{SHORTEST_TTL}s"}), ("mintToken", _TOKEN)):
            with suppress_codes("RESOURCE_NOT_FOUND"):
                await self._api.post(Message, f"{self.collection}/sandyard-permission-check:{verb}", body)

    async def get(self, name: str) -> Lease | None:
        with suppress_codes("RESOURCE_NOT_FOUND"):
            return await self._api.get(Lease, name)
        return None

    async def running(self, name: str) -> Lease:
        if not (lease := await self.get(name)) or lease.status.state != "ready":
            raise failed(f"its lease at Sylphx is {lease.condition if lease else 'gone'}")
        return lease

    async def remaining(self, label: str, value: str) -> list[Lease]:
        """List those that are not gone, and spare the pages of past ones if Sylphx takes a filter of two terms."""
        found = None
        with suppress_codes("INVALID_FIELD"):
            found = await self.labelled(label, value, ' AND status.state != "ended"')
        return [lease for lease in (await self.labelled(label, value) if found is None else found) if not lease.is_gone]

    async def labelled(self, label: str, value: str, more: str = "") -> list[Lease]:
        found, query = list[Lease](), {"filter": f'labels.{label} = "{value}"{more}', "page_size": str(_PAGE)}
        for _ in range(_MAX_PAGES):
            page = await self._api.get(LeasePage, self.collection, **query)
            found += [lease for lease in page.leases if lease.meta.labels.get(label) == value]
            if not page.next_page_token:
                return found
            query["page_token"] = page.next_page_token
        raise failed(f"Sylphx's list does not end within {_MAX_PAGES:,} pages")

    async def create(self, lease_id: str, labels: Mapping[str, str], spec: Mapping[str, object]) -> Lease:
        """Return the lease of this name once it is granted. An earlier call may have made it."""
        body = {"meta": {"labels": labels}, "spec": spec}
        try:
            return await self._api.post(Lease, self.collection, body, lease_id=lease_id, skip_wait_ready="true")
        except CallError as error:
            error.in_doubt |= error.code == "RESOURCE_ALREADY_EXISTS"
            if not error.in_doubt:
                raise
            try:
                found = await self.get(f"{self.collection}/{lease_id}")
            except CallError:
                raise error from None
            if not (found and labels.items() <= found.meta.labels.items()):
                raise
            return found

    async def started(self, lease: Lease) -> Lease:
        """Wait until the lease is ready or has failed. Its ttl bounds that, and so does the caller's timeout."""
        polls = 0
        while lease.status.state in ("requested", "granted"):
            await asyncio.sleep(_POLL.pause(polls := polls + 1))
            lease = await self._api.get(Lease, lease.name)
        return lease

    async def keep_until(self, lease: Lease, deadline: float) -> None:
        """Renew the lease if it ends too soon, and check the answer, since Sylphx stops at the shape's longest."""
        if deadline <= lease.ends - _CLOCK_SKEW:
            return
        seconds = max(math.ceil(max(deadline, lease.ends) - time.time()), SHORTEST_TTL)
        lease = await self._api.post(Lease, f"{lease.name}:renew", {"ttl": f"{seconds}s"})
        if lease.ends < deadline - _CLOCK_SKEW:
            left = format_duration(max(int(lease.ends - time.time()), 0))
            message = f"Sylphx keeps its lease for only {left} more; ask for less, or make another sandbox"
            raise failed(message, FailureCategory.POLICY_DENIED)

    async def release(self, name: str) -> None:
        """End the lease, and wait until its machine is gone."""
        until, polls, lease = time.monotonic() + _RELEASE_TIMEOUT, 0, None
        while True:
            if not (lease and lease.is_over):
                with suppress_codes("RESOURCE_NOT_FOUND", "INVALID_STATE"):  # it may have ended by itself
                    await self._api.post(Message, f"{name}:release", {})
            if not (lease := await self.get(name)) or lease.is_gone:
                return
            if time.monotonic() > until:
                raise failed(f"its lease was released, and Sylphx says that it is still {lease.status.state}")
            await asyncio.sleep(_POLL.pause(polls := polls + 1))

    async def envd(self, lease: Lease) -> Envd:
        """Return a client for the lease's envd, with a new token that admits nothing else."""
        url, lease_id = "", lease.status.endpoints.e2b_sandbox_id
        with suppress(ValueError):
            url = _URL.validate_python(lease.status.endpoints.guest_uri)
        if not (url and lease_id):
            raise CallError("Sylphx gives no https:// address at which its lease runs commands", in_doubt=False)
        minted = await self._api.post(Token, f"{lease.name}:mintToken", _TOKEN)
        return _RenewingEnvd(url, lease_id, minted.token, self._api.key, lambda: self.envd(lease))
