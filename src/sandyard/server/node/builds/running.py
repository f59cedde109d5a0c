"""Runs a build's steps in sandboxes, which are admitted as its caller's."""

import codecs
import hashlib
import posixpath
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from sandyard.concurrency import Tasks
from sandyard.model.capabilities import Capabilities
from sandyard.model.catalog import BuildRequest, Limited
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.image import Image
from sandyard.model.mounts import VolumeMount, is_within
from sandyard.model.network import Denial
from sandyard.model.plane import Context, PlaneLostError
from sandyard.model.process import Chunk, Command, ProcessInfo
from sandyard.model.request import SandboxRequest
from sandyard.model.tree import Entry, TreeEncoder
from sandyard.model.validation import parse, raw, unraw
from sandyard.server.control.catalog.resolving import Resolver
from sandyard.server.control.catalog.storage_quota import StorageQuota
from sandyard.server.node.builds.job import Job
from sandyard.server.node.builds.mounts import Mount
from sandyard.server.node.builds.steps import Run, proxy_variables
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.helpers import Helpers
from sandyard.server.node.processes import Processes
from sandyard.server.node.snapshots import Snapshots
from sandyard.server.store.database import Database
from sandyard.server.store.records import ResolvedSources, SandboxRecord

STEP_PROCESSES = 4096  # a compiler or a test suite starts more than a sandbox's usual 1,024

_QUOTED = 2000
_ROOT = Context("0", "/")


def step_request(wanted: BuildRequest, capabilities: Capabilities) -> SandboxRequest:
    """Return the request for a step's sandbox. With no `step_timeout`, the scheduler gives it its ttl."""
    settings = wanted.model_dump(include={*Limited.model_fields, "backend"}, exclude_none=True)
    if not wanted.max_processes:
        usual = max(STEP_PROCESSES, capabilities.default_limits.max_processes or 0)
        if maximum := capabilities.max_limits.max_processes:
            settings["max_processes"] = min(usual, maximum)
        elif not (wanted.cpus or wanted.memory or wanted.disk):  # so no limit that was asked for becomes optional
            settings |= {"max_processes": usual, "limits": "best_effort"}
    settings |= {"ttl": wanted.step_timeout, "renew_ttl": False, "unstated_limits": "host"}
    return SandboxRequest.model_validate(settings)


def advice_for(denial: Denial) -> str:
    return f"{denial.without_advice}, so build with {denial.flag}" if denial.flag else denial.message


def _failed(info: ProcessInfo, tail: str, *, has_network: bool) -> SandyardError:
    why = [info.message or f"it exited with code {info.exit_code}"]
    if info.hint:
        why.append(info.hint)
    for denial in info.denials[-1:]:
        why.append(advice_for(denial) if has_network else f"{denial.host} was denied, since it has --network=none")
    hint = Hint(action="inspect", command=f"sandyard process logs {info.sandbox_id} {info.id}")
    details: dict[str, JsonValue] = {"exit_code": info.exit_code, "output": tail}
    return SandyardError(
        ErrorCode.PARTIAL_FAILURE, "step_failed", "; ".join(why), effect="applied", hint=hint, details=details
    )


async def _put(
    connection: SandboxConnection, user: str, path: str, entries: Sequence[Entry], data: bytes = b""
) -> None:
    async def tree() -> AsyncIterator[bytes]:
        encoder = TreeEncoder()
        for each in entries:
            yield encoder.entry(each)
            if each.kind == "file":
                yield encoder.contents(data) + encoder.end_file()[0]
        yield encoder.end()

    try:
        await connection.plane.put(Context(user, "/"), path, tree())
    except SandyardError as error:
        if error.subtype != "user_unavailable":
            raise
        await connection.plane.put(Context(connection.instance.user, "/"), path, tree())  # it has only that user


async def _put_secret(connection: SandboxConnection, mount: Mount, value: bytes) -> None:
    """Put a secret into the sandbox's memory, with a link to it at its target. So no disk and no layer gets it."""
    path = "/dev/shm/.secret-" + hashlib.sha256(raw(mount.target)).hexdigest()[:16]
    await _put(connection, f"{mount.uid}:{mount.gid}", path, [Entry("file", mode=mount.mode)], value)
    folder, name = posixpath.split(mount.target)
    await _put(connection, "0", folder, [Entry("directory"), Entry("symlink", 1, raw(name), target=raw(path))])


async def _remove(connection: SandboxConnection, path: str) -> None:
    with suppress(SandyardError, PlaneLostError):
        await connection.plane.remove(_ROOT, path, recursive=False)


@dataclass
class StepSandboxes:
    _database: Database
    _quota: StorageQuota
    _resolver: Resolver
    _helpers: Helpers
    _snapshots: Snapshots
    _processes: Processes
    _tasks: Tasks

    @asynccontextmanager
    async def started(
        self, job: Job, request: SandboxRequest, image: Image, resolved: ResolvedSources | None = None
    ) -> AsyncIterator[SandboxConnection]:
        """Yield a sandbox. It is deleted while the build goes on, but before its next, so it needs quota for one."""
        pinned = {"image_digest": image.digest, "arch": image.arch, "serves": "build"}
        resolved = (resolved or ResolvedSources()).model_copy(update=pinned)
        await job.sandbox_ended()
        async with AsyncExitStack() as stack:
            running = self._helpers.running(job.context, request, resolved, job.fleet, confirm=job.confirm)
            yield await stack.enter_async_context(running)
            job.ending = self._tasks.spawn(stack.pop_all().aclose())

    async def _follow(self, job: Job, sandbox: SandboxRecord, command: Command, *, has_network: bool) -> None:
        process = await self._processes.start(job.context.step("exec"), sandbox.id, command)
        decoder, tail = codecs.getincrementaldecoder("utf-8")("replace"), ""
        async with aclosing(self._processes.read(job.context.caller, process, 0, follow=True)) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    text = ("\n[some output is left out]\n" if item.skipped else "") + decoder.decode(item.data)
                    tail = (tail + text)[-_QUOTED:]
                    await job.pass_on(text)
                elif not item.ok:
                    quoted = "" if sandbox.grant.supplies.has_unstored_secrets else tail  # the error is stored
                    raise _failed(item, quoted, has_network=has_network)
        await job.pass_on("\n" if tail and not tail.endswith("\n") else "")

    @asynccontextmanager
    async def run(
        self, job: Job, request: SandboxRequest, image: Image, step: Run, volumes: Sequence[VolumeMount]
    ) -> AsyncIterator[Path]:
        """Run a command on an image, and yield the layer that it leaves."""
        given = job.request.secret_values()
        secrets = [(mount, given[mount.id]) for mount in step.mounts if mount.kind == "secret" and mount.id in given]
        variables = step.command.env | proxy_variables(job.request.build_args)
        variables |= {mount.variable: unraw(value) for mount, value in secrets if mount.variable}
        command = parse(Command, {"command": step.command.command, "cwd": step.command.cwd, "env": variables})
        stated = request.model_dump(exclude_unset=True, exclude=set() if step.has_network else {"network", "allow"})
        request, resolved = parse(SandboxRequest, stated | {"volumes": volumes or None}), ResolvedSources()
        if volumes:
            _, resolved = await self._resolver.resolve(job.context.caller, request, job.fleet)
        resolved = resolved.model_copy(update={"has_unstored_secrets": bool(secrets)})
        async with self.started(job, request, image, resolved) as connection:
            await job.note_run(self._database)
            connection.hidden = lambda _: [value for _, value in secrets]
            with suppress(SandyardError, PlaneLostError):  # an earlier step may have removed it
                await connection.plane.mkdir(_ROOT, command.cwd or "/", 0o755)
            async with AsyncExitStack() as links:
                for mount, value in (each for each in secrets if each[0].target):
                    await _put_secret(connection, mount, value)
                    if any(is_within(mount.target, volume.path) for volume in volumes):
                        links.push_async_callback(_remove, connection, mount.target)
                await self._follow(job, connection.record, command, has_network=step.has_network)
            async with (
                self._quota.reserve(job.context.tenant) as reservation,
                self._snapshots.layer(connection.record.id, job.fleet, reservation) as layer,
            ):
                yield layer
