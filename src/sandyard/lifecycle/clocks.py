"""When the server must end or stop a sandbox by itself."""

from sandyard.lifecycle.planes import Live
from sandyard.model.sandbox import Clock, State
from sandyard.store.records import SandboxRecord

# The backend enforces the ttl. The server steps in only if that has not happened.
GRACE = 2


def next_alarm(record: SandboxRecord, live: Live | None, now: float) -> tuple[float, Clock] | None:
    if record.state == State.STOPPED and record.retained_until:
        return None if record.goal else (record.retained_until, "retain")
    if not (record.state.up and record.expires_at) or (record.goal and record.goal.action == "stop"):
        return None
    shortened = record.deadline > record.expires_at
    alarms: list[tuple[float, Clock]] = [(record.expires_at + GRACE * (not shortened), "ttl")]
    if live and (patience := record.request.idle_timeout):
        alarms.append(((now if record.busy or live.calls else live.used_at) + patience, "idle_timeout"))
    return min(alarms)
