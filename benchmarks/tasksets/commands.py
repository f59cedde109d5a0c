"""Runs other programs, always with a time limit."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]


class HarnessError(Exception):
    """The run cannot go on. This is never a task's result."""


@dataclass(frozen=True)
class Finished:
    seconds: float
    exit_code: int | None  # None if it passed its time limit


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(*command: str | Path, env: Mapping[str, str] | None = None, limit: float = 1800) -> str:
    """Return the output of a command that must succeed."""
    line = " ".join(map(str, command))
    try:
        done = subprocess.run(
            command, env=env, timeout=limit, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HarnessError(f"`{line}` failed: {error}") from None
    if done.returncode:
        raise HarnessError(f"`{line}` exited with {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
    return done.stdout


def run_logged(command: Command, env: Mapping[str, str], log: Path, limit: float) -> Finished:
    """Time a command that may fail. One that passes `limit` is interrupted, to let it clean up, and then killed."""
    with log.open("wb") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
        try:
            ended = _wait(process, limit)
            return Finished(time.perf_counter() - start, process.returncode if ended else None)
        finally:
            for number in (signal.SIGINT, signal.SIGKILL):
                if process.poll() is None:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, number)
                    _wait(process, 30)


def _wait(process: subprocess.Popen, limit: float) -> bool:
    # Popen.wait polls when it has a timeout, which would add up to 50 ms to each time.
    descriptor = os.pidfd_open(process.pid)
    try:
        select.select([descriptor], [], [], limit)
    finally:
        os.close(descriptor)
    return process.poll() is not None


def disk_usage(*folders: Path) -> int:
    """Return the bytes that the folders take on disk. A file that goes away meanwhile is left out."""
    command = ["du", "--summarize", "--total", "--one-file-system", "--block-size=1", *folders]
    return int(subprocess.run(command, capture_output=True, timeout=1800, check=False).stdout.split()[-2])
