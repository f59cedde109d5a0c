"""The `host` driver, claiming whatever its options say, and misbehaving as `support.faults` tells it to."""

import asyncio
import json
import os
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import failpoints

from sandyard.backends.contract import BackendError
from sandyard.backends.host import HostDriver, HostOptions
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import HEADER, VERSION, Frame, text, u32
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import FailureCategory

BROKEN = FailureCategory.INFRASTRUCTURE_ERROR


class FaultyOptions(HostOptions):
    control: str
    claims: dict = {}


async def _rogue_guest(kind):
    """Says hello, waits for a request, and then sends up to a gigabyte."""

    def frame(channel, sort, payload):
        return HEADER.pack(len(payload), channel, sort) + payload

    def talk():
        junk = {
            "garbage": b"\xfe" * 100_000,
            "flood": frame(77, Frame.DATA, bytes(100_000)),
            "credit": frame(1, Frame.CREDIT, u32(0)) * 8000,
        }[kind]
        with theirs, suppress(OSError):
            theirs.sendall(frame(0, Frame.HELLO, u32(VERSION) + text("rogue")))
            theirs.recv(1)
            for _ in range(10_000):
                theirs.sendall(junk)

    ours, theirs = socket.socketpair()
    threading.Thread(target=talk, daemon=True).start()
    return await GuestPlane.open(*await asyncio.open_unix_connection(sock=ours))


def _dying_when_copied(plane):
    """Output reaches those who follow it. The sandbox ends while the server asks for it again, to store it."""
    plain = plane.output

    async def die():
        await asyncio.sleep(1)
        with suppress(PlaneLostError):
            await plane.shut_down()
        plane.close()
        raise PlaneLostError("it has ended")
        yield

    plane.output = lambda name, cursor, *, follow: plain(name, cursor, follow=follow) if follow or cursor else die()
    return plane


def _faulty(name):
    async def call(self, sandbox_id, *arguments):
        def act():
            return getattr(HostDriver, name)(self, sandbox_id, *arguments)

        async def after_release():
            while not (self.control / "released").exists():
                await asyncio.sleep(0.01)
            return await act()

        fault = self.take_fault(name, sandbox_id)
        if fault and fault.startswith("rogue "):
            return await _rogue_guest(fault.split()[1])
        if fault == "full":
            raise BackendError(FailureCategory.CAPACITY_UNAVAILABLE, "no room", {"said": "full"}, effect="none")
        if fault == "down":
            raise BackendError(BROKEN, "connection refused", {"said": "down"}, effect="none")
        if fault == "late":
            self.sandboxes.tasks.spawn(after_release())
        if fault in ("late", "silent"):
            raise BackendError(BROKEN, "no answer", effect="unknown")
        result = await (after_release() if fault == "hang" else act())
        if fault == "dying":
            return _dying_when_copied(result)
        if fault == "fail":
            raise BackendError(BROKEN, "it broke", {"said": "broken"})
        if fault == "lose":
            raise BackendError(BROKEN, "no answer", effect="unknown")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return call


class FaultyDriver(HostDriver):
    Options = FaultyOptions
    late_create = 300

    def __init__(self, installation, options):
        self.control = Path(options.control)
        super().__init__(replace(installation, folder=self.control), options)
        if (self.control / "failpoints").exists():
            failpoints.install(self.control / "failpoints", self)
        self._claims = {"isolation": "container", "networks": ["none"]} | options.claims

    def take_fault(self, name, sandbox_id):
        """Each fault is a file, so that it is used once whichever server finds it."""
        with (self.control / "calls").open("a") as calls:
            calls.write(json.dumps([name, sandbox_id]) + "\n")
        for path in sorted(self.control.glob(f"fault-{name}-*")):
            fault = path.read_text()
            path.unlink()
            return fault
        return None

    async def capabilities(self, *, refresh=False):
        claimed = (await super().capabilities()).model_dump() | self._claims
        if (self.control / "unhealthy").exists():
            claimed["checks"] = [Check(name="engine", ok=False, detail="it is off", remedy="turn it on")]
        return Capabilities.model_validate(claimed)

    create, find, connect, extend, delete = map(_faulty, ("create", "find", "connect", "extend", "delete"))
    stop, resume, set_paused = map(_faulty, ("stop", "resume", "set_paused"))


class BillingDriver(FaultyDriver):
    """Its provider has a figure once the file `bill` is there."""

    async def bill(self, sandbox_id):
        with suppress(FileNotFoundError):
            amount, unit = (self.control / "bill").read_text().split()
            return Decimal(amount), unit
        return None


class RoamingDriver(FaultyDriver):
    """Any server that has its folder can reach its sandboxes."""

    host_bound = False
