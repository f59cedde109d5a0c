"""What one side did with one task. Each result is a file beside its logs, so a run can stop at any time."""

from itertools import count
from pathlib import Path

from pydantic import BaseModel, ValidationError

from .catalog import Task

NO_BUILD = "no build"


class BaseStore(BaseModel):
    """A store that holds nothing but these stand-ins."""

    images: tuple[str, ...]
    size: int


class Result(BaseModel):
    """Times are in seconds. One is None if its step failed, was not reached or was not timed."""

    task_digest: str
    version: str
    base: BaseStore
    built: bool = False
    timed: bool = False
    reward: float | None = None
    error: str = ""
    cold_build: float | None = None
    cached_build: float | None = None
    trial: float | None = None
    overhead: float | None = None
    overhead_of_end: float | None = None  # the part of `overhead` that comes after the verifier
    store_growth: int | None = None

    @property
    def outcome(self) -> str:
        if self.reward is not None:
            return f"{self.reward:g}"
        return "error" if self.built else NO_BUILD


class Results:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def logs(self, task: Task, side: str = "") -> Path:
        return self._folder / task.name / side

    def get(self, task: Task, side: str) -> Result | None:
        """A result counts only while the task and the stand-ins are what they were."""
        try:
            result = Result.model_validate_json((self.logs(task, side) / "result.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return result if result.task_digest == task.digest else None

    def save(self, task: Task, side: str, result: Result) -> None:
        partial = self.logs(task, side) / "result.partial"
        partial.write_text(result.model_dump_json(indent=2))
        partial.rename(partial.with_suffix(".json"))

    def earlier_outcomes(self, task: Task, side: str) -> list[str]:
        """Return the outcomes that `forget` has set aside."""
        files = sorted(self.logs(task).glob(f"{side}.*/result.json"))
        return [Result.model_validate_json(file.read_bytes()).outcome for file in files]

    def forget(self, task: Task, side: str) -> None:
        """Its logs are set aside, so that a difference that does not come back can still be traced."""
        logs = self.logs(task, side)
        if logs.exists():
            logs.rename(next(path for number in count(1) if not (path := logs.with_suffix(f".{number}")).exists()))
