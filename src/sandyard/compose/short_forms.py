"""Expands the values that Compose lets people write as one piece of text: commands, ports, mounts and hosts."""

import ipaddress
import re
from typing import Any

from sandyard.compose.nodes import Node
from sandyard.compose.scalars import expected, text
from sandyard.compose.scope import Scope

MAX_PORTS = 4096  # in one range

_PIECE = re.compile(
    r"""(?P<space>[ \t\r\n]++) | '(?P<single>[^']*+)' | "(?P<double>(?:[^"\\]++|\\.)*+)" | (?P<operator>[;&|<>])
    | (?P<kept>`(?:[^`\\]++|\\.)*+` | \$\((?:[^()\\]++|\\.)*+\))
    | (?P<plain>\\. | \$ | [^ \t\r\n;&|<>'"`$()\\]++) | .""",
    re.VERBOSE | re.DOTALL,
)
_PROPAGATIONS = "private", "rprivate", "shared", "rshared", "slave", "rslave"


def _unescaped(piece: str) -> str:
    return re.sub(r"(?s)\\(.)", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), piece)


def words(node: Node, scope: Scope) -> Any:
    """Split a command. Unlike `shlex`, Compose stops at a shell's operator and keeps a substitution in one word."""
    if not isinstance(node.value, str):
        return node
    if "\xa0" in node.value:
        scope.warn(node, "it has a no-break space, which separates no words; type a plain one")
    found: list[list[str]] = [[]]
    advice = "to use a shell, write [sh, -c, '...']"
    for piece in _PIECE.finditer(node.value):
        if (kind := piece.lastgroup) is None:
            raise ValueError(f"its {piece[0]} is unmatched, or needs quotes around it; {advice}")
        if kind == "operator":
            if piece[0] == ">" and "".join(found[-1]).isdigit():  # the number of a file descriptor
                found.pop()
            scope.warn(node, f"no shell runs this command, so all from its {piece[0]} on is dropped; {advice}")
            break
        if kind == "space":
            found.append([])
        else:
            found[-1].append(piece[kind] if kind in ("single", "kept") else _unescaped(piece[kind]))
    return ["".join(word) for word in found if word]


def address(value: object) -> str:
    try:
        ipaddress.ip_address(text(value))
    except ValueError:
        raise expected("an IP address", value) from None
    return str(value)


def _port_range(part: str) -> range:
    found = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part)
    if not found or not int(found[1]) <= int(found[2] or found[1]) <= 65535:
        raise ValueError(f"{part[:80]!r} is not a port or a range; write one such as 8080:80 or 127.0.0.1:53:53/udp")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def ports(written: str) -> list[dict[str, Any]]:
    rest, _, inside = written.rpartition(":")
    host, _, outside = rest.rpartition(":")
    inside, _, protocol = inside.partition("/")
    if (protocol := protocol.lower() or "tcp") not in ("tcp", "udp", "sctp"):
        raise ValueError(f"{protocol[:80]!r} is not a protocol; use tcp, udp or sctp")
    targets, published = _port_range(inside), _port_range(outside) if outside else range(0)
    if len(targets) > MAX_PORTS:
        raise ValueError(f"its range has more than the limit of {MAX_PORTS:,} ports")
    if len(targets) == 1 and len(published) > 1:  # any one of the host's ports
        names = [f"{published[0]}-{published[-1]}"]
    elif len(published) in (0, len(targets)):
        names = [str(port) for port in published] or [""] * len(targets)
    else:
        raise ValueError("its two ranges differ in length; give the host as many ports as the container")
    shared = {"protocol": protocol} | ({"host_ip": host.removeprefix("[").removesuffix("]")} if host else {})
    pairs = sorted(zip(targets, names, strict=True), key=lambda pair: str(pair[0]))
    return [{"target": target, "published": name, **shared} for target, name in pairs]


def mount(node: Node, scope: Scope) -> Any:
    if not isinstance(node.value, str):
        return node
    part = r"((?:[A-Za-z]:)?+[^:]++)"  # one letter before a colon is a Windows drive
    if not (found := re.fullmatch(f"(?:{part}:)??{part}(?(1)(?::([^:]+))?)", node.value)):
        raise expected("SOURCE:TARGET, with options such as :ro after it", node.value)
    source, options = found[1] or "", (found[3] or "rw").split(",")
    kind = "bind" if re.match(r"[./~]|\\\\|[A-Za-z]:", source) else "volume"
    made: dict[str, Any] = {"type": kind, "source": source, "target": found[2]}
    if len(node.value) > 2:
        made[kind] = {}
    for option in options:
        if option in ("ro", "rw"):
            made["read_only"] = option == "ro"
        elif option == "nocopy":
            made["volume"] = {"nocopy": True}
        elif option in ("z", "Z", *_PROPAGATIONS):
            made.setdefault("bind", {})["propagation" if option in _PROPAGATIONS else "selinux"] = option
        elif option not in ("cached", "delegated", "consistent"):  # hints for old versions of Docker Desktop
            scope.warn(node, f"the option {option[:80]!r} is not known, and is ignored")
    return made


def device(written: str) -> dict[str, str]:
    source, target, permissions, *_ = *written.split(":", 2), "", ""
    return {"source": source, "target": target or source, "permissions": permissions or "rwm"}


def hosts(node: Node, _: Scope) -> Any:
    """Return `extra_hosts` as a list of NAME=ADDRESS."""
    entries = []
    if isinstance(node.value, dict):
        for name, item in node.value.items():
            entries += [(name, each) for each in (item.value if isinstance(item.value, list) else [item])]
    elif isinstance(node.value, list):
        for item in node.value:
            name, sign, rest = text(item.value).partition("=" if "=" in text(item.value) else ":")
            if not name or not sign or ":" in name:
                raise item.error(str(expected("NAME=ADDRESS", item.value)))
            entries += [(name, item.holding(each)) for each in rest.split(",")]
    else:
        return node
    return [each.holding(f"{name}={text(each.value).removeprefix('[').removesuffix(']')}") for name, each in entries]
