"""Builds the command that calls a sandbox's kernel manager, and parses that command's output."""

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files
from typing import TypeVar

from sandyard.model.base import Model, to_json
from sandyard.model.code import Cell, CodeContext, CodeError, Display, Ending, NewContext, Printed
from sandyard.model.errors import ErrorCode, SandyardError, Subtype, outcome_unknown
from sandyard.model.process import MAX_INLINE_STDIN, Chunk, Command, ProcessInfo
from sandyard.model.units import MIB
from sandyard.model.validation import parse

INTERRUPT = "URG"  # the kernel manager may descend from the command, and ignores this as all programs do
INTERRUPT_DELAYS = 0.05, 0.2, 0.5, 1, 2  # after each try, since a command that has only just started misses it

_RUN_STDIN = "import sys;exec(eval(sys.stdin.buffer.readline()))"
_RUN_KERNEL = (  # a file in the working folder must not pass for one of its modules
    "import os,sys;sys.path=[*filter(None,sys.path)];exec(compile(os.environ['SANDYARD_KERNEL'],'','exec'))"
)
_GRACE = 30  # seconds after a cell's timeout, for a kernel manager that does not answer
_INTERPRETERS = {
    "python": ("python.py", "python3", "-c", _RUN_KERNEL),
    "bash": ("bash.sh", "bash", "-c", 'eval "$SANDYARD_KERNEL"'),
    "javascript": ("javascript.js", "node", "-e", "eval(process.env.SANDYARD_KERNEL)"),
}


class Contexts(Model):
    items: list[CodeContext]


class _Accepted(Model):
    pass


class _Refusal(Model):
    code: ErrorCode
    subtype: Subtype
    message: str


Output = Printed | Display | CodeError
Outcome = TypeVar("Outcome", Ending, Contexts)
_EVENTS: dict[str, type[Output | Ending | Contexts | _Refusal | _Accepted]] = {
    "accepted": _Accepted,
    "printed": Printed,
    "display": Display,
    "error": CodeError,
    "end": Ending,
    "contexts": Contexts,
    "refused": _Refusal,
}


@cache
def _programs() -> bytes:
    """Return the first three lines of every call's stdin: the client, the kernel manager and the kernels."""

    def source(name: str) -> str:
        return files("sandyard.cells").joinpath("inside", name).read_text()

    languages = {name: {"source": source(file), "argv": argv} for name, (file, *argv) in _INTERPRETERS.items()}
    return f"{source('client.py')!a}\n{source('kernel_manager.py')!a}\n{to_json(languages)}\n".encode()


@dataclass(frozen=True)
class Setup:
    """How a call is made. A kernel manager that its command starts inherits `cwd`, `env` and `umask`."""

    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    umask: str | None = None
    reports_start: bool = True  # an error that follows the command's start has the effect `applied`


@dataclass(frozen=True)
class Call:
    """One call to a user's kernel manager."""

    action: str
    shown: str  # it is in argv only so that the sandbox's history shows it
    request: Mapping[str, object]
    user: str | None
    timeout: float | None = _GRACE
    max_output: int = MIB

    @cached_property
    def stdin(self) -> bytes:
        return _programs() + to_json({"action": self.action, **self.request}).encode()

    def command(self, sandbox_id: str, setup: Setup) -> Command:
        """Return the command that makes this call. If it keeps its stdin open, `stdin` has yet to be written."""
        shown = self.shown[:1000].encode(errors="replace").decode().replace("\0", "")
        argv = ["python3", "-ISc", _RUN_STDIN, sandbox_id, self.action, shown]
        is_inline = len(self.stdin) <= MAX_INLINE_STDIN
        fields = {
            "command": ["/bin/sh", "-c", f'umask {setup.umask}; exec "$@"', "sh", *argv] if setup.umask else argv,
            "user": self.user,
            "cwd": setup.cwd,
            "env": setup.env,
            "timeout": self.timeout,
            "max_output": self.max_output,
            "stdin_base64": base64.b64encode(self.stdin).decode() if is_inline else "",
            "keep_stdin_open": not is_inline,
        }
        return parse(Command, fields)


def run(cell: Cell) -> Call:
    timeout = cell.timeout + _GRACE if cell.timeout else None
    return Call("run", cell.code, cell.model_dump(exclude={"user"}), cell.user, timeout, cell.max_output + MIB)


def create(wanted: NewContext) -> Call:
    return Call("create", wanted.language, wanted.model_dump(exclude={"user"}), wanted.user)


def manage(action: str, user: str | None, context: str = "") -> Call:
    """Return the call that lists contexts, or that restarts or removes one."""
    return Call(action, context, {"context": context}, user)


class Reader:
    """A parser of a call's output, which comes from a sandbox and so is untrusted."""

    def __init__(self, call: Call) -> None:
        self._bytes_left = call.max_output
        self._line = bytearray()
        self._stderr_tail = b""
        self._last: Ending | Contexts | _Refusal | _Accepted | None = None
        self._malformed = False

    @property
    def is_accepted(self) -> bool:
        """Return whether the cell is running, or waits for its turn."""
        return isinstance(self._last, _Accepted)

    def feed(self, chunk: Chunk) -> Iterator[Output]:
        self._bytes_left -= len(chunk.data)
        self._malformed |= bool(chunk.skipped) or self._bytes_left < 0
        if chunk.stream == "stderr":
            self._stderr_tail = (self._stderr_tail + chunk.data)[-500:]
        elif not self._malformed:
            self._line += chunk.data
            if b"\n" in chunk.data:
                *lines, self._line = self._line.split(b"\n")
                yield from filter(None, map(self._parse, lines))

    def _parse(self, line: bytearray) -> Output | None:
        try:
            event = _EVENTS[(fields := json.loads(line))["type"]].model_validate(fields)
        except (ValueError, LookupError, TypeError, RecursionError):
            self._malformed = True
            return None
        if isinstance(event, Output):
            return event
        self._last = event
        return None

    def _error(self, process: ProcessInfo) -> SandyardError:
        if isinstance(last := self._last, _Refusal):
            error = SandyardError(last.code, last.subtype, last.message[:500])
        elif process.exit_code == 127:
            message = "running code needs python3 in the sandbox; use an image that has it"
            error = SandyardError(ErrorCode.UNSUPPORTED, "no_python", message)
        else:
            why = process.message or self._stderr_tail.decode(errors="replace").strip() or "its answer made no sense"
            error = outcome_unknown("code_lost", f"how far the code got is not known: {why}", process.request_id)
        return error.about(request_id=process.request_id, sandbox_id=process.sandbox_id, process_id=process.id)

    def outcome(self, process: ProcessInfo, kind: type[Outcome]) -> Outcome:
        """Return the last event of a call that has ended, or raise the error that says why it is not of that kind."""
        if self._malformed or not isinstance(self._last, kind):
            raise self._error(process)
        return self._last
