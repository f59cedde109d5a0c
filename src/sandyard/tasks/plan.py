"""Reads a task, and checks all that needs no server."""

import glob
import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from sandyard.compose.project import Project
from sandyard.compose.reading import read_project
from sandyard.documents.document import Document
from sandyard.documents.values import Location, typed
from sandyard.model.base import to_json
from sandyard.model.errors import SandyardError, Subtype, invalid
from sandyard.model.request import Isolation, Network
from sandyard.model.units import format_duration
from sandyard.tasks import inputs, schemas, stacks
from sandyard.tasks.inputs import Upload
from sandyard.tasks.spec import ArtifactSpec, Task
from sandyard.tasks.stacks import TaskStack

TaskSource = str | os.PathLike[str] | Mapping[str, Any]

_SUBTYPE: Subtype = "task_file"


@dataclass(frozen=True)
class Plan:
    """A validated task, with its schemas loaded. `file` is None for a task that was given as a mapping."""

    task: Task
    document: Document
    file: Path | None
    base: Path
    uploads: list[Upload]
    input_size: int
    stack: TaskStack | None = None

    @property
    def digest(self) -> str:
        """Return a hash of the task that ignores comments and the order of keys."""
        text = to_json(self.task.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def compose_digest(self) -> str | None:
        return self.stack.digest if self.stack else None

    @property
    def _changes_network(self) -> bool:
        """Whether a stage surely has another network than the sandbox. A class's or a template's is not known here."""
        asked, stages = self.task.sandbox, self.task.stages
        own = asked.network
        if not (own or asked.environment_class or asked.template or asked.isolation == Isolation.NONE):
            own = Network.NONE
        return any(stage.allow or (own and stage.network not in (None, own)) for stage in stages)

    def request(self) -> dict[str, Any]:
        task, asked = self.task, self.task.sandbox
        time_limit = task.budget - task.reserved
        # A large image can take longer than the default startup_timeout, so then only the budget bounds the start.
        open_ended = (asked.image or task.compose) and "startup_timeout" not in asked.model_fields_set
        fitted: dict[str, object] = {
            "ttl": task.budget,
            "queue_timeout": min(asked.queue_timeout, time_limit),
            "startup_timeout": time_limit if open_ended else min(asked.startup_timeout, time_limit),
        }
        if self._changes_network:
            fitted["needs"] = [*asked.needs, "gateway"]
        return {"task_id": task.name, "on_expiry": task.cleanup} | asked.model_dump(exclude_unset=True) | fitted


class Guard(Protocol):
    """The restrictions on a task from someone who may do less than this process. Each method raises to refuse."""

    def vet(self, task: Task) -> Task: ...

    def check_path(self, path: Path) -> None:
        """Check a local file or folder that the task names, before it is read."""

    def read_compose(self, file: Path) -> Project:
        """Read the task's Compose file, and check all that it names and asks for."""


def _read(path: Path, what: str) -> Document:
    try:
        return Document.read(path, _SUBTYPE)
    except OSError as error:
        advice = "; name the file in it" if isinstance(error, IsADirectoryError) else ""
        raise invalid(f"cannot read {what} {path} ({error.strerror}){advice}", _SUBTYPE) from None


def _check_declarations(task: Task, document: Document) -> None:
    if not task.stages:
        raise document.error(("stages",), "stages: there is none; add one with a name and what to run")
    names = [stage.name for stage in task.stages]
    for index, name in enumerate(names):
        if name in names[:index]:
            raise document.error(("stages", index, "name"), f"two stages are named {name!r}; rename one")
    if not task.artifacts:
        raise document.error(("artifacts",), "artifacts: there is none; add the path of what must come out")
    if not any(artifact.check or artifact.json_schema is not None for artifact in task.artifacts):
        message = "no artifact has an acceptance check; give one a `check` (a command that exits 0 if it is right)"
        raise document.error(("artifacts", 0), f"{message} or a `schema`")


def _check_budget(task: Task, document: Document) -> None:
    budget, reserve = format_duration(task.budget), format_duration(task.reserved)
    if task.reserved >= task.budget:
        message = f"a reserve of {reserve} leaves nothing of a budget of {budget}; lower it, or raise the budget"
        raise document.error(("reserve",), message)
    needed = sum(stage.timeout or 0 for stage in task.stages if not stage.optional)
    if needed + task.reserved > task.budget + 1e-6:
        message = (
            f"the stages' timeouts ({format_duration(needed)}) and the reserve ({reserve}) exceed the budget of "
            f"{budget}; raise it to {format_duration(needed + task.reserved)}, shorten a stage or make one optional"
        )
        raise document.error(("budget",), message)


def _with_schema(artifact: ArtifactSpec, at: Location, document: Document, base: Path) -> ArtifactSpec:
    schema: object = artifact.json_schema
    if isinstance(schema, str):
        if not (path := inputs.locate(base, schema)):
            raise document.error(at, f"schema: {inputs.missing(base, schema)}")
        document, at = _read(path, "the schema"), ()
        schema = typed(document.value)
    elif schema is None:
        return artifact
    if flaw := schemas.flaw(schema):
        raise document.error((*at, *flaw[0]), f"schema: {flaw[1]}")
    return artifact.model_copy(update={"json_schema": schema})


def _find_inputs(task: Task, document: Document, base: Path, out: Path | None) -> tuple[list[Upload], int]:
    uploads: list[Upload] = []
    files: dict[str, Path] = {}
    size = 0
    for index, spec in enumerate(task.inputs):
        try:
            if not (found := inputs.uploads_of(spec, base, out)):
                raise invalid(inputs.missing(base, spec.source))
            for upload in found:
                if upload.source.is_file() and files.setdefault(upload.destination, upload.source) != upload.source:
                    raise invalid(f"two files would both become {upload.destination!r}; give one another `to`")
                if upload.source.resolve() == out:
                    raise invalid(f"{out} is also where the run would write; use another")
                size += upload.tree().measure()
        except SandyardError as error:
            raise document.error(("inputs", index), f"inputs: {error.message}") from None
        uploads += found
    return list(dict.fromkeys(uploads)), size


def _guard_glob(path: Path, parts: tuple[str, ...], guard: Guard, seen: set[tuple[str, int]]) -> None:
    """Check each folder before it is listed, since a later refusal would reveal what is in it."""
    while parts and not glob.has_magic(parts[0]):
        path, parts = path / parts[0], parts[1:]
    guard.check_path(path)
    if not parts or (place := (os.path.realpath(path), len(parts))) in seen:
        return
    seen.add(place)
    if is_deep := parts[0] == "**":
        _guard_glob(path, parts[1:], guard, seen)
    for name in glob.glob(parts[0] + ("/" if is_deep or len(parts) > 1 else ""), root_dir=path):
        _guard_glob(path / name, parts if is_deep else parts[1:], guard, seen)


def _guard_paths(task: Task, base: Path, out: Path | None, guard: Guard) -> None:
    schemas = [artifact.json_schema for artifact in task.artifacts if isinstance(artifact.json_schema, str)]
    for name in (*schemas, *(spec.source for spec in task.inputs)):
        for spelling in (name, name.replace("\\", "/")):  # whether it is there or not, since an error would say which
            guard.check_path(base / os.path.expanduser(spelling))
        if found := inputs.locate(base, name):
            guard.check_path(found)
        else:
            _guard_glob(base, Path(name).parts, guard, set())
    for upload in (upload for spec in task.inputs for upload in inputs.uploads_of(spec, base, out)):
        guard.check_path(upload.source)


def _read_stack(task: Task, document: Document, base: Path, guard: Guard | None) -> TaskStack | None:
    if not task.compose:
        return None
    stacks.check_keys(task, document)
    if guard:
        project = guard.read_compose(base / os.path.expanduser(task.compose.file))
    elif file := inputs.locate(base, task.compose.file):
        project = read_project([file])
    else:
        raise document.error(("compose", "file"), f"compose: {inputs.missing(base, task.compose.file)}")
    return TaskStack.of(project, task.compose.service, document)


def load(source: TaskSource, base: Path | None = None, out: Path | None = None, guard: Guard | None = None) -> Plan:
    file = None if isinstance(source, Mapping) else Path(os.path.expanduser(source))
    document = _read(file, "the task file") if file else Document.of("the task", _SUBTYPE, source)
    if not isinstance(document.value, dict):
        raise document.error((), "it holds no task; write the keys name, deliverable, stages and artifacts")
    base = Path(os.path.abspath(base or (file.parent if file else ".")))
    task = document.validate(Task, document.value)
    if guard:
        task = guard.vet(task)
        _guard_paths(task, base, out, guard)
    _check_declarations(task, document)
    _check_budget(task, document)
    artifacts = [
        _with_schema(artifact, ("artifacts", index, "schema"), document, base)
        for index, artifact in enumerate(task.artifacts)
    ]
    task = task.model_copy(update={"artifacts": artifacts})
    stack = _read_stack(task, document, base, guard)
    return Plan(task, document, file and file.absolute(), base, *_find_inputs(task, document, base, out), stack)
