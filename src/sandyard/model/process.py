"""Commands, the processes that they become, and their output."""

import base64
import binascii
import shlex
import signal as signals
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainValidator, WithJsonSchema, field_validator

from sandyard.model.base import Input, Model
from sandyard.model.errors import CommandError, ErrorCode
from sandyard.model.network import Denial
from sandyard.model.secrets import SecretNames
from sandyard.model.units import GIB, KIB, MIB, Duration, Size, format_size
from sandyard.model.validation import MAX_ARGUMENT_BYTES, Environment, SandboxPath, User, check_c_string, raw

DEFAULT_MAX_OUTPUT = 16 * MIB
MAX_OUTPUT = GIB
MAX_ARGV_BYTES = 1280 * KIB  # with the variables and the pointers to both, just within Linux's usual 2 MiB
MAX_ARGUMENTS = 50_000
MAX_INLINE_STDIN = 256 * KIB
MAX_STDIN_WRITE = 4 * MIB

Stream = Literal["stdout", "stderr"]

# Linux's numbers, whatever system the client runs on.
_SIGNAL_NAMES = """
    HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT STOP TSTP TTIN TTOU URG
    XCPU XFSZ VTALRM PROF WINCH IO PWR SYS
""".split()  # noqa: SIM905
SIGKILL = 9


def _parse_signal(value: object) -> int:
    text = value.name if isinstance(value, signals.Signals) else str(value)
    name = text.strip().upper().removeprefix("SIG")
    if name in _SIGNAL_NAMES:
        return _SIGNAL_NAMES.index(name) + 1
    if name.isascii() and name.isdigit() and len(name) < 3 and 1 <= int(name) <= 64:
        return int(name)
    raise ValueError(f"{value!r:.40} is not a signal; write a name such as TERM, or a number from 1 to 64")


def _check_command(command: object) -> str | list[str]:
    if isinstance(command, str):
        return check_c_string(command, MAX_ARGUMENT_BYTES, "the script")
    if not isinstance(command, list | tuple) or not all(isinstance(word, str) for word in command):
        raise ValueError("give a string for the shell, or a list of strings")
    if not command or not command[0]:
        raise ValueError("it names no program")
    size = sum(len(raw(check_c_string(word, MAX_ARGUMENT_BYTES, "an argument"))) + 1 for word in command)
    if size > MAX_ARGV_BYTES or len(command) > MAX_ARGUMENTS:
        raise ValueError(f"the limit is {MAX_ARGUMENTS:,} arguments and {MAX_ARGV_BYTES // KIB:,} KiB in all")
    return list(command)


CommandLine = Annotated[str | list[str], PlainValidator(_check_command, json_schema_input_type=str | list[str])]


class TerminalSize(Input):
    rows: int = Field(default=24, ge=1, le=10_000)
    cols: int = Field(default=80, ge=1, le=10_000)


class Command(Input):
    command: CommandLine = Field(description="A list is argv; a string goes to the shell")
    cwd: SandboxPath | None = None
    env: Environment = {}
    secrets: SecretNames = Field(default=[], description="Each becomes a variable of this command alone")
    user: User | None = None
    timeout: Duration | None = None
    max_output: Size = DEFAULT_MAX_OUTPUT
    stdin_base64: str = Field(default="", description="The first bytes of stdin, at most 256 KiB")
    keep_stdin_open: bool = False
    terminal: TerminalSize | None = Field(
        default=None, description="Run it on a terminal; all its output is then stdout"
    )
    stdin_sha256: str | None = Field(
        default=None, max_length=64, description="Of what will be written later; a repeat with another is a conflict"
    )

    @field_validator("max_output")
    @classmethod
    def _check_max_output(cls, size: int) -> int:
        if size > MAX_OUTPUT:
            raise ValueError(f"the limit is {format_size(MAX_OUTPUT)}; write longer output to a file and download it")
        return size

    @field_validator("stdin_base64")
    @classmethod
    def _check_stdin(cls, text: str) -> str:
        try:
            size = len(base64.b64decode(text, validate=True))
        except (binascii.Error, ValueError):
            raise ValueError("it is not base64") from None
        if size > MAX_INLINE_STDIN:
            raise ValueError(f"the limit is {format_size(MAX_INLINE_STDIN)}; keep stdin open and write the rest")
        return text


class Kill(Input):
    signal: Annotated[int, BeforeValidator(_parse_signal), WithJsonSchema({"type": ["integer", "string"]})] = SIGKILL


class ProcessStatus(StrEnum):
    RUNNING = "running"
    EXITED = "exited"
    SIGNALLED = "signalled"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    CANCELLED = "cancelled"
    LOST = "lost"


class ProcessInfo(Model):
    process_id: str
    sandbox_id: str
    request_id: str
    pid: int | None = Field(default=None, description="Inside the sandbox, where its backend says")
    command: str | list[str] = Field(description="Cut short after 4,096 characters")
    user: str
    terminal: bool
    status: ProcessStatus
    exit_code: int | None
    signal: int | None
    message: str | None = Field(description="Why it ended, unless it simply exited")
    start_confirmed: bool
    result_known: bool
    truncated: bool
    max_output: int
    stdout_size: int | None = Field(description="All that it wrote, kept or not; null until it has ended")
    stderr_size: int | None
    denials: list[Denial] = Field(default=[], description="What its sandbox was kept from reaching while it ran")
    started_at: datetime
    ended_at: datetime | None
    replayed: bool = False

    @property
    def id(self) -> str:
        return self.process_id

    @property
    def command_line(self) -> str:
        return self.command if isinstance(self.command, str) else shlex.join(self.command)

    @property
    def ending(self) -> str:
        """Its status, with the exit code or the signal."""
        if self.exit_code is not None:
            return f"{self.status} {self.exit_code}"
        return f"{self.status} (signal {self.signal})" if self.signal else f"{self.status}"

    @property
    def ok(self) -> bool:
        return self.exit_code == 0


class ProcessResult(ProcessInfo):
    """A process with its output. If it is `truncated`, bytes are missing from the middle."""

    stdout_bytes: bytes = Field(repr=False)
    stderr_bytes: bytes = Field(repr=False)
    gap_at: dict[Stream, int] = Field(default={}, description="Where in each stream's bytes the missing ones belong")

    def _text(self, stream: Stream, data: bytes, size: int | None) -> str:
        if (at := self.gap_at.get(stream)) is None:
            return data.decode(errors="replace")
        count = "some" if size is None else f"{size - len(data):,}"
        head, tail = data[:at].decode(errors="replace"), data[at:].decode(errors="replace")
        return f"{head}\n[sandyard: {count} bytes left out]\n{tail}"

    @property
    def stdout(self) -> str:
        """As UTF-8, with other bytes replaced and any gap marked."""
        return self._text("stdout", self.stdout_bytes, self.stdout_size)

    @property
    def stderr(self) -> str:
        return self._text("stderr", self.stderr_bytes, self.stderr_size)

    def check(self) -> "ProcessResult":
        """Raises `CommandError` unless the command exited 0."""
        if self.ok:
            return self
        last_words = self.stderr.strip()[-1000:]
        error = CommandError(
            ErrorCode.PARTIAL_FAILURE,
            "command_failed",
            (self.message or f"the command exited with code {self.exit_code}") + (last_words and f": {last_words}"),
            effect="applied",
        )
        error.result = self
        raise error.about(request_id=self.request_id, sandbox_id=self.sandbox_id, process_id=self.process_id)


@dataclass(frozen=True)
class Chunk:
    """A piece of output. Pass `cursor` to `stream` to go on after it."""

    stream: Stream
    data: bytes
    cursor: int
    skipped: int = 0  # bytes just before this piece that the log no longer holds
