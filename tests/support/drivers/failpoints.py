"""Kills the server around each write to the store, each backend call and each change in a guest: once at each.

In its folder, `step` holds the test's current step and the side to die on. Each death leaves a file of its own.
"""

import json
import os
import signal

from sandyard.backends.contract import Feature
from sandyard.guest.client import GuestPlane
from sandyard.server.store.sqlite import Sqlite

_BACKEND_CALLS = "create", "find", "connect", "extend", "stop", "resume", "set_paused", "delete"
_GUEST_CALLS = "put", "move", "write_stdin", "signal"


def install(folder, driver, calls=_BACKEND_CALLS, blocking=()):
    """`calls` name methods of `driver` or of its features. `blocking` pairs classes with plain methods."""

    def reach(side, name):
        step, wanted = json.loads((folder / "step").read_text())
        if side == wanted and not (mark := folder / f"{step} {name}").exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def around(name, call):
        async def wrapped(*arguments, **options):
            reach("before", name)
            result = await call(*arguments, **options)
            reach("after", name)
            return result

        return wrapped

    def around_blocking(name, call):
        def wrapped(*arguments):
            reach("before", name)
            result = call(*arguments)
            reach("after", name)
            return result

        return wrapped

    async def follow(self, process_id, launch, real=GuestPlane.follow):
        reach("before", "start" if launch else "wait")
        async for state in real(self, process_id, launch):
            reach("after", "start" if launch else "wait")
            yield state

    def transact(self, work, kind, real=Sqlite._transact):
        sqlite, statements = self._connection.connection.driver_connection, []
        sqlite.set_trace_callback(statements.append)
        changes, written = sqlite.total_changes, []

        def noting(db):
            result = work(db)
            if sqlite.total_changes != changes:
                words = (line.split() for line in statements if line.startswith(("INSERT", "UPDATE", "DELETE")))
                written.append("write " + "+".join(line[1 if line[0] == "UPDATE" else 2] for line in words))
                reach("before", written[0])
            return result

        outcome = real(self, noting, kind)
        for name in written:
            reach("after", name)
        return outcome

    owners = {driver, *(value for value in vars(driver).values() if isinstance(value, Feature))}  # it may be its own
    owners.discard(driver.attaching)  # its methods have the same names, for other sandboxes
    for name in calls:
        [owner] = (each for each in owners if hasattr(each, name))
        setattr(owner, name, around(name, getattr(owner, name)))
    for name in _GUEST_CALLS:
        setattr(GuestPlane, name, around(name, getattr(GuestPlane, name)))
    for owner, name in blocking:
        setattr(owner, name, around_blocking(name, getattr(owner, name)))
    GuestPlane.follow, Sqlite._transact = follow, transact
