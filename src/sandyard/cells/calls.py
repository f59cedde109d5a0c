"""The command that makes a call to the hub, and what its output means."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from sandyard.model.base import Model, to_json
from sandyard.model.code import Cell, CodeContext, CodeError, Display, Ending, NewContext, Printed
from sandyard.model.errors import ErrorCode, SandyardError, invalid, outcome_unknown
from sandyard.model.process import Chunk, ProcessInfo
from sandyard.model.units import MIB

INTERRUPT = "URG"  # the hub may be a descendant of the command, and ignores this as all programs do
INTERRUPT_DELAYS = 0.05, 0.2, 0.5, 1, 2  # after each try, since one that has only just started does not hear it

_RUN_STDIN = "import sys;exec(eval(sys.stdin.buffer.readline()))"
_RUN_KERNEL = (  # a file in the working folder must not pass for one of its modules
    "import os,sys;sys.path=[*filter(None,sys.path)];exec(compile(os.environ['SANDYARD_KERNEL'],'','exec'))"
)
_LAST_RESORT = 30  # seconds after a cell's timeout, for a hub that does not answer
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
    subtype: str
    message: str


Output = Printed | Display | CodeError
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
    def source(name: str) -> str:
        return files("sandyard.cells").joinpath("inside", name).read_text()

    languages = {name: {"source": source(file), "argv": argv} for name, (file, *argv) in _INTERPRETERS.items()}
    return f"{source('client.py')!a}\n{source('hub.py')!a}\n{to_json(languages)}\n".encode()


@dataclass(frozen=True)
class Call:
    argv: list[str]
    stdin: bytes
    timeout: float | None = _LAST_RESORT
    max_output: int = MIB


def _call(sandbox_id: str, action: str, shown: str, **request: object) -> tuple[list[str], bytes]:
    argv = ["python3", "-ISc", _RUN_STDIN, sandbox_id, action, shown[:1000].encode(errors="replace").decode()]
    return [word.replace("\0", "") for word in argv], _programs() + to_json({"action": action, **request}).encode()


def run(sandbox_id: str, cell: Cell) -> Call:
    timeout = cell.timeout and cell.timeout + _LAST_RESORT
    return Call(*_call(sandbox_id, "run", cell.code, **cell.model_dump()), timeout, cell.max_output + MIB)


def create(sandbox_id: str, wanted: NewContext) -> Call:
    return Call(*_call(sandbox_id, "create", wanted.language, **wanted.model_dump()))


def manage(sandbox_id: str, action: str, context: str = "") -> Call:
    """To list, restart or remove."""
    return Call(*_call(sandbox_id, action, context, context=context))


class Reader:
    """What comes from a sandbox is untrusted."""

    def __init__(self, call: Call) -> None:
        self._room = call.max_output
        self._line, self._complaint = bytearray(), b""
        self._last: Ending | Contexts | _Refusal | _Accepted | None = None
        self._garbled = False

    @property
    def is_accepted(self) -> bool:
        """Its cell is running, or waits for its turn."""
        return isinstance(self._last, _Accepted)

    def feed(self, chunk: Chunk) -> Iterator[Output]:
        self._room -= len(chunk.data)
        self._garbled |= bool(chunk.skipped) or self._room < 0
        if chunk.stream == "stderr":
            self._complaint = (self._complaint + chunk.data)[-500:]
        elif not self._garbled:
            self._line += chunk.data
            if b"\n" in chunk.data:
                *lines, self._line = self._line.split(b"\n")
                yield from filter(None, map(self._take, lines))

    def _take(self, line: bytearray) -> Output | None:
        try:
            event = _EVENTS[(fields := json.loads(line))["type"]].model_validate(fields)
        except (ValueError, LookupError, TypeError, RecursionError):
            self._garbled = True
            return None
        if isinstance(event, Output):
            return event
        self._last = event
        return None

    def _trouble(self, process: ProcessInfo) -> SandyardError:
        if isinstance(last := self._last, _Refusal):
            error = SandyardError(last.code, last.subtype, last.message[:500])
        elif process.exit_code == 127:
            error = invalid("running code needs python3 in the sandbox; use an image that has it", "no_python")
            error.code = ErrorCode.UNSUPPORTED
        else:
            why = process.message or self._complaint.decode(errors="replace").strip() or "its answer made no sense"
            error = outcome_unknown("code_lost", f"how far the code got is not known: {why}", process.request_id)
        return error.about(request_id=process.request_id, sandbox_id=process.sandbox_id, process_id=process.id)

    def ending(self, process: ProcessInfo) -> Ending:
        if self._garbled or not isinstance(self._last, Ending):
            raise self._trouble(process)
        return self._last

    def contexts(self, process: ProcessInfo) -> list[CodeContext]:
        if self._garbled or not isinstance(self._last, Contexts):
            raise self._trouble(process)
        return self._last.items
