"""`shell`: a terminal in a sandbox."""

import os
import queue
import signal
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

from sandyard import Process, Sandbox
from sandyard.cli.following import exit_code
from sandyard.cli.options import RequestId, SandboxArgument, UserOption, command, connect, variables
from sandyard.cli.output import out
from sandyard.cli.parser import Argument, Flag, Option
from sandyard.client.stdin import StdinEndedError, detecting_end
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid

_DETACH = b"\x1d"  # Ctrl-]

# Undoes what a program that is left running may have set: the other screen, a hidden cursor, mouse reports, pasting.
_PLAIN_SCREEN = b"\x1b7\x1b[?1049l\x1b8\x1b[?25h\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1006l\x1b[?2004l\x1b[0m\r\n"


def _size() -> tuple[int, int]:
    for stream in (1, 0):
        with suppress(OSError):
            if all(size := os.get_terminal_size(stream)):
                return size.lines, size.columns
    return 24, 80


@contextmanager
def _raw_terminal() -> Iterator[None]:
    if not os.isatty(0):
        yield
        return
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


class _Session:
    """A terminal session. Threads copy the bytes, while the main thread waits for a signal or for one to end."""

    def __init__(self, process: Process, *, ends_input: bool) -> None:
        self._ends_input = ends_input
        self._keys: queue.Queue[bytes | None] = queue.Queue(0 if os.isatty(0) else 16)
        self._process = process
        self._events: queue.SimpleQueue[str | Exception] = queue.SimpleQueue()

    def _start(self, work: Callable[[], str | None]) -> None:
        def run() -> None:
            try:
                if event := work():
                    self._events.put(event)
            except Exception as error:
                self._events.put(error)

        threading.Thread(target=run, daemon=True).start()

    def _show(self) -> str:
        for chunk in self._process.stream(allow_gaps=True):
            view = memoryview(chunk.data)
            while view:
                view = view[os.write(1, view) :]
        return "ended"

    def _read_keys(self) -> None:
        """Read keys in a thread apart from the sender, so that Ctrl-] works while the terminal takes no input."""
        last = b"\n"
        while data := os.read(0, 4096):
            typed, detach, _ = data.partition(_DETACH) if os.isatty(0) else (data, b"", b"")
            last = typed
            self._keys.put(typed)
            if detach:
                self._keys.put(None)
                time.sleep(1)
                self._events.put("detached")
                return
        if self._ends_input:  # the first Ctrl-D only hands over an unfinished line
            self._keys.put(b"\x04" if last.endswith((b"\n", b"\r")) else b"\x04\x04")

    def _send_keys(self) -> str | None:
        with suppress(StdinEndedError), detecting_end():  # the output says how it ended
            while (typed := self._keys.get()) is not None:
                self._process.write(typed)
            return "detached"
        return None

    def run(self) -> str:
        signal.signal(signal.SIGWINCH, lambda *_: self._events.put("resized"))
        self._start(self._show)
        self._start(self._read_keys)
        self._start(self._send_keys)
        while (event := self._events.get()) == "resized":
            self._process.resize(*_size())
        if isinstance(event, Exception):
            raise event
        return event


def _find(box: Sandbox, process_id: str | None) -> Process:
    if process_id:
        found = box.process(process_id)
        if not found.latest.terminal:
            raise invalid(f"{found.id} has no terminal; read it with `sandyard process logs {box.id} {found.id}`")
        return found
    for info in reversed(box.processes(running=True)):
        if info.terminal:
            return box.process(info.id)
    hint = Hint(action="open", command=f"sandyard shell {box.id}")
    raise SandyardError(ErrorCode.NOT_FOUND, "process_not_found", f"{box.id} has no open terminal", hint=hint)


@command("sandyard shell dev", "sandyard shell dev --attach", "sandyard shell dev --user user -c python3")
def shell(
    sandbox: SandboxArgument,
    terminal: Annotated[str | None, Argument("[PROCESS]", "Go back to this terminal.")] = None,
    attach: Annotated[bool, Flag("Go back to the latest open terminal.", "--attach", "-a")] = False,
    script: Annotated[str | None, Option("SCRIPT", "Default: bash or sh.", "-c", "--script")] = None,
    cwd: Annotated[str | None, Option("PATH", "Default: /workspace.")] = None,
    env: Annotated[list[str] | None, Option("KEY[=VALUE]", "A variable.", "--env", "-e")] = None,
    user: UserOption = None,
    request_id: RequestId = None,
) -> int:
    """Open a terminal in a sandbox, and exit as it does. Ctrl-] leaves it running."""
    if out.json:
        raise invalid("a terminal has no JSON form; use `sandyard exec`")
    if (attach or terminal) and (script or cwd or env or user):
        raise invalid("a terminal keeps the user, folder and variables that it started with; open a new one")
    environment = variables(env)
    box = connect(sandbox)
    if not box.latest.usable:
        raise box.latest.unusable()
    rows, cols = _size()
    if attach or terminal:
        process = _find(box, terminal)
        process.resize(rows, cols)
    else:
        request_id = out.request_id(request_id)
        process = box.shell(script, cwd=cwd, env=environment, user=user, rows=rows, cols=cols, request_id=request_id)
    out.after_interrupt = way_back = f"the terminal is still open: sandyard shell {box.id} {process.id}"
    if os.isatty(0):
        out.say("Ctrl-] leaves the terminal running")
    with _raw_terminal():
        ending = _Session(process, ends_input=not (attach or terminal)).run()
    if ending == "ended":
        return exit_code(vars(process.latest))
    if sys.stdout.isatty():
        os.write(1, _PLAIN_SCREEN)
    out.say(way_back)
    return 0
