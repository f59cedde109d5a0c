"""The stack of a task that has `compose`: what may be asked of it, and how it is started and recorded."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sandyard.client._sync.client import Client
from sandyard.client._sync.sandbox import Sandbox
from sandyard.compose.plan import StackPlan
from sandyard.compose.project import Project
from sandyard.compose.translating import plan_stack
from sandyard.documents.document import Document
from sandyard.model.base import suggest, to_json
from sandyard.model.errors import SandyardError
from sandyard.model.sandbox import State
from sandyard.model.stack import Service, StackOptions
from sandyard.tasks.records import Attempt
from sandyard.tasks.spec import Task

# A task changes none of this machine's files, and two runs must not compete for its ports.
_APART_FROM_THE_HOST = {"binds": "copy", "ports": "none"}


@dataclass(frozen=True)
class TaskStack:
    """A task's Compose project, and the service in which the task works."""

    project: Project
    plan: StackPlan
    service: str

    @classmethod
    def of(cls, project: Project, service: str, document: Document) -> "TaskStack":
        if service not in (plan := plan_stack(project, "copy")).services:
            message = f"compose: the project starts no service {service!r}; {suggest(service, plan.services)}"
            raise document.error(("compose", "service"), message)
        return cls(project, plan, service)

    @property
    def digest(self) -> str:
        """Return a hash of the project as it is read, with its variables filled in."""
        return hashlib.sha256(to_json(self.project.config, sort_keys=True).encode()).hexdigest()

    @property
    def environments(self) -> list[dict[str, str]]:
        return [service.fields.get("env", {}) for service in self.plan.services.values()]


def check_keys(task: Task, document: Document) -> None:
    """Refuse what only a task with one sandbox can state."""
    for key in sorted(task.sandbox.model_fields_set - StackOptions.__annotations__.keys()):
        is_a_services = key in {*Service.model_fields, "template", "snapshot", "start", "ready_when"} - {"disk"}
        advice = "describe each service in the Compose file" if is_a_services else "a stack has no such setting"
        raise document.error(("sandbox", key), f"sandbox.{key} cannot go with compose; {advice}")
    for index, stage in enumerate(task.stages):
        if stage.network:
            message = f"stage {stage.name!r} cannot have a network of its own with compose; state it under `sandbox`"
            raise document.error(("stages", index, "allow" if stage.allow else "network"), message)


def options_of(request: dict[str, Any]) -> dict[str, Any]:
    """Return the options of `up` for a task's request."""
    return {key: value for key, value in request.items() if key in StackOptions.__annotations__} | _APART_FROM_THE_HOST


def start(
    client: Client,
    stack: TaskStack,
    attempt: Attempt,
    request: dict[str, Any],
    *,
    confirm: bool,
    warn: Callable[[str], None],
) -> Sandbox:
    """Bring the stack up, or wait for the one that an earlier runner asked for. Return the task's service."""
    try:
        if attempt.stack_id:  # the request is not repeated, since a build or a copy could come out differently
            found = client.stacks.connect(attempt.stack_id)
            for box in found.values():
                box.wait_ready()
            if found.info().state != State.READY:
                raise found.latest.unusable()
        else:
            options = options_of(request)
            found = client.stacks.up(
                stack.project, confirm=confirm, request_id=attempt.request_id, on_warning=warn, **options
            )
    except SandyardError as error:
        if stack_id := attempt.stack_id or error.details.get("stack_id"):
            attempt.note_stack(client.stacks.connect(str(stack_id)).latest)
        raise
    attempt.note_stack(found.latest)
    # A stage can reach the outside through another service, even if its own has no way out.
    widest = max(found.latest.services.values(), key=lambda each: each.has_way_out).sandbox
    attempt.network, attempt.allow = widest.network, widest.allow
    return found[stack.service]
