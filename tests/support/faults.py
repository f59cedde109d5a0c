"""Backends that misbehave on request. Their driver is in `drivers/`, and runs real processes."""

import itertools
import json

from support.tables import backend_table

_order = itertools.count()


class FaultyBackend:
    """What `next` takes, and whether the call then has its effect:

    full, down    no, and says so           fail    yes, and reports a failure
    silent        no, and gives no answer   lose    yes, and gives no answer
    hang          answers after `release`   late    gives no answer, and acts after `release`
    bug           no, and raises what no driver should
    crash         yes, and then the server is killed
    rogue KIND    for `connect`: a guest that sends garbage, a flood or empty credit
    dying         for `connect`: a sandbox that ends once a caller has read output that the server could not copy
    """

    def __init__(self, folder, name, keys):
        self.name, self.folder = name, folder / f"backend-{name}"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.table = backend_table(name, {"driver": "faulty", "control": str(self.folder), **keys})

    def next(self, call, *faults):
        for fault in faults:
            (self.folder / "new").write_text(fault)
            (self.folder / "new").rename(self.folder / f"fault-{call}-{next(_order):09}")

    def release(self):
        (self.folder / "released").touch()

    def recover(self):
        for path in self.folder.glob("fault-*"):
            path.unlink(missing_ok=True)

    def set_healthy(self, healthy):
        (self.folder / "unhealthy").unlink() if healthy else (self.folder / "unhealthy").touch()

    def calls(self, name):
        """The sandbox of each such call so far."""
        lines = (self.folder / "calls").read_text().splitlines() if (self.folder / "calls").exists() else []
        return [sandbox_id for call, sandbox_id in map(json.loads, lines) if call == name]

    def sandboxes(self):
        return sorted(path.name for path in self.folder.glob("sandboxes/*"))
