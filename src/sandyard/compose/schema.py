"""Every key of a Compose file, with its type, its short forms, its defaults and the rule by which it is merged."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sandyard.compose import short_forms
from sandyard.compose.nodes import Node
from sandyard.compose.scalars import boolean, count, file_mode, integer, number, one_of, printed, text
from sandyard.compose.scope import Scope
from sandyard.compose.shapes import ANYTHING, Expand, Items, Names, Record, Scalar, Shape
from sandyard.compose.units import bytes_of, duration_text

REMOTE = re.compile(r".*://|git@|github\.com/")


def _each(shape: Shape, keys: str) -> dict[str, Shape]:
    return dict.fromkeys(keys.split(), shape)


def _always(old: Node, new: Node) -> bool:
    return True


def _short(expand: Callable[[str], object]) -> Expand:
    return lambda node, _: expand(node.value) if isinstance(node.value, str) else node


def _listed(node: Node, _: Scope) -> Any:
    return [node] if isinstance(node.value, str) else node


def _names(value: object) -> Expand:
    """Expand a list of names to a mapping that gives each the same value."""
    return lambda node, _: (
        {text(item.value): item.holding(value) for item in node.value} if isinstance(node.value, list) else node
    )


def _pairs(missing: Callable[[str, Scope], object]) -> Expand:
    """Expand a list of NAME=value to a mapping. `missing` gives the value of a name that has none."""

    def expand(node: Node, scope: Scope) -> Any:
        pairs = node.value
        if isinstance(node.value, list):
            pairs = {}
            for item in node.value:
                if not isinstance(item.value, str):
                    raise item.error("write NAME=value in a list, or NAME: value with no dash before it")
                name, equals, value = item.value.partition("=")
                if name != name.rstrip():
                    raise item.error("its name ends with a space; write NAME=value")
                pairs[name] = item.holding(value if equals else None)
        if not isinstance(pairs, dict):
            return node
        return {key: item.holding(missing(key, scope)) if item.value is None else item for key, item in pairs.items()}

    return expand


def _context(node: Node, scope: Scope) -> str:
    path = text(node.value)
    return path if REMOTE.match(path) or path.startswith("service:") else scope.absolute(path)


def _ports(node: Node, scope: Scope) -> Any:
    if not isinstance(node.value, list):
        return node
    short = Shape(expand=lambda item, _: short_forms.ports(printed(item.value)))
    expanded: list[Node] = []
    for item in node.value:
        ports = [item] if isinstance(item.value, dict | None) else short.read(item, scope).value
        scope.spend(item, "values", len(ports))
        expanded += ports
    return expanded


def _mount(node: Node, scope: Scope) -> Any:
    node = node.holding(short_forms.mount(node, scope))
    if node.get("type") != "bind":
        return node
    if (source := node.get("source")) is None:
        raise ValueError("a bind mount needs a `source`; add one")
    is_windows = re.match(r"[A-Za-z]:[\\/]|\\\\", text(source))
    return node.value | {"source": node.at("source").holding(source if is_windows else scope.absolute(source or "."))}


def _resource(node: Node, scope: Scope) -> Any:
    """Expand the old `external: {name: ...}`, and make the folder of a volume that binds one absolute."""
    if isinstance(node.get("external"), dict):
        name = node.at("external").value.get("name")
        if name and node.get("name", name.value) != name.value:
            raise ValueError("`name` and `external.name` differ; keep `name`, with `external: true`")
        node = node.holding(node.value | {"external": True} | ({"name": name} if name else {}))
    options = node.at("driver_opts")
    if node.get("driver") == "local" and options.get("o") == "bind" and options.get("device"):
        bound = options.holding(options.value | {"device": PATH.read(options.at("device"), scope)})
        return node.value | {"driver_opts": bound}
    return node


def _resources(fields: dict[str, Shape], **defaults: object) -> Names:
    shared = {"name": TEXT, "external": FLAG, "labels": LABELS}
    return Names(Record(shared | fields, defaults=defaults, expand=_resource), True, expand=_no_nulls)


def _no_nulls(node: Node, _: Scope) -> Any:
    if not isinstance(node.value, dict):
        return node
    return {key: item.holding({}) if item.value is None else item for key, item in node.value.items()}


def _secret_target(node: Node) -> str:
    return str(node.get("target", f"/run/secrets/{node.get('source')}"))


TEXT, FLAG, INTEGER, NUMBER = Scalar(text), Scalar(boolean), Scalar(integer), Scalar(number)
STATED_FLAG, COUNT, DURATION = Scalar(boolean, omitted=()), Scalar(count, omitted=()), Scalar(duration_text)
SIZE = Scalar(lambda value: str(bytes_of(value)), omitted=("0",))
PATH = Scalar(text, expand=lambda node, scope: scope.absolute(text(node.value)))
TEXTS = Items(TEXT)
SET = Items(TEXT, lambda item: item.value.partition("=")[0])
ONE_OR_MORE = replace(SET, expand=_listed)
LABELS = Names(Scalar(printed), expand=_pairs(lambda *_: ""))
VARIABLES = Names(
    Scalar(printed, nullable=True, replaces=_always), expand=_pairs(lambda name, scope: scope.variables.get(name))
)
COMMAND = Items(TEXT, expand=short_forms.words, replaces=_always, nullable=True, omitted=())
HOSTS = Items(TEXT, expand=short_forms.hosts, complete=lambda node: sorted(node.value, key=lambda item: item.value))
UNCHECKED = Names(ANYTHING)  # Sandyard refuses these keys, so their contents are left as they were written

_LIMIT = Record(_each(Scalar(integer, omitted=()), "soft hard"), ("soft", "hard"))
_ULIMIT = Shape(
    expand=lambda node, scope: (
        _LIMIT.finish(_LIMIT.read(node, scope)) if isinstance(node.value, dict) else integer(node.value) or {}
    ),
    complete=lambda node: (
        {key: item for key, item in node.value.items() if item.value} if isinstance(node.value, dict) else node
    ),
)
_FILE = Record(
    _each(TEXT, "source target uid gid") | {"mode": Scalar(file_mode)},
    ("source",),
    expand=_short(lambda source: {"source": source}),
)
_BUILD = Record(
    {
        **_each(TEXT, "dockerfile dockerfile_inline isolation network target"),
        **_each(FLAG, "no_cache privileged pull"),
        **_each(TEXTS, "cache_from cache_to entitlements platforms"),
        **_each(Scalar(printed), "provenance sbom"),
        "additional_contexts": Names(Scalar(text, expand=_context), expand=LABELS.expand),
        "args": replace(
            VARIABLES, complete=lambda node: {key: item for key, item in node.value.items() if item.value is not None}
        ),
        "context": Scalar(text, expand=_context),
        "extra_hosts": HOSTS,
        "labels": LABELS,
        "no_cache_filter": ONE_OR_MORE,
        "secrets": Items(_FILE),
        "shm_size": SIZE,
        "ssh": replace(
            LABELS, complete=lambda node: [f"{key}={path}" if path else key for key, path in node.plain().items()]
        ),
        "tags": SET,
        "ulimits": Names(_ULIMIT),
    },
    expand=_short(lambda context: {"context": context}),
    complete=lambda node: node if node.get("dockerfile_inline") else {"dockerfile": "Dockerfile"} | node.value,
)
_DEVICE_REQUESTS = Items(
    Record(
        {
            **_each(TEXTS, "capabilities device_ids"),
            "count": Scalar(lambda value: -1 if str(value).lower() == "all" else integer(value), omitted=()),
            "driver": TEXT,
            "options": LABELS,
        },
        complete=lambda node: node if node.get("device_ids") else {"count": -1} | node.value,
    ),
    expand=lambda node, _: [{}] if node.value == "all" else node,
)
_AMOUNTS = {"cpus": NUMBER, "memory": SIZE}
_RESERVATIONS = Record(_AMOUNTS | {"devices": _DEVICE_REQUESTS, "generic_resources": Items(UNCHECKED)})
_ROLLOUT = Record(
    _each(TEXT, "failure_action order")
    | _each(Scalar(duration_text, omitted=("0s",)), "delay monitor")
    | {"parallelism": COUNT, "max_failure_ratio": NUMBER}
)
_DEPLOY = Record(
    {
        **_each(TEXT, "endpoint_mode mode"),
        **_each(_ROLLOUT, "rollback_config update_config"),
        "labels": LABELS,
        "placement": Record({"constraints": TEXTS, "preferences": Items(UNCHECKED), "max_replicas_per_node": INTEGER}),
        "replicas": COUNT,
        "resources": Record({"limits": Record(_AMOUNTS | {"pids": INTEGER}), "reservations": _RESERVATIONS}),
        "restart_policy": Record({"condition": TEXT, "delay": DURATION, "max_attempts": COUNT, "window": DURATION}),
    },
    defaults={"resources": {}, "placement": {}},
)
_PORT = Record(
    {
        **_each(TEXT, "app_protocol mode name protocol"),
        "host_ip": Scalar(short_forms.address),
        "published": Scalar(printed),
        "target": Scalar(count),
    },
    ("target",),
    {"mode": "ingress", "protocol": "tcp"},
)
_MOUNT = Record(
    {
        **_each(TEXT, "consistency source"),
        "bind": Record(
            _each(TEXT, "propagation recursive selinux") | {"create_host_path": Scalar(boolean, omitted=(True,))}
        ),
        "image": Record({"subpath": TEXT}),
        "read_only": FLAG,
        "target": Scalar(lambda path: text(path) and re.sub("^//", "/", posixpath.normpath(path))),
        "tmpfs": Record({"size": SIZE, "mode": INTEGER}),
        "type": Scalar(one_of("bind", "cluster", "image", "npipe", "tmpfs", "volume")),
        "volume": Record({"labels": LABELS, "nocopy": FLAG, "subpath": TEXT}),
    },
    ("type", "target"),
    expand=_mount,
)
_CONDITION = Scalar(one_of("service_started", "service_healthy", "service_completed_successfully"))
_DEPENDENCY = Record(
    {"condition": _CONDITION, "required": STATED_FLAG, "restart": FLAG}, ("condition",), {"required": True}
)
_ATTACHMENT = Record(
    _each(TEXT, "interface_name ipv4_address ipv6_address mac_address")
    | _each(SET, "aliases link_local_ips")
    | _each(INTEGER, "gw_priority priority")
    | {"driver_opts": LABELS},
    nullable=True,
)
_ENV_FILE = Record(
    {"path": PATH, "required": STATED_FLAG, "format": Scalar(one_of("raw"))},
    ("path",),
    expand=_short(lambda path: {"path": path}),
)
_HEALTHCHECK = Record(
    {
        **_each(DURATION, "interval start_interval start_period timeout"),
        "disable": FLAG,
        "retries": COUNT,
        "test": Items(TEXT, expand=_short(lambda command: ["CMD-SHELL", command]), replaces=_always),
    }
)
_HOOK = Record(
    _each(TEXT, "image user working_dir")
    | _each(FLAG, "per_replica privileged")
    | {"command": COMMAND, "environment": VARIABLES},
    defaults={"command": None},
)
SERVICE = Record(
    {
        **_each(TEXT, "cgroup cgroup_parent container_name cpuset domainname hostname image ipc isolation"),
        **_each(TEXT, "mac_address network_mode platform pull_refresh_after restart runtime stop_signal"),
        **_each(TEXT, "user userns_mode uts working_dir"),
        **_each(FLAG, "oom_kill_disable privileged read_only stdin_open tty use_api_socket"),
        **_each(STATED_FLAG, "attach init"),
        **_each(INTEGER, "cpu_count cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpu_shares"),
        **_each(INTEGER, "oom_score_adj pids_limit"),
        **_each(NUMBER, "cpu_percent cpus"),
        **_each(SIZE, "mem_limit mem_reservation mem_swappiness memswap_limit shm_size"),
        **_each(TEXTS, "device_cgroup_rules external_links security_opt volumes_from"),
        **_each(SET, "cap_add cap_drop dns_opt links profiles"),
        **_each(ONE_OR_MORE, "dns_search tmpfs"),
        **_each(Items(Scalar(printed), lambda item: item.value), "expose group_add"),
        **_each(LABELS, "annotations labels storage_opt sysctls"),
        **_each(COMMAND, "command entrypoint"),
        **_each(Items(_HOOK), "post_start pre_start pre_stop"),
        **_each(UNCHECKED, "blkio_config credential_spec develop provider"),
        "build": _BUILD,
        "configs": Items(_FILE, lambda item: item.get("target", f"/{item.get('source')}")),
        "depends_on": Names(_DEPENDENCY, expand=_names({"condition": "service_started", "required": True})),
        "deploy": _DEPLOY,
        "devices": Items(
            Record(_each(TEXT, "permissions source target"), ("source",), expand=_short(short_forms.device)),
            lambda item: item.get("target", item.get("source")),
        ),
        "dns": replace(ONE_OR_MORE, complete=lambda node: [item for item in node.value if item.value]),
        "env_file": Items(_ENV_FILE, lambda item: item.get("path"), expand=_listed),
        "environment": VARIABLES,
        "extends": Record(_each(TEXT, "file service"), expand=_short(lambda service: {"service": service})),
        "extra_hosts": HOSTS,
        "gpus": _DEVICE_REQUESTS,
        "healthcheck": _HEALTHCHECK,
        "label_file": Items(PATH, expand=_listed),
        "logging": Record(
            {"driver": TEXT, "options": LABELS},
            replaces=lambda old, new: len({old.get("driver"), new.get("driver")} - {None}) > 1,
        ),
        "models": Names(ANYTHING, expand=_names(None)),
        "networks": Names(_ATTACHMENT, expand=_names(None)),
        "pid": Scalar(text, nullable=True, omitted=("", None)),
        "ports": Items(
            _PORT,
            lambda port: (
                (port.get("host_ip", "0.0.0.0"), port.get("published", "")),
                (port.get("target"), port.get("protocol", "tcp")),
            ),
            expand=_ports,
        ),
        "pull_policy": Scalar(lambda value: "missing" if value == "if_not_present" else text(value)),
        "scale": COUNT,
        "secrets": Items(
            replace(_FILE, complete=lambda node: {"target": _secret_target(node)} | node.value), _secret_target
        ),
        "stop_grace_period": DURATION,
        "ulimits": Names(_ULIMIT),
        "volumes": Items(_MOUNT, lambda item: item.get("target")),
    },
    defaults={"command": None, "entrypoint": None},
    keeps_extensions=True,
)
_DRIVER = {"driver": TEXT, "driver_opts": LABELS}
_POOL = Record(_each(TEXT, "gateway ip_range subnet") | {"aux_addresses": LABELS})
_IPAM = Record({"driver": TEXT, "options": LABELS, "config": Items(_POOL, lambda pool: pool.get("subnet"))})
_CONTENT = {"environment": TEXT, "file": PATH, "template_driver": TEXT}
RESOURCES = {
    "networks": _resources(
        _DRIVER | _each(FLAG, "attachable internal") | _each(STATED_FLAG, "enable_ipv4 enable_ipv6") | {"ipam": _IPAM},
        ipam={},
    ),
    "volumes": _resources({**_DRIVER}),
    "secrets": _resources(_CONTENT | _DRIVER),
    "configs": _resources(_CONTENT | {"content": Scalar(text, omitted=())}),
}
_INCLUDE = Record(
    {"path": ONE_OR_MORE, "env_file": Items(PATH, expand=_listed), "project_directory": PATH},
    ("path",),
    expand=_short(lambda path: {"path": path}),
)
DOCUMENT = Record(
    {
        **_each(TEXT, "name version"),
        **RESOURCES,
        "include": Items(_INCLUDE),
        "models": UNCHECKED,
        "services": Names(SERVICE, strict=True, omitted=()),
    },
    defaults={"services": {}},
    keeps_extensions=True,
)
