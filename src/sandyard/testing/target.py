"""The backend under test, and small tools for checks."""

import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import pytest

from sandyard import Client, Sandbox
from sandyard.client.private_server import await_exit
from sandyard.home import Home
from sandyard.model.request import Network

_T = TypeVar("_T")


def eventually(condition: Callable[[], _T], timeout: float = 30) -> _T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def sleeper() -> str:
    """Return a command that outlasts any test, and that no other process has."""
    return f"sleep 9{secrets.randbelow(100_000):05}"


def commands_in(box: Sandbox) -> list[str]:
    """Return the command lines of the processes that a sandbox sees."""
    script = "for p in /proc/[0-9]*; do tr '\\0' ' ' < $p/cmdline; echo; done 2>/dev/null"
    return [line.strip() for line in box.exec(script).stdout.splitlines()]


@contextmanager
def peak_growth(*pids: int) -> Iterator[Callable[[], int]]:
    """Yield a function that returns the most that any of the processes' memory has grown, by VmHWM."""

    def field(pid: int, name: str) -> int:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(name))

    if not os.path.isdir("/proc/self"):
        pytest.skip("memory can be measured only on Linux")
    for pid in pids:
        with suppress(PermissionError):  # then the mark only reads higher
            Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = [field(pid, "VmRSS") for pid in pids]
    yield lambda: max(field(pid, "VmHWM") - start for pid, start in zip(pids, before, strict=True))


class Target:
    def __init__(self, client: Client, home: Path, backend: str, image: str | None, multicall: str | None) -> None:
        self.client = client
        self.home = home
        self._multicall = multicall
        found = {info.name: info for info in client.backends()}
        assert backend in found, f"your config has no backend {backend!r}, only {', '.join(found)}"
        self.can, self.billable = found[backend].capabilities, found[backend].billable
        assert not self.can.problem, self.can.problem
        self.request: dict[str, Any] = {"backend": backend, "isolation": self.can.isolation, "image": image}
        if Network.NONE not in self.can.networks:
            self.request["network"] = self.can.networks[0]
        if self.billable:
            self.request["confirm"] = True

    def create(self, **request: Any) -> Sandbox:
        box = self.client.create(**self.request | request)
        return box if "image" in request else self.prepared(box)

    def prepared(self, box: Sandbox) -> Sandbox:
        """Adapt a sandbox so that its commands run in the image under test."""
        if self._multicall:
            for name in ("exec", "spawn"):
                setattr(box, name, self._through_multicall(getattr(box, name)))
        return box

    def command(self, command: str | list[str]) -> str | list[str]:
        """Adapt a command so that it runs in the image under test."""
        if not self._multicall:
            return command
        return [self._multicall, *(["sh", "-c", command] if isinstance(command, str) else command)]

    def _through_multicall(self, call: Callable[..., _T]) -> Callable[..., _T]:
        def prefixed(command: str | list[str], **options: Any) -> _T:
            return call(self.command(command), **options)

        return prefixed

    @cached_property
    def _has_shell(self) -> bool:
        with self.create() as box:
            return box.exec("exit 0").exit_code != 127

    def need_shell(self) -> None:
        if not self._has_shell:
            pytest.skip("the image has no shell")

    def need(self, declared: object, what: str) -> None:
        if not declared:
            pytest.skip(f"the backend does not declare {what}")

    def need_limit(self, name: str, value: float, what: str) -> None:
        """Skip the test unless the backend enforces this limit, and has a machine or a disk of that size."""
        self.need(getattr(self.can.max_limits, name), what)
        if name == "disk":
            steps = [self.can.disk_sizes] if self.can.disk_sizes else []
        else:
            steps = [getattr(size, name) for size in self.can.sizes if size.template == "base"]
        self.need(not steps or any(each.has(value) for each in steps), f"{what} that small")

    def server_pid(self) -> int:
        pid = self.client.server_status(start=True).pid
        assert pid
        return pid

    def kill_server(self) -> None:
        """Kill the server. The next call starts another."""
        os.kill(self.server_pid(), signal.SIGKILL)
        await_exit(Home.locate(self.home))
