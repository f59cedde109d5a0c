"""Finds out whether an engine can run programs of another architecture. Its API does not say, so one is tried."""

import asyncio
import signal
import struct
import time
from typing import Any

from sandyard.backends.contained import with_effect
from sandyard.backends.contract import Emulation
from sandyard.backends.docker.engine import Engine, EngineError
from sandyard.backends.docker.images import EngineImages
from sandyard.images.archives import END, entry, header, padding

_ANSWER_TTL = 60
_EXIT_CODE = 42
_LOAD_ADDRESS = 0x400000
_HEADERS = struct.Struct("<4s4B8x2HI3QI6H2I6Q")  # an ELF header, and one program header

# The ELF machine number, and the instructions for exit(42).
_PROGRAMS = {
    "x86_64": (62, bytes.fromhex("bf2a000000 b83c000000 0f05")),  # mov edi, 42; mov eax, 60; syscall
    "aarch64": (183, bytes.fromhex("400580d2 a80b80d2 010000d4")),  # mov x0, 42; mov x8, 93; svc 0
}


def _program(arch: str) -> bytes:
    """Return a static executable that only exits."""
    machine, code = _PROGRAMS[arch]
    start, size = _LOAD_ADDRESS + _HEADERS.size, _HEADERS.size + len(code)
    file = b"\x7fELF", 2, 1, 1, 0, 2, machine, 1, start, 64, 0, 0, 64, 56, 1, 0, 0, 0
    segment = 1, 5, 0, _LOAD_ADDRESS, _LOAD_ADDRESS, size, size, 0x10000
    return _HEADERS.pack(*file, *segment) + code


class Emulators(Emulation):
    def __init__(self, engine: Engine, images: EngineImages) -> None:
        self._engine = engine
        self._images = images
        self._trying = asyncio.Lock()
        self._answers: dict[str, tuple[float, bool]] = {}

    async def emulates(self, arch: str) -> bool:
        if arch not in _PROGRAMS:
            return False
        async with self._trying:
            until, answer = self._answers.get(arch, (0, False))
            if time.monotonic() >= until:
                with with_effect("none"):
                    answer = await self._try(arch)
                self._answers[arch] = time.monotonic() + _ANSWER_TTL, answer
        return answer

    def no_emulator(self, arch: str) -> str:
        remedy = "which Docker Desktop includes, and the package qemu-user-static adds to a Linux host"
        return f"the engine has no emulator for {arch}, {remedy}"

    def forget(self) -> None:
        self._answers.clear()

    async def _try(self, arch: str) -> bool:
        """Run the program. Its container has a fixed name, so one left by a dead server is removed the next time."""
        engine, summary = self._engine, "it could not be tried for an emulator"
        name, program = f"sandyard-emulation-{engine.mark}", _program(arch)
        root = header(entry("exit", mode=0o755, size=len(program))) + program + padding(len(program)) + END
        confined = {"NetworkMode": "none", "CapDrop": ["ALL"], "Init": False, "Runtime": engine.options.runtime or ""}
        wanted: dict[str, Any] = {"Entrypoint": ["/exit"], "Labels": engine.labels, "HostConfig": confined}
        async with engine.calling(summary) as client, self._images.of_files(root) as image:
            await engine.discard(name)
            trial = await client.containers.create(wanted | {"Image": image}, name=name)
            try:
                async with engine.calling(summary, timeout=None):
                    await trial.start()
                    code = (await trial.wait())["StatusCode"]
            except EngineError as error:
                if "exec format error" not in error.words.lower():  # gVisor finds that out as it starts
                    raise
                return False
            finally:
                await engine.discard(name)
        # With no emulator, the runtime exits with 1 or 255. A signal comes from one that dislikes so bare a program.
        return bool(code == _EXIT_CODE or 128 < code <= 128 + signal.SIGSYS)
