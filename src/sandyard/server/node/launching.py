"""Turns a command into what its sandbox is sent, and into the record of its process."""

import base64
import posixpath
import time

from sandyard.model.plane import Context, Launch
from sandyard.model.process import Command
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.store.processes import ProcessRecord

_KEPT_CHARACTERS = 4096


def _shortened(command: str | list[str]) -> str | list[str]:
    if isinstance(command, str):
        return command if len(command) <= _KEPT_CHARACTERS else command[:_KEPT_CHARACTERS] + "…"
    kept: list[str] = []
    room = _KEPT_CHARACTERS
    for word in command:
        if len(word) > room:
            return [*kept, word[: max(room, 0)] + "…"]
        kept.append(word)
        room -= len(word) + 1
    return kept


def launch_of(command: Command, connection: SandboxConnection, secrets: dict[str, str]) -> Launch:
    instance = connection.instance
    cwd = posixpath.join(instance.workdir, command.cwd) if command.cwd else instance.workdir
    hostname = connection.record.member.hostname if connection.record.member else "sandbox"
    return Launch(
        command=command.command,
        context=Context(user=instance.user_for(command.user), cwd=cwd),
        env=({"TERM": "xterm-256color"} if command.terminal else {})
        | ({"HOSTNAME": hostname} if instance.startup else {})  # as an engine gives it to an image's commands
        | instance.env
        | connection.network_env
        | connection.env
        | connection.record.request.env
        | command.env
        | secrets,
        timeout=command.timeout,
        max_output=command.max_output,
        stdin=base64.b64decode(command.stdin_base64),
        keep_stdin_open=command.keep_stdin_open,
        terminal=command.terminal,
    )


def new_process(process_id: str, request_id: str, command: Command, connection: SandboxConnection) -> ProcessRecord:
    sandbox = connection.record
    return ProcessRecord(
        id=process_id,
        sandbox_id=sandbox.id,
        tenant=sandbox.tenant,
        task_id=sandbox.request.task_id,
        backend=sandbox.placement.backend if sandbox.placement else None,
        boot_id=connection.plane.boot_id,
        request_id=request_id,
        command=_shortened(command.command),
        user=connection.instance.user_for(command.user),
        secrets=command.secrets,
        terminal=bool(command.terminal),
        timeout=command.timeout,
        max_output=command.max_output,
        max_output_stated="max_output" in command.model_fields_set,
        created_at=time.time(),
    )
