"""The folder of a run. Each file in it is replaced atomically, and is on disk before the next step."""

import itertools
import json
import os
import shlex
import threading
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import filelock

from sandyard.client.sending import local_errors
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.tasks.records import VERSION, RunManifest

MANIFEST, VERIFIED, UNVERIFIED, LOGS = "manifest.json", "artifacts", "unverified", "logs"
SAVED_TASK = ".sandyard-task.json"  # a task that was given as a mapping
_OURS = VERIFIED, UNVERIFIED, LOGS, "report.md", "report.json"


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        if self.path.name == MANIFEST and self.path.is_file():
            self.path = self.path.parent
        self.staging = self.path / ".sandyard-staging"
        self._writing = threading.Lock()

    @property
    def resume_hint(self) -> Hint:
        return Hint(action="resume", command=f"sandyard task resume {shlex.quote(str(self.path))}")

    @property
    def has_run(self) -> bool:
        return os.path.lexists(self.path / MANIFEST)

    def check_free(self) -> None:
        if self.has_run:
            message = f"{self.path} holds a run already; go on with that one, or choose another folder"
            raise SandyardError(ErrorCode.CONFLICT, "run_exists", message, hint=self.resume_hint)
        if taken := [name for name in _OURS if os.path.lexists(self.path / name)]:
            raise invalid(f"a run would replace {self.path / taken[0]}; choose another folder", "run_folder")

    def locked(self) -> AbstractContextManager[object]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return filelock.FileLock(self.path / ".sandyard-lock").acquire(timeout=0)
        except filelock.Timeout:
            message = f"another runner is at work in {self.path}; wait for it, or end it"
            raise SandyardError(ErrorCode.CONFLICT, "run_in_progress", message, retryable=True) from None
        except OSError as error:
            raise invalid(f"cannot write a run to {self.path} ({error.strerror}); choose another folder") from None

    def write(self, name: str, text: str, mode: int = 0o666) -> None:
        new = self.path / f".{name}.new"
        with self._writing, local_errors(self.path / name):
            with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(text.encode(errors="backslashreplace"))
                file.flush()
                os.fsync(file.fileno())
            new.replace(self.path / name)
            folder = os.open(self.path, os.O_RDONLY)
            with suppress(OSError):  # not every file system can
                os.fsync(folder)
            os.close(folder)

    def set_aside(self) -> str | None:
        """Move an earlier export out of the way of the next, and return where it went."""
        with local_errors(self.path):
            names = [name for name in (VERIFIED, UNVERIFIED) if any((self.path / name).glob("*"))]
            if not names:
                return None
            place = next(f"earlier/{n}" for n in itertools.count(1) if not os.path.lexists(self.path / f"earlier/{n}"))
            (self.path / place).mkdir(parents=True)
            for name in (*names, "report.md", "report.json"):
                with suppress(FileNotFoundError):
                    (self.path / name).rename(self.path / place / name)
            return place

    def save(self, manifest: RunManifest) -> None:
        self.write(MANIFEST, to_json(manifest, indent=2) + "\n")

    def load(self) -> RunManifest:
        path = self.path / MANIFEST
        try:
            data = json.loads(path.read_bytes())
            if data["version"] > VERSION:
                raise invalid(f"{path} was written by a newer Sandyard; upgrade this one", "run_folder")
            return RunManifest.model_validate(data | {"out": str(self.path)})
        except OSError as error:
            message = f"cannot read {path} ({error.strerror}); give the folder that `task run` wrote to"
            raise invalid(message, "run_folder") from None
        except (ValueError, LookupError, TypeError, RecursionError):
            raise invalid(f"{path} is not a run's manifest, or was edited; start a new run", "run_folder") from None
