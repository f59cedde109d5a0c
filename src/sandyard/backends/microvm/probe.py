"""Finds out how machines run on this host by booting one, and remembers that until the host or its programs change."""

import asyncio
import hashlib
import logging
import os
import secrets
import shutil
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

from sandyard.backends.contract import BackendError
from sandyard.backends.local.launched import TRIAL, translated
from sandyard.backends.local.sandboxes import Footprint
from sandyard.backends.microvm import checks, initramfs, inside, qemu, saving
from sandyard.backends.microvm.machines import Machines
from sandyard.backends.microvm.options import MicroVmOptions
from sandyard.backends.microvm.qemu import MONITOR_SOCKET, Kit, Machine, Shape
from sandyard.backends.microvm.root_disks import RootDisks
from sandyard.binaries import binary
from sandyard.concurrency import in_thread
from sandyard.images.archives import DAMAGE
from sandyard.model.base import Model, to_json
from sandyard.model.capabilities import Check
from sandyard.model.image import Image
from sandyard.model.plane import Context
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import MIB, format_duration

_log = logging.getLogger(__name__)

EMPTY = Image(digest="", config_digest="", arch="x86_64", layers=[], env={}, user="0", workdir="/workspace")
_SMALL = Limits(cpus=1, memory=64 * MIB, max_processes=64, disk=16 * MIB)
_EMULATION_PATIENCE = 90
_KITS_KEPT = 4


class Trial(Model):
    failure: str | None = None
    no_network: str | None = None  # why its traffic cannot be diverted
    tsc_khz: int | None = None


@dataclass(frozen=True)
class Findings:
    checks: list[Check]
    kit: Kit | None = None  # None if it does not work
    gateway: bool = True


def _fingerprint(*files: Path) -> str:
    """The host's boot counts too, since its firmware decides about KVM."""
    facts = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in files]
    return hashlib.sha256(repr([facts, Path("/proc/sys/kernel/random/boot_id").read_text()]).encode()).hexdigest()[:16]


def _assemble(kits: Path, program: Path, kernel: Path) -> Path:
    # The kernel's folder is new when its modules are. A saved state fits only the command line that it was made with.
    sources = program, kernel, (kernel / "vmlinuz").resolve(), *initramfs.PROGRAMS.values(), Path(qemu.__file__)
    if (folder := kits / _fingerprint(*sources)).exists():
        return folder
    kits.mkdir(exist_ok=True)
    shutil.rmtree(new := kits / "partial", ignore_errors=True)
    for old in sorted(kits.iterdir(), key=os.path.getmtime, reverse=True)[_KITS_KEPT - 1 :]:
        shutil.rmtree(old)
    new.mkdir()
    shutil.copyfile(kernel / "vmlinuz", new / "kernel")
    (new / "initramfs").write_bytes(b"".join(initramfs.archive(kernel / "modules")))
    for path in new.iterdir():
        path.chmod(0o444)
    return new.rename(folder)


def _tsc_khz() -> int:
    return int(subprocess.run([binary("init"), "--tsc-khz"], capture_output=True, check=False).stdout)


class Host:
    """All that the microvm backends of one home share."""

    def __init__(self, folder: Path, blobs: Path) -> None:
        self.folder = folder
        self.machines = Machines(folder / "sandboxes")
        self.disks = RootDisks(folder / "images", blobs, self.machines.sandboxes.tasks)
        self.probing = asyncio.Lock()

    @asynccontextmanager
    async def _booted(self, kit: Kit, shape: Shape, state: Path | None = None) -> AsyncIterator[str]:
        name, sandboxes = f"{TRIAL}{secrets.token_hex(8)}", self.machines.sandboxes
        machine = Machine(kit, shape, self.disks.path(EMPTY), _SMALL.disk or 0, state, is_trial=True)
        try:
            await sandboxes.prepare(name, None, again=False)
            async with self.machines.booted(name, machine, Footprint(), 0):
                yield name
        finally:
            await sandboxes.remove(name)

    async def _use(self, name: str, kit: Kit) -> Trial:
        request = SandboxRequest(ttl=_EMULATION_PATIENCE)
        plan = inside.plan_for(name, request, _SMALL, self.disks.root_of(EMPTY))
        await self.machines.start_sandbox(name, plan, request.ttl)
        with closing(await self.machines.connect(name)) as plane:
            await plane.stat(Context("0", "/"), EMPTY.workdir)
        try:
            await self.machines.divert(name)
        except BackendError as error:
            return Trial(no_network=str(error), tsc_khz=kit.tsc_khz)
        return Trial(tsc_khz=kit.tsc_khz)

    async def _try(self, kit: Kit, shape: Shape, state: Path | None = None) -> Trial:
        async with translated("a trial", None), self._booted(kit, shape, state) as name:
            return await self._use(name, kit)

    async def _try_emulation(self, kit: Kit, shape: Shape) -> Trial:
        """A new state takes the place of the last only once a machine has started from it."""
        kit = replace(kit, tsc_khz=await in_thread(_tsc_khz))
        untried = kit.state(shape).with_suffix(".untried")
        try:
            async with translated("saving a state", None), self._booted(kit, shape) as name:
                await saving.save(self.machines.sandboxes.folder / name / MONITOR_SOCKET, untried)
            found = await self._try(kit, shape, untried)
            untried.replace(kit.state(shape))
            return found
        except BackendError as error:
            kit.state(shape).unlink(missing_ok=True)
            _log.info("machines will not start from a saved state: %s", error)
        finally:
            untried.unlink(missing_ok=True)
        return await self._try(kit, shape)

    async def _remembered(
        self, file: Path, trial: Callable[[], Awaitable[Trial]], patience: float, again: bool
    ) -> Trial:
        with suppress(OSError, ValueError):
            if not again:
                return Trial.model_validate_json(await asyncio.to_thread(file.read_bytes))
        try:
            async with asyncio.timeout(patience):
                found = await trial()
        except TimeoutError:
            found = Trial(failure=f"it was not ready within {format_duration(patience)}")
        except BackendError as error:
            found = Trial(failure=str(error))
        await in_thread(lambda: file.write_text(to_json(found)))
        return found

    def _kernel(self, options: MicroVmOptions) -> Path:
        return self.folder.parent / os.path.expanduser(options.kernel) if options.kernel else self.folder / "kernel"

    async def examine(self, options: MicroVmOptions, shape: Shape, *, again: bool) -> Findings:
        """The caller holds `probing`. `shape` is the one that most machines will have."""
        kernel = self._kernel(options)
        if missing := checks.lacks(options, kernel):
            return Findings(missing)
        program, mode = checks.find_qemu(options), checks.id_mode()
        assert program and mode
        try:
            async with translated("a machine's files could not be made"):
                self.folder.mkdir(mode=0o700, exist_ok=True)
                self.folder.chmod(0o700)
                kit = Kit(program, await in_thread(lambda: _assemble(self.folder / "kits", program, kernel)), None)
                await self.disks.make(EMPTY, mode)
            async with translated("a trial's result could not be kept", None):
                return await self._choose(options, kit, shape, again)
        except (BackendError, *DAMAGE) as error:
            return Findings([checks.failed("machine", f"{error}, with the kernel in {kernel}", checks.AGAIN)])

    async def _choose(self, options: MicroVmOptions, kit: Kit, shape: Shape, again: bool) -> Findings:
        if not (why := checks.no_kvm(options)):
            file, patience = kit.folder / f"kvm-{options.kvm_timeout:g}.json", options.kvm_timeout
            found = await self._remembered(file, partial(self._try, kit, Shape.of(_SMALL)), patience, again)
            why = found.failure and f"a machine did not boot under KVM ({found.failure})"
        speed = (
            checks.emulation(options, why) if why else Check(name="kvm", ok=True, detail="a machine booted under KVM")
        )
        if why and not options.accept_emulation:
            return Findings([speed])
        if why:
            file = kit.state(shape).with_suffix(".json")
            found = await self._remembered(file, partial(self._try_emulation, kit, shape), _EMULATION_PATIENCE, again)
        if found.failure:
            detail = f"an emulated machine did not boot ({found.failure})"
            remedy = f"{checks.fetch_kernel(options, self._kernel(options))} && {checks.AGAIN}"
            return Findings([checks.failed("machine", detail, remedy), speed])
        network = found.no_network or "its traffic can pass through the gateway"
        works = [
            Check(name="machine", ok=True, detail=f"a sandbox ran in a machine of {kit.qemu}"),
            speed,
            Check(name="network", ok=not found.no_network, required=False, detail=network),
        ]
        return Findings(works, replace(kit, tsc_khz=found.tsc_khz), gateway=not found.no_network)


host_at = cache(Host)
