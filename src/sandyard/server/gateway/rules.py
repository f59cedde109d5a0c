"""Which names and addresses a sandbox may reach. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_network
from typing import Any

from sandyard.model.network import DENIAL_CAUSES, Denial, Network, Target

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
    """Return the IPv4 address that an IPv6 one wraps, or else the address itself."""
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT_64):
        return IPv4Address(int(address) & 0xFFFFFFFF)
    return address


def is_public(address: Address) -> bool:
    address = _plain(address)
    return (address.version == 4 or address in _UNICAST_6) and not any(address in each for each in _NOT_PUBLIC)


def target_of(host: str | IPv4Address, port: int | None) -> Target:
    return Target(host, port=port) if isinstance(host, str) else Target(addresses=IPv4Network(host), port=port)


def _is_among(entries: Sequence[Target], target: Target) -> bool:
    """A target with no port is a look-up, which any port of that host justifies."""
    return any(entry.covers(target) if target.port else entry.covers_host(target) for entry in entries)


@dataclass(frozen=True)
class Rules:
    """A sandbox's egress rules. `hosts`, `private` and `mirrors` are the operator's, and may lead to any address."""

    mode: Network = Network.NONE
    allow: Sequence[Target] = ()
    hosts: Mapping[str, Address] = field(default_factory=dict)
    private: Sequence[IPv4Network | IPv6Network] = ()
    mirrors: Sequence[Target] = ()
    deny: Sequence[IPv4Network] = ()

    def denies(self, address: Address) -> bool:
        """Apply `deny`. It names only IPv4 addresses, so it bars all IPv6 ones, which would be a way around it."""
        return any(_plain(address) in each for each in self.deny) or (bool(self.deny) and _plain(address).version == 6)

    def allows(self, target: Target) -> bool:
        if self.mode != Network.RESTRICTED:
            return self.mode == Network.OPEN
        return _is_among(self.allow, target)

    def reaches(self, target: Target, address: Address) -> bool:
        """Return whether an allowed target may be reached at the address that it resolves to."""
        named = _is_among(self.mirrors, target) or target.name in self.hosts
        opened = named or any(_plain(address) in each for each in self.private)
        return (opened or is_public(address)) and not self.denies(address)

    def not_reached(self, target: Target, address: Address) -> Denial:
        """Return the denial of an address. Naming a private one would map the host's network."""
        if self.denies(address):
            return denied(target, "denied_address", "the sandbox's `deny` covers it")
        why = f"it {'leads to' if target.name else 'is'} a private or loopback address"
        advice = "only the operator can allow that, with [network] hosts or the policy's private_networks"
        return denied(target, "private_address", f"{why}; {advice}")

    def not_allowed(self, target: Target) -> Denial:
        if target.addresses and not self.reaches(target, target.addresses.network_address):
            return self.not_reached(target, target.addresses.network_address)
        flag = f"--allow {target}"
        reason, how = ("network_off", flag) if self.mode == Network.NONE else ("not_allowed", f"{flag}, beside those,")
        why = f"{DENIAL_CAUSES[reason]}; {how} on create, run or `network set` would allow it"
        return denied(target, reason, why, flag)


def denied(target: Target, reason: Any, why: str, flag: str | None = None) -> Denial:
    host = str(Target(target.name, target.addresses))
    return Denial(host=host, port=target.port, reason=reason, flag=flag, message=f"{target} was denied, since {why}")
