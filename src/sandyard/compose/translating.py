"""Turns a project into the plan for its stack. Each key is honoured, refused by its line, or warned of."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

from sandyard.compose.keys import HINTS, WHY_REFUSED, WITHOUT_EFFECT, Refusals, other_keys
from sandyard.compose.mounts import Binds, Mounts, misplaced_copies
from sandyard.compose.plan import Build, Forward, ServicePlan, StackPlan
from sandyard.compose.project import Project
from sandyard.compose.units import bytes_of, seconds_of
from sandyard.model.catalog import BuildOptions
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.privileges import ADDABLE
from sandyard.model.stack import Service
from sandyard.model.validation import parse

MAX_PROCESSES = 16384  # Docker sets no limit, and a compiler's or a browser's threads pass the usual one

_AS_THEY_ARE = "image", "command", "entrypoint", "user", "working_dir", "hostname", "tty", "stdin_open", "read_only"
_BUILD_KEYS = {
    *("context", "dockerfile", "dockerfile_inline", "args", "target", "secrets", "no_cache", "shm_size", "network"),
    *("labels", "cache_from", "cache_to", "provenance", "sbom"),  # these make no difference to its files
}
_RESTARTS = {"unless-stopped": "always", "any": "always", "none": "no"}


class _Translation:
    """The translation of one service. Its method `_KEY` takes the value of that key."""

    def __init__(self, project: Project, name: str, binds: Binds, refusals: Refusals, warnings: list[str]) -> None:
        self._project, self._name, self._refusals, self._warnings = project, name, refusals, warnings
        self._stated: Mapping[str, Any] = project.config["services"][name]
        self._at: tuple[str | int, ...] = ()
        self._plan = ServicePlan({"max_processes": MAX_PROCESSES})
        self._mounts = Mounts(project, name, self._plan, binds, self._refuse, self._warn, self._add)

    @property
    def _where(self) -> str:
        return self._project.where("services", self._name, *self._at)

    @contextmanager
    def _reading(self, *keys: str | int) -> Iterator[None]:
        """Give the errors of the block the line of this part of the service."""
        before, self._at = self._at, (*self._at, *keys)
        try:
            yield
        except ValueError as error:
            raise invalid(f"{self._where}: the service {self._name}: {error}") from None
        finally:
            self._at = before

    def _refuse(self, what: str, why: str | None = None) -> None:
        self._refusals.add(self._where, f"{what} of the service {self._name}", why)

    def _refuse_key(self, key: str, value: object = None) -> None:
        self._refuse(f"`{key}: {value}`" if value else f"`{key}`", WHY_REFUSED.get(key))

    def _warn(self, text: str) -> None:
        self._warnings.append(f"{self._where}: the service {self._name} {text}")

    def _check(self, fields: Mapping[str, Any]) -> None:
        try:
            parse(Service, {"image": "unknown", **fields})
        except SandyardError as error:
            raise ValueError(error.message) from None

    def _set(self, **fields: Any) -> None:
        self._check(fields)
        self._plan.fields |= fields

    def _add(self, field: str, entry: dict[str, Any]) -> None:
        self._check({field: [entry]})
        self._plan.fields.setdefault(field, []).append(entry)

    def _each(self, entries: list[Any], read: Callable[[Any], None]) -> None:
        for position, entry in enumerate(entries):
            with self._reading(position):
                read(entry)

    def plan(self) -> ServicePlan:
        for key, value in self._stated.items():
            with self._reading(key):
                if key in _AS_THEY_ARE:
                    self._set(**{} if value in (None, "") else {key: value})
                elif not any(other_keys({key: value}, WITHOUT_EFFECT)):
                    continue
                elif key in HINTS:
                    self._warn(f"runs without its `{key}`")
                elif key in _KEYS:
                    _KEYS[key](self, value)
                else:
                    self._refuse_key(key)
        fields = self._plan.fields
        if "memory" in fields and fields.get("shm_size", 0) >= fields["memory"]:  # it could never be filled
            fields["shm_size"] = fields["memory"] * 15 // 16
        self._mounts.finish()
        with self._reading():
            self._check(fields)
        return self._plan

    def _build(self, stated: Mapping[str, Any]) -> None:
        for key in other_keys(stated, _BUILD_KEYS):
            self._refuse(f"`build.{key}`")
        if not (context := Path(stated["context"])).is_absolute():
            self._refuse("a build context that is a URL", "clone it, and name the folder")
        secrets = {
            each.get("target") or each["source"]: self._mounts.contents("secrets", each["source"]) or b""
            for each in stated.get("secrets", ())
        }
        options: BuildOptions = {
            "build_args": {name: value for name, value in stated.get("args", {}).items() if value is not None} or None,
            "target": stated.get("target"),
            "no_cache": stated.get("no_cache"),
            "shm_size": bytes_of(stated.get("shm_size") or 0) or None,
            "secrets": secrets or None,
        }
        options = cast(BuildOptions, {key: value for key, value in options.items() if value})
        if stated.get("network") == "none":
            options |= {"network": "none", "allow": None}
        words = "-".join(re.findall(r"[a-z0-9]+", f"{self._project.name} {self._name}".lower()))
        name = self._stated.get("image") or f"localhost/compose/{words[:200].strip('-')}"
        dockerfile = stated.get("dockerfile_inline") or context / stated.get("dockerfile", "Dockerfile")
        self._plan.build = Build(name, context, dockerfile, options)
        self._set(image=name)

    def _pull_policy(self, policy: str) -> None:
        self._plan.pull_policy = policy

    def _platform(self, text: str) -> None:
        system, _, arch = text.removesuffix("/v8").rpartition("/")
        if system not in ("", "linux"):
            self._refuse_key("platform", text)
        elif arch != "linux":
            self._set(arch=arch)

    def _runtime(self, name: str) -> None:
        if name == "nvidia":
            self._set(gpus=self._plan.fields.get("gpus", 1))
        elif name not in ("runc", "crun", "io.containerd.runc.v2"):
            self._refuse_key("runtime", name)

    def _environment(self, variables: Mapping[str, str | None]) -> None:
        self._set(env={name: value for name, value in variables.items() if value is not None})

    def _healthcheck(self, stated: Mapping[str, Any]) -> None:
        times = "interval", "timeout", "start_period", "start_interval"
        check = {key: seconds_of(stated[key]) for key in times if key in stated}
        changes = {**check, "retries": stated.get("retries"), "test": stated.get("test")}
        changes |= {"test": ["NONE"]} if stated.get("disable") else {}
        self._set(healthcheck={key: value for key, value in changes.items() if value})

    def _depends_on(self, stated: Mapping[str, Mapping[str, Any]]) -> None:
        active = {name: each for name, each in stated.items() if self._project.is_active(name)}
        self._set(
            depends_on={name: {key: each[key] for key in ("condition", "required")} for name, each in active.items()}
        )

    def _restart(self, policy: str) -> None:
        name, _, tries = policy.partition(":")
        self._set(restart=_RESTARTS.get(name, name), max_restarts=int(tries or 0) or None)

    def _gpus(self, devices: list[Mapping[str, Any]]) -> None:
        for device in devices:
            if "gpu" not in device.get("capabilities", ["gpu"]) or device.get("device_ids"):
                self._refuse("a device", WHY_REFUSED["devices"])
            self._set(gpus=max(count, 1) if isinstance(count := device.get("count"), int) else 1)

    def _scale(self, count: int) -> None:
        if count != 1:
            self._refuse_key("scale", count)

    def _deploy(self, stated: Mapping[str, Any]) -> None:
        resources, policy = stated.get("resources") or {}, stated.get("restart_policy") or {}
        limits, reserved = resources.get("limits") or {}, resources.get("reservations") or {}
        for key, same_as in (("cpus", "cpus"), ("memory", "mem_limit"), ("pids", "pids_limit")):
            if limits.get(key):
                _KEYS[same_as](self, limits[key])
        self._gpus(reserved.get("devices") or [])
        self._scale(stated.get("replicas", 1))
        if policy:
            self._restart(f"{policy.get('condition', 'any')}:{policy.get('max_attempts', 0)}")
        others = [*other_keys(stated, {"resources", "restart_policy", "replicas", "labels"})]
        for key in others + [f"resources.reservations.{key}" for key in other_keys(reserved, {"devices"})]:
            self._warn(f"runs without its `deploy.{key}`")

    def _network_mode(self, mode: str) -> None:
        if mode not in ("none", "bridge", "default"):
            self._refuse_key("network_mode", mode)
        self._set(isolated=mode == "none")

    def _networks(self, stated: Mapping[str, Mapping[str, Any] | None]) -> None:
        services = self._project.config["services"].values()
        links = (link.partition(":") for service in services for link in service.get("links", ()))
        names = [self._stated.get("container_name") or f"{self._project.name}-{self._name}-1"]
        names += [alias for target, _, alias in links if target == self._name and alias]
        connections = {}
        for network, options in stated.items():
            for key in other_keys(options, {"aliases", "ipv4_address", "priority", "gw_priority"}):
                self._refuse(f"`{key}` on the network {network}")
            given = options or {}
            connections[network] = {
                "aliases": [*names, *given.get("aliases", ())],
                "address": given.get("ipv4_address"),
            }
        self._set(networks=connections)

    def _extra_hosts(self, entries: list[str]) -> None:
        hosts: dict[str, list[str]] = {}
        for name, _, address in (entry.partition("=") for entry in entries):
            if address == "host-gateway":
                self._refuse(f"`{name}: host-gateway`", "a sandbox cannot reach its host; see [network] hosts")
            else:
                hosts.setdefault(name, []).append(address)
        self._set(extra_hosts=hosts)

    def _port(self, stated: Mapping[str, Any]) -> None:
        if stated.get("protocol", "tcp") != "tcp":
            self._warn(f"has its port {stated['target']}/{stated['protocol']} only within the stack; TCP is forwarded")
            return
        first, _, last = str(stated.get("published") or 0).partition("-")
        self._check({"ports": [{"target": stated["target"], "published": int(last or first) or None}]})
        published = range(int(first), int(last or first) + 1) if int(first) else None
        self._plan.forwards.append(Forward(stated["target"], published))

    def _ulimits(self, stated: Mapping[str, Any]) -> None:
        def pair(value: Any) -> dict[str, int]:
            return {key: value.get(key, 0) if isinstance(value, dict) else value for key in ("soft", "hard")}

        self._set(ulimits={name: pair(value) for name, value in stated.items()})

    def _cap_add(self, names: list[str]) -> None:
        for name in (name for name in names if name.upper().removeprefix("CAP_") not in ADDABLE):
            self._refuse_key("cap_add", name)
        self._set(cap_add=[name for name in names if name.upper().removeprefix("CAP_") in ADDABLE])

    def _security_option(self, text: str) -> None:
        name, *value = re.split("[:=]", text, maxsplit=1)
        if name == "no-new-privileges":
            self._set(no_new_privileges=True if value != ["false"] else None)
        elif name != "label":  # that is for SELinux, which labels no sandbox
            self._refuse_key("security_opt", text)


_KEYS: dict[str, Callable[[_Translation, Any], None]] = {
    "build": _Translation._build,
    "pull_policy": _Translation._pull_policy,
    "platform": _Translation._platform,
    "runtime": _Translation._runtime,
    "environment": _Translation._environment,
    "healthcheck": _Translation._healthcheck,
    "depends_on": _Translation._depends_on,
    "restart": _Translation._restart,
    "stop_signal": lambda it, name: it._set(stop_signal=name),
    "stop_grace_period": lambda it, text: it._set(stop_grace_period=seconds_of(text)),
    "cpus": lambda it, count: it._set(cpus=float(count)),
    "mem_limit": lambda it, size: it._set(memory=bytes_of(size)),
    "pids_limit": lambda it, count: it._set(max_processes=count if count > 0 else MAX_PROCESSES),
    "shm_size": lambda it, size: it._set(shm_size=bytes_of(size)),
    "gpus": _Translation._gpus,
    "scale": _Translation._scale,
    "deploy": _Translation._deploy,
    "network_mode": _Translation._network_mode,
    "networks": _Translation._networks,
    **dict.fromkeys(("container_name", "links"), lambda it, _: None),  # `networks` makes aliases of them
    "extra_hosts": _Translation._extra_hosts,
    "ports": lambda it, entries: it._each(entries, it._port),
    "volumes": lambda it, entries: it._each(entries, it._mounts.volume),
    "tmpfs": lambda it, entries: it._each([entries] if isinstance(entries, str) else entries, it._mounts.tmpfs),
    "configs": lambda it, entries: it._each(entries, lambda entry: it._mounts.file("configs", entry)),
    "secrets": lambda it, entries: it._each(entries, lambda entry: it._mounts.file("secrets", entry)),
    "ulimits": _Translation._ulimits,
    "sysctls": lambda it, values: it._set(sysctls={name: str(value) for name, value in values.items()}),
    "cap_add": _Translation._cap_add,
    "cap_drop": lambda it, names: it._set(cap_drop=names),
    "security_opt": lambda it, entries: it._each(entries, it._security_option),
}


def _networks(project: Project, refusals: Refusals) -> dict[str, dict[str, Any]]:
    networks = {}
    for name, stated in project.config.get("networks", {}).items():
        ranges = (stated.get("ipam") or {}).get("config") or [{}]
        refused = [*other_keys(stated, {"name", "internal", "ipam", "labels", "attachable", "driver", "enable_ipv4"})]
        refused += ["driver"] * (stated.get("driver", "bridge") != "bridge")
        refused += ["ipam"] * (len(ranges) > 1 or any(other_keys(ranges[0], {"subnet", "gateway"})))
        for key in refused:
            refusals.add(project.where("networks", name, key), f"`{key}` of the network {name}")
        networks[name] = {"internal": bool(stated.get("internal")), "subnet": ranges[0].get("subnet")}
    return networks


def plan_stack(project: Project, binds: Binds) -> StackPlan:
    """Plan a project's stack, or raise an error that names every key that cannot be honoured."""
    refusals, warnings = Refusals(), [*project.warnings]
    active = [name for name in project.config.get("services", {}) if project.is_active(name)]
    if not active:
        raise invalid(f"the project in {project.folder} has no service to start; add one, or turn on its profile")
    services = {name: _Translation(project, name, binds, refusals, warnings).plan() for name in active}
    for name in services:
        for path, why in misplaced_copies(name, services):
            refusals.add(project.where("services", name), f"the file {path} of the service {name}", why)
    for name, stated in project.config.get("volumes", {}).items():
        usual = {"name", "labels", "external", *(["driver"] if stated.get("driver") == "local" else [])}
        for key in other_keys(stated, usual):
            refusals.add(project.where("volumes", name, key), f"`{key}` of the volume {name}")
    plan = StackPlan(services, _networks(project, refusals), warnings)
    refusals.check()
    return plan
