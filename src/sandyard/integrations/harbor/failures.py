"""Turns Sandyard's failures into errors that Harbor never scores."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from sandyard import SandyardError
from sandyard.integrations.containers import forbids_open_network

# What a wrong path leads to on Docker too.
_PATH_MISTAKES = frozenset(
    {
        "bad_path",
        "file_access",
        "file_busy",
        "file_exists",
        "file_not_found",
        "is_a_folder",
        "link_loop",
        "name_too_long",
        "not_a_folder",
        "not_empty",
        "read_only",
        "special_file",
    }
)


class RuntimeRequestError(Exception):
    """Sandyard failed, so the trial has no score and may be retried.

    Harbor chooses by an exception's name whether to go on and grade, and it does so after any name that it does not
    know. This is its name for a failed call to an environment.
    """


def is_path_mistake(error: SandyardError) -> bool:
    return error.subtype in _PATH_MISTAKES


def explained(error: SandyardError) -> str:
    """Return the error's message, with what a user of Harbor can do about it."""
    if forbids_open_network(error):
        return f"{error.message}; to run with less network than the task declares, pass `--ek allow=HOSTS`"
    if error.subtype == "billing_resource":
        return f"{error.message}; with Harbor, pass `--ek confirm=true`"
    return error.message


class TrialFailure:
    """Holds a trial's first failure, and raises it again at every later call.

    Harbor and its agents pass over many exceptions, such as that of an artifact's download, and would then grade
    work that is incomplete. A separate verifier's environment shares this object with the agent's for that reason.
    """

    _of_trials: WeakValueDictionary[tuple[Path, object], "TrialFailure"] = WeakValueDictionary()

    def __init__(self) -> None:
        self._first: SandyardError | None = None

    @classmethod
    def of(cls, trial_folder: Path, trial_id: object) -> "TrialFailure":
        """Return the object of one attempt. A retry has the same folder, and another ID."""
        return cls._of_trials.setdefault((trial_folder, trial_id), cls()) if trial_id else cls()

    def check(self) -> None:
        if self._first:
            raise RuntimeRequestError(f"Sandyard failed: {explained(self._first)}") from self._first

    @contextmanager
    def watch(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except SandyardError as error:
            if is_path_mistake(error):
                raise RuntimeError(error.message) from error  # as Harbor's Docker environment does
            self._first = self._first or error
            self.check()
