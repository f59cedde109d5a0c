"""The `host` driver, claiming whatever its options say, and misbehaving as `support.faults` tells it to."""

import asyncio
import json
import os
import shutil
import signal
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import failpoints

from sandyard.backends.contract import BackendError, Billing, Images, ProviderBuilds
from sandyard.backends.host import HostDriver, HostOptions
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import HEADER, VERSION, Frame, text, u32
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import FailureCategory, Limits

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


def _dying_when_read(plane):
    """Output reaches only callers, and not the server when it asks for itself. The sandbox ends a second later."""
    plain, dying = plane.read_output, []

    async def die():
        await asyncio.sleep(1)
        with suppress(PlaneLostError):
            await plane.shut_down()
        plane.close()

    async def read_output(name, cursor, reading):
        if not reading.pace:
            await plane.wait_closed()
        async for item in plain(name, cursor, reading):
            dying[:] = dying or [asyncio.create_task(die())]
            yield item

    plane.read_output = read_output
    return plane


def _faulty(driver, name, real):
    async def call(sandbox_id, *arguments):
        def act():
            return real(sandbox_id, *arguments)

        async def after_release():
            while not (driver.control / "released").exists():
                await asyncio.sleep(0.01)
            return await act()

        fault = driver.take_fault(name, sandbox_id)
        if fault and fault.startswith("rogue "):
            return await _rogue_guest(fault.split()[1])
        if fault == "full":
            raise BackendError(FailureCategory.CAPACITY_UNAVAILABLE, "no room", {"said": "full"}, effect="none")
        if fault == "down":
            raise BackendError(BROKEN, "connection refused", {"said": "down"}, effect="none")
        if fault == "bug":
            raise AttributeError("module 'os' has no attribute 'pidfd_open'")
        if fault == "late":
            driver.sandboxes.tasks.spawn(after_release())
        if fault in ("late", "silent"):
            raise BackendError(BROKEN, "no answer", effect="unknown")
        result = await (after_release() if fault == "hang" else act())
        if fault == "dying":
            return _dying_when_read(result)
        if fault == "fail":
            raise BackendError(BROKEN, "it broke", {"said": "broken"})
        if fault == "lose":
            raise BackendError(BROKEN, "no answer", effect="unknown")
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    return call


class IgnoredImages(Images):
    """Accepts every image, though sandboxes run on the host's files."""

    async def holds_image(self, name, *, built_there=False):
        return False

    async def prepare_image(self, image):
        pass

    async def keep_only_images(self, images):
        pass


class FaultyDriver(HostDriver):
    Options = FaultyOptions
    late_create = 300

    def __init__(self, installation, options):
        self.control = Path(options.control)
        super().__init__(replace(installation, folder=self.control), options)
        for owner, names in (
            (self, ("create", "find", "connect", "extend", "delete")),
            (self.stopping, ("stop", "resume")),
            (self.pausing, ("set_paused",)),
        ):
            for name in names:
                setattr(owner, name, _faulty(self, name, getattr(owner, name)))
        if (self.control / "failpoints").exists():
            failpoints.install(self.control / "failpoints", self)
        self._claims = {"isolation": "container", "networks": ["none"]} | options.claims
        self.default_limits = Limits(**self._claims.pop("default_limits", {}))
        if self._claims.pop("images", False):
            self.images = IgnoredImages()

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
        if (self.control / "buggy").exists():
            raise AttributeError("module 'os' has no attribute 'pidfd_open'")
        claimed = (await super().capabilities()).model_dump() | self._claims
        if (self.control / "unhealthy").exists():
            claimed["checks"] = [Check(name="engine", ok=False, detail="it is off", remedy="turn it on")]
        return Capabilities.model_validate(claimed)


class FileBilling(Billing):
    """Has a figure once its file is there."""

    def __init__(self, file):
        self._file = file

    async def bill(self, sandbox_id):
        with suppress(FileNotFoundError):
            amount, unit = self._file.read_text().split()
            return Decimal(amount), unit
        return None


class BillingDriver(FaultyDriver):
    def __init__(self, installation, options):
        super().__init__(installation, options)
        self.billing = FileBilling(self.control / "bill")


class FolderImages(ProviderBuilds):
    """Keeps each image as a folder in `images`. A build's only file is its Dockerfile."""

    def __init__(self, folder):
        self._folder = folder

    async def save(self, key, sandbox_id, instance):
        return {"folder": str(shutil.copytree(instance.workdir, self._folder / key))}

    async def build(self, key, dockerfile, log):
        (self._folder / key).mkdir(parents=True)
        (self._folder / key / "Dockerfile").write_text(dockerfile)
        log("built over there\n")
        if "RUN false" in dockerfile:
            raise BackendError(FailureCategory.IMAGE_FAILURE, "a step exited with 1")
        return {"folder": str(self._folder / key)}

    async def remove(self, key, handle):
        shutil.rmtree(self._folder / key, ignore_errors=True)


class KeepingDriver(FaultyDriver):
    def __init__(self, installation, options):
        super().__init__(installation, options)
        self.provider_images = images = FolderImages(self.control / "images")
        for name in ("save", "remove"):
            setattr(images, name, _faulty(self, name, getattr(images, name)))

    async def create(self, sandbox_id, request, image):
        instance = await super().create(sandbox_id, request, image)
        if image:
            shutil.copytree(image.at_provider.handle["folder"], instance.workdir, dirs_exist_ok=True)
        return instance


class RoamingDriver(FaultyDriver):
    """Any server that has its folder can reach its sandboxes."""

    host_bound = False
