"""Compiles the netlink messages that connect a service to its stack's networks.

Each network is a bridge in the stack's hub, a network namespace with no address, no listener and no link to the host.
A service has a veth pair to each of its bridges. So what shares no bridge has no path, and no firewall is needed.
"""

import random
import struct
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Network

from sandyard.backends.netlink import CREATE, EXCLUSIVE, INET, NEW_ADDRESS, NEW_ROUTE, Value, attributes, message, u32
from sandyard.model import privileges
from sandyard.model.container import ULIMITS, Interface, Member

_NEW_LINK, _SET_LINK = 16, 19
_MAC, _NAME, _MASTER, _LINK_INFO, _NAMESPACE_PID, _NAMESPACE_FD = 1, 3, 10, 18, 19, 28
# Each link has a number of our choosing, since no answer is read. They leave room for the kernel's own tunnels.
_FIRST_BRIDGE, _FIRST_INTERFACE, _FIRST_PORT = 100, 200, 1000


def _link(index: int = 0, *, up: bool = False) -> bytes:
    return struct.pack("<BBHiII", 0, 0, 0, index, up, up)


def _connection(position: int, interface: Interface, hub: tuple[int, Value]) -> Iterator[bytes]:
    bridge, own = _FIRST_BRIDGE + interface.number, _FIRST_INTERFACE + position
    # The pair of an earlier boot lasts until the kernel has taken its namespace apart, so each has a new number.
    port = random.randrange(_FIRST_PORT, 2**31)
    address, subnet = interface.address.ip.packed, interface.address.network
    of_bridge = attributes((_NAME, f"br{interface.number}"), hub, (_LINK_INFO, [(1, "bridge")]))
    yield message(_NEW_LINK, CREATE | EXCLUSIVE, _link(bridge, up=True) + of_bridge)
    # As on Docker, the hardware address follows from the IP address, so the others' caches hold after a resume.
    inner = _link(own) + attributes((_NAME, f"eth{position}"), (_MAC, b"\x02\x42" + address))
    pair: Value = [(1, "veth"), (2, attributes((1, inner)))]
    outer = attributes((_NAME, f"veth{port}"), hub, (_MASTER, u32(bridge)), (_LINK_INFO, pair))
    yield message(_NEW_LINK, CREATE | EXCLUSIVE, _link(port, up=True) + outer)
    places = attributes((1, address), (2, address), (4, subnet.broadcast_address.packed))
    yield message(NEW_ADDRESS, CREATE | EXCLUSIVE, struct.pack("<BBBBI", INET, subnet.prefixlen, 0, 0, own) + places)
    yield message(_SET_LINK, 0, _link(own, up=True))


def _unreachable(subnet: IPv4Network) -> bytes:
    """Without this route, a service that has a way out would answer a ping to that subnet itself."""
    main_table, static, unreachable = 254, 4, 7
    route = struct.pack("<8BI", INET, subnet.prefixlen, 0, 0, main_table, static, 0, unreachable, 0)
    return message(NEW_ROUTE, CREATE | EXCLUSIVE, route + attributes((1, subnet.network_address.packed)))


def messages(member: Member, *, hub_fd: int | None = None, hub_pid: int = 1) -> list[str]:
    """Return routing messages in hex, for a socket in the service's namespace. The sender must have power over both.

    It knows the hub by a descriptor, or else by a process in it.
    """
    hub = (_NAMESPACE_PID, u32(hub_pid)) if hub_fd is None else (_NAMESPACE_FD, u32(hub_fd))
    made = [each for place in enumerate(member.interfaces) for each in _connection(*place, hub)]
    return [each.hex() for each in (*made, *map(_unreachable, member.other_subnets))]


def guest_arguments(member: Member, usual: Mapping[str, int]) -> list[str]:
    """Tell a service's guest the names in its stack, and its commands' limits and share of the `usual` capabilities."""
    container = member.container
    names = " ".join(f"{name} {address}" for name, addresses in member.names.items() for address in addresses)
    kept = privileges.mask(privileges.changed(usual, container.cap_add, container.cap_drop))
    arguments = ["--names", names, "--capabilities", str(kept)]
    for name, limit in container.ulimits.items():
        arguments += ["--ulimit", f"{ULIMITS.index(name)} {limit.soft} {limit.hard}"]
    return arguments
