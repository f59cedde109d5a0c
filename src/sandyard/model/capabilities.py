"""What a backend can enforce, as probed, and the checks that say what works."""

from typing import Literal

from sandyard.model.base import Model
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Limits


class Check(Model):
    """A failed check that is not `required` limits what can be asked for, but sandboxes still run."""

    name: str
    ok: bool
    detail: str
    required: bool = True
    remedy: str | None = None


class Capabilities(Model):
    isolation: Isolation
    arch: str
    templates: list[str] = ["base"]
    images: bool = False
    networks: list[Network] = [Network.NONE]
    max_limits: Limits = Limits()  # the most that it can give of each limit that it enforces
    max_gpus: int = 0
    cost_class: Literal["L0", "L1", "L2", "L3", "L4"] = "L0"
    checks: list[Check] = []

    @property
    def problem(self) -> Check | None:
        """Why it can run nothing at all."""
        return next((check for check in self.checks if check.required and not check.ok), None)


class BackendInfo(Model):
    name: str
    driver: str
    capabilities: Capabilities


class Diagnosis(Model):
    ready: bool
    checks: list[Check]


class ServerStatus(Model):
    running: bool
    pid: int | None = None
    version: str | None = None
    home: str | None = None
    live_sandboxes: int | None = None
