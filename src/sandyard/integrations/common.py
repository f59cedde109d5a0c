"""Helpers that the framework plug-ins share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sandyard.model.errors import SandyardError, outcome_unknown
from sandyard.model.process import SIGKILL, Command, ProcessInfo, ProcessResult, ProcessStatus
from sandyard.model.validation import parse

TIMED_OUT = 124  # as timeout(1) has it
CANNOT_RUN = 126  # as a shell has it
_OUTPUT_LOST = 125  # as on the command line


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap a framework's imports, so that an import error names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this plug-in needs {error.name}; install it with: pip install 'sandyard[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
    except ImportError as error:
        message = f"this plug-in needs a newer {error.name}; install it with: pip install 'sandyard[{extra}]'"
        raise ImportError(message, name=error.name) from error


def why_unrunnable(command: str | Sequence[str]) -> str | None:
    """Return why Linux could not run a command, such as a NUL. The model can fix that, so it must end no run."""
    try:
        parse(Command, {"command": command})
    except SandyardError as error:
        return f"sandyard: {error.message}\n"
    return None


def exit_status(ended: ProcessInfo) -> int:
    """Return the exit status that a shell would give. Frameworks have none for an unknown result, so raise then."""
    if ended.exit_code is not None:
        return ended.exit_code or (_OUTPUT_LOST if isinstance(ended, ProcessResult) and ended.output_lost else 0)
    if ended.status in (ProcessStatus.LOST, ProcessStatus.RUNNING):
        message = f"how {ended.id} ended is not known: {ended.message or ended.status}"
        raise outcome_unknown("process_lost", message, ended.request_id).about(
            sandbox_id=ended.sandbox_id, process_id=ended.id
        )
    return TIMED_OUT if ended.status == ProcessStatus.TIMED_OUT else 128 + (ended.signal or SIGKILL)


def why_ended(ended: ProcessInfo) -> str:
    """Return a line to append to the output that says why the process ended, unless it simply exited."""
    if isinstance(ended, ProcessResult) and ended.output_lost and ended.exit_code is not None:
        return f"\n[sandyard: {ended.loss().message}]\n"
    return f"\n[sandyard: {ended.message or ended.ending}]\n" if ended.exit_code is None else ""
