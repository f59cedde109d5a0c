"""Commands, the processes that they become, and their output."""

import base64
import shlex
import signal as signals
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, PlainValidator, WithJsonSchema, field_validator

from sandyard.model.base import Input, Model, Replayed
from sandyard.model.errors import CommandError, ErrorCode, SandyardError, Subtype
from sandyard.model.network import Denial
from sandyard.model.secrets import SecretNames
from sandyard.model.sizes import Limit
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
SIGKILL, SIGTERM = 9, 15


def parse_signal(value: object) -> int:
    text = value.name if isinstance(value, signals.Signals) else str(value)
    name = text.strip().upper().removeprefix("SIG")
    if name in _SIGNAL_NAMES:
        return _SIGNAL_NAMES.index(name) + 1
    if name.isascii() and name.isdigit() and len(name) < 3 and 1 <= int(name) <= 64:
        return int(name)
    raise ValueError(f"{value!r:.40} is not a signal; write a name such as TERM, or a number from 1 to 64")


Signal = Annotated[int, BeforeValidator(parse_signal), WithJsonSchema({"type": ["integer", "string"]})]


def check_command(command: object) -> str | list[str]:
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


CommandLine = Annotated[
    str | list[str], PlainValidator(check_command, json_schema_input_type=str | list[str]), Limit(MAX_ARGUMENTS)
]


class TerminalSize(Input):
    """The size of a terminal, in characters."""

    rows: int = Field(default=24, ge=1, le=10_000)
    cols: int = Field(default=80, ge=1, le=10_000)


class Command(Input):
    """A command to run in a sandbox."""

    command: CommandLine = Field(description="A list of arguments, or a string for the shell")
    cwd: SandboxPath | None = Field(default=None, description="The working folder; by default the sandbox's")
    env: Environment = {}
    secrets: SecretNames = Field(default=[], description="Secrets to set as variables, for this command alone")
    user: User | None = None
    timeout: Duration | None = Field(default=None, description="How long it may run before it is killed")
    max_output: Size = Field(
        default=DEFAULT_MAX_OUTPUT,
        description="How much output is kept. If this is stated, dropping the rest is no error",
    )
    stdin_base64: str = Field(default="", description="The first bytes of stdin, at most 256 KiB")
    keep_stdin_open: bool = Field(default=False, description="Whether more will be written to stdin later")
    terminal: TerminalSize | None = Field(default=None, description="Runs it on a terminal, with all output on stdout")
    stdin_sha256: str | None = Field(
        default=None, max_length=64, description="The hash of the stdin to come; a repeat with another is a conflict"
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
        except ValueError:
            raise ValueError("it is not base64") from None
        if size > MAX_INLINE_STDIN:
            raise ValueError(f"the limit is {format_size(MAX_INLINE_STDIN)}; keep stdin open and write the rest")
        return text


class Kill(Input):
    """A request to send a signal, by name or Linux number, to a process. The default is KILL."""

    signal: Signal = SIGKILL


class ProcessStatus(StrEnum):
    """The state of a process: running, or how it ended. `lost` means that its result cannot be found out."""

    RUNNING = "running"
    EXITED = "exited"
    SIGNALLED = "signalled"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    OUT_OF_DISK = "out_of_disk"
    CANCELLED = "cancelled"
    LOST = "lost"


class ProcessInfo(Model):
    """A command that was started in a sandbox, and its result so far."""

    process_id: str
    sandbox_id: str
    request_id: str
    pid: int | None = Field(default=None, description="The PID inside the sandbox, if its backend reports it")
    command: str | list[str] = Field(description="The command, cut off after 4,096 characters")
    user: str
    terminal: bool = Field(description="Whether it runs on a terminal")
    main: bool = Field(default=False, description="Whether it is the main process of one of the sandbox's boots")
    status: ProcessStatus
    exit_code: int | None
    signal: int | None = Field(description="The Linux number of the signal that ended it")
    message: str | None = Field(description="Why it ended, unless it simply exited")
    start_confirmed: bool = Field(description="Whether the sandbox confirmed that it started")
    result_known: bool = Field(description="Whether it has ended with a known result")
    truncated: bool = Field(description="Whether part of its output was dropped")
    output_open: bool = Field(default=False, description="Whether it has ended, but a child can still write output")
    max_output: int = Field(description="How many bytes of output are kept")
    max_output_stated: bool = Field(default=False, description="If false, any missing output is a failure")
    stdout_size: int | None = Field(description="The bytes written to stdout, kept or not; null until the end")
    stderr_size: int | None = Field(description="The bytes written to stderr, kept or not; null until the end")
    denials: list[Denial] = Field(default=[], description="The sandbox's connections that were blocked while it ran")
    hint: str | None = Field(default=None, description="How the sandbox may explain its failure, and what to do")
    memory_kills: int = Field(
        default=0, description="How many of the sandbox's processes were killed for memory since a command last ended"
    )
    started_at: datetime
    ended_at: datetime | None
    replayed: Replayed = False

    @property
    def id(self) -> str:
        return self.process_id

    @property
    def command_line(self) -> str:
        return self.command if isinstance(self.command, str) else shlex.join(self.command)

    @property
    def ending(self) -> str:
        """Describe the status, with the exit code or the signal."""
        if self.exit_code is not None:
            return f"{self.status} {self.exit_code}"
        return f"{self.status} (signal {self.signal})" if self.signal else f"{self.status}"

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def output_size(self) -> int:
        """Return the size of stdout and stderr together, or 0 until the process has ended."""
        return (self.stdout_size or 0) + (self.stderr_size or 0)

    def is_loss(self, missing: int, total: int) -> bool:
        """Return whether more of `total` bytes is missing than the caller accepted by stating a `max_output`."""
        return missing > (max(total - self.max_output, 0) if self.max_output_stated else 0)

    def output_lost_error(self, missing: int, total: int) -> SandyardError:
        if total > self.max_output and not self.max_output_stated:
            why = (
                f"it is longer than the {format_size(self.max_output)} that are kept by default; "
                "stream it from its start, write it to a file, or state a max_output"
            )
        else:
            why = "it is no longer kept, as after a stop or a delete, or on a full disk"
        ending = f"the command {self.ending}" if self.ended_at else "the command is still running"
        message = f"{ending}, but {missing:,} bytes of its output are missing: {why}"
        return self._error("output_lost", message, missing=missing, exit_code=self.exit_code)

    def _error(self, subtype: Subtype, message: str, **details: JsonValue) -> SandyardError:
        error = CommandError(ErrorCode.PARTIAL_FAILURE, subtype, message, effect="applied", details=details)
        return error.about(request_id=self.request_id, sandbox_id=self.sandbox_id, process_id=self.process_id)


class StdinInfo(Model):
    """A summary of what a process's stdin has received, which a repeated request can compare with its own."""

    size: int
    sha256: str | None = Field(description="The hash of those bytes; null if not known, as on a terminal")
    closed: bool


class ProcessResult(ProcessInfo):
    """A process with its output. If it is `truncated`, bytes are missing from the middle."""

    stdout_kept: bytes = Field(repr=False, description="The bytes of stdout that were kept")
    stderr_kept: bytes = Field(repr=False, description="The bytes of stderr that were kept")
    gap_at: dict[Stream, int] = Field(default={}, description="The offset in each stream at which bytes are missing")
    output_lost: bool = Field(default=False, description="Whether more is missing than a stated `max_output` explains")

    @property
    def ok(self) -> bool:
        """Return whether the command exited 0 and no output is lost."""
        return self.exit_code == 0 and not self.output_lost

    def loss(self) -> SandyardError:
        """Return the error for a result whose output is lost."""
        missing = self.output_size - len(self.stdout_kept) - len(self.stderr_kept)
        error = self.output_lost_error(max(missing, 1), self.output_size)
        error.result = self
        return error

    def _whole(self, stream: Stream, data: bytes) -> bytes:
        if self.output_lost and stream in self.gap_at:
            raise self.loss()
        return data

    @property
    def stdout_bytes(self) -> bytes:
        """Return stdout as bytes. Raise `CommandError` if some of them are lost."""
        return self._whole("stdout", self.stdout_kept)

    @property
    def stderr_bytes(self) -> bytes:
        return self._whole("stderr", self.stderr_kept)

    def _text(self, stream: Stream, data: bytes, size: int | None) -> str:
        if (at := self.gap_at.get(stream)) is None:
            return data.decode(errors="replace")
        count = "some" if size is None else f"{size - len(data):,}"
        head, tail = data[:at].decode(errors="replace"), data[at:].decode(errors="replace")
        return f"{head}\n[sandyard: {count} bytes left out]\n{tail}"

    @property
    def stdout(self) -> str:
        """Return stdout decoded as UTF-8, with invalid bytes replaced and any gap marked."""
        return self._text("stdout", self.stdout_kept, self.stdout_size)

    @property
    def stderr(self) -> str:
        return self._text("stderr", self.stderr_kept, self.stderr_size)

    def check(self) -> "ProcessResult":
        """Raise `CommandError` unless the command exited 0 and no output is lost."""
        if self.ok:
            return self
        if self.exit_code == 0:
            raise self.loss()
        last_words = self.stderr.strip()[-1000:]
        why = self.message or f"the command exited with code {self.exit_code}"
        why += f" ({self.hint})" if self.hint else ""
        error = self._error("command_failed", f"{why}: {last_words}" if last_words else why)
        error.result = self
        raise error


@dataclass(frozen=True)
class Chunk:
    """A piece of output. Pass `cursor` to `stream` to go on after it."""

    stream: Stream
    data: bytes
    cursor: int
    skipped: int = 0  # bytes just before this piece that the log no longer holds
