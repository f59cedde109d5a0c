"""Matches a request against what each backend can enforce, and ranks the backends."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from decimal import Decimal

from sandyard.backends.limits import defaults_for, granted
from sandyard.backends.registry import Backend
from sandyard.model.base import suggest
from sandyard.model.capabilities import Capabilities, MachineSize, Verdict
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.plane import Resource
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import format_duration, format_size
from sandyard.server.control.admission.entitlements import denial
from sandyard.server.control.admission.policy import Violation
from sandyard.server.control.errors import not_found, unsupported
from sandyard.server.store.records import ResolvedSources


def ranked(backends: Sequence[Backend], pin: str | None) -> list[tuple[object, Backend]]:
    """Sort the backends best first, each with a key that is the same for equals.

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
    """Return the request's network mode. The default is `open` on a backend with no isolation, and else `none`."""
    return request.network or (Network.OPEN if capabilities.isolation == Isolation.NONE else Network.NONE)


def _missed_limits(request: SandboxRequest, capabilities: Capabilities) -> Iterator[str]:
    for name in ("cpus", "memory", "max_processes", "disk"):
        wanted, maximum = getattr(request, name), getattr(capabilities.max_limits, name)
        show = format_size if name in ("memory", "disk") else "{:g}".format
        if wanted is not None and maximum is None:
            yield f"cannot enforce a limit on {name} (to go without, set limits to best_effort)"
        elif wanted is not None and wanted > maximum:
            yield f"can give at most {show(maximum)} of {name}, not {show(wanted)}"


def _sizes_for(request: SandboxRequest, capabilities: Capabilities) -> list[MachineSize]:
    return [size for size in capabilities.sizes if size.template == (request.template or "base")]


def _missed_sizes(request: SandboxRequest, capabilities: Capabilities, resolved: ResolvedSources) -> Iterator[str]:
    """Check a backend that has only certain sizes. Those of an image that its provider keeps are not known here."""
    advice = "(for the nearest, set limits to best_effort)"
    if capabilities.sizes and (request.cpus or request.memory) and not resolved.image_digest:
        sizes = _sizes_for(request, capabilities)
        if not any(size.has(request.cpus, request.memory) for size in sizes):
            offer = " or ".join(map(str, sizes)) or "its template's own"
            yield f"has no machine of exactly that size, but only {offer} {advice}"
    if capabilities.disk_sizes and not capabilities.disk_sizes.has(request.disk):
        yield f"has no disk of exactly that size, but only {capabilities.disk_sizes.in_words(format_size)} {advice}"


def _unstated(request: SandboxRequest, capabilities: Capabilities) -> Limits:
    return defaults_for(request, capabilities.default_limits, capabilities.host_limits)


def size_on(request: SandboxRequest, capabilities: Capabilities, resolved: ResolvedSources) -> Limits:
    """Return the size that quotas count. A limit that is not stated can follow from the image, template or others."""
    default = _unstated(request, capabilities).model_copy(update=resolved.image_size.model_dump(exclude_none=True))
    size = granted(request, default, capabilities.max_limits)
    fitting = [each for each in _sizes_for(request, capabilities) if each.has(request.cpus, request.memory)]
    is_offered = size.cpus and size.memory and any(each.has(size.cpus, size.memory) for each in fitting)
    chooses = request.cpus or request.memory or request.template not in (None, "base")
    if is_offered or resolved.image_digest or not (fitting and chooses):
        return size
    least = min(fitting, key=lambda each: (each.cpus.least, each.memory.least))
    cpus, memory = request.cpus or least.cpus.least, request.memory or least.memory.least
    return size.model_copy(update={"cpus": float(cpus), "memory": memory})


def _missing_template(request: SandboxRequest, resolved: ResolvedSources, built_in: Collection[str]) -> str | None:
    """Return the request's template if it is neither the tenant's own nor one of those that are `built_in`."""
    return None if resolved.image_digest or request.template in built_in else request.template


def _missed_as_declared(
    request: SandboxRequest, capabilities: Capabilities, resolved: ResolvedSources
) -> Iterator[str]:
    """Return the unmet needs that are known even while the backend is down."""
    isolation = request.isolation or Isolation.CONTAINER
    if capabilities.isolation_is_probed and not capabilities.isolation.satisfies(isolation):
        yield f"has isolation {capabilities.isolation}, not {request.isolation}"
    if request.region and request.region != capabilities.region:
        region = f"region {capabilities.region}" if capabilities.region else "no region"
        yield f"is in {region}, not {request.region}"
    if request.placement == "private" and capabilities.placement != "private":
        yield "is hosted, not private"
    is_stored = resolved.image_digest or resolved.serves == "build"
    if resolved.image_backend:
        pass  # its provider has the image, and `judge` holds the request to that backend
    elif (request.image or is_stored) and not capabilities.images:
        yield "cannot run images"
    elif is_stored and not capabilities.stored_images:
        yield "cannot run what is only in Sandyard's store; push it to a registry"
    if template := _missing_template(request, resolved, capabilities.templates):
        yield f"has no template {template}"
    if (request.datasets or request.volumes) and not capabilities.mounts:
        yield "cannot mount datasets or volumes"
    if request.mounts and not capabilities.host_mounts:
        yield "cannot mount a folder of the server's machine"
    if resolved.member and not capabilities.stacks:
        yield "cannot run a stack"
    for key in resolved.member.demands if resolved.member else ():
        if key in capabilities.refused_keys:
            yield f"cannot honour {key}, which the driver local can"
    if resolved.member and not capabilities.stops_services and (request.on_expiry == "stop" or "stop" in request.needs):
        yield "cannot stop a service and keep its files"
    if (request.snapshot or resolved.serves == "build") and not capabilities.snapshots:
        yield "has no snapshots or builds"
    if capabilities.max_lifetime and request.ttl > capabilities.max_lifetime:
        lifetime, ttl = map(format_duration, (capabilities.max_lifetime, request.ttl))
        yield f"has a max_lifetime of {lifetime}, and the ttl is {ttl}"
    if capabilities.max_retain and request.retain > capabilities.max_retain:
        yield f"keeps a stopped sandbox for at most {format_duration(capabilities.max_retain)}, which retain is over"
    if request.shm_size and not capabilities.shm_size:
        yield "cannot set shm_size"
    if request.no_new_privileges and not capabilities.no_new_privileges:
        yield "cannot enforce no_new_privileges"


def _missed_in_memory(request: SandboxRequest, capabilities: Capabilities) -> Iterator[str]:
    """Check that the memory which cannot be reclaimed leaves room for the sandbox's processes."""
    memory = capabilities.max_limits.memory and (request.memory or _unstated(request, capabilities).memory)
    disk = request.disk if capabilities.disk_in_memory and request.limits == "required" else None
    if memory and (request.shm_size or 0) >= memory:
        yield f"needs more memory than {format_size(memory)} for that shm_size"
    if memory and (disk or 0) >= memory:
        yield f"keeps a limited disk in memory, and so needs more memory than {format_size(memory)} for it"
    if request.disk and capabilities.disk_in_memory and request.on_expiry == "stop":
        yield "keeps a limited disk in memory, and so cannot stop its sandbox"


def features_for(request: SandboxRequest, capabilities: Capabilities, *, is_service: bool = False) -> list[str]:
    """Return the backend's features that this request would have. Only a disk of its own, not in memory, can grow."""
    disk = (request.disk or capabilities.default_limits.disk) and capabilities.max_limits.disk
    lacks = {"stop", "resize"} if disk and capabilities.disk_in_memory else set() if disk else {"resize"}
    if is_service and not capabilities.stops_services:
        lacks.add("stop")
    return [name for name in capabilities.features if name not in lacks]


def _missed_features(request: SandboxRequest, capabilities: Capabilities) -> Iterator[str]:
    offered = features_for(request, capabilities)
    by_other_names = {
        "terminal": capabilities.terminals,
        "streaming": capabilities.interactive,
        "watch": capabilities.watches,
        "users": capabilities.users,
    }
    for need in request.needs:
        if need in capabilities.features and need not in offered:
            why = "keeps a limited disk in memory" if request.disk else "was asked for no disk"
            yield f"{why}, and so does not offer {need}"
        elif not (need in offered or by_other_names.get(need)):
            yield f"does not offer {need}" + (", and so cannot change a network" if need == "gateway" else "")


def _missed_as_probed(request: SandboxRequest, capabilities: Capabilities) -> Iterator[str]:
    if request.arch and request.arch != capabilities.arch:
        yield f"runs {capabilities.arch}, not {request.arch}"
    if (network := network_on(request, capabilities)) not in capabilities.networks:
        yield f"has no network mode {network}"
    if request.deny and network != Network.NONE and not capabilities.gateway:
        yield "cannot deny single addresses"
    if request.holds_secrets and not (capabilities.secrets and (capabilities.gateway or not request.inherit_auth)):
        yield f"cannot be given {'a key' if request.inherit_auth else 'secrets'}"
    if request.start and not capabilities.interactive:
        yield "cannot keep a main process running"
    if request.ready_when and request.ready_when.port and not capabilities.ports:
        yield "cannot reach a port, as ready_when needs; give it a command"
    if request.on_expiry == "stop" and not capabilities.stop:
        yield "cannot stop a sandbox and keep its files"
    if request.max_processes and request.max_processes < capabilities.min_processes:
        yield f"needs a max_processes of at least {capabilities.min_processes}"
    if (request.gpus or 0) > capabilities.max_gpus:
        yield f"has {capabilities.max_gpus} GPUs, not {request.gpus}"
    yield from _missed_features(request, capabilities)
    yield from _missed_in_memory(request, capabilities)
    if request.limits == "required":
        yield from _missed_limits(request, capabilities)


def as_attached(capabilities: Capabilities, resource: Resource) -> Capabilities:
    """Return what a backend offers a sandbox that is attached to this resource."""
    kept = {"arch", "ports", "users", "terminals", "interactive", "watches", "region", "placement", "checks"}
    kept |= {"max_sandboxes", "max_lifetime", "cost_class", "maturity"}
    return Capabilities(
        **{name: value for name, value in capabilities if name in kept},
        isolation=resource.isolation,
        networks=[resource.network],
        default_limits=resource.limits,
        max_limits=resource.limits,
    )


def judge(
    request: SandboxRequest, name: str, driver: str, capabilities: Capabilities, resolved: ResolvedSources
) -> Verdict:
    problem = capabilities.problem
    missed = [*_missed_as_declared(request, capabilities, resolved)]
    if not problem:
        missed += _missed_as_probed(request, capabilities)
    if not (problem or missed) and request.limits == "required":
        missed += _missed_sizes(request, capabilities, resolved)
    if resolved.backend not in (None, name):
        missed.append(f"does not have its mounts, which are on {resolved.backend}")
    if resolved.image_backend not in (None, name):
        missed.append(f"does not have its image, which the provider of {resolved.image_backend} keeps")
    elif resolved.driver not in (None, driver):
        missed.append(f"cannot run what was saved from the template base of the driver {resolved.driver}")
    if resolved.arch not in (None, capabilities.arch) and not problem:
        missed.append(f"runs {capabilities.arch}, and its image is for {resolved.arch}")
    if missed:
        return Verdict(backend=name, outcome="unsuitable", reasons=missed)
    if problem:
        return Verdict(backend=name, outcome="down", reasons=[f"does not work: {problem.detail}"])
    return Verdict(backend=name, outcome="eligible")


def explain(verdicts: Sequence[Verdict]) -> str:
    parts = []
    for verdict in verdicts:
        if verdict.reasons:
            who = f"for the fallback class, {verdict.backend}" if verdict.fallback else verdict.backend
            barred = f"is barred by {verdict.rule}: " if verdict.rule else ""
            parts.append(f"{who} {barred}{' and '.join(verdict.reasons)}")
    return "; ".join(parts)


def refusal(
    request: SandboxRequest, resolved: ResolvedSources, verdicts: Sequence[Verdict], probed: Mapping[str, Capabilities]
) -> SandyardError:
    templates = {name for capabilities in probed.values() for name in capabilities.templates}
    if template := _missing_template(request, resolved, templates):
        advice = suggest(template, templates).replace("use one of", "the backends' own are")
        return not_found("template_not_found", f"there is no template {template!r}; {advice}", "sandyard template list")
    message = f"no backend can run this request: {explain(verdicts)}"
    error = unsupported("no_backend", message)
    barred = [verdict for verdict in verdicts if verdict.rule]
    if any(verdict.outcome == "full" for verdict in verdicts):
        message += "; try again later" if resolved.member else "; to wait for room, set queue_timeout"
        error = SandyardError(ErrorCode.UNAVAILABLE, "capacity_unavailable", message, retryable=True)
    elif barred and not any(verdict.outcome == "down" for verdict in verdicts):
        error = denial(Violation(str(barred[0].rule), barred[0].reasons[0]))
    elif down := [probed[verdict.backend].problem for verdict in verdicts if verdict.outcome == "down"]:
        remedy = down[0] and down[0].remedy
        hint = Hint(action="fix", command=remedy) if remedy else Hint(action="diagnose", command="sandyard doctor")
        error = SandyardError(ErrorCode.UNAVAILABLE, "backend_down", message, hint=hint)
    error.details |= {
        "backends": {verdict.backend: " and ".join(verdict.reasons) for verdict in reversed(verdicts)},
        "verdicts": [verdict.model_dump() for verdict in verdicts],
    }
    return error
