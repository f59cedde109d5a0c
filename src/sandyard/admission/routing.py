"""Matches a request against what each backend can enforce."""

from collections.abc import Mapping

from sandyard.model.base import suggest
from sandyard.model.capabilities import Capabilities
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.request import SandboxRequest
from sandyard.model.units import format_size

_DOCTOR = Hint(action="diagnose", command="sandyard doctor")


def _missed_limits(request: SandboxRequest, capabilities: Capabilities) -> list[str]:
    missed = []
    for name in ("cpus", "memory", "max_processes", "disk"):
        wanted, most = getattr(request, name), getattr(capabilities.max_limits, name)
        show = format_size if name in ("memory", "disk") else "{:g}".format
        if wanted is not None and most is None:
            missed.append(f"cannot enforce a limit on {name} (to go without, set limits to best_effort)")
        elif wanted is not None and wanted > most:
            missed.append(f"can give at most {show(most)} of {name}, not {show(wanted)}")
    return missed


def missed_requirements(request: SandboxRequest, capabilities: Capabilities) -> list[str]:
    missed = []
    if not capabilities.isolation.satisfies(request.isolation):
        missed.append(f"has isolation {capabilities.isolation}, not {request.isolation}")
    if request.arch and request.arch != capabilities.arch:
        missed.append(f"runs {capabilities.arch}, not {request.arch}")
    if request.image and not capabilities.images:
        missed.append("cannot run images")
    if request.network not in capabilities.networks:
        missed.append(f"has no network mode {request.network}")
    if request.gpus > capabilities.max_gpus:
        missed.append(f"has {capabilities.max_gpus} GPUs, not {request.gpus}")
    if request.limits == "required":
        missed += _missed_limits(request, capabilities)
    return missed


def route(request: SandboxRequest, backends: Mapping[str, Capabilities]) -> str:
    """The first backend that works and meets every requirement."""
    templates = {name for capabilities in backends.values() for name in capabilities.templates}
    if request.template and request.template not in templates:
        message = f"there is no template {request.template!r}; {suggest(request.template, templates)}"
        raise SandyardError(ErrorCode.NOT_FOUND, "template_not_found", message)
    if request.backend:
        if request.backend not in backends:
            advice = suggest(request.backend, backends)
            raise invalid(f"there is no backend {request.backend!r}; {advice}", "unknown_backend")
        backends = {request.backend: backends[request.backend]}

    reasons: dict[str, str] = {}
    hint = None
    for name, capabilities in backends.items():
        if problem := capabilities.problem:
            reasons[name] = f"does not work: {problem.detail}"
            hint = hint or (Hint(action="fix", command=problem.remedy) if problem.remedy else _DOCTOR)
        elif missed := missed_requirements(request, capabilities):
            reasons[name] = " and ".join(missed)
        else:
            return name
    message = "no backend can run this request: " + "; ".join(f"{name} {why}" for name, why in reasons.items())
    code, subtype = (ErrorCode.UNAVAILABLE, "backend_down") if hint else (ErrorCode.UNSUPPORTED, "no_backend")
    raise SandyardError(code, subtype, message, hint=hint, details={"backends": {**reasons}})
