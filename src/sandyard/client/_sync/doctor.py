# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Finds out what really works, by doing it."""

import shlex
from typing import TYPE_CHECKING

from sandyard.model.capabilities import Check, Diagnosis
from sandyard.model.errors import SandyardError
from sandyard.model.request import Isolation
from sandyard.model.sandbox import Cleanup

from .canaries import RESTART, both_canaries, command_canary, failed
from .sandbox import Sandbox

if TYPE_CHECKING:
    from .client import Client


def _canaries(client: "Client", isolation: Isolation | None) -> list[Check]:
    try:
        box = client.create(isolation=isolation, ttl=180, labels={"sandyard": "doctor"})
    except SandyardError as error:
        return [failed("sandbox", error)]
    python = "python3", "-c", "import pip, sys; print(sys.argv[1])"
    try:
        checks = both_canaries(box)
        try:
            with_pip = command_canary(box, None, "python", python, f"python3 -m ensurepip; {RESTART}")
        except SandyardError as error:
            with_pip = failed("python", error)
        checks.append(with_pip.model_copy(update={"required": False}))
    finally:
        cleanup = _clean_up(box)
    return [*checks, cleanup]


def _clean_up(box: Sandbox) -> Check:
    try:
        ended = box.delete()
    except SandyardError as error:
        return failed("cleanup", error)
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
        return Diagnosis(ready=False, checks=[*checks, failed("config", error, edit)])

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
    return Diagnosis(ready=False, checks=[failed("server", error, remedy)])
