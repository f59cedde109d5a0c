# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Finds out what really works, by doing it."""

import secrets
import shlex
from typing import TYPE_CHECKING

from sandyard.model.capabilities import Check, Diagnosis
from sandyard.model.errors import SandyardError
from sandyard.model.request import Isolation
from sandyard.model.sandbox import Cleanup

from .sandbox import Sandbox

if TYPE_CHECKING:
    from .client import Client

_RESTART = "sandyard server stop && sandyard doctor"


def _failed(name: str, error: SandyardError, remedy: str) -> Check:
    return Check(name=name, ok=False, detail=error.message, remedy=error.hint.command if error.hint else remedy)


def _file_canary(box: Sandbox) -> Check:
    name, data = "file canary", secrets.token_bytes(4096)
    try:
        box.files.write("canary", data)
        same = box.files.read("canary") == data
    except SandyardError as error:
        return _failed(name, error, _RESTART)
    detail = "a file was written, and read back " + ("unchanged" if same else "changed")
    return Check(name=name, ok=same, detail=detail, remedy=None if same else _RESTART)


def _command_canary(box: Sandbox, name: str, command: list[str], remedy: str, *, required: bool) -> Check:
    token = secrets.token_hex(8)
    try:
        result = box.exec([*command, token], timeout=60)
    except SandyardError as error:
        return _failed(name, error, remedy).model_copy(update={"required": required})
    if result.ok and result.stdout.strip() == token:
        return Check(name=name, ok=True, required=required, detail=f"{command[0]} ran, and its output came back")
    detail = f"{command[0]} did not run as it should: {result.stderr.strip()[-300:] or result.message or result.stdout}"
    return Check(name=name, ok=False, required=required, detail=detail, remedy=remedy)


def _canaries(client: "Client", isolation: Isolation | None) -> list[Check]:
    try:
        box = client.create(isolation=isolation, ttl=180, labels={"sandyard": "doctor"})
    except SandyardError as error:
        return [_failed("sandbox", error, _RESTART)]
    python = ["python3", "-c", "import pip, sys; print(sys.argv[1])"]
    try:
        checks = [
            _file_canary(box),
            _command_canary(box, "command canary", ["echo"], _RESTART, required=True),
            _command_canary(box, "python", python, f"python3 -m ensurepip; {_RESTART}", required=False),
        ]
    finally:
        cleanup = _clean_up(box)
    return [*checks, cleanup]


def _clean_up(box: Sandbox) -> Check:
    try:
        ended = box.delete()
    except SandyardError as error:
        return _failed("cleanup", error, _RESTART)
    ok = ended.cleanup == Cleanup.CONFIRMED
    remedy = None if ok else f"sandyard events {box.id}"
    return Check(name="cleanup", ok=ok, detail=f"the trial sandbox's cleanup is {ended.cleanup}", remedy=remedy)


def diagnose(client: "Client") -> Diagnosis:
    try:
        status = client.server_status(start=True)
    except SandyardError as error:
        return unready(error)
    checks = [Check(name="server", ok=True, detail=f"version {status.version} answers, as process {status.pid}")]
    try:
        backends = client.backends(refresh=True)
    except SandyardError as error:
        edit = '"${EDITOR:-vi}" ' + shlex.quote(str(error.details.get("file", "config.toml")))
        return Diagnosis(ready=False, checks=[*checks, _failed("config", error, edit)])

    usable = [backend.capabilities.isolation for backend in backends if not backend.capabilities.problem]
    for backend in backends:
        for check in backend.capabilities.checks:
            # One backend that works is enough.
            changes = {"name": f"{backend.name}: {check.name}", "required": check.required and (check.ok or not usable)}
            checks.append(check.model_copy(update=changes))
    if usable:
        isolated = any(isolation.satisfies(Isolation.CONTAINER) for isolation in usable)
        checks += _canaries(client, None if isolated else usable[0])
    return Diagnosis(ready=all(check.ok for check in checks if check.required), checks=checks)


def unready(error: SandyardError) -> Diagnosis:
    """For when there is no server to ask."""
    remedy = (
        "unset SANDYARD_URL SANDYARD_API_KEY" if "SANDYARD_URL" in error.message or error.subtype == "api_key" else None
    )
    remedy = remedy or (
        "export SANDYARD_HOME=/var/tmp/sandyard-$(id -u)" if error.subtype == "home" else "sandyard serve"
    )
    return Diagnosis(ready=False, checks=[_failed("server", error, remedy)])
