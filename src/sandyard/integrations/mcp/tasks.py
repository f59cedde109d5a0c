"""The tool that runs a task, within the same grants as the others."""

import asyncio
import secrets
import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import anyio
from mcp.types import CallToolResult
from pydantic import Field

from sandyard.client.sending import local_errors
from sandyard.compose.project import Project
from sandyard.integrations.mcp import replies
from sandyard.integrations.mcp.compose import read_granted
from sandyard.integrations.mcp.grants import Grants, not_granted
from sandyard.integrations.mcp.replies import MOST_TEXT, Delivered, TaskResult, clipped, reply
from sandyard.integrations.mcp.sandboxes import TASK_LABEL, Sandboxes
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.network import Network
from sandyard.model.request import Isolation
from sandyard.model.units import format_duration
from sandyard.tasks import run_task
from sandyard.tasks.inputs import RUNS_FOLDER
from sandyard.tasks.records import TaskReport
from sandyard.tasks.spec import Task

_MAY_STATE = {"template", "image", "isolation", "cpus", "memory", "disk", "max_processes", "env", "network", "allow"}
_MOST_ARTIFACTS = 50

_TASK = """The task. Example: {"name": "sum", "deliverable": "The total, as JSON", "budget": "2m", "inputs": ["sum.py"],
"stages": [{"name": "add", "run": "python3 sum.py > total.json"}],
"artifacts": [{"path": "total.json", "format": "json", "check": "grep -q total total.json"}]}"""
_FILES = "Texts by name, for the task's `inputs`. Beside these, an input from the host needs its whole path"


@dataclass(frozen=True)
class _Guard:
    grants: Grants
    labels: dict[str, str]

    def check_path(self, path: Path) -> None:
        self.grants.path(path.absolute())

    def read_compose(self, file: Path) -> Project:
        project = read_granted(file, self.grants)
        if len(project.config["services"]) > (most := self.grants.most_sandboxes):
            raise not_granted(f"a stack of more than {most} services", "--max-sandboxes N")
        return project

    def vet(self, task: Task) -> Task:
        asked, grants = task.sandbox, self.grants
        if beyond := asked.model_fields_set - _MAY_STATE:
            raise not_granted(f"a task's sandbox with {min(beyond)}")
        if asked.isolation and not asked.isolation.satisfies(Isolation.CONTAINER):
            raise not_granted(f"the isolation {asked.isolation}")
        if task.cleanup != "delete" or any(stage.secrets for stage in task.stages):
            raise not_granted("a task with secrets, or one that keeps its sandbox,")
        if "budget" in task.model_fields_set and task.budget > grants.ttl:
            raise not_granted(f"a budget above {format_duration(grants.ttl)}", "--ttl")
        grants.check_image(asked.image)
        grants.check_network(asked.network, asked.allow or [])
        for stage in task.stages:
            grants.check_network(stage.network, stage.allow)
        # All of it is stated, or a template's own network would hold.
        stated = {"network": asked.network or Network.NONE, "labels": self.labels}
        if asked.network == Network.RESTRICTED and not asked.allow:
            stated["network"] = Network.NONE
        return task.model_copy(
            update={"sandbox": asked.model_copy(update=stated), "budget": min(task.budget, grants.ttl)}
        )


def _start_of(path: Path, most: int) -> bytes:
    if path.is_symlink() or not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(most)


def _result(report: TaskReport, out: Path, *, is_kept: bool) -> CallToolResult:
    artifacts, pictures, room = [], list[bytes](), MOST_TEXT
    for artifact in report.artifacts[:_MOST_ARTIFACTS]:
        data, text = _start_of(out / (artifact.saved_as or ""), replies.LARGEST_PICTURE), None
        if len(data) == artifact.size and replies.picture_type(data) and replies.has_room_for(data, pictures):
            pictures.append(data)
        elif len(data) == artifact.size and len(data) <= room and b"\0" not in data:
            text, room = data.decode(errors="replace"), room - len(data)
        problems = [clipped(problem, 300) for problem in artifact.problems[:3]]
        facts = {"path": clipped(artifact.path, 300), "sha256": artifact.sha256, "problems": problems, "text": text}
        artifacts.append(Delivered.model_validate(facts | {"verified": artifact.verified}))
    logs = [] if report.outcome == "succeeded" else sorted((out / "logs").rglob("*"))
    tails = (f"== {path.name}\n{clipped(path.read_text(errors='replace'), 2000)}" for path in logs if path.is_file())
    is_whole = len(report.artifacts) == len(pictures) + sum(
        each.text is not None or not each.sha256 for each in artifacts
    )
    rest = "are in `folder`" if is_kept else "are not kept, since the user allowed no folder with --write"
    result = TaskResult(
        outcome=report.outcome,
        summary=clipped(report.summary, 2000),
        cleanup=report.cleanup,
        stages={step.name: step.status for step in report.stages if step.kind == "stage"},
        artifacts=artifacts,
        log=clipped("\n".join(tails), MOST_TEXT // 2),
        folder=str(out) if is_kept else None,
        more=None if is_whole else f"The files that are not shown {rest}.",
    )
    return reply(result, *pictures)


class TaskTools:
    def __init__(self, sandboxes: Sandboxes, host: anyio.Lock) -> None:
        self._sandboxes, self._host = sandboxes, host
        self._labels = sandboxes.labels | {TASK_LABEL: "run_task"}

    def _run(self, task: dict[str, Any] | None, file: str | None, files: dict[str, str]) -> CallToolResult:
        grants = self._sandboxes.grants
        with tempfile.TemporaryDirectory(prefix="sandyard-mcp-") as scratch:
            given = Path(scratch, "given").resolve()
            given.mkdir()
            for name, text in files.items():
                path = replace(grants, writable=[given]).path(name, write=True)
                with local_errors(name):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(text, "utf-8", "replace")
            run = f"{RUNS_FOLDER}/mcp-{secrets.token_hex(4)}"
            out = grants.path(run, write=True) if grants.writable else Path(scratch, "out")
            guard = _Guard(replace(grants, readable=[*grants.readable, given]), self._labels)
            base = None if file else given if files else next(iter([*grants.readable, *grants.writable]), given)
            self._sandboxes.has_made_any = True
            source = grants.path(file) if file else task or {}
            report = run_task(source, out, confirm=grants.confirm, base=base, guard=guard)
            return _result(report, out, is_kept=bool(grants.writable))

    async def _end(self, run: asyncio.Task[CallToolResult]) -> None:
        """Stop a run by deleting its sandbox, repeatedly, since the runner may not have created it yet."""
        with anyio.CancelScope(shield=True):
            while not run.done():
                with suppress(SandyardError):
                    await self._sandboxes.client.delete_all(labels=self._labels)
                await asyncio.wait([run], timeout=0.5)
        run.exception()  # so that asyncio does not log it

    async def run_task(
        self,
        task: Annotated[dict[str, Any] | None, Field(description=_TASK)] = None,
        files: Annotated[dict[str, str] | None, Field(description=_FILES)] = None,
        file: Annotated[str | None, Field(description="In place of both, a task file in an allowed folder")] = None,
    ) -> CallToolResult:
        """Produce files that pass a check, in one call: make a sandbox, upload the inputs, run the stages within a
        time budget, verify the artifacts, bring them back and delete the sandbox."""
        if (task is None) == (file is None) or (file and files):
            raise invalid("give either `task`, perhaps with `files`, or `file`")
        async with self._host:
            run = asyncio.create_task(asyncio.to_thread(self._run, task, file, files or {}))
            try:
                return await asyncio.shield(run)
            except asyncio.CancelledError:
                await self._end(run)
                raise
