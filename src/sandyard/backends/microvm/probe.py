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
from sandyard.backends.linux.checks import failed_check
from sandyard.backends.linux.launched import TRIAL, translate_errors
from sandyard.backends.linux.sandboxes import StateFile
from sandyard.backends.microvm import checks, initramfs, inside, qemu, saving
from sandyard.backends.microvm.machines import Machines
from sandyard.backends.microvm.options import MicroVmOptions
from sandyard.backends.microvm.qemu import MONITOR_SOCKET, BootAssets, Machine, MachineSize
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
_EMULATION_TIMEOUT = 90
_REQUEST = SandboxRequest(ttl=_EMULATION_TIMEOUT)
_ASSETS_KEPT = 4


class Trial(Model):
    failure: str | None = None
    no_network: str | None = None  # why its traffic cannot be redirected
    tsc_khz: int | None = None


@dataclass(frozen=True)
class Findings:
    checks: list[Check]
    assets: BootAssets | None = None  # None if it does not work
    gateway: bool = True


def _fingerprint(*files: Path) -> str:
    """Hash the files' identities and the host's boot ID, since its firmware decides whether KVM works."""
    facts = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns) for path in files]
    return hashlib.sha256(repr([facts, Path("/proc/sys/kernel/random/boot_id").read_text()]).encode()).hexdigest()[:16]


def _assemble(parent: Path, program: Path, kernel: Path) -> Path:
    # The kernel's folder is new when its modules are. A saved state fits only the command line that it was made with.
    sources = program, kernel, (kernel / "vmlinuz").resolve(), *initramfs.PROGRAMS.values(), Path(qemu.__file__)
    if (folder := parent / _fingerprint(*sources)).exists():
        return folder
    parent.mkdir(exist_ok=True)
    shutil.rmtree(new := parent / "partial", ignore_errors=True)
    for old in sorted(parent.iterdir(), key=os.path.getmtime, reverse=True)[_ASSETS_KEPT - 1 :]:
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
    """Holds all that the microvm backends of one home share."""

    def __init__(self, folder: Path, blobs: Path) -> None:
        self.folder = folder
        self.machines = Machines(folder / "sandboxes")
        self.disks = RootDisks(folder / "images", blobs, self.machines.tasks)

    @asynccontextmanager
    async def _booted(self, assets: BootAssets, size: MachineSize, state: Path | None = None) -> AsyncIterator[str]:
        name = f"{TRIAL}{secrets.token_hex(8)}"
        machine = Machine(assets, size, self.disks.path(EMPTY), _SMALL.disk or 0, state, is_trial=True)
        try:
            await self.machines.prepare(name, _REQUEST)
            async with self.machines.booted(name, machine, StateFile(), 0):
                yield name
        finally:
            await self.machines.remove(name)

    async def _try(self, assets: BootAssets, size: MachineSize, state: Path | None = None) -> Trial:
        async with translate_errors("a trial", None), self._booted(assets, size, state) as name:
            await self.machines.start_sandbox(inside.spec_of(name, _REQUEST, _SMALL, self.disks.root_of(EMPTY)))
            with closing(await self.machines.connect(name)) as plane:
                await plane.stat(Context("0", "/"), EMPTY.workdir)
            try:
                await self.machines.redirect(name)
            except BackendError as error:
                return Trial(no_network=str(error), tsc_khz=assets.tsc_khz)
            return Trial(tsc_khz=assets.tsc_khz)

    async def _try_emulation(self, assets: BootAssets, size: MachineSize) -> Trial:
        """Try an emulated machine. A new saved state replaces the last only once a machine has started from it."""
        assets = replace(assets, tsc_khz=await in_thread(_tsc_khz))
        untried = assets.state(size).with_suffix(".untried")
        try:
            async with translate_errors("saving a state", None), self._booted(assets, size) as name:
                await saving.save(self.machines.folder / name / MONITOR_SOCKET, untried)
            found = await self._try(assets, size, untried)
            untried.replace(assets.state(size))
            return found
        except BackendError as error:
            assets.state(size).unlink(missing_ok=True)
            _log.info("machines will not start from a saved state: %s", error)
        finally:
            untried.unlink(missing_ok=True)
        return await self._try(assets, size)

    async def _remembered(
        self, file: Path, trial: Callable[[], Awaitable[Trial]], timeout: float, refresh: bool
    ) -> Trial:
        with suppress(OSError, ValueError):
            if not refresh:
                return Trial.model_validate_json(await asyncio.to_thread(file.read_bytes))
        try:
            async with asyncio.timeout(timeout):
                found = await trial()
        except TimeoutError:
            found = Trial(failure=f"it was not ready within {format_duration(timeout)}")
        except BackendError as error:
            found = Trial(failure=str(error))
        await in_thread(lambda: file.write_text(to_json(found)))
        return found

    def _kernel(self, options: MicroVmOptions) -> Path:
        return self.folder.parent / os.path.expanduser(options.kernel) if options.kernel else self.folder / "kernel"

    async def examine(self, options: MicroVmOptions, size: MachineSize, *, refresh: bool) -> Findings:
        """Probe the host, with `machines.probing` held by the caller. `size` is the one that most machines have."""
        kernel = self._kernel(options)
        if missing := checks.lacks(options, kernel):
            return Findings(missing)
        program, mode = checks.find_qemu(options), checks.id_mode()
        assert program and mode
        try:
            async with translate_errors("a machine's files could not be made"):
                self.folder.mkdir(mode=0o700, exist_ok=True)
                self.folder.chmod(0o700)
                assembled = await in_thread(lambda: _assemble(self.folder / "kits", program, kernel))
                await self.disks.make(EMPTY, mode)
            async with translate_errors("a trial's result could not be kept", None):
                return await self._choose(options, BootAssets(program, assembled, None), size, refresh)
        except (BackendError, *DAMAGE) as error:
            return Findings([failed_check("machine", f"{error}, with the kernel in {kernel}", checks.AGAIN)])

    async def _choose(self, options: MicroVmOptions, assets: BootAssets, size: MachineSize, refresh: bool) -> Findings:
        if not (why := checks.no_kvm(options)):
            file, timeout = assets.folder / f"kvm-{options.kvm_timeout:g}.json", options.kvm_timeout
            found = await self._remembered(file, partial(self._try, assets, MachineSize.of(_SMALL)), timeout, refresh)
            why = found.failure and f"a machine did not boot under KVM ({found.failure})"
        speed = Check(name="kvm", ok=True, detail="a machine booted under KVM")
        if why:
            speed = checks.emulation(options, why)
            if not options.accept_emulation:
                return Findings([speed])
            file, trial = assets.state(size).with_suffix(".json"), partial(self._try_emulation, assets, size)
            found = await self._remembered(file, trial, _EMULATION_TIMEOUT, refresh)
        if found.failure:
            detail = f"an emulated machine did not boot ({found.failure})"
            remedy = f"{checks.fetch_kernel(options, self._kernel(options))} && {checks.AGAIN}"
            return Findings([failed_check("machine", detail, remedy), speed])
        network = found.no_network or "its traffic can pass through the gateway"
        works = [
            Check(name="machine", ok=True, detail=f"a sandbox ran in a machine of {assets.qemu}"),
            speed,
            Check(name="network", ok=not found.no_network, required=False, detail=network),
        ]
        return Findings(works, replace(assets, tsc_khz=found.tsc_khz), gateway=not found.no_network)


host_at = cache(Host)
