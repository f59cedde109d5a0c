"""What the framework plug-ins share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from sandyard.model.errors import SandyardError, outcome_unknown
from sandyard.model.process import SIGKILL, Command, ProcessInfo, ProcessStatus
from sandyard.model.validation import parse

TIMED_OUT = 124  # as timeout(1) has it
CANNOT_RUN = 126  # as a shell has it


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around a framework's imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"this plug-in needs {error.name}; install it with: pip install 'sandyard[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
    except ImportError as error:
        message = f"this plug-in needs a newer {error.name}; install it with: pip install 'sandyard[{extra}]'"
        raise ImportError(message, name=error.name) from error


def why_unrunnable(command: str | Sequence[str]) -> str | None:
    """What no Linux could run, such as a NUL or too long an argument, is for the model to mend, and ends no run."""
    try:
        parse(Command, {"command": command})
    except SandyardError as error:
        return f"sandyard: {error.message}\n"
    return None


def exit_status(ended: ProcessInfo) -> int:
    """The number that a shell would give. Frameworks have none for "unknown", so that raises."""
    if ended.exit_code is not None:
        return ended.exit_code
    if ended.status in (ProcessStatus.LOST, ProcessStatus.RUNNING):
        message = f"how {ended.id} ended is not known: {ended.message or ended.status}"
        raise outcome_unknown("process_lost", message, ended.request_id).about(
            sandbox_id=ended.sandbox_id, process_id=ended.id
        )
    return TIMED_OUT if ended.status == ProcessStatus.TIMED_OUT else 128 + (ended.signal or SIGKILL)


def why_ended(ended: ProcessInfo) -> str:
    """A line to put after its output, unless it simply exited."""
    return f"\n[sandyard: {ended.message or ended.ending}]\n" if ended.exit_code is None else ""
