"""What a machine says of its sandbox. Boat's labels never change, so its name carries all that does."""

import time
from contextlib import suppress
from datetime import datetime

from boat_sdk.models.sandbox import Sandbox

from sandyard.backends.contract import Ended
from sandyard.model.sandbox import Failure, FailureCategory, moment

RETAIN_LABEL = "sandyard.retain"
OVER = {"archiving", "archived", "error", "cancelled"}
CLOCK_SKEW = 10
_UNTIL, _KEPT = " until ", ", then kept"


def name_for(sandbox_id: str, deadline: float, *, kept: bool) -> str:
    return f"{sandbox_id}{_UNTIL}{moment(deadline).isoformat(timespec='milliseconds')}{_KEPT if kept else ''}"


def deadline_of(found: Sandbox) -> float | None:
    with suppress(ValueError):
        return datetime.fromisoformat(found.name.partition(_UNTIL)[2].removesuffix(_KEPT)).timestamp()
    return found.archive_after.timestamp() if found.archive_after else None


def is_kept(found: Sandbox) -> bool:
    """Return whether its files are wanted after its deadline."""
    return found.name.endswith(_KEPT)


def has_files(found: Sandbox) -> bool:
    """Return whether Boat has the disk of a machine that no longer runs, or is saving it."""
    is_saved = found.snapshot_available or found.state == "archiving"
    return is_saved and found.snapshots is not False and not found.data_expired_at


def ended(found: Sandbox) -> Ended:
    at, deadline = found.stopped_at.timestamp() if found.stopped_at else time.time(), deadline_of(found)
    keep_until = 0.0
    if is_kept(found) and has_files(found):
        with suppress(KeyError, ValueError):
            keep_until = at + float((found.labels or {})[RETAIN_LABEL])
    if found.state in ("archiving", "archived") and deadline and at > deadline - CLOCK_SKEW:
        return Ended(min(at, deadline, time.time()), None, keep_until)
    message = f"Boat ended it before its ttl: {(found.error or f'its state is {found.state}')[:500]}"
    failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message, native={"state": found.state})
    return Ended(min(at, time.time()), failure, keep_until, interrupted=has_files(found))
