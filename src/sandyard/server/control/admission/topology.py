"""Lays a stack out: gives each service its addresses, the names that it can look up, and its sandbox's request."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from itertools import combinations

from sandyard.model.container import Container, Interface, Member
from sandyard.model.errors import invalid
from sandyard.model.request import SandboxRequest
from sandyard.model.stack import Service, StackRequest
from sandyard.model.validation import parse

# No stack's networks touch another's or the host's, so every stack can have the same addresses.
_POOLS = IPv4Network("172.18.0.0/16"), IPv4Network("10.89.0.0/16")
_MAX_NAMES = 100_000  # a guest gets them in one argument
_RESERVED = [*map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "198.18.0.0/15", "224.0.0.0/3"))]


def _subnets(wanted: StackRequest) -> dict[str, IPv4Network]:
    stated = {name: each.subnet for name, each in wanted.networks.items() if each.subnet}
    for name, subnet in stated.items():
        if any(map(subnet.overlaps, _RESERVED)):
            raise invalid(f"the network {name} has the reserved addresses {subnet}; choose a private subnet")
    for (one, first), (other, second) in combinations(stated.items(), 2):
        if first.overlaps(second):
            raise invalid(f"the subnets of the networks {one} and {other} overlap; give each its own")
    usual = (subnet for pool in _POOLS for subnet in pool.subnets(new_prefix=24))
    free = (subnet for subnet in usual if not any(map(subnet.overlaps, stated.values())))
    subnets = {}
    for name in wanted.networks:
        if not (chosen := stated.get(name) or next(free, None)):
            raise invalid(f"the other networks' subnets leave no addresses for {name}; state its subnet")
        subnets[name] = chosen
    return subnets


def _addresses(wanted: StackRequest, network: str, subnet: IPv4Network) -> Iterator[tuple[str, IPv4Address]]:
    """Yield each service of a network, with its address. As on Docker, the first address is nobody's."""
    stated = {
        name: each.networks[network].address for name, each in wanted.services.items() if network in each.networks
    }
    taken = [address for address in stated.values() if address]
    first, last = subnet.network_address + 1, subnet.broadcast_address
    free = (address for address in subnet.hosts() if address > first and address not in taken)
    for name in (name for name in wanted.start_order() if name in stated):
        if (address := stated[name]) and not (first < address < last and taken.count(address) == 1):
            raise invalid(f"the service {name} cannot have {address} on {network}; give it a free address of {subnet}")
        if not (address := address or next(free, None)):
            raise invalid(f"the network {network} has too few addresses for its services; give it a larger subnet")
        yield name, address


def members_of(wanted: StackRequest, stack_id: str) -> list[Member]:
    """Return each service's place in the stack, in the order in which they start."""
    subnets = _subnets(wanted)
    interfaces: dict[str, list[Interface]] = defaultdict(list)
    names: dict[str, dict[str, list[IPv4Address]]] = {network: defaultdict(list) for network in subnets}
    for number, (network, subnet) in enumerate(subnets.items()):
        for name, address in _addresses(wanted, network, subnet):
            service = wanted.services[name]
            at = IPv4Interface((address, subnet.prefixlen))
            interfaces[name].append(Interface(network=network, number=number, address=at))
            for alias in {
                each.lower() for each in (name, service.hostname or name, *service.networks[network].aliases)
            }:
                names[network][alias].append(address)

    if sum(len(alias) + 16 for found in names.values() for alias, each in found.items() for _ in each) > _MAX_NAMES:
        raise invalid(f"the services' names and aliases take more than {_MAX_NAMES:,} characters; leave some out")

    services = wanted.services.values()
    users = Counter(name for service in services for name in {each.name for each in service.stack_volumes})
    leaves_files = any(each.mode == "write" for service in services for each in service.volumes + service.mounts)

    def member(number: int, name: str) -> Member:
        service = wanted.services[name]
        own = [each.network for each in interfaces[name]]
        is_internal = bool(own) and all(wanted.networks[network].internal for network in own)
        return Member(
            stack_id=stack_id,
            stack_name=wanted.name,
            service=name,
            number=number,
            service_count=len(wanted.services),
            container=Container.model_construct(**{key: getattr(service, key) for key in Container.model_fields}),
            interfaces=interfaces[name],
            other_subnets=[subnet for network, subnet in subnets.items() if network not in own],
            names={alias: found for network in reversed(own) for alias, found in sorted(names[network].items())},
            has_way_out=not (service.isolated or is_internal),
            shared_volumes=[each.name for each in service.stack_volumes if users[each.name] > 1],
            leaves_files=leaves_files,
        )

    return [member(number, name) for number, name in enumerate(wanted.start_order())]


def request_of(wanted: StackRequest, member: Member) -> SandboxRequest:
    """Return the request for a service's sandbox."""
    left_out = {"name", "services", "networks", *(() if member.has_way_out else ("network", "allow", "deny"))}
    of_stack = wanted.model_dump(exclude=left_out, exclude_defaults=True)
    own_keys = Service.model_fields.keys() - Container.model_fields.keys() - {"copies"}
    own = wanted.services[member.service].model_dump(include=own_keys, exclude_defaults=True)
    as_in_compose = {"start": True, "ready_when": "healthcheck", "default_workdir": "/"}
    return parse(SandboxRequest, of_stack | own | as_in_compose)
