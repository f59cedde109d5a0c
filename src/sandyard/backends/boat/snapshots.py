"""Keeps snapshots, commits and the starts of forks as Boat's saved snapshots.

Boat's own fork call would not do: it leaves nothing that a later create can start from, and promises no fresh copy.
"""

from boat_sdk.models.saved_snapshot import SavedSnapshot
from boat_sdk.models.saved_snapshot_save_request import SavedSnapshotSaveRequest
from pydantic import JsonValue

from sandyard.backends.boat.account import Account
from sandyard.backends.contract import ProviderImages, failed
from sandyard.backends.hosted.calls import CallError, as_backend_error, polls
from sandyard.backends.statuses import suppress_status
from sandyard.model.plane import Instance

_SAVE_TIMEOUT = 30 * 60


class SavedSnapshots(ProviderImages):
    at_rest = True

    def __init__(self, account: Account) -> None:
        self._api = account.api
        self._org = account.org

    async def _get(self, name: str) -> SavedSnapshot | None:
        with suppress_status(404):
            return (await self._api.call(self._api.sdk.get_saved_snapshot, name, _headers=self._wallet())).snapshot
        return None

    def _wallet(self) -> dict[str, str]:
        """Return new headers each time, since the SDK adds its own to them."""
        return {"X-Boat-Org": self._org} if self._org else {}

    async def save(self, key: str, sandbox_id: str, instance: Instance) -> dict[str, JsonValue]:
        asked = SavedSnapshotSaveRequest(sandboxId=str(instance.handle["machine"]), name=key)
        with as_backend_error():
            try:
                await self._api.call(self._api.sdk.save_saved_snapshot, asked, _headers=self._wallet())
            except CallError as error:
                if not (error.in_doubt and await self._get(key)):  # or else an earlier try has begun it
                    raise
            async for _ in polls(_SAVE_TIMEOUT):
                if not (saved := await self._get(key)):
                    raise failed(f"its saved snapshot {key} was removed at Boat")
                if saved.status == "failed":
                    raise failed(f"Boat could not save its disk: {(saved.error or 'it gave no reason')[:500]}")
                if saved.status == "ready":
                    return {"version": 1, "snapshot": key}
        raise failed("Boat did not save its disk within 30 minutes")

    async def remove(self, key: str, handle: dict[str, JsonValue] | None) -> None:
        with as_backend_error():
            if not (saved := await self._get(key)):
                return
            if saved.status == "saving":  # it could come back once that ends, and would then never expire
                raise failed("Boat is still saving it")
            with suppress_status(404):
                await self._api.call(self._api.sdk.delete_saved_snapshot, key, _headers=self._wallet())
