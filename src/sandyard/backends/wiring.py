"""Compiles the netlink messages that connect a service to its stack's networks.

Each network is a bridge in the stack's hub, a network namespace with no address, no listener and no link to the host.
A service has a veth pair to each of its bridges. So what shares no bridge has no path, and no firewall is needed.
Where services run on several machines, the other end of each pair stays with the guest, which relays its frames.
"""

import random
import struct
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address, IPv4Network

from sandyard.backends.netlink import CREATE, EXCLUSIVE, INET, NEW_ADDRESS, NEW_ROUTE, Value, attributes, message, u32
from sandyard.guest.protocol import FIRST_RELAYED_LINK
from sandyard.model import privileges
from sandyard.model.container import ULIMITS, Interface, Member

_NEW_LINK, _SET_LINK = 16, 19
_MAC, _NAME, _MASTER, _LINK_INFO, _NAMESPACE_PID, _BY_FAMILY, _NAMESPACE_FD = 1, 3, 10, 18, 19, 26, 28
_UP, _NO_ARP = 0x1, 0x80
# Each link has a number of our choosing, since no answer is read. They leave room for the kernel's own tunnels.
_FIRST_BRIDGE, _FIRST_INTERFACE, _FIRST_PORT = 100, 200, 1000


def _link(index: int, flags: int = 0) -> bytes:
    return struct.pack("<BBHiII", 0, 0, 0, index, flags, flags)


def hardware_address(address: IPv4Address) -> bytes:
    """As on Docker, it follows from the IP address, so the others' caches hold after a resume."""
    return b"\x02\x42" + address.packed


def _pair(own: int, name: str, interface: Interface, outer: bytes) -> Iterator[bytes]:
    """Make a veth pair whose end `own` is the service's, and bring that up. `outer` describes the other end."""
    address, subnet = interface.address.ip.packed, interface.address.network
    inner = _link(own) + attributes((_NAME, name), (_MAC, hardware_address(interface.address.ip)))
    pair: Value = [(1, "veth"), (2, attributes((1, inner)))]
    yield message(_NEW_LINK, CREATE | EXCLUSIVE, outer + attributes((_LINK_INFO, pair)))
    places = attributes((1, address), (2, address), (4, subnet.broadcast_address.packed))
    yield message(NEW_ADDRESS, CREATE | EXCLUSIVE, struct.pack("<BBBBI", INET, subnet.prefixlen, 0, 0, own) + places)
    yield message(_SET_LINK, 0, _link(own, _UP))


def _connection(position: int, interface: Interface, hub: tuple[int, Value]) -> Iterator[bytes]:
    bridge = _FIRST_BRIDGE + interface.number
    # The pair of an earlier boot lasts until the kernel has taken its namespace apart, so each has a new number.
    port = random.randrange(_FIRST_PORT, 2**31)
    of_bridge = attributes((_NAME, f"br{interface.number}"), hub, (_LINK_INFO, [(1, "bridge")]))
    yield message(_NEW_LINK, CREATE | EXCLUSIVE, _link(bridge, _UP) + of_bridge)
    outer = _link(port, _UP) + attributes((_NAME, f"veth{port}"), hub, (_MASTER, u32(bridge)))
    yield from _pair(_FIRST_INTERFACE + position, f"eth{position}", interface, outer)


def relayed_end(position: int) -> int:
    """Return the number of the link at which a guest takes the frames of a service's interface."""
    return FIRST_RELAYED_LINK + 2 * position


def _relayed_connection(position: int, interface: Interface) -> Iterator[bytes]:
    """A pod has an eth0 already. It also inherits forwarding from its node, which would join its networks."""
    end = relayed_end(position)
    outer = _link(end, _UP | _NO_ARP) + attributes((_NAME, f"relay{position + 1}"))
    yield from _pair(end + 1, f"eth{position + 1}", interface, outer)
    no_forwarding: Value = [(INET, [(1, [(1, u32(0))])])]
    for index in (end, end + 1):
        yield message(_SET_LINK, 0, _link(index) + attributes((_BY_FAMILY, no_forwarding)))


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


def relayed_messages(member: Member) -> list[str]:
    """Return routing messages in hex, for a service whose guest relays its frames."""
    made = [each for place in enumerate(member.interfaces) for each in _relayed_connection(*place)]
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
