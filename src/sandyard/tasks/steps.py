"""The steps of a run, none of them taken yet."""

import shlex

from sandyard.tasks.records import Step
from sandyard.tasks.redaction import Redactor
from sandyard.tasks.spec import Task

_BEFORE = {
    "start": "no sandbox is ready in time",
    "inspect": "the file canary or the command canary fails",
    "upload": "an input has another hash in the sandbox than here",
}
_AFTER = {
    "validate": "a required artifact is missing, or fails its format, its schema or its check",
    "export": "a file cannot be saved, or has another hash here than in the sandbox",
    "cleanup": "the sandbox's end is not confirmed",
}


def _line(command: str | list[str], redact: Redactor) -> str:
    return redact.brief(command if isinstance(command, str) else shlex.join(map(redact, command)), 4000)


def fresh_steps(task: Task, redact: Redactor) -> list[Step]:
    stages = [
        Step(
            name=stage.name,
            kind="stage",
            fails_if="it does not exit 0 in its time",
            optional=stage.optional,
            command=_line(stage.run, redact),
            definition=stage.definition,
        )
        for stage in task.stages
    ]
    before, after = ([Step(name=name, kind="runner", fails_if=own[name]) for name in own] for own in (_BEFORE, _AFTER))
    return [*before, *stages, *after]


def fresh_checks(task: Task, redact: Redactor) -> list[Step]:
    return [
        Step(
            name=artifact.path,
            kind="check",
            fails_if="it does not exit 0 in its time",
            optional=artifact.optional,
            command=_line(artifact.check, redact),
        )
        for artifact in task.artifacts
        if artifact.check
    ]
