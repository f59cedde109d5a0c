"""What a request needs, once its class of environment is filled in."""

from collections.abc import Mapping
from dataclasses import dataclass

from sandyard.model.base import suggest
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.request import Isolation, Requirements, SandboxRequest

_BUILT_IN = {isolation.value: Requirements(isolation=isolation) for isolation in Isolation}

# A request may pick its own image and sizes, but not go against these.
_BINDING = ("arch", "region", "network")


@dataclass(frozen=True)
class Need:
    """A request with its class filled in, so that it states its isolation."""

    request: SandboxRequest
    fallback: bool = False


def _filled(asked: SandboxRequest, name: str | None, classes: Mapping[str, Requirements]) -> SandboxRequest:
    if name is None:
        return asked.model_copy(update={"isolation": asked.isolation or Isolation.CONTAINER})
    known = {**_BUILT_IN, **classes}
    if name not in known:
        message = f"there is no class {name!r}; {suggest(name, known)}"
        raise SandyardError(ErrorCode.NOT_FOUND, "class_not_found", message)
    given = known[name]
    for key in _BINDING:
        if (ours := getattr(asked, key)) and (theirs := getattr(given, key)) and ours != theirs:
            raise invalid(f"class {name!r} has {key} {theirs}, and the request {ours}; leave one of them out")
    values = {key: value for key, value in given if getattr(asked, key) is None}
    if asked.image or asked.template or asked.snapshot:
        values |= {"image": asked.image, "template": asked.template}
    values["needs"] = sorted({*asked.needs, *given.needs})
    if given.no_new_privileges:
        values["no_new_privileges"] = True
    if given.placement == "private":
        values["placement"] = "private"
    isolation = given.isolation or asked.isolation or Isolation.CONTAINER
    if asked.isolation and not isolation.satisfies(asked.isolation):
        isolation = asked.isolation
    return asked.model_copy(update=values | {"isolation": isolation, "environment_class": name})


def needs(asked: SandboxRequest, classes: Mapping[str, Requirements]) -> list[Need]:
    """Return what was asked for, and then the fallback that the caller would accept."""
    found = [Need(_filled(asked, asked.environment_class, classes))]
    if asked.fallback_class:
        # An isolation's name relaxes that alone. A class of the config stands in for the whole of the first.
        base = asked if asked.fallback_class in classes else found[0].request
        relaxed = base.model_copy(update={"isolation": None})
        found.append(Need(_filled(relaxed, asked.fallback_class, classes), fallback=True))
    return found
