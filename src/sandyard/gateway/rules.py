"""Which names and addresses a sandbox may reach. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network

from sandyard.model.network import Denial, Network, Target

Address = IPv4Address | IPv6Address

# Listed here, since what `ipaddress` calls global differs between versions of Python.
_NOT_PUBLIC = [
    *map(
        ip_network,
        """
        0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.0.2.0/24
        192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3
        2001::/23 2001:db8::/32 2002::/16 3fff::/20
        168.63.129.16/32
        """.split(),  # noqa: SIM905 - the last is a cloud's own service, at a public address
    )
]
_UNICAST_6, _NAT_64 = IPv6Network("2000::/3"), IPv6Network("64:ff9b::/96")


def _plain(address: Address) -> Address:
    """The IPv4 address that an IPv6 one only wraps."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT_64):
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address


def is_public(address: Address) -> bool:
    address = _plain(address)
    return (address.version == 4 or address in _UNICAST_6) and not any(address in each for each in _NOT_PUBLIC)


def target_of(host: str | IPv4Address, port: int | None) -> Target:
    return Target(host, port=port) if isinstance(host, str) else Target(addresses=IPv4Network(host), port=port)


@dataclass(frozen=True)
class Rules:
    """`hosts`, `private` and `mirrors` are the operator's word, and may lead to any address."""

    mode: Network = Network.NONE
    allow: Sequence[Target] = ()
    hosts: Mapping[str, Address] = field(default_factory=dict)
    private: Sequence[IPv4Network | IPv6Network] = ()
    mirrors: Sequence[Target] = ()
    deny: Sequence[IPv4Network] = ()

    def denies(self, address: Address) -> bool:
        """`deny` names only IPv4 addresses, so a host's IPv6 one must not be a way around it."""
        return any(_plain(address) in each for each in self.deny) or (bool(self.deny) and _plain(address).version == 6)

    def allows(self, target: Target) -> bool:
        """One with no port is a look-up, which any port of that host justifies."""
        if self.mode != Network.RESTRICTED:
            return self.mode == Network.OPEN
        return any(entry.covers(target) if target.port else entry.covers_host(target) for entry in self.allow)

    def reaches(self, target: Target, address: Address) -> bool:
        """For the address that an allowed target has turned out to have."""
        mirrored = any(each.covers(target) if target.port else each.covers_host(target) for each in self.mirrors)
        named = mirrored or target.name in self.hosts or any(_plain(address) in each for each in self.private)
        return (named or is_public(address)) and not self.denies(address)

    def not_reached(self, target: Target, address: Address) -> Denial:
        if not self.denies(address):
            return private_address(target)
        return _denial(target, "denied_address", None, f"{target} was denied, since the sandbox's `deny` covers it")

    def not_allowed(self, target: Target) -> Denial:
        if target.addresses and not self.reaches(target, target.addresses.network_address):
            return self.not_reached(target, target.addresses.network_address)
        off, flag = self.mode == Network.NONE, f"--allow {target}"
        why = "the sandbox's network is none" if off else "it is not among the hosts that are allowed"
        how = flag if off else f"{flag}, beside those,"
        message = f"{target} was denied, since {why}; {how} on create, run or `network set` would allow it"
        return _denial(target, "network_off" if off else "not_allowed", flag, message)


def _denial(target: Target, reason: str, flag: str | None, message: str) -> Denial:
    host = str(Target(target.name, target.addresses))
    return Denial.model_validate(
        {"host": host, "port": target.port, "reason": reason, "flag": flag, "message": message}
    )


def private_address(target: Target) -> Denial:
    """It does not say which, since that would map the host's network."""
    message = (
        f"{target} was denied, since it {'leads to' if target.name else 'is'} a private or loopback address; "
        "only the operator can allow that, with [network] hosts or the policy's private_networks"
    )
    return _denial(target, "private_address", None, message)


def only_http(target: Target) -> Denial:
    message = f"{target} was denied, since that name has no such port; call http://{target.name}"
    return _denial(target, "not_allowed", None, message)


def too_many(target: Target, most: int) -> Denial:
    message = f"{target} was denied, since the sandbox has {most} connections open; see [network] max_connections"
    return _denial(target, "too_many_connections", None, message)
