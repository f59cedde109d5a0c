"""Matches a request against what each backend can enforce, and ranks the backends."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from sandyard.admission.applicant import denial
from sandyard.admission.policy import Breach
from sandyard.backends.registry import Backend
from sandyard.model.base import suggest
from sandyard.model.capabilities import Capabilities, Verdict
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.units import format_size
from sandyard.store.records import Supplies


def ranked(backends: Sequence[Backend], pin: str | None) -> list[tuple[object, Backend]]:
    """Best first, each with a key that is the same for equals.

    After priority comes price: free, then priced, then unknown. Prices in different units are not compared.
    """
    if pin and pin not in (names := [backend.name for backend in backends]):
        raise invalid(f"there is no backend {pin!r}; {suggest(pin, names)}", "unknown_backend")
    units = [backend.terms.price.unit for backend in backends if backend.terms.price]

    def key(backend: Backend) -> tuple[int, int, Decimal]:
        if (price := backend.terms.price) and price.per_hour:
            return -backend.terms.priority, 1 + units.index(price.unit), price.per_hour
        return -backend.terms.priority, 1 + len(units) if backend.billable and not price else 0, Decimal(0)

    return [(key(backend), backend) for backend in sorted(backends, key=key) if pin in (None, backend.name)]


def network_on(request: SandboxRequest, capabilities: Capabilities) -> Network:
    """Whoever asks for no isolation, and gets it, has the host's network unless they ask otherwise."""
    return request.network or (Network.OPEN if capabilities.isolation == Isolation.NONE else Network.NONE)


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


def _missed_by_nature(request: SandboxRequest, capabilities: Capabilities, supplies: Supplies) -> list[str]:
    """What is known even of a backend that is down."""
    missed = []
    if capabilities.isolation_is_probed and not capabilities.isolation.satisfies(
        request.isolation or Isolation.CONTAINER
    ):
        missed.append(f"has isolation {capabilities.isolation}, not {request.isolation}")
    if request.region and request.region != capabilities.region:
        missed.append(
            f"is in {f'region {capabilities.region}' if capabilities.region else 'no region'}, not {request.region}"
        )
    if request.placement == "private" and capabilities.placement != "private":
        missed.append("is hosted, not private")
    if (request.image or supplies.image_digest) and not capabilities.images:
        missed.append("cannot run images")
    elif supplies.image_digest and not capabilities.stored_images:
        missed.append("cannot run what is only in Sandyard's store; push it to a registry")
    if request.template and not supplies.image_digest and request.template not in capabilities.templates:
        missed.append(f"has no template {request.template}")
    if (request.datasets or request.volumes) and not capabilities.mounts:
        missed.append("cannot mount datasets or volumes")
    if (request.snapshot or supplies.serves == "build") and not capabilities.snapshots:
        missed.append("has no snapshots or builds")
    if request.shm_size and not capabilities.shm_size:
        missed.append("cannot set shm_size")
    return missed


def _missed_in_memory(request: SandboxRequest, capabilities: Capabilities) -> list[str]:
    """What cannot be reclaimed must leave room for its processes."""
    memory = capabilities.max_limits.memory and (request.memory or capabilities.default_limits.memory)
    disk = request.disk if capabilities.disk_in_memory and request.limits == "required" else None
    missed = []
    if memory and (request.shm_size or 0) >= memory:
        missed.append(f"needs more memory than {format_size(memory)} for that shm_size")
    if memory and (disk or 0) >= memory:
        missed.append(f"keeps a limited disk in memory, and so needs more memory than {format_size(memory)} for it")
    if request.disk and capabilities.disk_in_memory and request.on_expiry == "stop":
        missed.append("keeps a limited disk in memory, and so cannot stop its sandbox")
    return missed


def _missed_as_probed(request: SandboxRequest, capabilities: Capabilities) -> list[str]:
    missed = []
    if request.arch and request.arch != capabilities.arch:
        missed.append(f"runs {capabilities.arch}, not {request.arch}")
    if (network := network_on(request, capabilities)) not in capabilities.networks:
        missed.append(f"has no network mode {network}")
    if request.deny and network != Network.NONE and not capabilities.gateway:
        missed.append("cannot deny single addresses")
    if request.holds_secrets and not (capabilities.secrets and (capabilities.gateway or not request.inherit_auth)):
        missed.append(f"cannot be given {'a key' if request.inherit_auth else 'secrets'}")
    if request.on_expiry == "stop" and not capabilities.stop:
        missed.append("cannot stop a sandbox and keep its files")
    if request.max_processes and request.max_processes < capabilities.min_processes:
        missed.append(f"needs a max_processes of at least {capabilities.min_processes}")
    if (request.gpus or 0) > capabilities.max_gpus:
        missed.append(f"has {capabilities.max_gpus} GPUs, not {request.gpus}")
    missed += _missed_in_memory(request, capabilities)
    return missed + (_missed_limits(request, capabilities) if request.limits == "required" else [])


def judge(request: SandboxRequest, name: str, driver: str, capabilities: Capabilities, supplies: Supplies) -> Verdict:
    problem = capabilities.problem
    missed = _missed_by_nature(request, capabilities, supplies)
    missed += [] if problem else _missed_as_probed(request, capabilities)
    if supplies.backend not in (None, name):
        missed.append(f"does not have its mounts, which are on {supplies.backend}")
    if supplies.driver not in (None, driver):
        missed.append(f"cannot run what was saved from the template base of the driver {supplies.driver}")
    if supplies.arch not in (None, capabilities.arch) and not problem:
        missed.append(f"runs {capabilities.arch}, and its image is for {supplies.arch}")
    if missed:
        return Verdict(backend=name, outcome="unsuitable", reasons=missed)
    if problem:
        return Verdict(backend=name, outcome="down", reasons=[f"does not work: {problem.detail}"])
    return Verdict(backend=name, outcome="eligible")


def explain(verdicts: Sequence[Verdict]) -> str:
    return "; ".join(
        f"{'for the fallback class, ' * verdict.fallback}{verdict.backend} "
        f"{f'is barred by {verdict.rule}: ' * bool(verdict.rule)}{' and '.join(verdict.reasons)}"
        for verdict in verdicts
        if verdict.reasons
    )


def refusal(request: SandboxRequest, verdicts: Sequence[Verdict], probed: Mapping[str, Capabilities]) -> SandyardError:
    templates = {name for capabilities in probed.values() for name in capabilities.templates}
    lacking = (f"has no template {request.template}" in verdict.reasons for verdict in verdicts)
    if request.template and request.template not in templates and any(lacking):
        advice = suggest(request.template, templates).replace("use one of", "the backends' own are")
        message = f"there is no template {request.template!r}; {advice}"
        hint = Hint(action="list", command="sandyard template list")
        return SandyardError(ErrorCode.NOT_FOUND, "template_not_found", message, hint=hint)
    message = f"no backend can run this request: {explain(verdicts)}"
    error = SandyardError(
        ErrorCode.UNSUPPORTED, "no_backend", message, hint=Hint(action="list", command="sandyard backends")
    )
    barred = [verdict for verdict in verdicts if verdict.rule]
    if any(verdict.outcome == "full" for verdict in verdicts):
        message += "; to wait for room, set queue_timeout"
        error = SandyardError(ErrorCode.UNAVAILABLE, "capacity_unavailable", message, retryable=True)
    elif barred and not any(verdict.outcome == "down" for verdict in verdicts):
        error = denial(Breach(str(barred[0].rule), barred[0].reasons[0]))
    elif down := [probed[verdict.backend].problem for verdict in verdicts if verdict.outcome == "down"]:
        remedy = down[0] and down[0].remedy
        hint = Hint(action="fix", command=remedy) if remedy else Hint(action="diagnose", command="sandyard doctor")
        error = SandyardError(ErrorCode.UNAVAILABLE, "backend_down", message, hint=hint)
    error.details |= {
        "backends": {verdict.backend: " and ".join(verdict.reasons) for verdict in reversed(verdicts)},
        "verdicts": [verdict.model_dump() for verdict in verdicts],
    }
    return error
