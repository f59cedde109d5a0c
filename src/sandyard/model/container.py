"""What a stack can say about one service's container beyond a sandbox's request, and its place in that stack."""

import posixpath
import re
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, IPvAnyAddress, model_validator

from sandyard.model.base import Input, Model
from sandyard.model.image import Image
from sandyard.model.mounts import Mode, is_within
from sandyard.model.privileges import ADDABLE, DOCKERS, Capability
from sandyard.model.process import MAX_ARGUMENTS, Signal
from sandyard.model.request import Workdir
from sandyard.model.secrets import FOLDER as SECRETS_FOLDER
from sandyard.model.sizes import Limit
from sandyard.model.startup import Startup
from sandyard.model.units import MIB, Duration, DurationOrZero, Size
from sandyard.model.validation import User

MAX_SERVICES, MAX_NETWORKS, MAX_MOUNTS = 64, 16, 32

# In the order of Linux's numbers.
ULIMITS = (
    *("cpu", "fsize", "data", "stack", "core", "rss", "nproc", "nofile"),
    *("memlock", "as", "locks", "sigpending", "msgqueue", "nice", "rtprio", "rttime"),
)
_NANOSECONDS = 1e9


def _matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text[:80]!r} is not valid here; {advice}")
        return text

    return AfterValidator(check)


def _check_point(path: str) -> str:
    if not path.startswith("/") or len(path) > 255 or not path.isprintable() or ":" in path:
        raise ValueError(f"{path[:80]!r} is no absolute path of up to 255 characters and no colon, such as /data")
    path = posixpath.normpath("/" + path.lstrip("/"))
    is_taken = any(is_within(path, folder) for folder in ("/dev", "/proc", "/sys", "/.sandyard"))
    if path == "/" or (is_taken and not is_within(path, "/dev/shm")):
        raise ValueError(f"the sandbox needs {path} itself; use another path")
    return path


Key = Annotated[str, _matching(r"\w[\w.-]{0,127}", "use up to 128 letters, digits, dots, dashes and underscores")]
HostName = Annotated[str, _matching(r"\w[\w.-]{0,252}", "write a host's name")]
MountPoint = Annotated[str, AfterValidator(_check_point)]
_Words = Annotated[list[str], Limit(MAX_ARGUMENTS)]
_Id = Annotated[int, Field(ge=0, le=65535)]
_PortNumber = Annotated[int, Field(ge=1, le=65535)]
_Setting = Annotated[str, _matching(r"net(\.[\w-]+){1,5}", "only settings that start with net. belong to one sandbox")]
_Value = Annotated[str, _matching(r"[\w \t,.-]{1,255}", "write numbers or a word")]
_Amount = Annotated[int, Field(ge=-1, lt=1 << 63)]


class HealthcheckChanges(Input):
    """What replaces parts of an image's HEALTHCHECK."""

    test: _Words | None = Field(default=None, description="It starts with CMD, CMD-SHELL or NONE")
    interval: Duration | None = None
    timeout: Duration | None = None
    start_period: DurationOrZero | None = None
    start_interval: Duration | None = None
    retries: int | None = Field(default=None, ge=1, le=1_000_000)

    @model_validator(mode="after")
    def _check_test(self) -> Self:
        if self.test and not (self.test[0] == "NONE" or (self.test[0] in ("CMD", "CMD-SHELL") and self.test[1:])):
            raise ValueError("test must be NONE, or CMD or CMD-SHELL and then a command")
        return self


class Dependency(Input):
    """What a service waits for before its main process starts."""

    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = "service_started"
    required: bool = Field(default=True, description="If false, the service starts even if that one's command fails")


class Connection(Input):
    """A service's place on one of its stack's networks."""

    aliases: list[HostName] = Field(default=[], max_length=32)
    address: IPv4Address | None = Field(default=None, description="It must lie in the network's `subnet`")


class StackMount(Input):
    """A mount of a volume that is made with the stack, and deleted with it."""

    name: Key
    path: MountPoint
    mode: Mode = "write"
    nocopy: bool = Field(default=False, description="If false, an empty volume gets what the image has at the path")


class Tmpfs(Input):
    """A folder in memory, which counts against the service's memory."""

    path: MountPoint
    size: Annotated[Size, Field(ge=4096)] | None = Field(default=None, description="By default half of its memory")
    mode: int = Field(default=0o1777, ge=0, le=0o7777)
    uid: _Id = 0
    gid: _Id = 0
    executable: bool = False


class Port(Input):
    """A port of a service. Its caller may forward it, and the server only records that."""

    target: _PortNumber
    published: _PortNumber | None = Field(default=None, description="The port on the caller's loopback")


class Ulimit(Input):
    """A limit on each process. -1 means the most that the machine allows."""

    soft: _Amount
    hard: _Amount

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.hard >= 0 and not 0 <= self.soft <= self.hard:
            raise ValueError("the soft limit is above the hard one; lower it")
        return self


def _check_ulimits(limits: dict[str, Ulimit]) -> dict[str, Ulimit]:
    for name in sorted(limits.keys() - set(ULIMITS)):
        raise ValueError(f"there is no limit {name[:40]!r}; use one of {', '.join(ULIMITS)}")
    return limits


def _check_addable(names: list[str]) -> list[str]:
    for name in sorted(set(names) - ADDABLE.keys()):
        raise ValueError(f"no sandbox can be given the capability {name}")
    return names


class Container(Input):
    """The settings of a service that a single sandbox does not have. Each means what it means in Compose."""

    entrypoint: _Words | None = Field(default=None, description="It replaces the image's ENTRYPOINT, and drops its CMD")
    command: _Words | None = None
    user: User | None = None
    working_dir: Workdir | None = None
    hostname: Annotated[HostName, Field(max_length=64)] | None = Field(default=None, description="By default its name")
    tty: bool = False
    stdin_open: bool = False
    healthcheck: HealthcheckChanges = HealthcheckChanges()
    depends_on: Annotated[dict[Key, Dependency], Field(max_length=MAX_SERVICES)] = {}
    restart: Literal["no", "always", "on-failure"] = "no"
    max_restarts: int | None = Field(default=None, ge=1, le=1_000_000)
    stop_signal: Signal | None = None
    stop_grace_period: Annotated[DurationOrZero, Field(le=600)] = 10
    networks: Annotated[dict[Key, Connection], Field(max_length=MAX_NETWORKS)] = {}
    isolated: bool = Field(default=False, description="Whether it has no way out, whichever networks it is on")
    extra_hosts: Annotated[dict[HostName, list[IPvAnyAddress]], Field(max_length=256)] = {}
    ports: list[Port] = Field(default=[], max_length=256)
    stack_volumes: list[StackMount] = Field(default=[], max_length=MAX_MOUNTS)
    tmpfs: list[Tmpfs] = Field(default=[], max_length=MAX_MOUNTS)
    read_only: bool = False
    ulimits: Annotated[dict[str, Ulimit], AfterValidator(_check_ulimits), Field(max_length=len(ULIMITS))] = {}
    sysctls: Annotated[dict[_Setting, _Value], Field(max_length=64)] = {}
    cap_add: Annotated[list[Capability], AfterValidator(_check_addable), Field(max_length=64)] = []
    cap_drop: list[Capability] = Field(default=[], max_length=64)

    @property
    def unusual_capabilities(self) -> list[str]:
        """Return those of `cap_add` that Docker does not give every container."""
        return [name for name in self.cap_add if name not in DOCKERS]

    def startup_over(self, startup: Startup) -> Startup:
        """Return an image's start-up settings with these changes."""
        stated = self.healthcheck.model_dump(exclude_none=True)
        check = {key: value if key in ("test", "retries") else value * _NANOSECONDS for key, value in stated.items()}
        changes: dict[str, object] = {"healthcheck": startup.healthcheck.model_copy(update=check)}
        if self.entrypoint is not None:
            changes |= {"entrypoint": self.entrypoint, "cmd": []}
        if self.command is not None:
            changes["cmd"] = self.command
        exposed = [*startup.exposed_ports, *(f"{port.target}/tcp" for port in self.ports)]
        return startup.model_copy(update=changes | {"exposed_ports": sorted(set(exposed))})

    def applied_to(self, image: Image) -> Image:
        changes = {"user": self.user or image.user, "workdir": self.working_dir or image.workdir}
        return image.model_copy(update=changes | {"startup": self.startup_over(image.startup or Startup())})


class Interface(Model):
    """A service's connection to the network of this name and number."""

    network: str
    number: int
    address: IPv4Interface


class SealedSecret(Model):
    """One of a service's secret files, as it is stored."""

    path: str
    owner: str | None
    sealed_base64: str


class Member(Model):
    """All that makes a sandbox a service of a stack. It is settled when the stack is admitted."""

    stack_id: str
    stack_name: str | None = None
    service: str
    number: int  # tells it from the other services
    service_count: int
    container: Container = Container()
    interfaces: list[Interface] = []
    other_subnets: list[IPv4Network] = []  # those of its stack that it is not on
    names: dict[str, list[IPv4Address]] = {}  # all that it can look up in its stack, in lower case
    has_way_out: bool = True
    secrets: list[SealedSecret] = []
    shared_volumes: list[str] = []  # those of its `stack_volumes` that another service has too
    leaves_files: bool = False  # some service of its stack writes to files that outlive the stack

    @property
    def demands(self) -> list[str]:
        """Return the keys that it uses in a way that some backends cannot honour."""
        container = self.container
        is_used = {
            "read_only": container.read_only,
            "cap_add": container.unusual_capabilities,
            "hostname": container.hostname and container.hostname != self.host_label,
            "volumes": self.shared_volumes,
        }
        return [key for key in is_used if is_used[key]]

    @property
    def host_label(self) -> str:
        """Return its host name as one label of a DNS name."""
        return re.sub(r"[^a-z0-9]", "-", self.hostname.lower())[:63].strip("-") or "sandbox"

    @property
    def hostname(self) -> str:
        return self.container.hostname or self.service[:64]

    @property
    def subnets(self) -> tuple[IPv4Network, ...]:
        return tuple(each.address.network for each in self.interfaces)

    @property
    def tmpfs(self) -> list[Tmpfs]:
        """Return its folders in memory, with that for its secrets."""
        stated = self.container.tmpfs
        needs_one = self.secrets and all(each.path != SECRETS_FOLDER for each in stated)
        return [*stated, *([Tmpfs(path=SECRETS_FOLDER, size=4 * MIB, mode=0o755)] if needs_one else [])]

    @property
    def hosts(self) -> list[tuple[str, str]]:
        """Return the addresses and names that its /etc/hosts has besides `localhost`."""
        extra = [(str(address), name) for name, each in self.container.extra_hosts.items() for address in each]
        own = [str(each.address.ip) for each in self.interfaces] or ["127.0.0.1"]
        return [*extra, *((address, self.hostname) for address in own)]

    @property
    def hosts_file(self) -> str:
        hosts = [("127.0.0.1", "localhost"), ("::1", "localhost ip6-localhost ip6-loopback"), *self.hosts]
        return "".join(f"{address}\t{name}\n" for address, name in hosts)
