"""Holds the parts of Sylphx's answers that the driver reads. Sylphx leaves out a field that has its zero value."""

from typing import Annotated

from pydantic import AwareDatetime, BeforeValidator, ConfigDict, Field
from pydantic.alias_generators import to_camel

from sandyard.model.base import Model
from sandyard.model.sandbox import Limits
from sandyard.model.units import MIB

SEGMENT = r"[A-Za-z0-9][A-Za-z0-9_-]{0,127}"  # of a name, which goes into paths
ENVIRONMENT = f"orgs/{SEGMENT}/projects/{SEGMENT}/envs/{SEGMENT}"

_Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{0,128}$")]
_Seconds = Annotated[float, BeforeValidator(lambda text: str(text).removesuffix("s")), Field(ge=0, allow_inf_nan=False)]


class Message(Model):
    """Sylphx's own clients accept each field's name in camel case too."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Problem(Message):
    code: str = ""
    detail: str = ""
    effect: str = ""
    retryable: bool = False
    retry_after_ms: int = 0


class Shape(Message):
    os: _Word = ""
    capability: _Word = ""
    offered: bool = False
    vcpu_count: int = 0
    memory_mib: int = 0
    min_lease_duration: _Seconds = 0
    max_lease_duration: _Seconds = 0
    price_micros_per_second: int = 0

    @property
    def limits(self) -> Limits:
        return Limits(cpus=self.vcpu_count or None, memory=self.memory_mib * MIB or None)


class _Meta(Message):
    labels: dict[str, str] = {}


class _Spec(Message):
    shape: Annotated[str, Field(pattern=f"^((sandbox_shapes/)?{SEGMENT})?$")] = ""


class _Endpoints(Message):
    guest_uri: str = ""  # checked where it is used, so that a lease with a bad one can still be released
    e2b_sandbox_id: _Word = Field(default="", alias="e2bSandboxId")


class _Network(Message):
    egress: _Word = ""


class _Usage(Message):
    cost_micros: int = Field(default=0, ge=0)


class _Status(Message):
    state: _Word
    refusal: _Word = ""
    end_reason: _Word = ""
    grant_time: AwareDatetime | None = None
    expire_time: AwareDatetime | None = None
    endpoints: _Endpoints = _Endpoints()
    network: _Network = _Network()  # as it is enforced, and not as it was asked for
    usage: _Usage = _Usage()


class Lease(Message):
    name: Annotated[str, Field(pattern=f"^{ENVIRONMENT}/leases/{SEGMENT}$")]
    meta: _Meta = _Meta()
    spec: _Spec = _Spec()
    status: _Status

    @property
    def is_gone(self) -> bool:
        """Return whether it has no machine and no disk. Sylphx keeps its record."""
        return self.status.state in ("ended", "refused")

    @property
    def is_over(self) -> bool:
        return self.is_gone or self.status.state == "ending"

    @property
    def ends(self) -> float:
        return self.status.expire_time.timestamp() if self.status.expire_time else 0

    @property
    def condition(self) -> str:
        why = self.status.refusal or self.status.end_reason
        return f"{self.status.state} ({why})" if why else self.status.state


class LeasePage(Message):
    leases: list[Lease] = []
    next_page_token: str = ""


class Token(Message):
    token: Annotated[str, Field(pattern=r"^[!-~]{1,8192}$")] = Field(repr=False)
